//! What a client knows of its value leases. `calls/lease.rs` renews and ends them.

use crate::error::Error;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tensortier_common::{LeaseId, limits};
use tokio::time::Instant;

/// One client's value leases. Those that have ended stay until the next one is added.
#[derive(Default)]
pub struct LeaseTable(Mutex<HashMap<LeaseId, Arc<LeaseState>>>);

impl LeaseTable {
    /// Fails if the client has too many leases that are alive.
    pub fn add(&self, id: LeaseId) -> Result<Arc<LeaseState>, Error> {
        let mut leases = self.0.lock();
        leases.retain(|_, state| state.is_alive());
        let count = leases.len() + 1;
        limits::check_range("a client's number of leases", count, 1, limits::MAX_LEASES)?;
        let state = LeaseState { id, ended: false.into(), confirmed: Instant::now().into() };
        let state = Arc::new(state);
        leases.insert(id, state.clone());
        Ok(state)
    }

    pub fn get(&self, id: LeaseId) -> Option<Arc<LeaseState>> {
        self.0.lock().get(&id).cloned()
    }
}

/// Shared by the table, the user's `Lease` and the task that renews it. An end is final.
pub struct LeaseState {
    pub id: LeaseId,
    ended: AtomicBool,
    /// When the last renewal began that reached every node which is up.
    confirmed: Mutex<Instant>,
}

impl LeaseState {
    pub fn is_alive(&self) -> bool {
        !self.ended.load(Ordering::Relaxed)
    }

    pub fn end(&self) {
        self.ended.store(true, Ordering::Relaxed);
    }

    pub fn confirm(&self, renewal_start: Instant) {
        *self.confirmed.lock() = renewal_start;
    }

    pub fn unconfirmed_for(&self) -> Duration {
        self.confirmed.lock().elapsed()
    }
}
