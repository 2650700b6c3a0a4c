//! Detects that another process has exited, through a pidfd that it has passed.
//!
//! A pidfd turns readable only when every thread has exited and the kernel has released the
//! process's files. Unlike a pid, it means the same in every pid namespace, and is never reused.

use crate::fork::PerProcess;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// This process's pidfd. Opening it fails before Linux 5.3, and where a seccomp profile forbids it.
pub fn own_pidfd() -> io::Result<BorrowedFd<'static>> {
    static OWN: PerProcess<rustix::io::Result<OwnedFd>> =
        PerProcess::new(|| pidfd_open(getpid(), PidfdFlags::empty()));
    OWN.get().as_ref().map(AsFd::as_fd).map_err(|&error| error.into())
}

/// A watch on another process. It belongs to the runtime that created it.
#[derive(Debug)]
pub struct ExitWatch(AsyncFd<OwnedFd>);

impl ExitWatch {
    pub fn new(pidfd: OwnedFd) -> io::Result<Self> {
        // SAFETY: the descriptor is owned, so it stays open for as long as it is registered.
        Ok(Self(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?))
    }

    /// Resolves once the process has exited, and fails only if the runtime shuts down. The future may
    /// be dropped at any time.
    pub async fn exited(&self) -> io::Result<()> {
        self.0.readable().await.map(drop)
    }
}
