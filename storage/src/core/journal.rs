//! The recent gains and losses of cache entries, for subscribers to read.
//!
//! All namespaces share one ring of a fixed size, whose oldest records make way for new ones. The
//! journal knows no subscriber. Each brings its own position, so a slow one holds nothing back. A
//! namespace is recorded from its first read until nobody has read it for [`RECORDING_PERIOD`].

use super::index::EntryId;
use crate::time::Timestamp;
use foldhash::HashMap;
use slab::Slab;
use std::collections::VecDeque;
use std::time::Duration;
use tensortier_common::cache::Loss;
use tensortier_common::events::{EventKind, Position};
use tokio::sync::watch;

/// With [`MAX_KEY_BYTES`], this makes a ring of 16 MiB.
const MAX_RECORDS: usize = 1 << 18;
const MAX_KEY_BYTES: usize = 12 << 20;
/// Past this, the recording that has gone unread for longest makes way.
const MAX_RECORDINGS: usize = 4096;
const RECORDING_PERIOD: Duration = Duration::from_secs(600);

/// Wakes the tasks that wait for it. Raising it costs one comparison while there are none.
#[derive(Debug, Default)]
pub struct Signal(Option<watch::Sender<()>>);

impl Signal {
    pub fn raise(&mut self) {
        self.0 = None;
    }

    /// Resolves at the first raise after this call, or when the signal is dropped.
    pub fn raised(&mut self) -> impl Future<Output = ()> + use<> {
        let mut receiver = self.0.get_or_insert_with(|| watch::Sender::new(())).subscribe();
        async move { _ = receiver.changed().await }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Gain,
    Loss(Loss),
    Clear,
}

#[derive(Debug, Clone, Copy)]
struct Record {
    /// How many bytes of keys were recorded before this one's. It wraps around.
    key_offset: u32,
    key_len: u16,
    recording: RecordingIndex,
    entry: EntryId,
    change: Change,
}

pub type RecordingIndex = u16;

/// What the journal knows of one namespace.
#[derive(Debug)]
struct Recording {
    name: Box<str>,
    /// See [`Position::recording`].
    id: u64,
    /// The uid of the generation that the latest records are of, if the namespace existed then.
    generation: Option<u64>,
    /// The ring has all the namespace's records from this number on. It moves only when one of those
    /// makes way, so a busy namespace causes no gap in a quiet one.
    complete_from: u64,
    /// The namespace has no record from this number on.
    end: u64,
    unread_at: Timestamp,
    recorded: Signal,
}

#[derive(Debug, Default)]
pub struct Journal {
    records: VecDeque<Record>,
    keys: VecDeque<u8>,
    /// The number of the oldest record.
    first: u64,
    /// The `key_offset` of the oldest record.
    first_key_offset: u32,
    recordings: Slab<Recording>,
    by_name: HashMap<Box<str>, RecordingIndex>,
    /// When the last recording ends, unless one is read again.
    unread_at: Timestamp,
}

impl Journal {
    #[inline]
    pub fn is_off(&self) -> bool {
        self.recordings.is_empty()
    }

    /// The number of the next record.
    fn end(&self) -> u64 {
        self.first + self.records.len() as u64
    }

    /// The namespace's recording, unless it has none or that has gone unread for too long.
    pub fn find(&mut self, name: &str, now: Timestamp) -> Option<RecordingIndex> {
        if self.unread_at <= now {
            *self = Self::default();
        }
        let index = *self.by_name.get(name)?;
        if self.recordings[index.into()].unread_at <= now {
            self.stop(index);
            return None;
        }
        Some(index)
    }

    /// Starts to record the namespace, or goes on for another period.
    pub fn subscribe(&mut self, name: &str, now: Timestamp) -> RecordingIndex {
        let index = self.find(name, now).unwrap_or_else(|| self.start(name));
        self.unread_at = now.after(RECORDING_PERIOD);
        self.recordings[index.into()].unread_at = self.unread_at;
        index
    }

