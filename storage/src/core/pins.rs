//! Pins, which keep cache entries from eviction. Each has an owner and an expiry, and an entry may have
//! many.

use super::index::{EntryId, GenerationId};
use super::totals::Adjust;
use crate::time::Timestamp;
use foldhash::HashMap;
use std::collections::BTreeSet;

/// What a pin takes of the heap.
pub const PIN_BYTES: u64 = 192;

/// The client that has made a pin. Its pins end when it disconnects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pin {
    pub entry: EntryId,
    pub owner: Owner,
    expiry: Timestamp,
    /// Tells equal pins apart.
    serial: u32,
}

impl Pin {
    fn lowest(entry: EntryId, owner: Owner) -> Self {
        Self { entry, owner, expiry: Timestamp::default(), serial: 0 }
    }
}

/// What a set of pins holds. An entry counts once however many of them it has, and only a cache entry
/// counts, since no other could be evicted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pinned {
    pub pins: u64,
    pub entries: u64,
    pub bytes: u64,
    pub index_bytes: u64,
}

impl Pinned {
    #[must_use]
    pub fn adjusted(self, by: Self, adjust: Adjust) -> Self {
        Self {
            pins: adjust(self.pins, by.pins),
            entries: adjust(self.entries, by.entries),
            bytes: adjust(self.bytes, by.bytes),
            index_bytes: adjust(self.index_bytes, by.index_bytes),
        }
    }
}

/// What one pin adds to the totals.
#[derive(Debug, Clone, Copy)]
pub struct PinCost {
    /// To those of its owner.
    pub own: Pinned,
    /// To those of the node.
    pub all: Pinned,
    /// To what its owner holds of the namespace's quota.
    pub quota_bytes: u64,
}

/// The totals that the caps on pins are applied to. A total of zero has no item.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct PinTotals {
    pub all: Pinned,
    pub by_owner: HashMap<Owner, Pinned>,
    pub quota_bytes: HashMap<(Owner, GenerationId), u64>,
}

impl PinTotals {
    pub fn count(&mut self, owner: Owner, generation: GenerationId, cost: PinCost, adjust: Adjust) {
        self.all = self.all.adjusted(cost.all, adjust);
        let own = self.by_owner.entry(owner).or_default();
        *own = own.adjusted(cost.own, adjust);
        if own.pins == 0 {
            self.by_owner.remove(&owner);
        }
        if cost.quota_bytes > 0 {
            let bytes = self.quota_bytes.entry((owner, generation)).or_default();
            *bytes = adjust(*bytes, cost.quota_bytes);
            if *bytes == 0 {
                self.quota_bytes.remove(&(owner, generation));
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Pins {
    pub totals: PinTotals,
    /// Clients that have disconnected and may still have pins. Those end in bounded steps.
    pub departed: Vec<Owner>,
    by_entry: BTreeSet<Pin>,
    by_owner: BTreeSet<(Owner, Pin)>,
    by_expiry: BTreeSet<(Timestamp, Pin)>,
    next_serial: u32,
}

impl Pins {
    pub fn count(&self) -> usize {
        self.by_entry.len()
    }

    /// In the order of their entries, and then of their owners.
    pub fn iter(&self) -> impl Iterator<Item = Pin> {
        self.by_entry.iter().copied()
    }

    pub fn add(&mut self, entry: EntryId, owner: Owner, expiry: Timestamp) {
        let mut pin = Pin { entry, owner, expiry, serial: self.next_serial };
        while !self.by_entry.insert(pin) {
            pin.serial = pin.serial.wrapping_add(1);
        }
        self.next_serial = pin.serial.wrapping_add(1);
        self.by_owner.insert((owner, pin));
        self.by_expiry.insert((expiry, pin));
    }

    pub fn remove(&mut self, pin: Pin) {
        self.by_entry.remove(&pin);
        self.by_owner.remove(&(pin.owner, pin));
        self.by_expiry.remove(&(pin.expiry, pin));
    }

    pub fn any_on(&self, entry: EntryId) -> Option<Pin> {
        self.by_entry
            .range(Pin::lowest(entry, Owner(0))..)
            .next()
            .copied()
            .filter(|pin| pin.entry == entry)
    }

    pub fn any_of(&self, owner: Owner) -> Option<Pin> {
        let first = self.by_owner.range((owner, Pin::lowest(0, owner))..).next();
        first.map(|&(_, pin)| pin).filter(|pin| pin.owner == owner)
    }

    /// The owner's pins on the entry, in the order of their expiries.
    pub fn of_owner_on(&self, entry: EntryId, owner: Owner) -> impl Iterator<Item = Pin> {
        let from_first = self.by_entry.range(Pin::lowest(entry, owner)..).copied();
        from_first.take_while(move |pin| (pin.entry, pin.owner) == (entry, owner))
    }

    /// The owner's pin on the entry that would expire first, so that an unpin shortens no other.
    pub fn shortest(&self, entry: EntryId, owner: Owner) -> Option<Pin> {
        self.of_owner_on(entry, owner).next()
    }

    /// The owner's pin on the entry that expires last, but no later than `limit`.
    pub fn longest(&self, entry: EntryId, owner: Owner, limit: Timestamp) -> Option<Pin> {
        let highest = Pin { entry, owner, expiry: limit, serial: u32::MAX };
        self.by_entry.range(Pin::lowest(entry, owner)..=highest).next_back().copied()
    }

    pub fn any_expired(&self, now: Timestamp) -> Option<Pin> {
        self.by_expiry.first().map(|&(_, pin)| pin).filter(|pin| pin.expiry <= now)
    }
}
