//! Finding a value to read, and starting to copy it from another tier if it is not in DRAM.

use super::store_guard::StoreGuard;
use crate::core::copies::disk::DiskState;
use crate::core::index::EntryId;
use crate::core::store::disk::loads::Purpose;
use crate::core::store::room::Need;
use crate::core::value::{Loading, Lookup, Value, WouldBlock, is_in_pools, matches};
use tensortier_common::cache::Loss;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{GetItem, WriteOptions};
use tensortier_common::{Status, Tier};

impl StoreGuard<'_> {
    /// Looks a value up for a client, which counts as an access.
    ///
    /// `may_hold` is asked first, with the value's size. If it declines, nothing is counted and the result
    /// is `None`. Its budget is a share of DRAM, so for a value that is read from the GPU the size is
    /// multiplied by DRAM's capacity over the GPU's. A client can then hold the same share of either.
    pub fn get(
        &mut self,
        item: &GetItem<'_>,
        may_hold: impl FnOnce(u64) -> bool,
    ) -> Result<Option<Lookup>, WouldBlock> {
        let Some(id) = self.find(item.key) else {
            self.store.stats.counters.misses +=
                u64::from(self.store.counts_misses(self.generation));
            return Ok(Some(Lookup::Ready(Err(Status::NotFound))));
        };
        let size = self.store.size(id);
        let layout = self.store.index[id].layout();
        if !matches(item, size, &layout) {
            return Ok(Some(Lookup::Ready(Err(Status::Mismatch))));
        }
        let opened_pools = match item.placement {
            Placement::Ipc => !self.store.call.locality.unopened_pools,
            _ => 0,
        };
        let on_gpu = self.store.gpu.block(id).filter(|it| is_in_pools(it, opened_pools)).cloned();
        let held_bytes = match on_gpu {
            Some(_) => self.store.gpu.scale_to_dram(size, self.store.dram.capacity_bytes()),
            None => size,
        };
        if !may_hold(held_bytes) {
            return Ok(None);
        }
        let store = &mut *self.store;
        store.access(id, &mut self.run, if on_gpu.is_some() { Tier::Gpu } else { Tier::Dram });
        let was_fetched = store.index[id].fetched;
        if was_fetched {
            store.index.update(id, |entry| entry.fetched = false);
        }
        if let Some(block) = on_gpu.or_else(|| store.index[id].block.clone()) {
            let tier = match block.is_on_gpu() {
                _ if was_fetched => Tier::Object,
                true => Tier::Gpu,
                false => Tier::Dram,
            };
            store.stats.counters.gpu_hits += u64::from(block.is_on_gpu());
            store.count_hits(tier, 1, size);
            let checksum = store.index[id].checksum;
            return Ok(Some(Lookup::Ready(Ok(Value { block, layout, checksum }))));
        }
        let purpose = Purpose::Get { to_gpu: item.placement != Placement::Host };
        Ok(Some(match self.bring_to_dram(id, purpose)? {
            Ok(loading) => Lookup::Loading(loading.for_reader(opened_pools)),
            Err(status) => {
                self.store.stats.counters.misses += u64::from(status == Status::NotFound);
                Lookup::Ready(Err(status))
            }
        }))
    }

    /// Starts to copy an entry into DRAM. A retained value always comes from disk, since only the
    /// copy there is verified against its checksum on every read.
    fn bring_to_dram(
        &mut self,
        id: EntryId,
        purpose: Purpose,
    ) -> Result<Result<Loading, Status>, WouldBlock> {
        if !self.is_cache() || self.store.gpu.block(id).is_none() {
            return self.store.load(id, purpose);
        }
        let loading = self.store.copy_to_dram(id, Need::Load)?;
        // A copy from the GPU hardly ever fails, so its hit is counted at once.
        if loading.is_some() && matches!(purpose, Purpose::Get { .. }) {
            self.store.count_hits(Tier::Gpu, 1, self.store.size(id));
        }
        Ok(loading.ok_or(Status::NotFound))
    }

    /// Starts to copy a value from DRAM to the GPU, if that has room. It does not count as an access.
    pub fn promote(&mut self, key: &[u8]) -> Result<Option<Loading>, WouldBlock> {
        self.find(key).map_or(Ok(None), |id| self.store.promote(id))
    }

    /// Starts to load the keys from disk, up to half of DRAM, and as far as that needs no wait.
    pub fn preload(&mut self, keys: &[&[u8]]) {
        if !self.store.disk.is_enabled() {
            return;
        }
        let mut room = self.store.dram.capacity_bytes() / 2;
        for key in keys {
            let Some(id) = self.find(key).filter(|&id| self.store.gpu.block(id).is_none()) else {
                continue;
            };
            let Some(left) = room.checked_sub(self.store.size(id)) else { return };
            room = left;
            // The loads of the other keys must not evict this one.
            self.store.announce(id, &mut self.run);
            if self.store.index[id].block.is_none() && self.store.load(id, Purpose::Use).is_err() {
                return;
            }
        }
    }

    /// Keeps the key from eviction until a get or a put that is about to come. Returns whether it
    /// exists.
    pub fn announce(&mut self, key: &[u8]) -> bool {
        self.find(key).map(|id| self.store.announce(id, &mut self.run)).is_some()
    }

    /// Starts to read a value's record, only to verify it. `None` if the value is not on disk, or if
    /// DRAM has no room for the read.
    pub fn verify_record(&mut self, key: &[u8]) -> Result<Option<Loading>, WouldBlock> {
        match self.find(key).filter(|&id| self.store.disk.copy(id).state == DiskState::Written) {
            Some(id) => Ok(self.store.load(id, Purpose::Scrub)?.ok()),
            None => Ok(None),
        }
    }

    /// The value, if it is in DRAM. It does not count as an access.
    pub fn peek(&mut self, key: &[u8]) -> Option<Value> {
        let id = self.find(key)?;
        let entry = &self.store.index[id];
        Some(Value {
            block: entry.block.clone()?,
            layout: entry.layout(),
            checksum: entry.checksum,
        })
    }

    /// The value from any of the node's own tiers, in DRAM, with the options that would store it
    /// again. It is for copies to other nodes and tiers, and does not count as an access.
    pub fn read_for_copy(&mut self, key: &[u8]) -> Result<(Lookup, WriteOptions), WouldBlock> {
        let Some(id) = self.find(key) else {
            return Ok((Lookup::Ready(Err(Status::NotFound)), WriteOptions::default()));
        };
        let expiry = self.store.index[id].expiry;
        let options = WriteOptions {
            ttl: expiry.time().map(|time| time.since(self.store.call.now)),
            durable: self.store.disk.copy(id).durable,
            device: 0,
            lease: expiry.lease(),
        };
        let lookup = match self.peek(key) {
            Some(value) => Lookup::Ready(Ok(value)),
            None => match self.bring_to_dram(id, Purpose::Use)? {
                Ok(loading) => Lookup::Loading(loading),
                Err(status) => Lookup::Ready(Err(status)),
            },
        };
        Ok((lookup, options))
    }

    /// Records that a value in DRAM has failed its checksum. If it is on disk too, the next get reads it
    /// from there. Otherwise a cache drops it, so that it can be put again.
    pub fn report_damage(&mut self, key: &[u8], damaged: &Value) {
        self.store.stats.counters.checksum_failures += 1;
        let Some(id) = self.find(key) else { return };
        if self.store.index[id].block.as_ref() != Some(&damaged.block) {
            return;
        }
        // A copy on the GPU may have been made from the damaged one.
        self.store.drop_gpu_copy(id);
        if self.store.disk.copy(id).state == DiskState::Written {
            self.store.set_dram_copy(id, None);
        } else if self.is_cache() {
            self.store.discard(id, Loss::Damaged);
        }
    }
}
