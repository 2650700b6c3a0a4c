//! The presence cache: which objects are known to exist, so that repeated lookups send no request.

use super::settings::PresenceSettings;
use crate::time::Timestamp;
use lru::LruCache;
use std::num::NonZeroUsize;
use std::time::Duration;
use tensortier_common::Stat;

/// An object's generation, and the digest of its namespace and key.
pub type ObjectId = (u64, [u8; 32]);

/// What an entry takes of the heap beside its layout.
const ENTRY_BYTES: u64 = 176;

fn heap_bytes((stat, _): &(Stat, Timestamp)) -> u64 {
    ENTRY_BYTES + stat.layout.as_bytes().len() as u64
}

/// An LRU cache that is limited both in entries and in bytes.
pub struct Presence {
    /// Each object's description, and when that entry expires. It is `None` if the cache is
    /// disabled.
    known: Option<LruCache<ObjectId, (Stat, Timestamp)>>,
    ttl: Duration,
    bytes: u64,
    max_bytes: u64,
}

impl Presence {
    pub fn new(settings: &PresenceSettings, max_bytes: u64) -> Self {
        let capacity = NonZeroUsize::new(settings.max_keys as usize).filter(|_| settings.cache);
        Self { known: capacity.map(LruCache::sparse), ttl: settings.ttl, bytes: 0, max_bytes }
    }

    pub fn count(&self) -> usize {
        self.known.as_ref().map_or(0, LruCache::len)
    }

    pub fn get(&mut self, id: &ObjectId, now: Timestamp) -> Option<Stat> {
        let (stat, until) = self.known.as_mut()?.get(id)?.clone();
        if until <= now {
            self.forget(id);
        }
        (until > now).then_some(stat)
    }

    /// Records that an object exists, until the cache's ttl has passed or the value's own `expiry`
    /// has come.
    pub fn note(&mut self, id: ObjectId, stat: Stat, expiry: Timestamp, now: Timestamp) {
        let Some(known) = &mut self.known else { return };
        let entry = (stat, expiry.min(now.after(self.ttl)));
        self.bytes += heap_bytes(&entry);
        self.bytes -= known.push(id, entry).map_or(0, |(_, displaced)| heap_bytes(&displaced));
        while self.bytes > self.max_bytes
            && let Some((_, oldest)) = known.pop_lru()
        {
            self.bytes -= heap_bytes(&oldest);
        }
    }

    pub fn forget(&mut self, id: &ObjectId) {
        let forgotten = self.known.as_mut().and_then(|known| known.pop(id));
        self.bytes -= forgotten.as_ref().map_or(0, heap_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_common::{Layout, Tier};

    #[test]
    fn entries_are_limited_in_number_and_expire_with_the_ttl_or_their_value() {
        let at = |seconds| Timestamp::default().after(Duration::from_secs(seconds));
        let settings = PresenceSettings {
            max_keys: 2,
            ttl: Duration::from_secs(10),
            ..PresenceSettings::default()
        };
        let mut presence = Presence::new(&settings, u64::MAX);
        for (generation, expiry) in [(0, 99), (1, 99), (2, 5)] {
            presence.note(
                (generation, [0; 32]),
                Stat::new(1, Layout::default(), Tier::Object),
                at(expiry),
                at(0),
            );
        }
        let mut known = |now| {
            [0, 1, 2].map(|generation| presence.get(&(generation, [0; 32]), at(now)).is_some())
        };
        assert_eq!(
            [known(4), known(5), known(10)],
            [[false, true, true], [false, true, false], [false; 3]]
        );
    }

    #[test]
    fn entries_stay_within_the_byte_limit() {
        let mut presence = Presence::new(&PresenceSettings::default(), 10 * ENTRY_BYTES);
        for generation in (0..100).chain(95..100) {
            let stat = Stat::new(1, Layout::default(), Tier::Object);
            presence.note((generation, [0; 32]), stat, Timestamp::NEVER, Timestamp::default());
        }
        presence.forget(&(99, [0; 32]));
        assert_eq!((presence.count(), presence.bytes), (9, 9 * ENTRY_BYTES));
    }
}
