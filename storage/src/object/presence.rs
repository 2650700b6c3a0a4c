//! Which objects are known to exist, so that repeated lookups send no request.

use super::PresenceSettings;
use crate::Moment;
use lru::LruCache;
use std::num::NonZeroUsize;
use std::time::Duration;
use tensortier_common::Stat;

/// An object's generation, and the digest of its namespace and key.
pub type ObjectId = (u64, [u8; 32]);

pub struct Presence {
    /// Each with when the knowledge expires.
    known: Option<LruCache<ObjectId, (Stat, Moment)>>,
    ttl: Duration,
}

impl Presence {
    pub fn new(settings: &PresenceSettings) -> Self {
        let capacity = NonZeroUsize::new(settings.max_keys as usize).filter(|_| settings.cache);
        Self { known: capacity.map(LruCache::sparse), ttl: settings.ttl }
    }

    pub fn count(&self) -> usize {
        self.known.as_ref().map_or(0, LruCache::len)
    }

    pub fn get(&mut self, id: &ObjectId, now: Moment) -> Option<Stat> {
        let (stat, until) = self.known.as_mut()?.get(id)?.clone();
        if until <= now {
            self.forget(id);
        }
        (until > now).then_some(stat)
    }

    /// `expiry` is the value's.
    pub fn note(&mut self, id: ObjectId, stat: Stat, expiry: Moment, now: Moment) {
        if let Some(known) = &mut self.known {
            known.put(id, (stat, expiry.min(now.after(self.ttl))));
        }
    }

    pub fn forget(&mut self, id: &ObjectId) {
        self.known.as_mut().map(|known| known.pop(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_common::{Layout, Tier};

    #[test]
    fn knowledge_is_bounded_and_ends_with_its_time_or_its_value() {
        let at = |seconds| Moment::default().after(Duration::from_secs(seconds));
        let settings = PresenceSettings {
            max_keys: 2,
            ttl: Duration::from_secs(10),
            ..PresenceSettings::default()
        };
        let mut presence = Presence::new(&settings);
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
}
