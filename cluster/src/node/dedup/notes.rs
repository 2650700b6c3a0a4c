//! Keeping a [`DedupTable`] in the notes of a store whose DRAM outlives its process.
//!
//! Each client has one topic. New results are added to it as further notes, so that a write costs in
//! proportion to its own keys. The notes are replaced by one when most of their results are outdated.

use super::{Client, DedupEntry, DedupTable};
use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode};
use std::collections::{BTreeMap, BTreeSet};
use tensortier_common::{Status, wire};
use tensortier_storage::{NoteKind, Store, Topic};

/// Its note exists only if the others are complete.
const GAPS: Topic = Topic(NoteKind::Gaps, 0);

/// How a table differs from its notes. It is no part of the table's encoding.
#[derive(Debug, Clone, Default)]
pub struct Unsaved(Option<Changes>);

#[derive(Debug, Clone, Default)]
struct Changes {
    /// The clients whose notes must be replaced.
    replaced: BTreeSet<u128>,
    added: Vec<(u128, Client)>,
    /// For each client, the results in its notes, and one more for each note.
    saved: BTreeMap<u128, usize>,
    has_new_gaps: bool,
}

impl Encode for Unsaved {
    fn encode<E: bincode::enc::Encoder>(&self, _: &mut E) -> Result<(), EncodeError> {
        Ok(())
    }
}

impl<C> Decode<C> for Unsaved {
    fn decode<D: bincode::de::Decoder<Context = C>>(_: &mut D) -> Result<Self, DecodeError> {
        Ok(Self(None))
    }
}

bincode::impl_borrow_decode!(Unsaved);

impl Unsaved {
    pub(super) fn note_client(&mut self, id: u128) {
        self.0.iter_mut().for_each(|changes| _ = changes.replaced.insert(id));
    }

    pub(super) fn note_gaps(&mut self) {
        self.0.iter_mut().for_each(|changes| changes.has_new_gaps = true);
    }

    /// `client` has just got these results.
    pub(super) fn note_results(
        &mut self,
        id: u128,
        client: &Client,
        results: Vec<((u64, u32), (u64, Status))>,
    ) {
        let Some(changes) = &mut self.0 else { return };
        let saved = changes.saved.entry(id).or_default();
        *saved += results.len() + 1;
        if *saved > 2 * (client.entry.results.len() + 1) {
            changes.replaced.insert(id);
        } else {
            let latest = client.entry.latest.clone();
            let entry = DedupEntry { latest, results: results.into_iter().collect() };
            changes.added.push((id, Client { entry, remaining: client.remaining }));
        }
    }
}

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
