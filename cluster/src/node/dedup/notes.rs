//! Keeping a [`DedupTable`] in the notes of a store whose DRAM outlives its process.
//!
//! Each client has one topic. New results are added to it as further notes, so that a write costs in
//! proportion to its own keys. The notes are replaced by one when most of their results are outdated.

use super::{Changes, DedupTable};
use std::collections::BTreeMap;
use tensortier_common::wire;
use tensortier_storage::{NoteKind, Store, Topic};

/// Its note exists only if the others are complete.
const GAPS: Topic = Topic(NoteKind::Gaps, 0);

impl DedupTable {
    /// The table that the store's notes have, if they have one.
    pub(in crate::node) fn load(store: &Store) -> Option<Self> {
        let gaps = wire::decode_large(&store.notes(NoteKind::Gaps).pop()?.1).ok()?;
        let mut table = Self { gaps, ..Self::default() };
        for (id, bytes) in store.notes(NoteKind::ReplicatedWrites) {
            let clients = BTreeMap::from([(id, wire::decode_large(&bytes).ok()?)]);
            table.merge(Self { clients, ..Self::default() }, &[]);
        }
        Some(table)
    }

    /// Replaces the store's notes with this table, and has [`DedupTable::save`] keep them current.
    pub(in crate::node) fn start_saving(&mut self, store: &mut Store) {
        if store.dram_id().is_some() {
            let earlier = store.notes(NoteKind::ReplicatedWrites).into_iter().map(|(id, _)| id);
            let replaced = earlier.chain(self.clients.keys().copied()).collect();
            self.unsaved.0 = Some(Changes { replaced, has_new_gaps: true, ..Changes::default() });
            self.save(store);
        }
    }

    /// Brings the store's notes up to date.
    pub(in crate::node) fn save(&mut self, store: &mut Store) {
        let Some(changes) = &mut self.unsaved.0 else { return };
        for (id, added) in changes.added.drain(..) {
            store.add_note(Topic(NoteKind::ReplicatedWrites, id), &wire::to_bytes(&added));
        }
        while let Some(id) = changes.replaced.pop_first() {
            let topic = Topic(NoteKind::ReplicatedWrites, id);
            if let Some(client) = self.clients.get(&id) {
                store.set_note(topic, || wire::to_bytes(client));
                changes.saved.insert(id, client.entry.results.len() + 1);
            } else {
                store.remove_notes(topic);
                changes.saved.remove(&id);
            }
        }
        if std::mem::take(&mut changes.has_new_gaps) {
            store.set_note(GAPS, || wire::to_bytes(&self.gaps));
        }
    }
}
