//! The arena is the memory of the DRAM tier: one memfd that the node and the clients on its host all
//! map.

use crate::Memory;
use crate::cuda::{self, Device, Pinning};
use crate::fork::{self, Process};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, LazyLock, OnceLock};

/// The kernel has this from Linux 6.1. The `libc` crate lacks it on some targets.
const MADV_COLLAPSE: i32 = 25;

/// The size of a transparent huge page: 2 MiB with pages of 4 KiB, and 512 MiB with pages of 64 KiB.
pub fn huge_page_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let text = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let bytes = text.ok().and_then(|text| text.trim().parse::<usize>().ok());
        bytes.filter(|bytes| bytes.is_power_of_two()).unwrap_or(2 << 20)
    });
    *BYTES
}

/// A memfd of fixed size, with all its pages allocated. Its bytes are reached through a
/// [`crate::pages::Pool`], or in another process through a [`crate::SharedMapping`].
#[derive(Debug)]
pub struct Arena {
    fd: OwnedFd,
    mapping: Mapping,
    huge_pages: bool,
}

impl Arena {
    /// Creates the arena and allocates all of its pages, which may take seconds.
    pub fn new(len: usize) -> io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = rustix::fs::memfd_create("tensortier-arena", flags)?;
        rustix::fs::ftruncate(&fd, len as u64)?;
        // A client that could shrink the file would crash the node.
        rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Mapping::new(fd.as_fd(), true)?;
        let mut arena = Self { fd, mapping, huge_pages: false };
        arena.huge_pages = arena.allocate_huge_pages();
        rustix::fs::fallocate(&arena.fd, rustix::fs::FallocateFlags::empty(), 0, len as u64)?;
        arena.mapping.populate(0..len)?;
        Ok(arena)
    }

    /// Asks for huge pages, and returns whether every range got one. `MADV_COLLAPSE` works even where
    /// huge pages for shared memory are off, as they usually are, but it needs one small page in each
    /// range.
    fn allocate_huge_pages(&self) -> bool {
        let count = self.mapping.len / huge_page_bytes();
        let collapse = |offset: usize| {
            let start = self.mapping.start.wrapping_byte_add(offset);
            rustix::io::pwrite(&self.fd, &[0], offset as u64).is_ok()
                // SAFETY: the range is within the mapping, and collapsing keeps its content.
                && unsafe { libc::madvise(start, huge_page_bytes(), MADV_COLLAPSE) } == 0
        };
        count > 0 && (0..count).all(|index| collapse(index * huge_page_bytes()))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Registers the arena with CUDA, so that every device copies it by DMA. Only the first call
    /// tries, which may take seconds.
    pub fn pin(&self, device: Device) -> Result<(), cuda::Error> {
        self.mapping.pin(device)
    }

    /// Whether this process has the mapping. A forked child does not.
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        self.mapping.process.is_current()
    }

    /// The whole arena as a `Memory` that cannot be claimed, and so gives no access to the bytes.
    pub(crate) fn memory(self: &Arc<Self>) -> Memory {
        let Mapping { start, len, .. } = self.mapping;
        // SAFETY: the mapping is writable and lives as long as the arena. No claim is ever granted.
        unsafe { Memory::from_raw(start.cast(), len, true, self.clone()) }.unclaimable()
    }

    pub fn has_huge_pages(&self) -> bool {
        self.huge_pages
    }
}

/// A shared mapping of a whole arena. A forked child does not inherit it.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: *mut c_void,
    len: usize,
    writable: bool,
    /// The start of a larger reserved range, within which the mapping is aligned to a huge page.
    reserved: *mut c_void,
    process: Process,
    pinning: OnceLock<Result<Pinning, cuda::Error>>,
}

// SAFETY: the mapping belongs to no thread, and its bytes are reached through spans.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(fd: BorrowedFd<'_>, writable: bool) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the arena is not sealed against shrinking"));
        }
        let len = rustix::fs::fstat(fd)?.st_size as usize;
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let process = Process::current();
        let reserved_len = len + huge_page_bytes();
        // SAFETY: the kernel picks the reserved range, and the fixed mapping lies inside it.
        fork::excluding_forks(|| unsafe {
            let any_address = std::ptr::null_mut();
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            let reserved =
                mm::mmap_anonymous(any_address, reserved_len, ProtFlags::empty(), flags)?;
            let start = reserved.map_addr(|address| address.next_multiple_of(huge_page_bytes()));
            let mapping =
                Self { start, len, writable, reserved, process, pinning: OnceLock::new() };
            mm::mmap(start, len, access, MapFlags::SHARED | MapFlags::FIXED, fd, 0)?;
            mm::madvise(reserved, reserved_len, Advice::LinuxDontFork)?;
            mm::madvise(start, len, Advice::LinuxDontDump)?;
            Ok(mapping)
        })
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// Fills in page tables, so that first accesses do not fault. Before Linux 5.14 it does nothing.
    pub fn populate(&self, range: Range<usize>) -> io::Result<()> {
        self.locate(range.start as u64, range.len() as u64).ok_or(Errno::FAULT)?;
        let start = self.start.wrapping_byte_add(range.start);
        // SAFETY: the range is within the mapping, and populating changes no byte.
        match unsafe { mm::madvise(start, range.len(), Advice::LinuxPopulateRead) } {
            Ok(()) | Err(Errno::INVAL) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Registers the whole mapping with CUDA, so that every device copies it by DMA. Only the
    /// first call tries, which may take seconds.
    pub fn pin(&self, device: Device) -> Result<(), cuda::Error> {
        let pin = || {
            if !self.writable || !self.process.is_current() {
                return Err(cuda::Error::new("the mapping is not writable"));
            }
            // SAFETY: `drop` ends the pinning before the mapping.
            unsafe { Pinning::new(device, self.start, self.len) }
        };
        self.pinning.get_or_init(pin).as_ref().map(drop).map_err(Clone::clone)
    }

    /// The address of a range. `None` if the range is outside the arena, or in a forked child.
    #[inline]
    pub fn locate(&self, offset: u64, len: u64) -> Option<u64> {
        let inside = offset.checked_add(len)? <= self.len as u64 && self.process.is_current();
        inside.then(|| self.start.expose_provenance() as u64 + offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.pinning.take();
        // In a forked child the range is free, and may hold something else by now.
        if self.process.is_current() {
            // SAFETY: `new` reserved this range, and no span outlives `self`.
            let _ = unsafe { mm::munmap(self.reserved, self.len + huge_page_bytes()) };
        }
    }
}
