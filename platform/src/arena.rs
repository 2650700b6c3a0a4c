//! The arena is the memory of the DRAM tier: one file in memory that the node and the clients on its
//! host all map.

use crate::Memory;
use crate::cuda::{self, Device, PinnedPieces};
use crate::fork::{self, Process};
use crate::topology::{self, Topology, Zone};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use tensortier_common::chunks;
use tensortier_common::wire::Extent;

/// The kernel has this from Linux 6.1. The `libc` crate lacks it on some targets.
const MADV_COLLAPSE: i32 = 25;
/// The pages of a large arena are allocated in pieces of this size, by up to so many threads for each zone.
const PIECE_BYTES: usize = 64 << 20;
const THREADS_PER_ZONE: usize = 16;

/// The size of a transparent huge page: 2 MiB with pages of 4 KiB, and 512 MiB with pages of 64 KiB.
pub fn huge_page_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let text = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let bytes = text.ok().and_then(|text| text.trim().parse::<usize>().ok());
        bytes.filter(|bytes| bytes.is_power_of_two()).unwrap_or(2 << 20)
    });
    *BYTES
}

/// The unit in which a file's system allocates and maps it: a page, or on hugetlbfs a huge page.
pub fn block_bytes(fd: BorrowedFd<'_>) -> io::Result<usize> {
    Ok(rustix::fs::fstatfs(fd)?.f_bsize as usize)
}

/// A file in memory whose length is fixed, since a client that could shrink it would crash the node.
pub(crate) fn sealed_memory(name: &str, len: usize) -> io::Result<OwnedFd> {
    let fd = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&fd, len as u64)?;
    rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

/// Shared memory with all its pages allocated. Its bytes are reached through a
/// [`crate::pages::Pool`], or in another process through a [`crate::SharedMapping`].
#[derive(Debug)]
pub struct Arena {
    fd: OwnedFd,
    /// It covers the whole file, which may be longer than `len`.
    mapping: Mapping,
    len: usize,
    huge_pages: bool,
    zones: Vec<Zone>,
}

impl Arena {
    /// Creates an arena that ends with its last user, and allocates all of its pages, which may take
    /// seconds.
    pub fn new(len: usize) -> io::Result<Self> {
        let file_bytes = len.next_multiple_of(rustix::param::page_size());
        let arena = Self::on_file(sealed_memory("tensortier-arena", file_bytes)?, len)?;
        arena.populate()?;
        Ok(arena)
    }

    /// An arena of the first `len` bytes of a file in memory, which keep their content. A shorter file
    /// is extended. If the file has all its pages already, the time does not depend on its size.
    ///
    /// The caller must keep other nodes from the file, and must not cut it below `len`.
    pub fn on_file(fd: OwnedFd, len: usize) -> io::Result<Self> {
        let found = rustix::fs::fstat(&fd)?;
        let size = len.next_multiple_of(block_bytes(fd.as_fd())?).max(found.st_size as usize);
        if size > found.st_size as usize {
            rustix::fs::ftruncate(&fd, size as u64)?;
        }
        let mapping = Mapping::new(fd.as_fd(), true)?;
        let zones = Topology::host().zones(len, mapping.alignment);
        let huge_pages = match found.st_blocks as usize * 512 >= size {
            true => mapping.use_huge_pages(0..size.min(huge_page_bytes())),
            false => mapping.allocate(fd.as_fd(), 0, &zones)?,
        };
        Ok(Self { fd, mapping, len, huge_pages, zones })
    }

    /// The parts on each NUMA node. There is none if the arena is not divided.
    pub fn zones(&self) -> &[Zone] {
        &self.zones
    }

    /// Fills in page tables, so that first accesses do not fault.
    pub fn populate(&self) -> io::Result<()> {
        // Each step holds a lock of the whole process.
        let step = NonZeroUsize::new(32 << 20).expect("it is not zero");
        chunks(self.len, step).try_for_each(|range| self.mapping.populate(range))
    }

