//! GPU memory that this process has allocated, has imported from another, or was given by a caller.

use super::copy::copy_all;
use crate::cuda_driver::{Device, Error, call, check, driver, library};
use crate::{Memory, Piece, Segment, SegmentMut};
use cudarc::driver::sys::{self, CUpointer_attribute as Attribute};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

/// What another process on this host needs to open an [`Allocation`].
pub type IpcHandle = [u8; 64];

/// The size of the probe area that follows shared memory. It is cut into cells. The first holds the
/// memory's handle, and importers try a write in the others.
const PROBE_BYTES: u64 = 1 << 16;
const CELL_BYTES: u64 = size_of::<IpcHandle>() as u64;

/// One allocation on a device. Its bytes are reached through a [`crate::pages::Pool`], or if it is
/// imported, through a [`crate::SharedMapping`].
#[derive(Debug)]
pub struct Allocation {
    device: Device,
    address: u64,
    len: u64,
    imported: bool,
    /// Whether a probe area follows the memory.
    has_probe: bool,
}

impl Allocation {
    pub fn allocate(device: Device, len: u64) -> Result<Self, Error> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        device.enter(|| unsafe { call!(cuMemAlloc_v2(&mut address, len as usize)) })?;
        Ok(Self { device, address, len, imported: false, has_probe: false })
    }

    /// [`Allocation::allocate`], for memory that is to be exported.
    pub fn allocate_shared(device: Device, len: u64) -> Result<Self, Error> {
        let mut allocation = Self::allocate(device, len.saturating_add(PROBE_BYTES))?;
        allocation.len = len;
        allocation.has_probe = true;
        Ok(allocation)
    }

    /// Opens another process's memory for `device`, which must be its device or a peer of that.
    pub fn import(device: Device, handle: &IpcHandle, len: u64) -> Result<Self, Error> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
        let mut address = 0;
        // SAFETY: the pointer is to a local. The driver checks the handle, and each copy's bounds.
        device.enter(|| unsafe {
            call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags as u32))
        })?;
        let mut imported = Self { device, address, len, imported: true, has_probe: true };
        imported.probe(&handle.reserved.map(|byte| byte as _)).map(|()| imported)
    }

    /// Returns the handle with which other processes import the memory. Panics unless the memory comes
    /// from [`Allocation::allocate_shared`].
    pub fn export(&mut self) -> Result<IpcHandle, Error> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is to a local.
        self.device.enter(|| unsafe { call!(cuIpcGetMemHandle(&mut handle, self.address)) })?;
        let handle: IpcHandle = handle.reserved.map(|byte| byte as _);
        copy(handle[..].into(), self.probe_cell(0)).map(|()| handle)
    }

    fn probe_cell(&mut self, index: u64) -> SegmentMut<'_> {
        assert!(self.has_probe, "the memory was not allocated for sharing");
        let address = self.address + self.len + index * CELL_BYTES;
        // SAFETY: the probe's page lives as long as `self`, and the driver checks each copy's bounds.
        unsafe { SegmentMut::from_raw(address, CELL_BYTES as usize, Some(self.device)) }
    }

    /// Checks that copies to and from imported memory work, since some hosts grant access between two
    /// GPUs and then move wrong bytes. It reads what the exporter has written, and then writes and
    /// reads bytes of its own, each from device to device.
    fn probe(&mut self, handle: &IpcHandle) -> Result<(), Error> {
        let scratch = Self::allocate(self.device, 2 * CELL_BYTES)?;
        let len = CELL_BYTES as usize;
        // SAFETY: the allocation has this size, outlives both halves, and is used by nothing else.
        let both = unsafe { SegmentMut::from_raw(scratch.address, 2 * len, Some(self.device)) };
        let (mut inbound, mut outbound) = both.split_at(len);
        let mut check_cell = |cell: Segment<'_>, expected: &IpcHandle| {
            let mut found = [0; CELL_BYTES as usize];
            copy(cell, inbound.reborrow())?;
            copy(inbound.as_segment(), (&mut found[..]).into())?;
            (found == *expected)
                .then_some(())
                .ok_or_else(|| Error::new("copies from or to it change the bytes"))
        };
        check_cell(self.probe_cell(0).into(), handle)?;
        // If two importers pick the same cell, one may fail the probe, which only costs it speed.
        let random = RandomState::new();
        let own: IpcHandle = std::array::from_fn(|at| random.hash_one(at) as u8);
        let mut cell = self.probe_cell(1 + random.hash_one(()) % (PROBE_BYTES / CELL_BYTES - 1));
        copy(own[..].into(), outbound.reborrow())?;
        copy(outbound.into(), cell.reborrow())?;
        check_cell(cell.into(), &own)
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn size(&self) -> u64 {
        self.len
    }

    pub(super) fn address(&self) -> u64 {
        self.address
    }

    /// The address of a range of imported memory. Returns `None` if the range is outside the
    /// allocation, or if the allocation is not imported.
    pub(crate) fn locate_import(&self, offset: u64, len: u64) -> Option<u64> {
        (self.imported && offset.checked_add(len)? <= self.len).then(|| self.address + offset)
    }

    /// The whole allocation as a `Memory` that cannot be claimed, and so gives no access to the bytes.
    pub(crate) fn memory(self: &Arc<Self>) -> Memory {
        let location = (self.address, self.len as usize);
        // SAFETY: the range is allocated for as long as `self` lives. No claim is ever granted.
        unsafe { Memory::on_device(Some(self.device), location, true, self.clone()) }.unclaimable()
    }
}

