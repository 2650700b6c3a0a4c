//! Maps a file, so that a value larger than the memory can be put from it or got into it.

use crate::{Segment, SegmentMut};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

/// The first bytes of a file. Nothing can keep another process from changing the file, so the bytes are
/// handed out only as a segment, to be copied and checksummed. If one shortens the file, touching the lost
/// bytes ends this process with SIGBUS.
#[derive(Debug)]
pub struct FileMapping<const WRITABLE: bool> {
    address: u64,
    len: usize,
}

impl<const WRITABLE: bool> FileMapping<WRITABLE> {
    fn map(file: impl AsFd, len: u64) -> io::Result<Self> {
        let access = if WRITABLE { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let len = len as usize;
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0)? };
        Ok(Self { address: start as u64, len })
    }
}

impl FileMapping<false> {
    /// `len` must be above 0.
    pub fn for_reading(file: &File, len: u64) -> io::Result<Self> {
        Self::map(file, len)
    }

    pub fn segment(&self) -> Segment<'_> {
        // SAFETY: the bytes stay mapped for as long as `self` is borrowed.
        unsafe { Segment::from_raw(self.address, self.len, None) }
    }
}

impl FileMapping<true> {
    /// Gives the file this length, which must be above 0. Its blocks are reserved where the file system can do
    /// that, so that a full disk is an error here, and not a SIGBUS later.
    pub fn for_writing(file: &File, len: u64) -> io::Result<Self> {
        file.set_len(len)?;
        match fallocate(file, FallocateFlags::empty(), 0, len) {
            Ok(()) | Err(Errno::OPNOTSUPP) => Self::map(file, len),
            Err(error) => Err(error.into()),
        }
    }

    pub fn segment_mut(&mut self) -> SegmentMut<'_> {
        // SAFETY: the bytes stay mapped and writable for as long as `self` is borrowed, which is exclusively.
        unsafe { SegmentMut::from_raw(self.address, self.len, None) }
    }
}

impl<const WRITABLE: bool> Drop for FileMapping<WRITABLE> {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and every segment of it has ended with its borrow.
        let _ = unsafe { munmap(self.address as *mut _, self.len) };
    }
}
