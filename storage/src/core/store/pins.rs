//! Pins and views, and the caps that keep them from taking all of anything that a put needs.
//!
//! Each cap is a part of the room that the others leave, so they cannot add up to the whole.
//! `docs/eviction.md` lists them.

use super::state::Store;
use crate::core::copies::disk::DiskState;
use crate::core::fair_share::is_fair_share;
use crate::core::index::EntryId;
use crate::core::pins::{Owner, PIN_BYTES, Pin, PinCost, Pinned};
use crate::core::totals::{ADD, SUBTRACT};
use crate::core::views::View;
use crate::time::Timestamp;
use tensortier_common::NamespaceKind;
use tensortier_common::limits::{MAX_BATCH_KEYS, MAX_PINS_PER_KEY};
use tensortier_platform::pages::{Block, footprint};

/// How many pins a client may still have on a key that has reached the limit through others.
const OWN_PINS_PER_KEY: usize = 256;

/// The part of any room that all pins together may take. With the rule of [`is_fair_share`], one
/// client can then take half of the room.
fn pin_limit(room: u64) -> u64 {
    room - room / 3
}

impl Store {
    pub fn has_pins(&self, owner: Owner) -> bool {
        self.pins.any_of(owner).is_some()
    }

    /// Ends the pins of a client that has disconnected, over the next store calls.
    pub fn end_pins(&mut self, owner: Owner) {
        if self.has_pins(owner) {
            self.pins.departed.push(owner);
            self.dram.pool.announce_change();
        }
    }

    /// What a pin costs, given whether the entry has other pins, and whether the same owner has one.
    pub(super) fn pin_cost(&self, id: EntryId, has_any: bool, has_own: bool) -> PinCost {
        let bare = Pinned { pins: 1, index_bytes: PIN_BYTES, ..Pinned::default() };
        if !self.is_cache_entry(id) || has_own {
            return PinCost { own: bare, all: bare, quota_bytes: 0 };
        }
        let size = self.size(id);
        let own = Pinned {
            pins: 1,
            entries: 1,
            bytes: footprint(size).max(self.disk.record_bytes(self.index[id].label_len(), size)),
            index_bytes: PIN_BYTES + self.index_bytes_of(id),
        };
        PinCost { own, all: if has_any { bare } else { own }, quota_bytes: footprint(size) }
    }

    /// What one more pin costs beside those that the store has.
    fn next_pin_cost(&self, id: EntryId, owner: Owner) -> PinCost {
        let has_any = self.pins.any_on(id).is_some();
        self.pin_cost(id, has_any, has_any && self.pins.shortest(id, owner).is_some())
    }

    /// The bytes and the number of cache entries that DRAM could hold beside retained values and views.
    fn dram_room_for_pins(&self) -> (u64, u64) {
        let totals = &self.dram.totals;
        let retained = totals.kept_pages.bytes() - totals.pages_kept_by_pins.bytes();
        let bytes = self.dram.capacity_bytes() - retained;
        // Views beyond a third are of retained values, which have been subtracted already.
        let viewed = self.views.bytes().min(bytes / 3);
        (bytes - viewed, self.dram.object_limit().saturating_sub(self.dram.retained_objects()))
    }

    /// Whether pins may keep one more value in DRAM that has no copy on disk.
    pub(super) fn can_keep_pinned(&self, block: &Block) -> bool {
        let (room, objects) = self.dram_room_for_pins();
        let pages = &self.dram.totals.pages_kept_by_pins;
        let growth = pages.growth(block);
        // A client's share counts bytes, so scattered small values could hold far more pages than it
        // shows. All slabs together therefore get no more than one client's share.
        let takes_new_slab = growth > block.footprint();
        (!takes_new_slab || pages.slab_bytes() + growth <= room / 2)
            && pages.bytes() + growth <= pin_limit(room)
            && self.dram.totals.objects_kept_by_pins < pin_limit(objects)
    }

