//! Counted pins, each with an owner and an expiry.

use crate::Timestamp;
use crate::index::EntryId;
use std::collections::BTreeSet;

/// What a pin takes of the heap.
pub const PIN_BYTES: u64 = 192;

/// The client that a pin ends with.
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

#[derive(Debug, Default)]
pub struct Pins {
    by_entry: BTreeSet<Pin>,
    by_owner: BTreeSet<(Owner, Pin)>,
    by_expiry: BTreeSet<(Timestamp, Pin)>,
    next_serial: u32,
}

impl Pins {
    pub fn count(&self) -> usize {
        self.by_entry.len()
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

    /// In the order of their expiries.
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
