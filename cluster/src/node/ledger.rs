//! The coordinator's record of the nodes' usage reports, from which it answers each report with that
//! node's shares. It is soft state, which any node rebuilds from one round of reports.

use super::sharing::{Holding, RetainedHolding, cache_quotas, cache_reserve, retained_credits};
use crate::map::{Map, Member};
use bincode::{Decode, Encode};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::NamespaceKind;
use tensortier_common::cache::NamespaceLimits;
use tensortier_common::cluster::NodeNumber;
use tokio::time::Instant;

/// How often each node reports its usage, while any namespace has limits.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// The others share the limits without a node that has not reported for this long.
const REPORT_LIFETIME: Duration = Duration::from_secs(2);
/// Shares are computed for all nodes at once, and reused for this long for each node, so that the
/// coordinator's work grows only linearly with their number.
const REUSE_PER_NODE: Duration = Duration::from_micros(200);

/// All that the map says about a namespace with limits. Shares hold only while it stays the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    pub limits: NamespaceLimits,
    /// The kind and the generation, once the map has the namespace.
    listed: Option<(NamespaceKind, u64)>,
}

impl Terms {
    pub fn all_in(map: &Map) -> BTreeMap<String, Self> {
        let terms = |(name, &limits): (&String, _)| {
            (name.clone(), Self { limits, listed: map.namespaces.get(name).copied() })
        };
        map.limits.iter().map(terms).collect()
    }

    pub fn is_retained(&self) -> bool {
        matches!(self.listed, Some((NamespaceKind::Retained, _)))
    }
}

/// What a node reports about one namespace.
#[derive(Debug, Clone, Copy, Default, Encode, Decode)]
pub struct NamespaceUsage {
    pub holding: Holding,
    /// The running total of the retained bytes that the node has admitted as a primary.
    pub admitted_bytes: u64,
    /// The [`Share::admit_up_to`] in force at the node.
    pub admit_up_to: u64,
    /// As in [`RetainedHolding`].
    pub unsettled_bytes: u64,
    pub wanted_bytes: u64,
}

#[derive(Debug, Clone, Encode, Decode)]
pub struct UsageReport {
    /// The epoch of the map whose limits the report follows.
    pub epoch: u64,
    /// The number of slots of which the node has an in-sync copy.
    pub slots: u64,
    pub namespaces: BTreeMap<String, NamespaceUsage>,
}

/// One node's part of a namespace's limits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub struct Share {
    /// What the node's store enforces. For a retained namespace that is the whole quota, since a node
    /// has each value at most once.
    pub limits: NamespaceLimits,
    /// What is left of a retained namespace's quota, in the whole cluster.
    pub room_bytes: u64,
    /// How far [`NamespaceUsage::admitted_bytes`] may rise. Unlike an amount of credit, this stays
    /// true while the node admits puts during the exchange.
    pub admit_up_to: u64,
}

pub type Shares = BTreeMap<String, Share>;

struct Entry {
    report: UsageReport,
    received: Instant,
    /// The latest shares that were computed for the node.
    shares: Shares,
}

#[derive(Default)]
pub(super) struct Ledger {
    terms: BTreeMap<String, Terms>,
    /// The epoch of the latest map seen, and that of the first one with these terms.
    epoch: u64,
    terms_epoch: u64,
    entries: BTreeMap<NodeNumber, Entry>,
    /// When the first of an unbroken run of reports arrived.
    started: Option<Instant>,
    /// When the latest report arrived.
    heard: Option<Instant>,
    /// When the shares were last computed.
    computed: Option<Instant>,
}

impl Ledger {
    /// Records a report, and returns the node's shares. There are none until each reachable node that
    /// is not `silent` has reported, or has had the time to.
    pub fn exchange(
        &mut self,
        map: &Map,
        silent: &BTreeSet<NodeNumber>,
        (from, report): (NodeNumber, UsageReport),
        now: Instant,
    ) -> Option<Shares> {
        self.follow(map, now);
        if report.epoch < self.terms_epoch || report.epoch > map.epoch || !map.is_up(from) {
            return None;
        }
        self.heard = Some(now);
        let started = *self.started.get_or_insert(now);
        // What was computed for an earlier process of the node is of no use to this one.
        let is_same_run = |old: &Entry| map.nodes[&from].since <= old.report.epoch;
        let old = self.entries.remove(&from).filter(is_same_run);
        let shares = old.map(|old| old.shares).unwrap_or_default();
        self.entries.insert(from, Entry { report, received: now, shares });

        let is_awaited = |(node, member): (&NodeNumber, &Arc<Member>)| {
            member.is_reachable() && !silent.contains(node) && !self.entries.contains_key(node)
        };
        if self.computed.is_none()
            && now < started + REPORT_LIFETIME
            && map.nodes.iter().any(is_awaited)
        {
            return None;
        }
        let reuse = REUSE_PER_NODE * self.entries.len() as u32;
        if self.computed.is_none_or(|computed| now >= computed + reuse) {
            self.entries.retain(|&node, it| map.is_up(node) && now < it.received + REPORT_LIFETIME);
            self.compute(map.slots.len() as u64);
            self.computed = Some(now);
        }
        let Entry { report, shares, .. } = self.entries.get_mut(&from)?;
        // Until its next report, the node may be spending either its old credit or the new one.
        for (name, usage) in &mut report.namespaces {
            let granted = shares.get(name).map_or(0, |share| share.admit_up_to);
            usage.admit_up_to = usage.admit_up_to.max(granted);
        }
        Some(shares.clone())
    }

