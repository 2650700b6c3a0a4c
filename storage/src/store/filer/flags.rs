//! Keeps the [`CrashFlags`] on disk true, so that the next start knows what this run may have lost.
//!
//! A flag is written with every round. It is set before what it warns of can be acknowledged, and
//! cleared once that is over and the store has been quiet for a while.

use super::rounds::NOW;
use crate::file::format::CrashFlags;
use crate::index::EntryId;
use crate::{Store, Timestamp};
use std::task::Poll;
use std::time::Duration;

/// Setting a flag again costs a put one round of the disk, so a short pause must not clear it.
pub const QUIET: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct FlagState {
    /// Retained values that are not durable, and have no record yet.
    pub unwritten_values: u64,
    unwritten_until: Timestamp,
    unconfirmed_until: Timestamp,
    /// What the previous run left. It stays on disk until someone has acted on it.
    pub inherited: CrashFlags,
}

impl FlagState {
    pub fn note_unwritten(&mut self, now: Timestamp) {
        self.unwritten_until = now.after(QUIET);
    }

    /// The flags at `time`, if no write comes before.
    fn at(&self, time: Timestamp, closed: bool) -> CrashFlags {
        let lasts = |until: Timestamp| until == Timestamp::NEVER || (time < until && !closed);
        CrashFlags {
            unwritten: self.unwritten_values > 0 || lasts(self.unwritten_until),
            unconfirmed: lasts(self.unconfirmed_until),
            damaged: false,
            lost_values: if closed { self.unwritten_values } else { 0 },
        }
        .union(self.inherited)
    }
}

impl Store {
    /// What the previous run left on disk, and what this start found wrong there.
    pub fn crash_flags(&self) -> CrashFlags {
        self.filer.flags.inherited
    }

    /// Lets the flags of [`Store::crash_flags`] be cleared on disk.
    pub fn acknowledge_crash_flags(&mut self) {
        self.filer.flags.inherited = CrashFlags::default();
    }

    /// Says whether the store has writes that other copies may lack. Set it before such a write.
    pub fn set_unconfirmed(&mut self, unconfirmed: bool, now: Timestamp) {
        let until = &mut self.filer.flags.unconfirmed_until;
        *until = if unconfirmed { Timestamp::NEVER } else { now.after(QUIET).min(*until) };
    }

    pub(super) fn current_flags(&self) -> CrashFlags {
        self.filer.flags.at(self.now, self.closed)
    }

    /// When a volume needs a round only for the sake of its superblock.
    pub(super) fn superblock_due(&self, volume: usize) -> Timestamp {
        let space = &self.filer.volumes[volume];
        let state = &self.filer.flags;
        if space.flags != self.current_flags() {
            return NOW;
        }
        if self.closed {
            return Timestamp::NEVER;
        }
        let changes = |&time: &Timestamp| time > self.now && state.at(time, false) != space.flags;
        let ends = [state.unwritten_until, state.unconfirmed_until].into_iter();
        ends.filter(changes).fold(space.settle_at, Timestamp::min)
    }

    /// Whether a crash that loses the entry's value would be noticed.
    pub(super) fn flag_durability(&self, id: EntryId) -> Poll<bool> {
        let volumes = &self.filer.volumes;
        if self.is_cached(id)
            || self.filer.filing(id).place.is_some()
            || volumes.is_empty()
            || volumes.iter().any(|space| space.flags.unwritten)
        {
            return Poll::Ready(true);
        }
        if volumes.iter().all(|space| space.faulty) { Poll::Ready(false) } else { Poll::Pending }
    }

    /// Whether no disk could record that a value is unwritten.
    pub(in crate::store) fn cannot_flag_unwritten(&self) -> bool {
        self.filer.is_on()
            && self.filer.volumes.iter().all(|space| space.faulty && !space.flags.unwritten)
    }
}
