//! The threads of tiers that block.

use parking_lot::{Condvar, Mutex};
use std::io;
use std::time::Duration;

#[derive(Debug, thiserror::Error)]
#[error("cannot start a thread")]
pub struct SpawnError(#[source] io::Error);

/// Starts a thread that is never joined.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), SpawnError> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop).map_err(SpawnError)
}

/// Wakes one worker. A wake-up that comes while none is asleep ends the next sleep, so none is lost.
#[derive(Debug, Default)]
pub struct Wakeup {
    is_pending: Mutex<bool>,
    sleepers: Condvar,
}

impl Wakeup {
    pub fn wake(&self) {
        *self.is_pending.lock() = true;
        self.sleepers.notify_one();
    }

    /// Returns whether it was woken, during the sleep or since the previous one.
    pub fn sleep(&self, longest: Duration) -> bool {
        let mut is_pending = self.is_pending.lock();
        if !*is_pending {
            self.sleepers.wait_for(&mut is_pending, longest);
        }
        std::mem::take(&mut *is_pending)
    }
}