    fn start(&mut self, name: &str) -> RecordingIndex {
        if self.is_off() {
            // The ring never moves under the store's lock, and takes pages only as it fills.
            self.records.reserve_exact(MAX_RECORDS - self.records.len());
            self.keys.reserve_exact(MAX_KEY_BYTES - self.keys.len());
        }
        if self.recordings.len() == MAX_RECORDINGS {
            let oldest = self.recordings.iter().min_by_key(|(_, recording)| recording.unread_at);
            self.stop(oldest.expect("there are recordings").0 as RecordingIndex);
        }
        let index = self.recordings.insert(Recording {
            name: name.into(),
            id: fastrand::u64(..),
            generation: None,
            complete_from: self.end(),
            end: self.end(),
            unread_at: Timestamp::EPOCH,
            recorded: Signal::default(),
        }) as RecordingIndex;
        self.by_name.insert(name.into(), index);
        index
    }

    /// The records stay. They lie before `complete_from` of a later recording with the same index.
    fn stop(&mut self, index: RecordingIndex) {
        let recording = self.recordings.remove(index.into());
        self.by_name.remove(&recording.name);
    }

    /// Records a clear if the namespace's generation is no longer the one that was last noted. It must
    /// be called before the namespace's next record, and before a read.
    pub fn note_generation(&mut self, index: RecordingIndex, generation: Option<u64>) {
        let former = std::mem::replace(&mut self.recordings[index.into()].generation, generation);
        if former.is_some() && former != generation {
            self.record(index, Change::Clear, 0, &[]);
        }
    }

    pub fn record(&mut self, index: RecordingIndex, change: Change, entry: EntryId, key: &[u8]) {
        while self.records.len() == MAX_RECORDS || self.keys.len() + key.len() > MAX_KEY_BYTES {
            self.drop_oldest();
        }
        self.records.push_back(Record {
            key_offset: self.first_key_offset.wrapping_add(self.keys.len() as u32),
            key_len: key.len() as u16,
            recording: index,
            entry,
            change,
        });
        self.keys.extend(key);
        let end = self.end();
        let recording = &mut self.recordings[index.into()];
        recording.end = end;
        recording.recorded.raise();
    }

    fn drop_oldest(&mut self) {
        let oldest = self.records.pop_front().expect("a full ring has records");
        self.keys.drain(..usize::from(oldest.key_len));
        self.first_key_offset = self.first_key_offset.wrapping_add(oldest.key_len.into());
        self.first += 1;
        if let Some(recording) = self.recordings.get_mut(oldest.recording.into()) {
            recording.complete_from = recording.complete_from.max(self.first);
        }
    }

    /// Whether the ring has every record of the namespace from `position` on.
    pub fn can_resume(&self, index: RecordingIndex, position: Position) -> bool {
        let recording = &self.recordings[index.into()];
        position.recording == recording.id
            && (recording.complete_from..=self.end()).contains(&position.record)
    }

    /// The position of a subscriber that knows none of the namespace's keys.
    pub fn position_after_reset(&self, index: RecordingIndex) -> Position {
        let recording = self.recordings[index.into()].id;
        Position { recording, record: self.end(), listing: Some(0) }
    }

    /// Looks at up to `limit` records from `position` on, which must be one that can be resumed, and
    /// moves it past them. It gives the namespace's events to `take`, until that returns false to say
    /// that it wants no more. Returns whether the namespace has no further record.
    ///
    /// During a listing, it leaves out the entries that the listing has yet to reach.
    pub fn read(
        &self,
        index: RecordingIndex,
        position: &mut Position,
        limit: usize,
        mut take: impl FnMut(EventKind) -> bool,
    ) -> bool {
        let end = self.recordings[index.into()].end;
        position.record = position.record.max(self.first);
        for _ in 0..limit {
            if position.record >= end {
                position.record = self.end();
                return true;
            }
            let record = self.records[(position.record - self.first) as usize];
            position.record += 1;
            let is_unlisted = record.change != Change::Clear
                && position.listing.is_some_and(|next| record.entry >= next);
            if record.recording == index && !is_unlisted && !take(self.event(record)) {
                break;
            }
        }
        false
    }

