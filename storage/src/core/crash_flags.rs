//! Decides which [`CrashFlags`] the disks should have, so that the next start knows what this run
//! may have lost.
//!
//! The flags are written with every flush. A flag is set before the write that it warns of is
//! acknowledged. It is cleared once no such write is left and none has come for [`QUIET_PERIOD`].

use super::records::CrashFlags;
use crate::time::Timestamp;
use std::time::Duration;

/// Setting a flag again makes a put wait for one flush, so a short pause must not clear it.
pub const QUIET_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct FlagState {
    unwritten_until: Timestamp,
    unconfirmed_until: Timestamp,
    /// What the previous run left. These flags stay on disk until the node has acted on them.
    pub inherited: CrashFlags,
}

impl FlagState {
    /// Notes a put of a retained value that is not durable.
    pub fn note_unwritten(&mut self, now: Timestamp) {
        self.unwritten_until = now.after(QUIET_PERIOD);
    }

    pub fn set_unconfirmed(&mut self, unconfirmed: bool, now: Timestamp) {
        self.unconfirmed_until = match unconfirmed {
            true => Timestamp::NEVER,
            false => now.after(QUIET_PERIOD).min(self.unconfirmed_until),
        };
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.unconfirmed_until == Timestamp::NEVER
    }

    /// The flags at `time`, if no write comes before it. A `closed` store needs no quiet period.
    pub fn at(&self, time: Timestamp, unwritten_values: u64, closed: bool) -> CrashFlags {
        let lasts = |until: Timestamp| until == Timestamp::NEVER || (time < until && !closed);
        let own = CrashFlags {
            unwritten: unwritten_values > 0 || lasts(self.unwritten_until),
            unconfirmed: lasts(self.unconfirmed_until),
            damaged: false,
            lost_values: if closed { unwritten_values } else { 0 },
        };
        own.union(self.inherited)
    }

    /// The times at which a quiet period ends.
    pub fn ends(&self) -> [Timestamp; 2] {
        [self.unwritten_until, self.unconfirmed_until]
    }
}
