//! Values that last as long as a lease.

use super::Store;
use crate::Timestamp;
use crate::index::EntryId;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::{LeaseId, Status};
use tokio::sync::Notify;

impl Store {
    /// `NotFound` if the lease has ended.
    pub fn renew_lease(&mut self, lease: LeaseId) -> Status {
        if self.leases.renew(lease) { Status::Ok } else { Status::NotFound }
    }

    /// Its values go in the next turns, and so do those that are put with it later.
    pub fn end_lease(&mut self, lease: LeaseId) {
        self.leases.end(lease);
    }

    /// Counts `elapsed` against every lease. Returns whether there is any.
    pub fn age_leases(&mut self, elapsed: Duration) -> bool {
        self.leases.advance(elapsed);
        !self.leases.is_idle()
    }

    /// Is notified when a store without leases gets one.
    pub fn first_lease(&self) -> Arc<Notify> {
        self.leases.appeared.clone()
    }

    /// One step of clean-up. Returns false if there is none to take.
    pub(super) fn end_one_leased(&mut self) -> bool {
        if let Some(&lease) = self.leases.ending.first() {
            let expiry = Timestamp::of_lease(lease);
            match self.expiries.range((expiry, 0)..=(expiry, EntryId::MAX)).next() {
                Some(&(_, id)) => {
                    self.discard(id);
                    self.counters.expirations += 1;
                }
                None => drop(self.leases.ending.pop_first()),
            }
            return true;
        }
        self.leases.any_overdue().map(|lease| self.leases.end(lease)).is_some()
    }
}
