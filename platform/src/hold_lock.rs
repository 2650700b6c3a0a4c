//! Tells a node's next process which pages of the arena a client may still touch.
//!
//! Each hold on pages has an id, which stands for one byte of the arena's file. The client has a shared
//! lock on the bytes of all its ids. The lock belongs to a descriptor, so the kernel drops it when the
//! client dies, and it means the same in every container.

use crate::Arena;
use crate::fork::PrivateFd;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// A client's lock. A forked child does not inherit it, and dropping it ends every hold.
#[derive(Debug)]
pub struct HoldLock(PrivateFd);

impl HoldLock {
    /// Takes over the descriptor that the node has got from [`lock`].
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        PrivateFd::open(|| Ok(fd)).map(Self)
    }

    pub fn release(&self, id: u64) -> io::Result<()> {
        control(self.0.as_fd(), libc::F_OFD_SETLK, libc::F_UNLCK, id..id + 1).map(drop)
    }
}

/// Opens a descriptor that has locked the ids, for the node to pass on.
pub fn lock(arena: &Arena, ids: Range<u64>) -> io::Result<OwnedFd> {
    // A duplicate would share its locks with the node's own descriptor.
    let file = File::open(format!("/proc/self/fd/{}", arena.fd().as_raw_fd()))?;
    control(file.as_fd(), libc::F_OFD_SETLK, libc::F_RDLCK, ids)?;
    Ok(file.into())
}

/// The ids of one client's lock that covers any of `ids`, if there is such a lock.
pub fn find(arena: BorrowedFd<'_>, ids: Range<u64>) -> io::Result<Option<Range<u64>>> {
    let found = control(arena, libc::F_OFD_GETLK, libc::F_WRLCK, ids)?;
    let start = found.l_start as u64;
    // The length 0 stands for all further bytes.
    let end = if found.l_len == 0 { u64::MAX } else { start + found.l_len as u64 };
    Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(start..end))
}

fn control(
    fd: BorrowedFd<'_>,
    command: i32,
    kind: i32,
    ids: Range<u64>,
) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: ids.start as i64,
        l_len: (ids.end - ids.start) as i64,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, and do not keep it.
    match unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}