    fn event(&self, record: Record) -> EventKind {
        let start = record.key_offset.wrapping_sub(self.first_key_offset) as usize;
        let key = self.keys.range(start..start + usize::from(record.key_len)).copied().collect();
        match record.change {
            Change::Gain => EventKind::Stored { key },
            Change::Loss(cause) => EventKind::Lost { key, cause },
            Change::Clear => EventKind::Cleared,
        }
    }

    /// Resolves at the namespace's next record, or when its recording ends.
    pub fn next_record(&mut self, index: RecordingIndex) -> impl Future<Output = ()> + use<> {
        self.recordings[index.into()].recorded.raised()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::EPOCH;

    fn subscribe(journal: &mut Journal, name: &str, now: Timestamp) -> (RecordingIndex, Position) {
        let index = journal.subscribe(name, now);
        (index, Position { listing: None, ..journal.position_after_reset(index) })
    }

    fn read(journal: &Journal, index: RecordingIndex, position: &mut Position) -> Vec<EventKind> {
        assert!(journal.can_resume(index, *position));
        let mut events = Vec::new();
        assert!(journal.read(index, position, usize::MAX, |event| {
            events.push(event);
            true
        }));
        events
    }

    #[test]
    fn the_ring_keeps_its_size_and_a_busy_namespace_causes_no_gap_in_a_quiet_one() {
        assert_eq!(MAX_RECORDS * size_of::<Record>() + MAX_KEY_BYTES, 16 << 20);
        for (key, count) in [(&[7; 1000][..], MAX_KEY_BYTES / 1000), (&[7], MAX_RECORDS)] {
            let mut journal = Journal::default();
            let (quiet, mut quiet_position) = subscribe(&mut journal, "quiet", NOW);
            let (busy, busy_position) = subscribe(&mut journal, "busy", NOW);
            // The offsets of the keys wrap around during the test.
            journal.first_key_offset = u32::MAX - 5;
            (0..count).for_each(|_| journal.record(busy, Change::Gain, 0, key));
            assert!(journal.can_resume(busy, busy_position));
            journal.record(busy, Change::Gain, 0, key);
            assert!(!journal.can_resume(busy, busy_position));

            journal.record(quiet, Change::Gain, 0, b"k");
            let stored = EventKind::Stored { key: b"k".into() };
            assert_eq!(read(&journal, quiet, &mut quiet_position), [stored]);
            assert_eq!(journal.records.capacity(), MAX_RECORDS);
            assert_eq!(journal.keys.capacity(), MAX_KEY_BYTES);
        }
    }

    #[test]
    fn a_recording_that_nobody_reads_ends_and_the_last_one_frees_the_ring() {
        let mut journal = Journal::default();
        let (first, position) = subscribe(&mut journal, "first", NOW);
        journal.record(first, Change::Gain, 0, b"k");
        subscribe(&mut journal, "second", NOW.after(RECORDING_PERIOD / 2));
        let later = NOW.after(RECORDING_PERIOD);
        assert!(journal.find("first", later).is_none() && journal.find("second", later).is_some());

        let (third, mut third_position) = subscribe(&mut journal, "third", later);
        assert_eq!(third, first);
        assert!(!journal.can_resume(third, position));
        assert!(!journal.can_resume(third, Position { record: 0, ..third_position }));
        assert!(!journal.can_resume(third, Position { record: 2, ..third_position }));
        assert_eq!(read(&journal, third, &mut third_position), []);

        assert!(journal.find("other", later.after(RECORDING_PERIOD)).is_none());
        assert!(journal.is_off() && journal.keys.capacity() == 0);
    }

    #[test]
    fn past_the_limit_the_recording_that_was_read_longest_ago_ends() {
        let mut journal = Journal::default();
        for number in 0..=MAX_RECORDINGS as u64 {
            journal.subscribe(&number.to_string(), NOW.after(Duration::from_millis(number)));
        }
        assert_eq!(journal.recordings.len(), MAX_RECORDINGS);
        assert!(journal.find("0", NOW).is_none() && journal.find("1", NOW).is_some());
    }
}
