//! Counts, for each cache, the blocks that clients look up at this node and what became of them.

use foldhash::HashMap;
use parking_lot::RwLock;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use tensortier_common::cache::{LookupCounts, MissCause};
use tensortier_common::limits::MAX_NAMESPACES;
use tensortier_common::{CacheCounts, Tier};

/// How many namespaces have series of their own in the metrics.
pub const MAX_LABELLED: usize = 64;

/// The counts of each namespace that exists.
///
/// The first [`MAX_LABELLED`] namespaces also have series of their own in the metrics, and keep them
/// until they are dropped. All others, and namespaces that do not exist, add to one shared set of
/// series. What a series has counted stays in it, so no series ever decreases.
///
/// Any method may take the store's lock, so the caller must not hold that.
pub struct Lookups {
    exists: Box<dyn Fn(&str) -> bool + Send + Sync>,
    table: RwLock<Table>,
    unlabelled: Tally,
}

#[derive(Default)]
struct Table {
    namespaces: HashMap<Box<str>, Entry>,
    labelled: usize,
}

#[derive(Default)]
struct Entry {
    total: Tally,
    /// What has been counted since the namespace got series of its own.
    labelled: Option<Box<Tally>>,
}

impl Lookups {
    /// `exists` says whether the node has a namespace of this name.
    pub fn new(exists: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { exists: Box::new(exists), table: RwLock::default(), unlabelled: Tally::default() }
    }

    /// Counts one `match_prefix` or `batch_pin`, with its outcome in the whole cluster.
    pub fn record(&self, namespace: &str, counts: &LookupCounts) {
        self.add(namespace, |_| true, |tally| tally.add_lookups(counts));
    }

    /// Counts the keys of a get from a cache. They stop counting with the namespace's first lookup,
    /// because an engine gets only the blocks that a lookup has found.
    pub fn record_gets(&self, namespace: &str, found: u64, missed: u64) {
        let has_no_lookups = |total: &Tally| total.asked.load(Ordering::Relaxed) == 0;
        self.add(namespace, has_no_lookups, |tally| {
            increase(&tally.gets_found, found);
            increase(&tally.gets_missed, missed);
        });
    }

    /// Gives the namespace series of its own, if any are left, although no client has read it here.
    pub fn label(&self, namespace: &str) {
        if self.table.read().labelled < MAX_LABELLED {
            self.add(namespace, |_| false, |_| {});
        }
    }

    /// Calls `add` on each tally that the namespace counts in, if `applies` accepts its total.
    fn add(&self, namespace: &str, applies: impl Fn(&Tally) -> bool, add: impl Fn(&Tally)) {
        let add_to = |entry: &Entry| {
            if applies(&entry.total) {
                add(&entry.total);
                add(entry.labelled.as_deref().unwrap_or(&self.unlabelled));
            }
        };
        let is_full = {
            let table = self.table.read();
            if let Some(entry) = table.namespaces.get(namespace)
                && (entry.labelled.is_some() || table.labelled == MAX_LABELLED)
            {
                return add_to(entry);
            }
            table.namespaces.len() >= MAX_NAMESPACES
        };
        if !(self.exists)(namespace) {
            return add(&self.unlabelled);
        }
        if is_full {
            self.forget_dropped();
        }
        let table = &mut *self.table.write();
        let entry = table.namespaces.entry(namespace.into()).or_default();
        if entry.labelled.is_none() && table.labelled < MAX_LABELLED {
            entry.labelled = Some(Box::default());
            table.labelled += 1;
        }
        add_to(entry);
    }

    /// Forgets the counts of a namespace that has been dropped.
    pub fn forget(&self, namespace: &str) {
        let mut table = self.table.write();
        if let Some(entry) = table.namespaces.remove(namespace) {
            table.labelled -= usize::from(entry.labelled.is_some());
        }
    }

    /// Forgets the counts of every namespace that no longer exists.
    pub fn forget_dropped(&self) {
        let names: Vec<_> = self.table.read().namespaces.keys().cloned().collect();
        for name in names.iter().filter(|name| !(self.exists)(name)) {
            self.forget(name);
        }
    }

    /// What has been counted for the namespace since it was created, or since the node started.
    pub fn of(&self, namespace: &str) -> CacheCounts {
        let table = self.table.read();
        table.namespaces.get(namespace).map(|entry| entry.total.read()).unwrap_or_default()
    }

    /// The counts for the metrics, by label. The shared series have the empty label, which is no
    /// namespace's name.
    pub fn by_label(&self) -> BTreeMap<String, CacheCounts> {
        self.forget_dropped();
        let mut counts = BTreeMap::from([(String::new(), self.unlabelled.read())]);
        for (name, entry) in &self.table.read().namespaces {
            counts.extend(entry.labelled.as_ref().map(|tally| (name.to_string(), tally.read())));
        }
        counts
    }
}

