//! Which value leases are alive. A lease's values are removed when it ends.
//!
//! Leases have a clock of their own, which moves only when it is told to. So the time for which a
//! node was stopped, or out of its cluster, is not counted against their holders.
//!
//! A bound lease does not end when it runs out. It becomes *unrenewed*, and only a review ends it.

use foldhash::{HashMap, HashSet};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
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
    /// The bound leases that have no deadline, each with its ticket.
    unrenewed: BTreeMap<LeaseId, u64>,
    last_ticket: u64,
    /// Wakes the task that reviews those.
    pub review_wanted: Arc<Notify>,
}

impl Leases {
    /// Whether the clock has nothing to count for.
    pub fn is_empty(&self) -> bool {
        self.deadlines.is_empty() && self.ending.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.deadlines.len() as u64
    }

    /// Whether the lease's values are sure to be removed in time.
    pub fn is_tracked(&self, lease: LeaseId) -> bool {
        self.deadlines.contains_key(&lease)
            || self.ending.contains(&lease)
            || self.unrenewed.contains_key(&lease)
    }

    /// Notes that a value has been put with the lease. The first one starts the lease's ttl.
    pub fn attach(&mut self, lease: LeaseId) {
        if self.is_empty() {
            self.first_attached.notify_one();
        }
        // A bound lease may have ended here while its writer reached only other nodes. They then send
        // its values again, so it gets a new review.
        if self.ended.contains(&lease) && !lease.is_bound() {
            self.ending.insert(lease);
        } else if !self.deadlines.contains_key(&lease) && !self.unrenewed.contains_key(&lease) {
            self.schedule(lease);
        }
    }

    /// Returns false if the lease has ended. A lease that has had no value here takes no memory.
    pub fn renew(&mut self, lease: LeaseId) -> bool {
        if self.unschedule(lease) {
            self.schedule(lease);
        } else if self.unrenewed.remove(&lease).is_some() {
            self.attach(lease);
        }
        !self.ended.contains(&lease)
    }

    /// Ends a lease that has run out, or asks for a review if it is bound.
    pub fn run_out(&mut self, lease: LeaseId) {
        if lease.is_bound() {
            self.doubt(lease);
            self.review_wanted.notify_one();
        } else {
            self.end(lease);
        }
    }

    /// Makes a bound lease unrenewed, and returns its new ticket.
    pub fn doubt(&mut self, lease: LeaseId) -> u64 {
        self.unschedule(lease);
        self.last_ticket += 1;
        self.unrenewed.insert(lease, self.last_ticket);
        self.last_ticket
    }

    pub fn unrenewed(&self) -> impl Iterator<Item = (LeaseId, u64)> {
        self.unrenewed.iter().map(|(&lease, &ticket)| (lease, ticket))
    }

    pub fn ticket(&self, lease: LeaseId) -> Option<u64> {
        self.unrenewed.get(&lease).copied()
    }

    /// Forgets an unrenewed lease that has no value here.
    pub fn forget(&mut self, lease: LeaseId) {
        self.unrenewed.remove(&lease);
    }

    pub fn end(&mut self, lease: LeaseId) {
        self.unschedule(lease);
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

    /// Returns whether the lease had a deadline.
    fn unschedule(&mut self, lease: LeaseId) -> bool {
        let deadline = self.deadlines.remove(&lease);
        deadline.is_some_and(|deadline| self.by_deadline.remove(&(deadline, lease)))
    }
}