    /// Frees the part of the file that lies beyond the arena. No process may touch that afterwards.
    pub fn free_excess(&self) -> io::Result<()> {
        let size = self.len.next_multiple_of(block_bytes(self.fd())?);
        Ok(rustix::fs::ftruncate(&self.fd, size as u64)?)
    }

    /// Copies bytes from beyond the arena's length into the arena. Panics if they are not there.
    ///
    /// # Safety
    /// Nothing else may use the bytes at `to` meanwhile.
    pub(crate) unsafe fn copy_from_excess(&self, from: Extent, to: u64) {
        let len = self.len as u64;
        assert!(from.offset >= len && to.checked_add(from.len).is_some_and(|end| end <= len));
        let locate = |offset| self.mapping.locate(offset, from.len).expect("within the file");
        let source = std::ptr::with_exposed_provenance::<u8>(locate(from.offset) as usize);
        let target = std::ptr::with_exposed_provenance_mut(locate(to) as usize);
        // SAFETY: both ranges are mapped, and they lie on either side of the arena's length.
        unsafe { std::ptr::copy_nonoverlapping(source, target, from.len as usize) };
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Pins more of the arena for CUDA, and returns whether some is left.
    pub fn pin_more(&self, device: Device) -> Result<bool, cuda::Error> {
        self.mapping.pin_more(device)
    }

    /// Whether this process has the mapping. A forked child does not.
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        self.mapping.is_current()
    }

    /// The whole arena as a `Memory` that cannot be claimed, and so gives no access to the bytes.
    pub(crate) fn memory(self: &Arc<Self>) -> Memory {
        let start = self.mapping.start;
        // SAFETY: the mapping is writable and lives as long as the arena. No claim is ever granted.
        unsafe { Memory::from_raw(start.cast(), self.len, true, self.clone()) }.unclaimable()
    }

    pub fn has_huge_pages(&self) -> bool {
        self.huge_pages
    }
}

/// A shared mapping of a file in memory. A forked child does not inherit it.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: *mut c_void,
    len: usize,
    writable: bool,
    /// The start of a larger reserved range, within which the mapping is aligned to a huge page.
    reserved: *mut c_void,
    alignment: usize,
    is_on_hugetlbfs: bool,
    process: Process,
    pinned: Mutex<PinnedPieces>,
}

