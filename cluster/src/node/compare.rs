//! Finding the keys in which two copies of some slots differ, by digests of keys and versions.

use super::Replica;
use super::messages::{Answer, Content, KeyVersion, Listing, RangeDigest};
use super::ports::World;
use super::store::Name;
use crate::map::{Map, SlotId};
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use tensortier_common::cluster::NodeNumber;

/// One message compares up to this many ranges and keys.
const RANGES_PER_MESSAGE: usize = 512;
const KEYS_PER_MESSAGE: usize = 16_384;
/// Of the listings in one answer, which has to fit a frame.
const LISTING_BYTES: usize = 256 << 10;
/// The most that a listed key takes beside its name.
const BYTES_PER_KEY: usize = 40;

/// A key that two copies do not agree on.
pub(super) struct Difference {
    pub slot: SlotId,
    pub name: Name,
    pub own: Option<KeyVersion>,
    pub theirs: Option<KeyVersion>,
}

/// The positions that have yet to be compared.
pub(super) struct Comparison(VecDeque<(SlotId, RangeInclusive<u64>)>);

impl Comparison {
    pub fn of(map: &Map, slots: impl Iterator<Item = SlotId>) -> Self {
        Self(slots.map(|slot| (slot, map.positions(slot))).collect())
    }

    pub fn is_done(&self) -> bool {
        self.0.is_empty()
    }

    pub fn skip(&mut self, slot: SlotId) {
        self.0.retain(|(other, _)| *other != slot);
    }

    /// Puts back what follows `covered` in a range that ends at `last`.
    fn resume(&mut self, slot: SlotId, covered: u64, last: u64) {
        if covered < last {
            self.0.push_front((slot, covered + 1..=last));
        }
    }
}

fn differences(slot: SlotId, own: Vec<KeyVersion>, theirs: Vec<KeyVersion>) -> Vec<Difference> {
    let mut theirs: BTreeMap<_, _> =
        theirs.into_iter().map(|key| (key.name.clone(), key)).collect();
    let mut found = Vec::new();
    for own in own {
        let other = theirs.remove(&own.name);
        if other.as_ref() != Some(&own) {
            found.push(Difference { slot, name: own.name.clone(), own: Some(own), theirs: other });
        }
    }
    found.extend(theirs.into_iter().map(|(name, key)| Difference {
        slot,
        name,
        own: None,
        theirs: Some(key),
    }));
    found
}

impl<W: World> Replica<W> {
    /// Compares the next ranges with a node. Returns the differences, and how many bytes it has room
    /// for. A key that is written meanwhile may be among them, or not.
    pub(super) async fn compare(
        &self,
        node: NodeNumber,
        comparison: &mut Comparison,
    ) -> Option<(Vec<Difference>, u64)> {
        let mut asked = Vec::new();
        let mut keys = 0;
        while asked.len() < RANGES_PER_MESSAGE && keys < KEYS_PER_MESSAGE {
            let Some((slot, range)) = comparison.0.pop_front() else { break };
            let (digest, count, last) = self.store.digest(range.clone());
            comparison.resume(slot, last, *range.end());
            asked.push((slot, RangeDigest { first: *range.start(), last, digest }));
            keys += count;
        }
        let content = Content::Compare(asked.iter().map(|(_, range)| *range).collect());
        let Answer::Compared { listings, room_bytes } =
            self.send(&*self.map()?, node, content).await?
        else {
            return None;
        };
        for (slot, range) in asked.drain(listings.len().min(asked.len())..).rev() {
            comparison.0.push_front((slot, range.first..=range.last));
        }
        let mut found = Vec::new();
        for ((slot, range), listing) in asked.into_iter().zip(listings) {
            let Some(Listing { mut keys, last }) = listing else { continue };
            let (own, covered) = self.store.list(range.first..=last.clamp(range.first, range.last));
            keys.retain(|key| key.name.position() <= covered);
            comparison.resume(slot, covered, range.last);
            found.extend(differences(slot, own, keys));
        }
        Some((found, room_bytes))
    }

    pub(super) async fn answer_comparison(&self, map: &Map, ranges: &[RangeDigest]) -> Answer {
        let mut listings = Vec::new();
        let mut budget = LISTING_BYTES;
        for range in ranges.iter().take_while(|range| range.first <= range.last) {
            let differs = self.digest_of(range.first, range.last).await != range.digest;
            listings.push(differs.then(|| self.listing(range, &mut budget)));
            if budget == 0 {
                break;
            }
        }
        // Replacing a lost node must leave room for cache entries and for new values.
        let is_replacing = map.nodes.values().any(|member| member.replaced);
        let room_bytes = self.storage().with_store(|store| store.room_for_retained(is_replacing));
        Answer::Compared { listings, room_bytes }
    }

    async fn digest_of(&self, mut first: u64, last: u64) -> u128 {
        let mut sum = 0u128;
        loop {
            let (digest, _, covered) = self.store.digest(first..=last);
            sum = sum.wrapping_add(digest);
            if covered == last {
                return sum;
            }
            first = covered + 1;
            tokio::task::yield_now().await;
        }
    }

    /// Lists a range's keys until `budget` is spent. Keys of one position stay together.
    fn listing(&self, range: &RangeDigest, budget: &mut usize) -> Listing {
        let (mut keys, mut last) = self.store.list(range.first..=range.last);
        for KeyVersion { name, .. } in &keys {
            *budget = budget.saturating_sub(BYTES_PER_KEY + name.namespace.len() + name.key.len());
            if *budget == 0 {
                last = name.position();
                break;
            }
        }
        keys.retain(|key| key.name.position() <= last);
        Listing { keys, last }
    }
}
