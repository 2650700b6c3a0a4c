//! What a store does for the cluster that its node is in.

use super::Store;
use crate::file::format::StoredNamespace;
use crate::index::EntryId;
use std::collections::BTreeMap;
use tensortier_common::NamespaceKind;
use tensortier_common::cluster::first_generation;

const ENTRIES_PER_SCAN: u64 = 2048;

/// Each namespace's kind and generation.
pub type Listed = BTreeMap<String, (NamespaceKind, u64)>;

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

    pub fn has_retained(&self) -> bool {
        (0..self.index.id_limit()).any(|id| self.index.get(id).is_some() && !self.is_cached(id))
    }

    /// Visits some retained keys, each with its namespace, generation and size. Returns the next
    /// cursor. A key that exists throughout is visited once.
    pub fn scan_retained(
        &self,
        cursor: u64,
        mut visit: impl FnMut(&str, u64, &[u8], u64),
    ) -> Option<u64> {
        let limit = u64::from(self.index.id_limit());
        let end = limit.min(cursor + ENTRIES_PER_SCAN);
        for id in (cursor..end).map(|id| id as EntryId) {
            if let Some(entry) = self.index.get(id).filter(|entry| {
                !self.is_cached(id) && !self.namespaces.is_cleared(entry.generation)
            }) {
                visit(
                    self.namespaces.name(entry.generation),
                    self.namespaces.uid(entry.generation),
                    entry.key(),
                    self.size(id),
                );
            }
        }
        (end < limit).then_some(end)
    }
}
