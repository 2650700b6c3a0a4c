//! Pins and views, and the caps that keep them from taking all of anything that a put needs.
//!
//! Each cap is a part of the room that the others leave, so that they cannot add up to the whole.
//! `docs/eviction.md` has the table.

use super::filer::State;
use super::{Change, Store};
use crate::fair_share::is_fair_share;
use crate::file::format::record_cost;
use crate::index::EntryId;
use crate::namespaces::GenerationId;
use crate::pins::{Owner, PIN_BYTES, Pin};
use crate::{Block, Timestamp, View};
use foldhash::HashMap;
use tensortier_common::NamespaceKind;
use tensortier_common::limits::{MAX_BATCH_KEYS, MAX_PINS_PER_KEY};
use tensortier_platform::pages::footprint;

/// What each client may still have on a key whose pins others have used up.
const OWN_PINS_PER_KEY: usize = 256;

/// What pins hold. An entry counts once, and only a cache entry counts, since no other is evicted.
#[derive(Debug, Clone, Copy, Default)]
struct Pinned {
    pins: u64,
    entries: u64,
    bytes: u64,
    index_bytes: u64,
}

impl Pinned {
    fn changed(self, by: Self, change: Change) -> Self {
        Self {
            pins: change(self.pins, by.pins),
            entries: change(self.entries, by.entries),
            bytes: change(self.bytes, by.bytes),
            index_bytes: change(self.index_bytes, by.index_bytes),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct PinTotals {
    all: Pinned,
    by_owner: HashMap<Owner, Pinned>,
    /// In the bytes that a quota counts.
    by_namespace: HashMap<(Owner, GenerationId), u64>,
}

/// What one pin adds to its owner's totals and to the node's.
struct PinCost {
    own: Pinned,
    all: Pinned,
    quota_bytes: u64,
}

/// The part of any room that pins may take together. One client can take half of the room.
fn pin_limit(room: u64) -> u64 {
    room - room / 3
}

impl Store {
    /// The pin itself must not be among the store's.
    fn pin_cost(&self, id: EntryId, owner: Owner) -> PinCost {
        let bare = Pinned { pins: 1, index_bytes: PIN_BYTES, ..Pinned::default() };
        let is_pinned = self.pins.any_on(id).is_some();
        if !self.is_cached(id) || (is_pinned && self.pins.shortest(id, owner).is_some()) {
            return PinCost { own: bare, all: bare, quota_bytes: 0 };
        }
        let size = self.size(id);
        let on_file =
            if self.filer.is_on() { record_cost(self.index[id].label_len(), size) } else { 0 };
        let own = Pinned {
            pins: 1,
            entries: 1,
            bytes: footprint(size).max(on_file),
            index_bytes: PIN_BYTES + self.index_bytes_of(id),
        };
        PinCost { own, all: if is_pinned { bare } else { own }, quota_bytes: footprint(size) }
    }

    fn count_pin(&mut self, id: EntryId, owner: Owner, cost: &PinCost, change: Change) {
        let PinTotals { all, by_owner, by_namespace } = &mut self.pin_totals;
        *all = all.changed(cost.all, change);
        let own = by_owner.entry(owner).or_default();
        *own = own.changed(cost.own, change);
        if own.pins == 0 {
            by_owner.remove(&owner);
        }
        if cost.quota_bytes > 0 {
            let key = (owner, self.index[id].generation);
            let bytes = by_namespace.entry(key).or_default();
            *bytes = change(*bytes, cost.quota_bytes);
            if *bytes == 0 {
                by_namespace.remove(&key);
            }
        }
    }

    /// The bytes and the number of cache entries that DRAM could hold beside retained values and views.
    fn dram_room_for_pins(&self) -> (u64, u64) {
        let usage = &self.usage;
        let retained = usage.kept_pages.bytes() - usage.pages_kept_by_pins.bytes();
        let bytes = self.pool.capacity_bytes() - retained;
        // Any more than this are views of retained values, which have been subtracted already.
        let viewed = self.views.bytes().min(bytes / 3);
        (bytes - viewed, self.object_limit().saturating_sub(self.retained_objects()))
    }

    /// Whether pins may keep one more value in DRAM, for want of a copy on file.
    pub(super) fn can_keep_pinned(&self, block: &Block) -> bool {
        let (room, objects) = self.dram_room_for_pins();
        let pages = &self.usage.pages_kept_by_pins;
        let growth = pages.growth(block);
        // A client's share counts bytes. So that scattered small values cannot take the pages of every
        // client, they get no more than one client's share together.
        let opens_slab = growth > block.footprint();
        (!opens_slab || pages.slab_bytes() + growth <= room / 2)
            && pages.bytes() + growth <= pin_limit(room)
            && self.usage.objects_kept_by_pins < pin_limit(objects)
    }

    fn allows_pin(&self, id: EntryId, owner: Owner, cost: &PinCost) -> bool {
        let entry = &self.index[id];
        let totals = &self.pin_totals;
        let own = totals.by_owner.get(&owner).copied().unwrap_or_default();
        let own = own.changed(cost.own, u64::strict_add);
        let all = totals.all.changed(cost.all, u64::strict_add);
        let pins_per_client = self.max_objects.max(MAX_BATCH_KEYS as u64);
        if !is_fair_share(own.pins, all.pins, pins_per_client + pins_per_client.div_ceil(3))
            || !is_fair_share(
                own.index_bytes,
                all.index_bytes,
                pin_limit(self.index_room_for_pins()),
            )
            || (entry.pins >= MAX_PINS_PER_KEY
                && self.pins.of_owner_on(id, owner).nth(OWN_PINS_PER_KEY - 1).is_some())
        {
            return false;
        }
        if cost.all.entries == 0 {
            return true;
        }
        let (dram_bytes, dram_objects) = self.dram_room_for_pins();
        let (file_bytes, file_objects) = self.filer.room_for_cache();
        let share = self.namespaces.share(entry.generation);
        let fits_quota = |quota| {
            let own = totals.by_namespace.get(&(owner, entry.generation)).unwrap_or(&0);
            let added = cost.quota_bytes;
            is_fair_share(own + added, share.pinned_bytes + added, pin_limit(quota))
        };
        let unfiled = entry.block.as_ref().filter(|_| self.filer.filing(id).state != State::Filed);
        is_fair_share(own.bytes, all.bytes, pin_limit(dram_bytes.max(file_bytes)))
            && is_fair_share(own.entries, all.entries, pin_limit(dram_objects.max(file_objects)))
            && share.quota.is_none_or(fits_quota)
            && unfiled.is_none_or(|block| self.can_keep_pinned(block))
    }

    /// Returns false if a cap forbids it.
    pub(super) fn pin(&mut self, id: EntryId, owner: Owner, expiry: Timestamp) -> bool {
        let cost = self.pin_cost(id, owner);
        if !self.allows_pin(id, owner, &cost) {
            return false;
        }
        self.count_pin(id, owner, &cost, u64::strict_add);
        self.pins.add(id, owner, expiry);
        self.update(id, |entry, _| entry.pins += 1);
        // Once it is on file, a pinned value may leave DRAM.
        if self.index[id].block.is_some() {
            self.file_if_idle(id);
        }
        true
    }

    /// Takes a pin out of the totals, and leaves its entry as it is.
    pub(super) fn forget_pin(&mut self, pin: Pin) {
        self.pins.remove(pin);
        let cost = self.pin_cost(pin.entry, pin.owner);
        self.count_pin(pin.entry, pin.owner, &cost, u64::strict_sub);
    }

    pub(super) fn unpin(&mut self, pin: Pin) {
        self.forget_pin(pin);
        self.update(pin.entry, |entry, _| entry.pins -= 1);
        self.gpu.release(pin.entry);
    }

    /// Keeps a value's pages for a client whose other views have `own_bytes`. `None` means that the
    /// client has to copy it.
    pub fn view(&self, block: &Block, kind: NamespaceKind, own_bytes: u64) -> Option<View> {
        let capacity = self.pool.capacity_bytes();
        // A view of a retained value holds pages that eviction could not free anyway.
        let unevictable = match kind {
            NamespaceKind::Cache => self.usage.kept_pages.bytes(),
            _ => self.usage.pages_kept_by_pins.bytes(),
        };
        self.views.add(block, |bytes, new_total| match new_total {
            Some(all) => {
                is_fair_share(own_bytes + bytes, all, (capacity - unevictable).div_ceil(3))
            }
            None => own_bytes + bytes <= capacity / 4,
        })
    }
}
