//! What a store does for the cluster that its node is in.

use super::Store;
use crate::file::format::StoredNamespace;
use crate::index::{Entry, EntryId};
use crate::namespaces::Namespaces;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use tensortier_common::NamespaceKind;
use tensortier_common::cluster::{first_generation, key_hash, key_position};

const ENTRIES_PER_SCAN: u64 = 2048;

/// Each namespace's kind and generation.
pub type Listed = BTreeMap<String, (NamespaceKind, u64)>;

/// A retained key and its value's description.
#[derive(Debug, Clone, Copy)]
pub struct RetainedKey<'a> {
    pub namespace: &'a str,
    pub generation: u64,
    pub key: &'a [u8],
    pub version: u64,
    pub checksum: u32,
    pub size: u64,
}

pub(super) fn position(namespaces: &Namespaces, entry: &Entry) -> u64 {
    key_position(key_hash(namespaces.name(entry.generation), entry.key()))
}

impl Store {
    /// Makes the namespaces those of the cluster. A cache that is not among them may stay, in its
    /// first generation.
    pub fn follow(&mut self, listed: &Listed, salt: u64) {
        for StoredNamespace { name, kind, uid } in self.namespaces.describe() {
            if listed
                .get(&name)
                .copied()
                .unwrap_or((NamespaceKind::Cache, first_generation(salt, &name)))
                != (kind, uid)
            {
                self.namespaces.delete(&name);
            }
        }
        for (name, &(kind, uid)) in listed {
            if self.namespaces.kind_of(name).is_none() {
                self.namespaces.restore(&StoredNamespace { name: name.clone(), kind, uid });
            }
        }
        self.namespaces.salt = Some(salt);
    }

    pub(super) fn is_live_retained(&self, entry: &Entry) -> bool {
        self.namespaces.kind(entry.generation) == NamespaceKind::Retained
            && !self.namespaces.is_cleared(entry.generation)
            && entry.expiry > self.now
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
        (0..self.index.id_limit()).any(|id| self.retained_key(id).is_some())
    }

    /// Visits some retained keys, and returns the next cursor. Begin with 0. A key that exists
    /// throughout is visited once.
    pub fn scan_retained(&self, cursor: u64, visit: impl FnMut(RetainedKey<'_>)) -> Option<u64> {
        let limit = u64::from(self.index.id_limit());
        let end = limit.min(cursor + ENTRIES_PER_SCAN);
        (cursor..end).filter_map(|id| self.retained_key(id as EntryId)).for_each(visit);
        (end < limit).then_some(end)
    }

    /// Starts to keep the retained keys in the order that [`Store::scan_positions`] needs.
    pub fn order_by_position(&mut self) {
        let place = |id| {
            let entry = self.index.get(id).filter(|_| !self.is_cached(id))?;
            Some((position(&self.namespaces, entry), id))
        };
        self.by_position = Some((0..self.index.id_limit()).filter_map(place).collect());
    }

    /// The first position from `start` on that has a key.
    pub fn next_position(&self, start: u64) -> Option<u64> {
        self.by_position.as_ref()?.range((start, 0)..).next().map(|&(position, _)| position)
    }

    /// Visits the first retained keys whose position is in `range`. If that leaves some, it returns
    /// the position of the next.
    pub fn scan_positions(
        &self,
        range: RangeInclusive<u64>,
        mut visit: impl FnMut(RetainedKey<'_>),
    ) -> Option<u64> {
        let ordered = self.by_position.as_ref().expect("order_by_position has been called");
        let entries = ordered.range((*range.start(), 0)..=(*range.end(), EntryId::MAX));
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