fn copy<'a>(from: Segment<'a>, to: SegmentMut<'a>) -> Result<(), Error> {
    copy_all(&[from], [to]).map_err(|failures| Error::new(failures.to_string()))
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `self` owns the address, and no segment outlives `self`.
        let _ = self.device.enter(|| unsafe {
            match self.imported {
                true => call!(cuIpcCloseMemHandle(self.address)),
                false => call!(cuMemFree_v2(self.address)),
            }
        });
    }
}

/// The device of a range that a caller has allocated. It fails unless the range lies in one allocation.
pub fn locate(address: usize, len: usize) -> Result<Device, Error> {
    driver()?;
    let mut kind = 0u32;
    let mut ordinal = 0i32;
    let mut start = 0usize;
    let mut size = 0usize;
    let mut queried = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut answers = [
        (&raw mut kind).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut start).cast(),
        (&raw mut size).cast(),
    ];
    // SAFETY: each answer has its attribute's type. An unknown address leaves zeros.
    unsafe {
        call!(cuPointerGetAttributes(
            4,
            queried.as_mut_ptr(),
            answers.as_mut_ptr(),
            address as u64
        ))?
    };
    if kind == 0 {
        Err(Error::new(format!("CUDA knows no memory at {address:#x}")))
    } else if address.saturating_add(len) > start + size {
        Err(Error::new(format!("{len} bytes at {address:#x} run past the end of their allocation")))
    } else {
        Device::open(ordinal as usize)
    }
}

/// The whole host pages around GPU memory, as a file that a network card's driver can map.
#[derive(Debug)]
pub struct DmaBuf {
    pub fd: OwnedFd,
    /// Where the memory starts in the file.
    pub offset: u64,
}

/// Prepares GPU memory for registration with a network card. Returns `None` if it cannot be exported as
/// a dmabuf, and only the nvidia-peermem module can then register it.
pub fn prepare_for_rdma(memory: &Memory) -> Option<DmaBuf> {
    let device = memory.device()?;
    let address = memory.address() as usize;
    let page = rustix::param::page_size();
    let offset = address % page;
    let mut supported = 0;
    let mut fd = -1;
    let start = (address - offset) as u64;
    let len = (offset + memory.size() as usize).next_multiple_of(page);
    // SAFETY: the pointers are to locals of the documented types, and nothing else owns the new
    // descriptor.
    let exported = device.enter(|| unsafe {
        // Otherwise the caller's blocking copies may return before the card can see their bytes.
        // Memory from the virtual memory API has no such attribute.
        let on = 1u32;
        let attribute = Attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        let _ = call!(cuPointerSetAttribute((&raw const on).cast(), attribute, address as u64));
        let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
        call!(cuDeviceGetAttribute(&mut supported, attribute, device.raw()))?;
        let Some(export) = library()?.cuMemGetHandleForAddressRange.filter(|_| supported != 0)
        else {
            return Ok(None);
        };
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        check("cuMemGetHandleForAddressRange", export((&raw mut fd).cast(), start, len, kind, 0))?;
        Ok(Some(OwnedFd::from_raw_fd(fd)))
    });
    Some(DmaBuf { fd: exported.ok()??, offset: offset as u64 })
}

/// Whether this is CUDA's managed memory, whose pages migrate, so that a network card would reach stale
/// ones. It also returns true if the driver cannot tell.
pub fn is_managed(memory: &Memory) -> bool {
    attribute(memory, Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED) != Ok(0)
}

/// A number that distinguishes this GPU allocation from earlier and later ones at the same address. It
/// is 0 for host memory.
pub fn buffer_id(memory: &Memory) -> Result<u64, Error> {
    attribute(memory, Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID)
}

/// An attribute of up to 64 bits, or 0 for host memory.
fn attribute(memory: &Memory, mut queried: Attribute) -> Result<u64, Error> {
    let Some(device) = memory.device() else { return Ok(0) };
    let mut value = 0u64;
    let mut answer = (&raw mut value).cast();
    // SAFETY: the pointers are to locals, and the answer has room for the attribute.
    let ask =
        || unsafe { call!(cuPointerGetAttributes(1, &mut queried, &mut answer, memory.address())) };
    device.enter(ask).map(|()| value)
}
