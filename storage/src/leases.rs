//! Which leases are alive. Their clock moves only when it is told to, so that the time for which a
//! node was stopped or out of its cluster is not held against their holders.

use foldhash::{HashMap, HashSet};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::LeaseId;
use tokio::sync::Notify;

const REMEMBERED_ENDS: usize = 65_536;

#[derive(Debug, Default)]
pub struct Leases {
    clock: Duration,
    deadlines: HashMap<LeaseId, Duration>,
    by_deadline: BTreeSet<(Duration, LeaseId)>,
    /// Those that have ended, and may still have values.
    pub ending: BTreeSet<LeaseId>,
    ended: HashSet<LeaseId>,
    ended_in_order: VecDeque<LeaseId>,
    /// Tells whoever moves the clock that there is work.
    pub appeared: Arc<Notify>,
}

impl Leases {
    pub fn is_idle(&self) -> bool {
        self.deadlines.is_empty() && self.ending.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.deadlines.len() as u64
    }

    /// Notes a value of the lease. The first one starts its ttl.
    pub fn attach(&mut self, lease: LeaseId) {
        if self.is_idle() {
            self.appeared.notify_one();
        }
        if self.ended.contains(&lease) {
            self.ending.insert(lease);
        } else if !self.deadlines.contains_key(&lease) {
            self.schedule(lease);
        }
    }

    /// Returns false if the lease has ended. One that has had no value here takes no memory.
    pub fn renew(&mut self, lease: LeaseId) -> bool {
        if self.forget(lease) {
            self.schedule(lease);
        }
        !self.ended.contains(&lease)
    }

    pub fn end(&mut self, lease: LeaseId) {
        self.forget(lease);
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

    fn forget(&mut self, lease: LeaseId) -> bool {
        let deadline = self.deadlines.remove(&lease);
        deadline.is_some_and(|deadline| self.by_deadline.remove(&(deadline, lease)))
    }
}
