//! The metrics that have a namespace as a label.
//!
//! Only the namespaces that [`super::Lookups`] has labelled, and those with limits, appear by name, so
//! the number of series is bounded. All others are summed under the empty label.

use super::scrape::Scrape;
use crate::text::printable;
use std::collections::BTreeMap;
use tensortier_common::cache::{HitEstimate, MissCause, NamespaceLimits};
use tensortier_common::{CacheCounts, NamespaceReport, Tier};

/// The node's namespaces, at the time of one scrape.
#[derive(Default)]
pub struct Namespaces {
    /// The result of [`super::Lookups::by_label`].
    pub counts: BTreeMap<String, CacheCounts>,
    pub reports: Vec<NamespaceReport>,
}

/// A label has no character that could end its line for some reader, or control a terminal.
fn label_of(name: &str) -> String {
    printable(name.as_bytes())
}

impl Namespaces {
    pub(super) fn report(&self, scrape: &Scrape) {
        self.report_counts(scrape);
        self.report_sizes(scrape);
        self.report_estimates(scrape);
    }

    fn report_counts(&self, scrape: &Scrape) {
        let labelled: Vec<_> = self.counts.iter().map(|(name, it)| (label_of(name), it)).collect();
        let mut asked = Vec::new();
        let mut usable = Vec::new();
        let mut missed = Vec::new();
        let mut gets = Vec::new();
        let value = |count: Option<&u64>| count.copied().unwrap_or(0) as f64;
        for (label, CacheCounts { lookups, gets_found, gets_missed, .. }) in &labelled {
            let label = label.as_str();
            asked.push(([label], lookups.asked as f64));
            for (source, by_tier) in [("local", &lookups.local), ("remote", &lookups.remote)] {
                usable.extend(
                    Tier::ALL.map(|it| ([label, source, it.name()], value(by_tier.get(&it)))),
                );
            }
            missed.extend(
                MissCause::ALL.map(|it| ([label, it.name()], value(lookups.misses.get(&it)))),
            );
            gets.push(([label, "found"], *gets_found as f64));
            gets.push(([label, "missed"], *gets_missed as f64));
        }
        scrape.add_samples(
            "cache_asked_blocks_total",
            "Blocks that clients have looked up at this node.",
            ["namespace"],
            asked,
        );
        scrape.add_samples(
            "cache_usable_blocks_total",
            "Blocks that came before the first miss of their lookup.",
            ["namespace", "source", "tier"],
            usable,
        );
        scrape.add_samples(
            "cache_missed_blocks_total",
            "Blocks from the first miss of their lookup on, by the cause of that miss.",
            ["namespace", "cause"],
            missed,
        );
        scrape.add_samples(
            "cache_plain_gets_total",
            "Keys of gets from a cache that has had no lookup at this node.",
            ["namespace", "result"],
            gets,
        );
    }

    fn report_sizes(&self, scrape: &Scrape) {
        let mut sizes = BTreeMap::from([(String::new(), 0)]);
        let mut limited = Vec::new();
        for NamespaceReport { name, bytes, limits, .. } in &self.reports {
            let has_limits = *limits != NamespaceLimits::default();
            let is_named = has_limits || self.counts.contains_key(name);
            *sizes.entry(if is_named { label_of(name) } else { String::new() }).or_default() +=
                bytes;
            limited.extend(has_limits.then(|| (label_of(name), limits)));
        }
        let sizes = sizes.iter().map(|(label, &bytes)| ([label.as_str()], bytes as f64));
        scrape.add_samples(
            "namespace_bytes",
            "What this node holds of a namespace.",
            ["namespace"],
            sizes,
        );
        let add_limit = |name, help, read: fn(&NamespaceLimits) -> Option<u64>| {
            let samples =
                limited.iter().filter_map(|(label, it)| Some(([label.as_str()], read(it)? as f64)));
            scrape.add_samples(name, help, ["namespace"], samples);
        };
        add_limit("namespace_quota_bytes", "A namespace's quota in the whole cluster.", |it| {
            it.quota_bytes
        });
        add_limit("namespace_reserve_bytes", "A namespace's reserve in the whole cluster.", |it| {
            it.reserve_bytes
        });
    }

    fn report_estimates(&self, scrape: &Scrape) {
        let mut estimates = BTreeMap::from([(String::new(), HitEstimate::default())]);
        for NamespaceReport { name, estimate, .. } in &self.reports {
            let Some(estimate) = estimate else { continue };
            let label = if self.counts.contains_key(name) { label_of(name) } else { String::new() };
            *estimates.entry(label).or_default() += estimate;
        }
        scrape.add_samples(
            "cache_estimate_blocks",
            "The recent blocks from which hit ratios are estimated.",
            ["namespace"],
            estimates.iter().map(|(label, it)| ([label.as_str()], it.blocks as f64)),
        );
        let usable = estimates.iter().flat_map(|(label, it)| {
            let by_memory = [("0.5", it.at_half), ("2", it.at_twice), ("4", it.at_four_times)];
            by_memory.map(|(memory, blocks)| ([label.as_str(), memory], blocks as f64))
        });
        scrape.add_samples(
            "cache_estimate_usable_blocks",
            "Those of them that would have been usable with so many times the memory.",
            ["namespace", "memory"],
            usable,
        );
    }
}