// SAFETY: the mapping belongs to no thread, and its bytes are reached through spans.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(fd: BorrowedFd<'_>, writable: bool) -> io::Result<Self> {
        Self::of_range(fd, 0..rustix::fs::fstat(fd)?.st_size as usize, writable)
    }

    pub fn of_range(fd: BorrowedFd<'_>, range: Range<usize>, writable: bool) -> io::Result<Self> {
        let len = range.len();
        let block_bytes = block_bytes(fd)?;
        let alignment = block_bytes.max(huge_page_bytes());
        let is_on_hugetlbfs = block_bytes > rustix::param::page_size();
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let process = Process::current();
        let reserved_len = len + alignment;
        // SAFETY: the kernel picks the reserved range, and the fixed mapping lies inside it.
        fork::excluding_forks(|| unsafe {
            let any_address = std::ptr::null_mut();
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            let reserved =
                mm::mmap_anonymous(any_address, reserved_len, ProtFlags::empty(), flags)?;
            let start = reserved.map_addr(|address| address.next_multiple_of(alignment));
            let mapping = Self {
                start,
                len,
                writable,
                reserved,
                alignment,
                is_on_hugetlbfs,
                process,
                pinned: Mutex::default(),
            };
            mm::mmap(
                start,
                len,
                access,
                MapFlags::SHARED | MapFlags::FIXED,
                fd,
                range.start as u64,
            )?;
            mm::madvise(reserved, reserved_len, Advice::LinuxDontFork)?;
            mm::madvise(start, len, Advice::LinuxDontDump)?;
            Ok(mapping)
        })
    }

    /// Whether this process has the mapping. A forked child does not.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.process.is_current()
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// Allocates the pages of a mapping that begins at `offset` in its file, so that no access can fail
    /// for lack of memory. Returns whether they are all huge pages.
    pub fn allocate(&self, fd: BorrowedFd<'_>, offset: usize, zones: &[Zone]) -> io::Result<bool> {
        let has_huge_pages = match self.len > PIECE_BYTES {
            true => self.touch_in_parallel(zones),
            false => self.use_huge_pages(0..self.len),
        };
        let flags = rustix::fs::FallocateFlags::empty();
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(fd, flags, offset as u64, self.len as u64)
        })?;
        Ok(has_huge_pages)
    }

    /// Allocates what pages it can, each zone's by threads on its NUMA node. Returns whether they are all
    /// huge pages.
    fn touch_in_parallel(&self, zones: &[Zone]) -> bool {
        let nodes = &Topology::host().numa_nodes;
        let cpus_of =
            |zone: &Zone| nodes.iter().find(|it| it.id == zone.numa_node).map(|it| &it.cpus);
        let mut parts: Vec<_> =
            zones.iter().map(|zone| (zone.bytes.clone(), cpus_of(zone))).collect();
        if parts.is_empty() {
            parts.push((0..self.len, None));
        }
        let piece_bytes = PIECE_BYTES.max(self.alignment);
        let starts =
            |(bytes, _): &(Range<usize>, _)| Mutex::new(bytes.clone().step_by(piece_bytes));
        let starts: Vec<_> = parts.iter().map(starts).collect();
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let all_are_huge = AtomicBool::new(true);
        std::thread::scope(|scope| {
            for ((bytes, cpus), starts) in parts.iter().zip(&starts) {
                let all_are_huge = &all_are_huge;
                let touch = move || {
                    cpus.inspect(|cpus| topology::run_on(cpus));
                    for start in std::iter::from_fn(|| starts.lock().next()) {
                        let piece = start..bytes.end.min(start + piece_bytes);
                        let is_huge =
                            piece.len() < huge_page_bytes() || self.use_huge_pages(piece.clone());
                        all_are_huge.fetch_and(is_huge, Ordering::Relaxed);
                        let _ = self.populate(piece);
                    }
                };
                for _ in 0..cpus.map_or(cores, Vec::len).min(THREADS_PER_ZONE) {
                    // If no thread starts, `allocate` still gets the pages.
                    let _ = std::thread::Builder::new().spawn_scoped(scope, touch);
                }
            }
        });
        all_are_huge.into_inner()
    }

    /// Asks for huge pages under these bytes, which begin at one, and returns whether every range has one.
    /// `MADV_COLLAPSE` works even where huge pages for shared memory are off, as they usually are, but it
    /// needs one small page in each range.
    fn use_huge_pages(&self, bytes: Range<usize>) -> bool {
        let count = bytes.len() / huge_page_bytes();
        let collapse = |offset: usize| {
            let start = self.start.wrapping_byte_add(offset);
            self.populate(offset..offset + 1).is_ok()
                // SAFETY: the range is within the mapping, and collapsing keeps its content.
                && unsafe { libc::madvise(start, huge_page_bytes(), MADV_COLLAPSE) } == 0
        };
        self.is_on_hugetlbfs
            || (count > 0
                && (0..count).all(|index| collapse(bytes.start + index * huge_page_bytes())))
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

    /// See [`PinnedPieces::pin_more`].
    pub fn pin_more(&self, device: Device) -> Result<bool, cuda::Error> {
        if !self.writable || !self.process.is_current() {
            return Err(cuda::Error::new("the mapping is not writable"));
        }
        // SAFETY: the range never changes, and `drop` ends the pinning before the mapping.
        unsafe { self.pinned.lock().pin_more(device, self.start, self.len) }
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
        drop(std::mem::take(self.pinned.get_mut()));
        // In a forked child the range is free, and may hold something else by now.
        if self.process.is_current() {
            // SAFETY: `new` reserved this range, and no span outlives `self`.
            let _ = unsafe { mm::munmap(self.reserved, self.len + self.alignment) };
        }
    }
}
