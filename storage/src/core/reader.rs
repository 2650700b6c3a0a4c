//! Gets and existence checks that do not take the store's lock.
//!
//! A reader changes nothing. It answers what the index alone can tell: a miss, or a value in DRAM. It
//! stops at the first key that needs more, and its caller goes on under the lock. What the gets mean
//! for eviction and for the counters is returned as [`Accesses`], for the store to record later.

use super::eviction::Run;
use super::index::{Entry, EntryId, Found, GenerationId, IndexReader};
use super::namespaces::{Names, Namespace, NamespaceError};
use super::value::{Lookup, Value, matches};
use crate::time::Timestamp;
use std::collections::VecDeque;
use tensortier_common::Status;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::GetItem;
use tensortier_platform::single_writer::Reader;

/// The gets that a [`StoreReader`] has answered in one batch.
#[derive(Debug, Default)]
pub struct Accesses {
    pub(super) generation: GenerationId,
    pub(super) now: Timestamp,
    /// The entries that were hit, in the order of the batch.
    pub(super) hits: Vec<EntryId>,
    pub(super) hit_bytes: u64,
    pub(super) misses: u64,
    /// The run that the hits continue.
    pub(super) run: Run,
}

impl Accesses {
    /// Makes the hits the next keys of `run`.
    pub fn continue_run(&mut self, run: &mut Run) {
        self.run = run.clone();
        run.skip(self.hits.len());
    }

    /// About what they take of the heap while they wait to be recorded.
    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.hits.capacity() * size_of::<EntryId>()
    }
}

#[derive(Debug)]
pub struct StoreReader {
    pub(super) names: Reader<Names>,
    pub(super) index: IndexReader,
}

/// The key's live entry. The outer `None` means that only the store can tell.
#[inline]
fn resolve(found: Found<'_>, now: Timestamp) -> Option<Option<(EntryId, &Entry)>> {
    match found {
        Found::Absent => Some(None),
        Found::Entry(_, entry) if entry.expiry.has_passed(now) => Some(None),
        // Only the store knows whether a lease has ended.
        Found::Entry(_, entry) if entry.expiry.lease().is_some() => None,
        Found::Entry(id, entry) => Some(Some((id, entry))),
        Found::Unknown => None,
    }
}

impl StoreReader {
    /// Adds the lookups of leading items to `lookups`.
    ///
    /// An item that `check` fails gets that status. `may_hold` is asked with the size of each value
    /// that is found, and ends the batch by declining. The flag that is returned says whether the batch
    /// has ended at an item that needs the store's lock.
    pub fn get(
        &self,
        namespace: Namespace<'_>,
        items: &[GetItem<'_>],
        now: Timestamp,
        check: impl Fn(&GetItem<'_>) -> Result<(), Status>,
        mut may_hold: impl FnMut(u64) -> bool,
        lookups: &mut VecDeque<Lookup>,
    ) -> Result<(Accesses, bool), NamespaceError> {
        let names = self.names.read();
        let Some(generation) = names.find(namespace)? else {
            return Ok((Accesses::default(), true));
        };
        let hits = Vec::with_capacity(items.len());
        let mut accesses = Accesses { generation, now, hits, ..Accesses::default() };
        let mut declined = false;
        let mut answer = |item: &GetItem<'_>, found: Found<'_>| {
            if let Err(status) = check(item) {
                return Some(Err(status));
            }
            let Some((id, entry)) = resolve(found, now)? else {
                accesses.misses += 1;
                return Some(Err(Status::NotFound));
            };
            // Two kinds of get need the store. A client that reads GPU memory would rather have a copy
            // there, of which only the store knows. And the first get of a value that was `fetched` from
            // a remote tier counts as a hit of that tier, and must clear the flag.
            let is_plain = item.placement != Placement::Ipc && !entry.fetched;
            // The `?` ends the lookups at such a get, and at a value that is not in DRAM. The caller
            // goes on from this item under the store's lock.
            let block = entry.block.as_ref().filter(|_| is_plain)?;
            let size = block.size();
            let layout = entry.layout();
            if !matches(item, size, &layout) {
                return Some(Err(Status::Mismatch));
            }
            if !may_hold(size) {
                declined = true;
                return None;
            }
            accesses.hits.push(id);
            accesses.hit_bytes += size;
            Some(Ok(Value { block: block.clone(), layout, checksum: entry.checksum }))
        };
        let mut unanswered = items.iter();
        let answered = self.index.visit(generation, items.iter().map(|item| item.key), |found| {
            let item = unanswered.next().expect("each key is an item's");
            answer(item, found).map(|value| lookups.push_back(Lookup::Ready(value))).is_some()
        });
        Ok((accesses, answered < items.len() && !declined))
    }

    /// Says for leading keys whether they exist. The others need the store's lock.
    pub fn contains(
        &self,
        namespace: Namespace<'_>,
        keys: &[&[u8]],
        now: Timestamp,
    ) -> Result<Vec<bool>, NamespaceError> {
        let names = self.names.read();
        let Some(generation) = names.find(namespace)? else { return Ok(vec![false; keys.len()]) };
        let mut answers = Vec::with_capacity(keys.len());
        self.index.visit(generation, keys.iter().copied(), |found| {
            resolve(found, now).map(|entry| answers.push(entry.is_some())).is_some()
        });
        Ok(answers)
    }
}
