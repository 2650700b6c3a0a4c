//! Which value leases are alive. A lease's values are removed when it ends.
//!
//! Leases have a clock of their own, which moves only when it is told to. So the time for which a
//! node was stopped, or out of its cluster, is not counted against their holders.

use foldhash::{HashMap, HashSet};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::LeaseId;
use tokio::sync::Notify;

/// A put may arrive after its lease has ended, and its value must then be removed too.
const REMEMBERED_ENDS: usize = 65_536;

#[derive(Debug, Default)]
pub struct Leases {
    clock: Duration,
    deadlines: HashMap<LeaseId, Duration>,
    by_deadline: BTreeSet<(Duration, LeaseId)>,
    /// Leases that have ended and may still have values.
    pub ending: BTreeSet<LeaseId>,
    ended: HashSet<LeaseId>,
    ended_in_order: VecDeque<LeaseId>,
    /// Wakes the task that moves the clock, which sleeps while there is no lease.
    pub first_attached: Arc<Notify>,
}

impl Leases {
    pub fn is_empty(&self) -> bool {
        self.deadlines.is_empty() && self.ending.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.deadlines.len() as u64
    }

    /// Whether the lease's values are sure to be removed in time.
    pub fn is_tracked(&self, lease: LeaseId) -> bool {
        self.deadlines.contains_key(&lease) || self.ending.contains(&lease)
    }

    /// Notes that a value has been put with the lease. The first one starts the lease's ttl.
    pub fn attach(&mut self, lease: LeaseId) {
        if self.is_empty() {
            self.first_attached.notify_one();
        }
        if self.ended.contains(&lease) {
            self.ending.insert(lease);
        } else if !self.deadlines.contains_key(&lease) {
            self.schedule(lease);
        }
    }

    /// Returns false if the lease has ended. A lease that has had no value here takes no memory.
    pub fn renew(&mut self, lease: LeaseId) -> bool {
        if self.unschedule(lease) {
            self.schedule(lease);
        }
        !self.ended.contains(&lease)
    }

    pub fn end(&mut self, lease: LeaseId) {
        self.unschedule(lease);
        self.ending.insert(lease);
        if self.ended.insert(lease) {
            self.ended_in_order.push_back(lease);
        }
        if self.ended_in_order.len() > REMEMBERED_ENDS {
            self.ended.remove(&self.ended_in_order.pop_front().expect("it is not empty"));
        }
    }

    pub fn advance(&mut self, elapsed: Duration) {
        self.clock += elapsed;
    }

    pub fn any_overdue(&self) -> Option<LeaseId> {
        let &(deadline, lease) = self.by_deadline.first()?;
        (deadline < self.clock).then_some(lease)
    }

    fn schedule(&mut self, lease: LeaseId) {
        let deadline = self.clock + lease.ttl();
        self.deadlines.insert(lease, deadline);
        self.by_deadline.insert((deadline, lease));
    }

    /// Returns whether the lease had a deadline.
    fn unschedule(&mut self, lease: LeaseId) -> bool {
        let deadline = self.deadlines.remove(&lease);
        deadline.is_some_and(|deadline| self.by_deadline.remove(&(deadline, lease)))
    }
}