    fn allows_pin(&self, id: EntryId, owner: Owner, cost: PinCost) -> bool {
        let entry = &self.index[id];
        let totals = &self.pins.totals;
        let own = totals.by_owner.get(&owner).copied().unwrap_or_default().adjusted(cost.own, ADD);
        let all = totals.all.adjusted(cost.all, ADD);
        let pins_per_client = self.dram.max_objects.max(MAX_BATCH_KEYS as u64);
        let index_limit = pin_limit(self.budget.room_for_pins());
        let key_is_exhausted = entry.pins >= MAX_PINS_PER_KEY
            && self.pins.of_owner_on(id, owner).nth(OWN_PINS_PER_KEY - 1).is_some();
        if !is_fair_share(own.pins, all.pins, pins_per_client + pins_per_client.div_ceil(3))
            || !is_fair_share(own.index_bytes, all.index_bytes, index_limit)
            || key_is_exhausted
        {
            return false;
        }
        if cost.all.entries == 0 {
            return true;
        }
        let (dram_bytes, dram_objects) = self.dram_room_for_pins();
        let (disk_bytes, disk_objects) = self.disk.room_for_caches();
        let usage = self.namespaces.usage(entry.generation);
        let fits_quota = |quota| {
            let own = totals.quota_bytes.get(&(owner, entry.generation)).unwrap_or(&0);
            let added = cost.quota_bytes;
            is_fair_share(own + added, usage.totals.pinned_bytes + added, pin_limit(quota))
        };
        let is_written = self.disk.copy(id).state == DiskState::Written;
        is_fair_share(own.bytes, all.bytes, pin_limit(dram_bytes.max(disk_bytes)))
            && is_fair_share(own.entries, all.entries, pin_limit(dram_objects.max(disk_objects)))
            && usage.quota.is_none_or(fits_quota)
            && entry.block.as_ref().is_none_or(|block| is_written || self.can_keep_pinned(block))
    }

    /// Returns false if a cap forbids the pin.
    pub(super) fn pin(&mut self, id: EntryId, owner: Owner, expiry: Timestamp) -> bool {
        let cost = self.next_pin_cost(id, owner);
        if !self.allows_pin(id, owner, cost) {
            return false;
        }
        self.pins.totals.count(owner, self.index[id].generation, cost, ADD);
        self.pins.add(id, owner, expiry);
        self.set_pin_count(id, self.index[id].pins + 1);
        // Once a pinned value is on disk, it no longer has to hold DRAM.
        if self.index[id].block.is_some() {
            self.queue_if_absent_from_disk(id);
        }
        true
    }

    /// Takes a pin out of the pins and their totals, but leaves its entry's count of pins as it is.
    pub(super) fn forget_pin(&mut self, pin: Pin) {
        self.pins.remove(pin);
        let cost = self.next_pin_cost(pin.entry, pin.owner);
        self.pins.totals.count(pin.owner, self.index[pin.entry].generation, cost, SUBTRACT);
    }

    pub(super) fn unpin(&mut self, pin: Pin) {
        self.forget_pin(pin);
        self.set_pin_count(pin.entry, self.index[pin.entry].pins - 1);
        self.gpu.release(pin.entry);
    }

    /// Counts a view that a client has of the previous process, whatever the cap.
    pub fn inherit_view(&self, block: &Block) -> Option<View> {
        self.views.add(block, |_, _| true)
    }

    /// Keeps a value's pages for a client whose other views have `own_bytes`. `None` means that the
    /// client has to copy the value instead.
    pub fn view(&self, block: &Block, kind: NamespaceKind, own_bytes: u64) -> Option<View> {
        let capacity = self.dram.capacity_bytes();
        let unevictable = match kind {
            NamespaceKind::Cache => self.dram.totals.kept_pages.bytes(),
            // A view of a retained value holds pages that eviction could not free anyway.
            _ => self.dram.totals.pages_kept_by_pins.bytes(),
        };
        self.views.add(block, |bytes, new_total| match new_total {
            Some(all) => {
                is_fair_share(own_bytes + bytes, all, (capacity - unevictable).div_ceil(3))
            }
            None => own_bytes + bytes <= capacity / 4,
        })
    }
}