/// A [`CacheCounts`] that threads add to without a lock.
#[derive(Default)]
struct Tally {
    asked: AtomicU64,
    local: [AtomicU64; Tier::ALL.len()],
    remote: [AtomicU64; Tier::ALL.len()],
    misses: [AtomicU64; MissCause::ALL.len()],
    gets_found: AtomicU64,
    gets_missed: AtomicU64,
}

impl Tally {
    fn add_lookups(&self, counts: &LookupCounts) {
        increase(&self.asked, counts.asked);
        increase_each(&self.local, &Tier::ALL, &counts.local);
        increase_each(&self.remote, &Tier::ALL, &counts.remote);
        increase_each(&self.misses, &MissCause::ALL, &counts.misses);
    }

    fn read(&self) -> CacheCounts {
        let mut counts = CacheCounts::default();
        counts.lookups.local = read_each(&self.local, &Tier::ALL);
        counts.lookups.remote = read_each(&self.remote, &Tier::ALL);
        counts.lookups.misses = read_each(&self.misses, &MissCause::ALL);
        // `asked` is increased first and read last, so it is never less than its parts.
        counts.lookups.asked = self.asked.load(Ordering::Acquire);
        counts.gets_found = self.gets_found.load(Ordering::Acquire);
        counts.gets_missed = self.gets_missed.load(Ordering::Acquire);
        counts
    }
}

fn increase(counter: &AtomicU64, by: u64) {
    if by > 0 {
        counter.fetch_add(by, Ordering::Release);
    }
}

fn increase_each<K: Ord>(counters: &[AtomicU64], keys: &[K], by: &BTreeMap<K, u64>) {
    for (counter, key) in counters.iter().zip(keys) {
        increase(counter, by.get(key).copied().unwrap_or(0));
    }
}

/// The counters that are not zero.
fn read_each<K: Ord + Copy>(counters: &[AtomicU64], keys: &[K]) -> BTreeMap<K, u64> {
    let counts = counters.iter().map(|counter| counter.load(Ordering::Acquire));
    keys.iter().copied().zip(counts).filter(|&(_, count)| count > 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;
    use std::sync::Arc;

    type Names = Arc<RwLock<BTreeSet<String>>>;

    /// Lookups of a node whose namespaces are "0", "1" and so on.
    fn with_namespaces(count: usize) -> (Lookups, Names) {
        let names: Names = Arc::new(RwLock::new((0..count).map(|it| it.to_string()).collect()));
        let existing = names.clone();
        (Lookups::new(move |name| existing.read().contains(name)), names)
    }

    fn one_of_ten() -> LookupCounts {
        let mut counts = LookupCounts::default();
        counts.asked = 10;
        counts.local.insert(Tier::Dram, 1);
        counts.misses.insert(MissCause::NeverStored, 9);
        counts
    }

    #[test]
    fn gets_give_the_hit_ratio_only_until_the_first_lookup() {
        let (lookups, _) = with_namespaces(1);
        assert_eq!(lookups.of("0").hit_ratio(), None);
        lookups.record_gets("0", 3, 1);
        assert_eq!(lookups.of("0").hit_ratio(), Some(0.75));
        lookups.record("0", &one_of_ten());
        lookups.record_gets("0", 1, 0);
        let counts = lookups.of("0");
        assert_eq!((counts.hit_ratio(), counts.gets_found), (Some(0.1), 3));
        assert_eq!(counts.lookups, one_of_ten());
    }

    #[test]
    fn namespaces_that_do_not_exist_take_no_label() {
        let (lookups, _) = with_namespaces(1);
        for number in 0..1000 {
            lookups.record(&format!("missing {number}"), &one_of_ten());
        }
        lookups.record("0", &one_of_ten());
        let counts = lookups.by_label();
        assert_eq!(counts.keys().collect::<Vec<_>>(), ["", "0"]);
        assert_eq!(counts[""].lookups.asked, 10_000);
        assert_eq!(lookups.table.read().namespaces.len(), 1);
    }

    #[test]
    fn a_dropped_namespace_passes_its_label_on_and_no_series_decreases() {
        let (lookups, names) = with_namespaces(MAX_LABELLED + 2);
        for number in 0..MAX_LABELLED + 2 {
            lookups.record(&number.to_string(), &one_of_ten());
        }
        let waiting = MAX_LABELLED.to_string();
        assert_eq!(lookups.by_label().len(), MAX_LABELLED + 1);
        assert_eq!(lookups.by_label()[""].lookups.asked, 20);

        names.write().retain(|name| name != "0" && *name != (MAX_LABELLED + 1).to_string());
        assert!(!lookups.by_label().contains_key("0"));
        assert_eq!(lookups.of("0"), CacheCounts::default());
        lookups.record(&waiting, &one_of_ten());
        let counts = lookups.by_label();
        assert_eq!((counts[""].lookups.asked, counts[&waiting].lookups.asked), (20, 10));
        assert_eq!(lookups.of(&waiting).lookups.asked, 20);
    }
}
