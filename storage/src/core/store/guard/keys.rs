//! The operations on a key that move no value. None of them affects the eviction order.

use super::store_guard::StoreGuard;
use crate::core::index::EntryId;
use crate::core::pins::{Owner, Pin};
use std::task::Poll;
use std::time::Duration;
use tensortier_common::cache::Loss;
use tensortier_common::{LeaseId, Stat, Status};

impl StoreGuard<'_> {
    pub fn contains(&mut self, key: &[u8]) -> bool {
        self.find(key).is_some()
    }

    pub fn stat(&mut self, key: &[u8]) -> Option<Stat> {
        self.find(key).map(|id| self.describe(id))
    }

    pub fn version(&mut self, key: &[u8]) -> Option<u64> {
        self.find(key).map(|id| self.store.index.version(id))
    }

    /// The bound leases of the split values among the keys. It is quick in a store that has no lease.
    pub fn leases_of_heads(&mut self, keys: &[&[u8]]) -> Vec<LeaseId> {
        let keys = if self.store.has_leases() { keys } else { &[] };
        keys.iter().filter_map(|key| self.stat(key)?.layout.split()?.0.lease()).collect()
    }

    /// Whether the key's value is durable, which makes a value that replaces it durable too.
    pub fn is_durable(&mut self, key: &[u8]) -> bool {
        self.find(key).is_some_and(|id| self.store.disk.copy(id).durable)
    }

    /// Whether a crash would now leave the key as its writes so far have promised. `Ready(false)` means
    /// that this will not come about, since a disk has failed or is full.
    pub fn poll_synced(&mut self, key: &[u8]) -> Poll<bool> {
        let id = self.find(key);
        match self.generation {
            Some(generation) => self.store.poll_synced(self.store.index.hash(generation, key), id),
            None => self.store.poll_manifest_synced(),
        }
    }

    /// A retained key cannot change while a volume that has a record of it is failing, since that
    /// record could not be deleted.
    pub(super) fn check_disks(&self, key: &[u8], id: Option<EntryId>) -> Status {
        let store = &*self.store;
        let generation = self.generation.filter(|_| !self.is_cache() && store.disk.is_enabled());
        let key_hash = generation.map(|generation| store.index.hash(generation, key));
        match key_hash.is_some_and(|key_hash| store.depends_on_faulty_volume(key_hash, id)) {
            true => Status::Unavailable,
            false => Status::Ok,
        }
    }

    pub fn remove(&mut self, key: &[u8]) -> Status {
        match self.prepare_removal(key) {
            Status::Ok => self.apply_removal(key),
            refusal => refusal,
        }
    }

    /// The first half of a replicated removal, which only says whether it is possible.
    pub fn prepare_removal(&mut self, key: &[u8]) -> Status {
        let id = self.find(key);
        self.check_disks(key, id)
    }

    /// The second half, which cannot be refused.
    pub fn apply_removal(&mut self, key: &[u8]) -> Status {
        let Some(id) = self.find(key) else { return Status::NotFound };
        self.store.discard(id, Loss::Removed);
        self.store.stats.counters.removals += 1;
        Status::Ok
    }

    /// Evicts the key's value if it has this checksum, because a remote tier has an earlier value of
    /// the key. A value that is pinned or durable stays, as its client was promised.
    pub fn evict_superseded(&mut self, key: &[u8], checksum: u32) {
        let Some(id) = self.find(key) else { return };
        let entry = &self.store.index[id];
        if entry.checksum == checksum && entry.pins == 0 && !self.store.disk.copy(id).durable {
            self.store.discard(id, Loss::Removed);
        }
    }

    /// Keeps a value from eviction, but not from removal or its own expiry. Returns `Full` if the
    /// owner, or all clients together, would hold more than their share. A cache's split value cannot be
    /// pinned either, since its fragments would stay evictable.
    pub fn pin(&mut self, key: &[u8], owner: Owner, ttl: Duration) -> Status {
        let Some(id) = self.find(key) else { return Status::NotFound };
        if self.is_cache() && self.store.index[id].layout().split().is_some() {
            return Status::Full;
        }
        let expiry = self.store.call.now.after(ttl);
        if self.store.pin(id, owner, expiry) { Status::Ok } else { Status::Full }
    }

    /// Pins the key of a put that has just had `status`, and returns the put's final status. A cache's new
    /// value that cannot be pinned is not kept.
    pub fn pin_after_put(
        &mut self,
        key: &[u8],
        status: Status,
        owner: Owner,
        ttl: Duration,
    ) -> Status {
        match self.pin(key, owner, ttl) {
            Status::Full if self.is_cache() && status == Status::Ok => {
                self.let_go(key, Loss::Removed);
                Status::Full
            }
            Status::Ok => status,
            refusal if self.is_cache() => refusal,
            _ => status,
        }
    }

    /// Ends the owner's pin that would expire first. Returns `NotFound` if it has none on the key.
    pub fn unpin(&mut self, key: &[u8], owner: Owner) -> Status {
        let pin = self.find(key).and_then(|id| self.store.pins.shortest(id, owner));
        self.end_pin(pin)
    }

    /// Ends the pin that the owner has just made with `ttl`, and leaves its earlier ones.
    pub fn retract(&mut self, key: &[u8], owner: Owner, ttl: Duration) -> Status {
        let limit = self.store.call.now.after(ttl);
        let pin = self.find(key).and_then(|id| self.store.pins.longest(id, owner, limit));
        self.end_pin(pin)
    }

    fn end_pin(&mut self, pin: Option<Pin>) -> Status {
        let Some(pin) = pin else { return Status::NotFound };
        self.store.unpin(pin);
        Status::Ok
    }
}
