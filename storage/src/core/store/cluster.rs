//! What a store does for the cluster that its node is in: it takes on the cluster's namespaces, and
//! lists its retained keys so that copies can be compared.

use super::state::{Store, position};
use crate::core::index::EntryId;
use crate::core::namespaces::ClusterNamespaces;
use crate::core::records::StoredNamespace;
use std::ops::RangeInclusive;
use tensortier_common::NamespaceKind;
use tensortier_common::cluster::first_generation;

/// This bounds how long a scan holds the store's lock.
const ENTRIES_PER_SCAN: u64 = 2048;

/// A retained key and the description of its value.
#[derive(Debug, Clone, Copy)]
pub struct RetainedKey<'a> {
    pub namespace: &'a str,
    pub generation: u64,
    pub key: &'a [u8],
    pub version: u64,
    pub checksum: u32,
    pub size: u64,
}

impl Store {
    /// Makes the namespaces those of the cluster, and drops the values of every other generation. A
    /// cache that the cluster does not list yet may stay, if it is in its first generation.
    pub fn follow(&mut self, listed: &ClusterNamespaces, salt: u64) {
        for StoredNamespace { name, kind, uid } in self.namespaces.stored() {
            let unlisted = || (NamespaceKind::Cache, first_generation(salt, &name));
            if listed.get(&name).copied().unwrap_or_else(unlisted) != (kind, uid) {
                self.namespaces.delete(&name);
            }
        }
        for (name, &(kind, uid)) in listed {
            if self.namespaces.kind_of(name).is_none() {
                self.namespaces.add(&StoredNamespace { name: name.clone(), kind, uid });
            }
        }
        self.namespaces.salt = Some(salt);
    }

    fn retained_key(&self, id: EntryId) -> Option<RetainedKey<'_>> {
        let entry = self.index.get(id).filter(|entry| self.is_live_retained(entry))?;
        Some(RetainedKey {
            namespace: self.namespaces.name(entry.generation),
            generation: self.namespaces.uid(entry.generation),
            key: entry.key(),
            version: self.index.version(id),
            checksum: entry.checksum,
            size: self.size(id),
        })
    }

    pub fn has_retained(&self) -> bool {
        self.index.iter().any(|(_, entry)| self.is_live_retained(entry))
    }

    /// Visits some retained keys, and returns the cursor for the next store call. The first cursor is 0. A
    /// key that exists throughout a scan is visited once.
    pub fn scan_retained(&self, cursor: u64, visit: impl FnMut(RetainedKey<'_>)) -> Option<u64> {
        let limit = u64::from(self.index.id_limit());
        let end = limit.min(cursor + ENTRIES_PER_SCAN);
        (cursor..end).filter_map(|id| self.retained_key(id as EntryId)).for_each(visit);
        (end < limit).then_some(end)
    }

    /// Starts to keep the retained keys in the order that [`Store::scan_positions`] needs.
    pub fn order_by_position(&mut self) {
        let retained = self.index.iter().filter(|&(id, _)| !self.is_cache_entry(id));
        let positions = retained.map(|(id, entry)| (position(&self.namespaces, entry), id));
        self.retained.by_position = Some(positions.collect());
    }

    /// The first position from `start` on that has a key.
    pub fn next_position(&self, start: u64) -> Option<u64> {
        let by_position = self.retained.by_position.as_ref()?;
        by_position.range((start, 0)..).next().map(|&(position, _)| position)
    }

    /// Visits the first retained keys whose position is in `range`. If some are left, it returns the
    /// position of the next. The keys of one position are never split between two calls.
    pub fn scan_positions(
        &self,
        range: RangeInclusive<u64>,
        mut visit: impl FnMut(RetainedKey<'_>),
    ) -> Option<u64> {
        let by_position = self.retained.by_position.as_ref().expect("order_by_position was called");
        let entries = by_position.range((*range.start(), 0)..=(*range.end(), EntryId::MAX));
        let mut previous = None;
        for (seen, &(position, id)) in (0..).zip(entries) {
            if previous.replace(position) != Some(position) && seen >= ENTRIES_PER_SCAN {
                return Some(position);
            }
            self.retained_key(id).into_iter().for_each(&mut visit);
        }
        None
    }
}
