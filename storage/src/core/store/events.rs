//! Recording in the journal what the store gains and loses, and reading that for a subscriber.
//!
//! A subscriber that cannot resume gets a *listing* of the namespace's entries, in the order of their
//! ids. Each step of it follows the journal's last record within one store call. So at every position,
//! the subscriber knows exactly the entries whose ids the listing has passed.

use super::state::Store;
use crate::core::index::{EntryId, GenerationId};
use crate::core::journal::Change;
use crate::core::namespaces::{Namespace, NamespaceError};
use crate::time::Timestamp;
use std::pin::Pin;
use tensortier_common::NamespaceKind;
use tensortier_common::cache::Loss;
use tensortier_common::events::{EventKind, Position};

/// A read looks at this many records, and as many entries, which bounds how long it holds the lock.
const SEEN_PER_READ: usize = 1024;
/// A page is full at this size. With one more event, it still fits a frame.
const PAGE_BYTES: usize = 256 << 10;

/// One page of events, which one or more calls of [`Store::read_events`] fill.
#[derive(Debug, Default)]
pub struct EventReader {
    pub events: Vec<EventKind>,
    /// Where the page ends. It is set after the first read.
    pub position: Option<Position>,
    bytes: usize,
}

impl EventReader {
    pub fn after(position: Option<Position>) -> Self {
        Self { position, ..Self::default() }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= PAGE_BYTES
    }

    /// Returns whether there is room for more.
    fn push(&mut self, event: EventKind) -> bool {
        self.bytes += event.bytes();
        self.events.push(event);
        !self.is_full()
    }
}

/// A reader has all events so far. This says when to read again.
pub struct CaughtUp {
    /// Resolves once there may be another event.
    pub change: Pin<Box<dyn Future<Output = ()> + Send>>,
    /// No entry expires before this. The store has no timers, so only a call finds that one has.
    pub next_expiry: Option<Timestamp>,
}

impl Store {
    /// The entry has just been inserted.
    #[inline]
    pub(super) fn report_gain(&mut self, id: EntryId) {
        if !self.journal.is_off() {
            self.record_change(id, Change::Gain);
        }
    }

    /// The entry is about to be discarded.
    #[inline]
    pub(super) fn report_loss(&mut self, id: EntryId, loss: Loss) {
        if !self.journal.is_off() {
            self.record_change(id, Change::Loss(loss));
        }
    }

    fn record_change(&mut self, id: EntryId, change: Change) {
        let entry = &self.index[id];
        let generation = entry.generation;
        // One record of the clear stands for all entries of a cleared generation.
        if self.namespaces.kind(generation) == NamespaceKind::Cache
            && self.namespaces.is_current(generation)
            && let Some(recording) =
                self.journal.find(self.namespaces.name(generation), self.call.now)
        {
            self.journal.note_generation(recording, Some(self.namespaces.uid(generation)));
            self.journal.record(recording, change, id, entry.key());
        }
    }

    /// Adds the next events of a cache to `reader`, which must not be full, in one store call. `None`
    /// means that there may be more already. The namespace need not exist.
    pub fn read_events(
        &mut self,
        name: &str,
        reader: &mut EventReader,
        now: Timestamp,
    ) -> Result<Option<CaughtUp>, NamespaceError> {
        let generation = self.namespaces.find(Namespace { name, kind: NamespaceKind::Cache })?;
        self.begin_call(now);
        let recording = self.journal.subscribe(name, self.call.now);
        self.journal.note_generation(recording, generation.map(|id| self.namespaces.uid(id)));

        let resumed = reader.position.filter(|&it| self.journal.can_resume(recording, it));
        let mut position = resumed.unwrap_or_else(|| {
            reader.push(EventKind::Reset);
            self.journal.position_after_reset(recording)
        });
        let has_all_records =
            self.journal.read(recording, &mut position, SEEN_PER_READ, |event| reader.push(event));
        if has_all_records && let Some(next) = position.listing {
            position.listing = self.list_entries(generation, next, reader);
        }
        reader.position = Some(position);

        let next_expiry = self.expiries.first().and_then(|(expiry, _)| expiry.time());
        let has_keys = generation.is_some_and(|id| self.namespaces.objects(id) > 0);
        let next_expiry = next_expiry.filter(|_| has_keys);
        let is_expiry_due = next_expiry.is_some_and(|time| time <= self.call.now);
        if !has_all_records || position.listing.is_some() || is_expiry_due {
            return Ok(None);
        }
        let recorded = self.journal.next_record(recording);
        let deleted = self.namespaces.deleted.raised();
        let change = Box::pin(async move {
            tokio::select! {
                () = recorded => {}
                () = deleted => {}
            }
        });
        Ok(Some(CaughtUp { change, next_expiry }))
    }

