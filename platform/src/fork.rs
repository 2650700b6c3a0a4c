//! Keeps a forked child from using its parent's connections and threads.
//!
//! A node frees a client's pages when the client's socket closes, so a child must not keep that socket
//! open. Handlers from `pthread_atfork` lock the registry of private descriptors during a fork, and
//! replace each of them in the child.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

/// How many forks lie between this process and the one that loaded this crate.
static FORKS: AtomicU64 = AtomicU64::new(0);
static REGISTRY: Mutex<Registry> = Mutex::new(Registry { fds: BTreeSet::new(), placeholder: None });

struct Registry {
    fds: BTreeSet<RawFd>,
    /// In a child, a duplicate of this replaces each descriptor, so that its number is not reused
    /// there.
    placeholder: Option<OwnedFd>,
}

thread_local! {
    /// Holds the registry's lock from just before a fork until just after it.
    static FORKING: RefCell<Option<MutexGuard<'static, Registry>>> = const { RefCell::new(None) };
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(registry()));
}

extern "C" fn in_parent() {
    FORKING.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Some(Registry { fds, placeholder: Some(placeholder) }) = FORKING.take().as_deref() {
        for &fd in fds {
            // SAFETY: both are open, and the owner of `fd` still finds a descriptor to close.
            unsafe { libc::dup3(placeholder.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
}

/// Identifies this process among its forks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    /// The calling process. The first call installs the fork handlers.
    pub fn current() -> Self {
        static INSTALL_HANDLERS: Once = Once::new();
        // Miri cannot fork.
        if !cfg!(miri) {
            // SAFETY: the handlers take only a lock that no holder keeps across a fork.
            INSTALL_HANDLERS.call_once(|| unsafe {
                libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
            });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// False in a child that was forked after this value was made.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// Runs `work` while no thread can fork.
pub(crate) fn excluding_forks<R>(work: impl FnOnce() -> R) -> R {
    Process::current();
    let _registry = registry();
    work()
}

/// A descriptor that a forked child does not inherit.
#[derive(Debug)]
pub(crate) struct PrivateFd(Option<OwnedFd>);

impl PrivateFd {
    /// Opens a descriptor while no thread can fork, so `open` must not block.
    pub(crate) fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        Process::current();
        let mut registry = registry();
        if registry.placeholder.is_none() {
            registry.placeholder =
                Some(rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?);
        }
        let fd = open()?;
        registry.fds.insert(fd.as_raw_fd());
        Ok(Self(Some(fd)))
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("open until dropped").as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.fds.remove(&self.as_fd().as_raw_fd());
        self.0 = None;
    }
}

/// A lazy static that each forked child initialises again, for values that own threads or locks.
pub struct PerProcess<T: 'static> {
    latest: AtomicPtr<(Process, OnceLock<T>)>,
    make: fn() -> T,
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { latest: AtomicPtr::new(std::ptr::null_mut()), make }
    }

    pub fn get(&self) -> &'static T {
        loop {
            let latest = self.latest.load(Ordering::Acquire);
            // SAFETY: the pointer is null or a leaked box, which is never freed.
            match unsafe { latest.as_ref() } {
                Some((process, cell)) if process.is_current() => {
                    return cell.get_or_init(self.make);
                }
                _ => {
                    // The loser of a race leaks one empty cell.
                    let fresh = Box::into_raw(Box::new((Process::current(), OnceLock::new())));
                    let _ = self.latest.compare_exchange(
                        latest,
                        fresh,
                        Ordering::AcqRel,
                        Ordering::Acquire,
                    );
                }
            }
        }
    }
}
