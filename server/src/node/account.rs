//! This node's record of one namespace that has limits in the cluster.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tensortier_cluster::node::{Holding, NamespaceUsage, REPORT_INTERVAL, Share, Terms};
use tensortier_common::cache::NamespaceLimits;
use tokio::time::Instant;

/// A node counts as idle once no client has used the namespace there for this long.
const IDLE_AFTER: Duration = Duration::from_secs(30);
/// By this long after a write, each of its replicas has reported it.
const SETTLE_TIME: Duration = REPORT_INTERVAL.saturating_mul(3);

pub struct Account {
    pub terms: Terms,
    /// `None` until the coordinator has answered a report that was made under these terms.
    share: Option<Share>,
    is_reported: bool,
    /// Whether a client has used the namespace since the latest report.
    is_used: AtomicBool,
    last_use: Option<Instant>,
    /// The running total of the retained bytes that this node has admitted as a primary.
    admitted_bytes: u64,
    /// The part of that whose writes are in progress.
    writing_bytes: u64,
    /// The parts whose writes have ended lately, each with the time at which it has settled.
    settling: VecDeque<(Instant, u64)>,
    /// What the puts that wait for credit need together.
    pub wanted_bytes: u64,
}

impl Account {
    pub fn new(terms: Terms) -> Self {
        Self {
            terms,
            share: None,
            is_reported: false,
            is_used: AtomicBool::new(false),
            last_use: None,
            admitted_bytes: 0,
            writing_bytes: 0,
            settling: VecDeque::new(),
            wanted_bytes: 0,
        }
    }

    pub fn set_terms(&mut self, terms: Terms) {
        if terms != self.terms {
            self.terms = terms;
            self.share = None;
            self.is_reported = false;
        }
    }

    pub fn set_share(&mut self, share: Share) {
        self.share = self.is_reported.then_some(share);
    }

    /// The quota and the reserve for this node's store. Without a share, they are the whole limits.
    pub fn store_limits(&self) -> NamespaceLimits {
        self.share.map_or(self.terms.limits, |share| share.limits)
    }

    pub fn note_use(&self) {
        if !self.is_used.load(Ordering::Relaxed) {
            self.is_used.store(true, Ordering::Relaxed);
        }
    }

    /// What is left of a retained namespace's quota in the cluster, if that is known.
    pub fn room_bytes(&self) -> Option<u64> {
        self.share.map(|share| share.room_bytes)
    }

    /// Starts to write `bytes` more of a retained namespace, if this node has the credit for them.
    pub fn begin_write(&mut self, bytes: u64) -> bool {
        let admit_up_to = self.share.map_or(0, |share| share.admit_up_to);
        let has_credit = bytes <= admit_up_to.saturating_sub(self.admitted_bytes);
        if has_credit {
            self.admitted_bytes += bytes;
            self.writing_bytes += bytes;
        }
        has_credit
    }

    /// Ends a write, whether or not it has succeeded. Once it has settled, the reports show which.
    pub fn end_write(&mut self, bytes: u64, now: Instant) {
        // The account may be a new one, if the limits were lifted and set again during the write.
        self.writing_bytes = self.writing_bytes.saturating_sub(bytes);
        let settled = now + SETTLE_TIME;
        match self.settling.back_mut() {
            Some((latest, total)) if *latest >= settled => *total += bytes,
            // The later time lets the next writes share this entry, which bounds the queue.
            _ => self.settling.push_back((settled + REPORT_INTERVAL / 4, bytes)),
        }
    }

    /// The report of a node that holds `bytes` of the namespace.
    pub fn usage(&mut self, bytes: u64, now: Instant) -> NamespaceUsage {
        self.is_reported = true;
        if std::mem::take(self.is_used.get_mut()) {
            self.last_use = Some(now);
        }
        self.settling.retain(|&(settled, _)| now < settled);
        let settling_bytes: u64 = self.settling.iter().map(|&(_, bytes)| bytes).sum();
        let is_active = self.last_use.is_some_and(|last| now < last + IDLE_AFTER);
        NamespaceUsage {
            holding: Holding { bytes, is_active },
            admitted_bytes: self.admitted_bytes,
            admit_up_to: self.share.map_or(0, |share| share.admit_up_to),
            unsettled_bytes: self.writing_bytes + settling_bytes,
            wanted_bytes: self.wanted_bytes.min(self.room_bytes().unwrap_or(0)),
        }
    }
}
