//! Finding a value to read, and bringing it up from a lower tier.

use super::StoreGuard;
use crate::Timestamp;
use crate::eviction::Use;
use crate::index::{Entry, EntryId};
use crate::store::filer::State;
use crate::store::room::Need;
use crate::store::{DRAM, Loading, Value, WouldBlock};
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{GetItem, WriteOptions};
use tensortier_common::{Status, Tier};

/// What a get finds.
#[derive(Debug)]
pub enum Lookup {
    Ready(Result<Value, Status>),
    Cold(Loading),
}

impl StoreGuard<'_> {
    /// Looks a value up for reading, which counts as a use. `may_hold` is asked first with the
    /// value's size, scaled if it is on the GPU; if it declines, nothing is counted and the result is `None`.
    pub fn get(
        &mut self,
        item: &GetItem<'_>,
        may_hold: impl FnOnce(u64) -> bool,
    ) -> Result<Option<Lookup>, WouldBlock> {
        let Some(id) = self.find(item.key) else {
            self.store.counters.misses += 1;
            return Ok(Some(Lookup::Ready(Err(Status::NotFound))));
        };
        let size = self.store.size(id);
        let layout = self.store.index[id].layout();
        if item.len.is_some_and(|len| len != size) || !layout.accepts(&item.layout) {
            return Ok(Some(Lookup::Ready(Err(Status::Mismatch))));
        }
        let shared = item.placement == Placement::Ipc;
        let promote = item.placement != Placement::Host;
        let on_gpu = self.store.gpu.block(id).filter(|_| shared).cloned();
        let dram_bytes = self.store.pool.capacity_bytes();
        if !may_hold(on_gpu.as_ref().map_or(size, |_| self.store.gpu.weigh(size, dram_bytes))) {
            return Ok(None);
        }
        let cause = self.next_use(Use::Get);
        if on_gpu.is_some() {
            self.count_use_on_gpu(id, cause)
        } else {
            self.count_use(id, cause)
        }
        let Entry { block, checksum, downloaded, .. } = &mut self.store.index[id];
        let downloaded = std::mem::take(downloaded);
        let ready = on_gpu.or_else(|| block.clone());
        if let Some(value) = ready.map(|block| Value { block, layout, checksum: *checksum }) {
            self.store.counters.gpu_hits += u64::from(value.block.is_on_gpu());
            let tier = match value.block.is_on_gpu() {
                _ if downloaded => Tier::Object,
                true => Tier::Gpu,
                false => Tier::Dram,
            };
            self.store.count_hits(tier, 1, size);
            return Ok(Some(Lookup::Ready(Ok(value))));
        }
        Ok(Some(match self.fetch(id, promote)? {
            Ok(mut loading) => {
                loading.from_gpu = shared;
                self.store.count_cold_get(id);
                Lookup::Cold(loading)
            }
            Err(status) => {
                self.store.counters.misses += u64::from(status == Status::NotFound);
                Lookup::Ready(Err(status))
            }
        }))
    }

    /// Starts to bring an entry into DRAM. A retained one comes from its file, which is the master.
    fn fetch(&mut self, id: EntryId, promote: bool) -> Result<Result<Loading, Status>, WouldBlock> {
        match self.is_cache() && self.store.gpu.block(id).is_some() {
            true => Ok(self.store.descend(id, Need::Load)?.ok_or(Status::NotFound)),
            false => self.store.load_to(id, None, promote),
        }
    }

    /// Starts to copy a value from DRAM to the GPU tier, if that has room. It is not a use.
    pub fn raise(&mut self, key: &[u8]) -> Result<Option<Loading>, WouldBlock> {
        self.find(key).map_or(Ok(None), |id| self.store.ascend(id))
    }

    /// Starts to bring the keys into DRAM, as far as half of that goes without a wait.
    pub fn promote(&mut self, keys: &[&[u8]]) {
        let mut room = self.store.pool.capacity_bytes() / 2;
        for key in keys {
            let Some(id) = self.find(key).filter(|&id| self.store.gpu.block(id).is_none()) else {
                continue;
            };
            let Some(left) = room.checked_sub(self.store.size(id)) else { return };
            room = left;
            if self.store.is_in_dram_order(id, self.is_cache()) {
                // The others must not push it out.
                self.store.order.touch(DRAM, id, Use::Notice);
            } else if self.store.index[id].block.is_none() && self.store.load(id, None).is_err() {
                return;
            }
        }
    }

    /// Starts to read a value's record only to verify it. `None` if there is none to read.
    pub(crate) fn verify_record(&mut self, key: &[u8]) -> Result<Option<Loading>, WouldBlock> {
        self.find(key).map_or(Ok(None), |id| self.store.verify_record(id))
    }

    /// A value that is in DRAM. It is not a use.
    pub fn peek(&mut self, key: &[u8]) -> Option<Value> {
        let id = self.find(key)?;
        let entry = &self.store.index[id];
        Some(Value {
            block: entry.block.clone()?,
            layout: entry.layout(),
            checksum: entry.checksum,
        })
    }

    /// A value from any of the node's tiers, and the terms that would store it again. It is not a use.
    pub(crate) fn borrow(&mut self, key: &[u8]) -> Result<(Lookup, WriteOptions), WouldBlock> {
        let Some(id) = self.find(key) else {
            return Ok((Lookup::Ready(Err(Status::NotFound)), WriteOptions::default()));
        };
        let expiry = self.store.index[id].expiry;
        let durable = self.store.filer.filing(id).durable;
        let lease = expiry.lease();
        let ttl =
            (expiry != Timestamp::NEVER && lease.is_none()).then(|| expiry.since(self.store.now));
        let terms = WriteOptions { ttl, durable, device: 0, lease };
        let lookup = match self.peek(key) {
            Some(value) => Lookup::Ready(Ok(value)),
            None => self
                .fetch(id, false)?
                .map_or_else(|status| Lookup::Ready(Err(status)), Lookup::Cold),
        };
        Ok((lookup, terms))
    }

    /// Records that `damaged` failed its checksum. It is read from its file again if it has one.
    /// Otherwise a cache drops it, so that it can be put again.
    pub fn report_damage(&mut self, key: &[u8], damaged: &Value) {
        self.store.counters.checksum_failures += 1;
        let found = self
            .find(key)
            .filter(|&id| self.store.index[id].block.as_ref() == Some(&damaged.block));
        // A copy on the GPU may have been made from the damaged one.
        found.inspect(|&id| self.store.leave_gpu(id));
        match found {
            Some(id) if self.store.filer.filing(id).state == State::Filed => {
                self.store.update(id, |entry, _| entry.block = None)
            }
            Some(id) if self.is_cache() => self.store.discard(id),
            _ => {}
        }
    }
}
