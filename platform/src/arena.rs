//! The DRAM tier's memory: one memfd, mapped by the node and by its local clients.

use crate::cuda::{self, Device, Pinning};
use crate::fork::{self, Process};
use crate::{Span, SpanMut};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{LazyLock, OnceLock};

/// From Linux 6.1; `libc` lacks it on some targets.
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

/// A memfd of fixed size, with all its pages allocated.
#[derive(Debug)]
pub struct Arena {
    fd: OwnedFd,
    mapping: Mapping,
    huge_pages: bool,
}

impl Arena {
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

    /// Collapsing works even where huge pages for shared memory are off, as they usually are.
    /// It needs one small page in each range. Returns whether every range got a huge page.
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

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    pub fn has_huge_pages(&self) -> bool {
        self.huge_pages
    }
}

/// A shared mapping of a whole arena. A forked child does not inherit it.
#[derive(Debug)]
pub struct Mapping {
    start: *mut c_void,
    len: usize,
    writable: bool,
    /// The address range around the mapping, which lets it start on a huge page.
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
            let nowhere = std::ptr::null_mut();
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            let reserved = mm::mmap_anonymous(nowhere, reserved_len, ProtFlags::empty(), flags)?;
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
        let span = self.span(range.start as u64, range.len() as u64).ok_or(Errno::FAULT)?;
        let start = span.as_ptr().cast_mut().cast();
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
            let whole = self.span_mut(0, self.len as u64);
            let whole = whole.ok_or_else(|| cuda::Error::new("the mapping is not writable"))?;
            // SAFETY: `drop` ends the pinning before the mapping.
            unsafe { Pinning::new(device, whole.into()) }
        };
        self.pinning.get_or_init(pin).as_ref().map(drop).map_err(Clone::clone)
    }

    fn locate(&self, offset: u64, len: u64) -> Option<*mut u8> {
        let inside = offset.checked_add(len)? <= self.len as u64 && self.process.is_current();
        inside.then(|| self.start.cast::<u8>().wrapping_add(offset as usize))
    }

    /// `None` if the range is outside the arena, or in a forked child.
    pub fn span(&self, offset: u64, len: u64) -> Option<Span<'_>> {
        // SAFETY: the range is mapped for as long as `self` lives.
        self.locate(offset, len).map(|start| unsafe { Span::from_raw(start, len as usize) })
    }

    /// `None` as for [`Mapping::span`], or if the mapping is read-only.
    pub fn span_mut(&self, offset: u64, len: u64) -> Option<SpanMut<'_>> {
        let start = self.locate(offset, len).filter(|_| self.writable)?;
        // SAFETY: the range is mapped writable for as long as `self` lives.
        Some(unsafe { SpanMut::from_raw(start, len as usize) })
    }

    /// The bytes of a value that the node has lent, and so keeps unchanged.
    pub fn lent_bytes(&self, offset: u64, len: u64) -> Option<&[u8]> {
        let start = self.locate(offset, len).filter(|_| !self.writable)?;
        // SAFETY: the range is mapped for as long as `self` lives, and nothing writes through it.
        Some(unsafe { std::slice::from_raw_parts(start, len as usize) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.pinning.take();
        // In a forked child the range is free, and may hold something else by now.
        if self.process.is_current() {
            // SAFETY: the range is ours, and no span outlives `self`.
            let _ = unsafe { mm::munmap(self.reserved, self.len + huge_page_bytes()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_share_bytes_and_check_bounds() {
        let len = 2 * huge_page_bytes() as u64 + 4096;
        let arena = Arena::new(len as usize).unwrap();
        let reader = Mapping::new(arena.fd(), false).unwrap();
        crate::copy::copy(b"end"[..].into(), arena.mapping().span_mut(len - 3, 3).unwrap());
        assert_eq!(reader.lent_bytes(len - 3, 3).unwrap(), b"end");
        assert!(reader.span(len - 3, 4).is_none() && reader.span(u64::MAX, 2).is_none());
        assert!(reader.span_mut(0, 1).is_none());
        assert!(rustix::fs::ftruncate(arena.fd(), 0).is_err());
    }
}