    /// Takes one step of a listing, from the id `first` on. Returns the next id, if any is left.
    fn list_entries(
        &self,
        generation: Option<GenerationId>,
        first: EntryId,
        reader: &mut EventReader,
    ) -> Option<EntryId> {
        let has_keys = generation.is_some_and(|id| self.namespaces.objects(id) > 0);
        let end = if has_keys { self.index.id_limit() } else { 0 };
        for id in first..end {
            if reader.is_full() || (id - first) as usize == SEEN_PER_READ {
                return Some(id);
            }
            if let Some(entry) = self.index.get(id).filter(|it| Some(it.generation) == generation) {
                reader.push(EventKind::Stored { key: entry.key().into() });
            }
        }
        reader.push(EventKind::Synced);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Admission, Pool, Value};
    use futures_util::FutureExt;
    use std::collections::BTreeSet;
    use std::time::Duration;
    use tensortier_common::Layout;
    use tensortier_common::wire::WriteOptions;

    const SECOND: Duration = Duration::from_secs(1);

    fn cache(name: &str) -> Namespace<'_> {
        Namespace { name, kind: NamespaceKind::Cache }
    }

    /// A put that would block is left out.
    fn put(store: &mut Store, name: &str, key: &[u8], ttl: Option<Duration>, now: Timestamp) {
        let mut guard = store.guard(cache(name), now).unwrap();
        if let Ok(Admission::Reserved(block)) = guard.admit(key, 1) {
            let value = Value { block: block.freeze(), layout: Layout::default(), checksum: 0 };
            let _ = guard.commit(key, value, WriteOptions { ttl, ..WriteOptions::default() });
        }
    }

    fn keys(store: &Store, name: &str) -> BTreeSet<Vec<u8>> {
        let generation = store.namespaces.find(cache(name)).unwrap();
        let entries = store.index.iter().filter(|(_, entry)| Some(entry.generation) == generation);
        entries.map(|(_, entry)| entry.key().into()).collect()
    }

    #[test]
    fn a_subscriber_is_told_each_change_once_even_while_it_lists() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut store = Store::new(Pool::new(4 << 20), 3 * SEEN_PER_READ as u32);
        let mut now = Timestamp::EPOCH;
        let mut known = BTreeSet::new();
        let mut position = None;
        let mut seen = BTreeSet::new();
        for round in 0..400 {
            for _ in 0..rng.usize(..200) {
                now = now.after(Duration::from_millis(1));
                let name = ["kv", "other"][rng.usize(..2)];
                let key = rng.u16(..4000).to_le_bytes();
                match rng.u32(..20_000) {
                    0..3 => store.guard(cache(name), now).unwrap().clear(rng.bool()),
                    3..2000 => _ = store.guard(cache(name), now).unwrap().remove(&key),
                    _ => put(&mut store, name, &key, (rng.u8(..10) == 0).then_some(SECOND), now),
                }
            }
            let mut reader = EventReader::after(position.filter(|_| round % 7 != 0));
            let caught_up = store.read_events("kv", &mut reader, now).unwrap();
            position = reader.position;
            for event in reader.events {
                seen.insert(event.cause_name().unwrap_or(event.name()));
                match event {
                    EventKind::Stored { key } => assert!(known.insert(key)),
                    EventKind::Lost { key, .. } => assert!(known.remove(&key)),
                    other => known.retain(|_| !other.forgets_keys()),
                }
            }
            assert!(caught_up.is_none() || known == keys(&store, "kv"), "round {round}");
        }
        let all = ["cleared", "evicted", "expired", "removed", "reset", "stored", "synced"];
        assert_eq!(seen, all.into());
    }

    #[test]
    fn a_reader_is_woken_by_its_own_namespace_and_by_a_clear() {
        let mut store = Store::new(Pool::new(1 << 20), 100);
        let now = Timestamp::EPOCH;
        put(&mut store, "kv", b"a", Some(SECOND), now);
        assert!(store.journal.is_off());
        let mut reader = EventReader::default();
        let mut read =
            |store: &mut Store| store.read_events("kv", &mut reader, now).unwrap().unwrap();

        let CaughtUp { mut change, next_expiry } = read(&mut store);
        assert_eq!(next_expiry, Some(now.after(SECOND)));
        put(&mut store, "other", b"b", None, now);
        assert!(change.as_mut().now_or_never().is_none());
        put(&mut store, "kv", b"b", None, now);
        assert!(change.now_or_never().is_some());

        let change = read(&mut store).change;
        store.guard(cache("kv"), now).unwrap().clear(true);
        assert!(change.now_or_never().is_some());
        assert_eq!(read(&mut store).next_expiry, None);
        let names: Vec<_> = reader.events.iter().map(EventKind::name).collect();
        assert_eq!(names, ["reset", "stored", "synced", "stored", "cleared"]);
    }
}
