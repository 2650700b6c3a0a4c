//! The GPUs that this process uses, each with its primary context.
//!
//! Every call that needs a context runs inside [`Device::enter`]. A context is never released. A forked
//! child cannot use the devices of its parent.

use super::error::{Error, ErrorKind};
use super::library::call;
use crate::fork::{PerProcess, Process};
use crate::topology::{Place, Topology};
use cudarc::driver::sys;
use parking_lot::Mutex;
use tensortier_common::gpu::PciAddress;

/// The major compute capability of Blackwell GPUs.
const BLACKWELL: i32 = 10;

/// The initialised driver.
pub struct Driver {
    /// The devices by ordinal. A device's context is retained at its first use, for the life of the
    /// process.
    contexts: Vec<Mutex<Option<Device>>>,
}

static DRIVER: PerProcess<Result<Driver, Error>> = PerProcess::new(|| {
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe {
        call!(cuInit(0))?;
        call!(cuDeviceGetCount(&mut count))?;
    }
    Ok(Driver { contexts: (0..count).map(|_| Mutex::default()).collect() })
});

/// Initialises the driver at the first call in each process.
pub fn driver() -> Result<&'static Driver, Error> {
    DRIVER.get().as_ref().map_err(Clone::clone)
}

/// An opaque handle from the driver. Any thread may use one.
#[derive(Debug)]
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver's calls are thread-safe, and only the driver dereferences the pointer.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

struct Context {
    ordinal: u16,
    device: sys::CUdevice,
    handle: Handle<sys::CUctx_st>,
    idle_streams: Mutex<Vec<Handle<sys::CUstream_st>>>,
    /// Whether `cuMemcpyBatchAsync` may be used on this device.
    allows_batch_copies: bool,
    pci_address: PciAddress,
    place: Place,
    process: Process,
}

/// A GPU that this process uses.
#[derive(Clone, Copy)]
pub struct Device(&'static Context);

impl Device {
    /// Opens a device. This creates its primary context, unless something else in the process has.
    pub fn open(ordinal: usize) -> Result<Self, Error> {
        let driver = driver()?;
        let Some(mut opened) = driver.contexts.get(ordinal).map(Mutex::lock) else {
            let count = driver.contexts.len();
            return Err(ErrorKind::NoSuchDevice { ordinal, count }.into());
        };
        if let Some(device) = *opened {
            return Ok(device);
        }
        use sys::CUdevice_attribute::*;
        let mut device = 0;
        let mut handle = std::ptr::null_mut();
        let mut same_addresses = 0;
        let mut major_capability = 0;
        let [mut domain, mut bus, mut slot] = [0; 3];
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            let query = |value: &mut i32, name| call!(cuDeviceGetAttribute(value, name, device));
            query(
                &mut same_addresses,
                CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
            )?;
            query(&mut major_capability, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            query(&mut domain, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
            query(&mut bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
            query(&mut slot, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
            call!(cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        let pci_address = PciAddress { domain: domain as u32, bus: bus as u8, device: slot as u8 };
        Ok(*opened.insert(Self(Box::leak(Box::new(Context {
            ordinal: ordinal as u16,
            device,
            handle: Handle(handle),
            idle_streams: Mutex::default(),
            // A batch is known to fault on pinned memory that the device has at another address,
            // and to crash drivers on Blackwell.
            allows_batch_copies: same_addresses != 0 && major_capability < BLACKWELL,
            pci_address,
            place: Topology::host().pci_device(pci_address),
            process: Process::current(),
        })))))
    }

    pub fn ordinal(self) -> u16 {
        self.0.ordinal
    }

    pub fn pci_address(self) -> PciAddress {
        self.0.pci_address
    }

    #[doc(hidden)]
    pub fn place(self) -> &'static Place {
        &self.0.place
    }

    /// The driver's number for the device.
    pub(crate) fn raw(self) -> sys::CUdevice {
        self.0.device
    }

    /// The CUDA streams that no copy is using. They are never destroyed.
    pub(crate) fn idle_streams(self) -> &'static Mutex<Vec<Handle<sys::CUstream_st>>> {
        &self.0.idle_streams
    }

    pub(crate) fn allows_batch_copies(self) -> bool {
        self.0.allows_batch_copies
    }

    #[doc(hidden)]
    pub fn free_bytes(self) -> Result<u64, Error> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to locals.
        self.enter(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok(free as u64)
    }

    /// Runs `work` in the device's context, and leaves the thread's current one as it was.
    pub(crate) fn enter<R>(self, work: impl FnOnce() -> Result<R, Error>) -> Result<R, Error> {
        if !self.0.process.is_current() {
            return Err(ErrorKind::Forked.into());
        }
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxPushCurrent_v2(self.0.handle.0))? };
        // In the default capture mode, a wait here would break another thread's capture of a CUDA
        // graph.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let mut swap_mode = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        let result = swap_mode().and_then(|()| {
            let result = work();
            swap_mode().and(result)
        });
        // SAFETY: it pops what was pushed above, into a local.
        let popped = unsafe { call!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut())) };
        result.and_then(|result| popped.map(|()| result))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cuda:{}", self.ordinal())
    }
}