    /// Starts again if the terms have changed, or if the nodes have been reporting elsewhere.
    fn follow(&mut self, map: &Map, now: Instant) {
        if map.epoch > self.epoch {
            self.epoch = map.epoch;
            let terms = Terms::all_in(map);
            if terms != self.terms {
                *self = Self { terms, epoch: map.epoch, terms_epoch: map.epoch, ..Self::default() };
            }
        }
        if self.heard.is_some_and(|heard| now >= heard + REPORT_LIFETIME) {
            self.entries.clear();
            self.started = None;
            self.computed = None;
        }
    }

    fn compute(&mut self, all_slots: u64) {
        for (name, terms) in &self.terms {
            let usage =
                |entry: &Entry| entry.report.namespaces.get(name).copied().unwrap_or_default();
            let mut shares =
                vec![Share { limits: terms.limits, ..Share::default() }; self.entries.len()];
            if !terms.is_retained() {
                let holdings: Vec<_> = self.entries.values().map(|it| usage(it).holding).collect();
                share_cache(terms.limits, &holdings, &mut shares);
            } else if let Some(quota) = terms.limits.quota_bytes {
                let holding = |entry: &Entry| {
                    let usage = usage(entry);
                    RetainedHolding {
                        bytes: usage.holding.bytes,
                        slots: entry.report.slots,
                        unsettled_bytes: usage.unsettled_bytes,
                        credit_bytes: usage.admit_up_to.saturating_sub(usage.admitted_bytes),
                        wanted_bytes: usage.wanted_bytes,
                    }
                };
                let holdings: Vec<_> = self.entries.values().map(holding).collect();
                let divided = retained_credits(quota, all_slots, &holdings);
                for ((share, entry), credit) in
                    shares.iter_mut().zip(self.entries.values()).zip(divided.credits)
                {
                    share.room_bytes = divided.room_bytes;
                    share.admit_up_to = usage(entry).admitted_bytes.saturating_add(credit);
                }
            }
            for (entry, share) in self.entries.values_mut().zip(shares) {
                entry.shares.insert(name.clone(), share);
            }
        }
    }
}

fn share_cache(limits: NamespaceLimits, holdings: &[Holding], shares: &mut [Share]) {
    let reserve_bytes = limits.reserve_bytes.map(|reserve| cache_reserve(reserve, holdings));
    let quotas = limits.quota_bytes.map(|quota| cache_quotas(quota, holdings));
    for (at, share) in shares.iter_mut().enumerate() {
        let quota_bytes = quotas.as_ref().map(|quotas| quotas[at]);
        share.limits = NamespaceLimits { quota_bytes, reserve_bytes };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A map of three nodes, in which the cache "a" has a quota of 90 bytes.
    fn map() -> Map {
        let mut map = Map::new(1, "test".into(), 1, 2);
        map.epoch = 1;
        map.nodes
            .extend((0..3).map(|node| (node, Member { up: true, ..Member::default() }.into())));
        map.limits
            .insert("a".into(), NamespaceLimits { quota_bytes: Some(90), reserve_bytes: None });
        map
    }

    /// Reports that a node holds 90 bytes, and returns its quota.
    fn report(
        ledger: &mut Ledger,
        map: &Map,
        (node, epoch): (NodeNumber, u64),
        now: Instant,
    ) -> Option<u64> {
        let holding = Holding { bytes: 90, is_active: true };
        let namespaces =
            [("a".into(), NamespaceUsage { holding, ..NamespaceUsage::default() })].into();
        let report = UsageReport { epoch, slots: 0, namespaces };
        ledger.exchange(map, &BTreeSet::new(), (node, report), now)?["a"].limits.quota_bytes
    }

    #[test]
    fn a_node_that_stops_reporting_is_waited_for_briefly_and_then_left_out() {
        let map = &map();
        let ledger = &mut Ledger::default();
        let start = Instant::now();
        assert_eq!(
            [0, 1, 2].map(|node| report(ledger, map, (node, 1), start)),
            [None, None, Some(30)]
        );
        assert_eq!(report(ledger, map, (1, 1), start + REPORT_LIFETIME / 2), Some(30));
        assert_eq!(report(ledger, map, (0, 1), start + REPORT_LIFETIME), Some(45));

        let restart = start + 10 * REPORT_LIFETIME;
        assert_eq!(report(ledger, map, (0, 1), restart), None);
        assert_eq!(report(ledger, map, (1, 1), restart + REPORT_LIFETIME / 2), None);
        assert_eq!(report(ledger, map, (0, 1), restart + REPORT_LIFETIME), Some(45));
    }

    #[test]
    fn reports_from_before_a_change_of_the_limits_do_not_count() {
        let mut map = map();
        let ledger = &mut Ledger::default();
        let now = Instant::now();
        assert_eq!([0, 1, 2].map(|node| report(ledger, &map, (node, 1), now))[2], Some(30));
        map.epoch = 2;
        map.limits.get_mut("a").unwrap().quota_bytes = Some(60);
        let reports = [(0, 2), (1, 2), (2, 1), (2, 2)];
        assert_eq!(reports.map(|it| report(ledger, &map, it, now)), [None, None, None, Some(20)]);
    }
}
