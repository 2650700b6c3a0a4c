//! The two halves of a put: *admission* reserves pages, and *commit* makes the filled pages visible.
//!
//! Between the two, the store's lock is not held and the key is not locked. A replicated put splits
//! its commit further, into `prepare` and `apply`, with the other copies' writes in between.

use super::store_guard::StoreGuard;
use crate::core::eviction::UsageFields;
use crate::core::index::{Entry, EntryId, Expects, GenerationId};
use crate::core::quota::QuotaClaim;
use crate::core::store::room::Need;
use crate::core::store::state::Store;
use crate::core::value::{Admission, Value, WouldBlock};
use crate::time::Expiry;
use std::time::Duration;
use tensortier_common::cache::Usage;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{PutItem, WriteOptions};
use tensortier_common::{Status, Tier};
use tensortier_platform::pages::footprint;

/// A put into a full cache reserves about this part of DRAM at a time.
const EVICTING_WINDOW_SHARE: u64 = 128;

impl StoreGuard<'_> {
    fn need(&self) -> Need {
        if self.is_cache() { Need::CachePut } else { Need::RetainedPut }
    }

    fn refuse(&mut self) -> Status {
        self.store.stats.counters.refusals += 1;
        Status::Full
    }

    /// What a put of `len` bytes adds to the namespace.
    fn growth(&self, existing: Option<EntryId>, len: u64) -> u64 {
        match existing {
            None => footprint(len),
            Some(_) if self.is_cache() => 0,
            Some(id) => footprint(len).saturating_sub(footprint(self.store.size(id))),
        }
    }

    /// Empty values take no bytes, and retained ones are never evicted. So that they cannot fill the
    /// index, a quota allows only as many keys as it would allow values of one byte.
    fn has_quota_for_key(&self) -> bool {
        let Some(quota) = self.quota().filter(|_| !self.is_cache()) else { return true };
        let keys =
            self.generation.map_or(0, |generation| self.store.namespaces.objects(generation));
        keys < quota / footprint(1)
    }

    fn make_quota_room(&mut self, bytes: u64) -> Result<bool, WouldBlock> {
        match self.generation {
            Some(generation) => self.store.make_quota_room(generation, bytes),
            None => Ok(self.quota().is_none_or(|quota| bytes <= quota)),
        }
    }

    /// Calls `reserve` if the quota has room. The commit checks the quota again, and decides. This
    /// check only keeps a namespace that is at its quota from evicting the values of others.
    fn within_quota(
        &mut self,
        key: &[u8],
        len: u64,
        reserve: impl FnOnce(&mut Self) -> Result<Admission, WouldBlock>,
    ) -> Result<Admission, WouldBlock> {
        if self.quota().is_none() || len > self.store.dram.capacity_bytes() {
            return reserve(self);
        }
        let existing = self.find(key);
        let growth = self.growth(existing, len);
        if growth > 0 && !self.make_quota_room(self.admitted_bytes + growth)? {
            return Ok(Admission::Decided(Status::Full));
        }
        let admission = reserve(self)?;
        self.admitted_bytes += if admission.is_reserved() { growth } else { 0 };
        Ok(admission)
    }

    /// Whether a cache's put that has reserved `bytes` should commit them before it admits `len` more.
    /// Values that are not committed cannot be evicted, so a long prompt would otherwise displace
    /// entries that are worth more than its own tail.
    pub fn should_commit_first(&self, bytes: u64, len: u64) -> bool {
        let dram = &self.store.dram;
        self.is_cache()
            && bytes >= (dram.capacity_bytes() / EVICTING_WINDOW_SHARE).max(1)
            && dram.free_bytes() < footprint(len)
    }

    /// Reserves pages in DRAM for a value. A `Full` may no longer hold once the other puts that this
    /// guard has admitted are committed, since they may overwrite larger values.
    pub fn admit(&mut self, key: &[u8], len: u64) -> Result<Admission, WouldBlock> {
        self.within_quota(key, len, |guard| guard.reserve(key, len))
    }

    /// [`StoreGuard::admit`], whatever the quota.
    pub fn reserve(&mut self, key: &[u8], len: u64) -> Result<Admission, WouldBlock> {
        if len > self.store.dram.capacity_bytes() {
            return Ok(Admission::Decided(Status::TooLarge));
        }
        if self.is_cache() && self.announce(key) {
            return Ok(Admission::Decided(Status::Exists));
        }
        Ok(match self.store.allocate(len, self.need())? {
            Some(block) => Admission::Reserved(block),
            None => Admission::Decided(Status::Full),
        })
    }

    /// [`StoreGuard::admit`], in the tier that suits the item. A new cache entry whose client can fill
    /// device memory gets its pages there, if any can be had.
    ///
    /// A caller that `holds_pages` is told to wait for pages that transfers hold there, since those may be
    /// its own, which it frees by committing them.
    pub fn admit_item(
        &mut self,
        &PutItem { key, len, placement, .. }: &PutItem<'_>,
        durable: bool,
        holds_pages: bool,
    ) -> Result<Admission, WouldBlock> {
        self.within_quota(key, len, |guard| {
            // A durable value has to reach a disk at once, for which it needs DRAM anyway.
            if placement == Placement::Ipc
                && !durable
                && guard.is_cache()
                && len <= guard.store.dram.capacity_bytes()
                && guard.find(key).is_none()
                && let Some(block) = guard.store.allocate_on_gpu(len, holds_pages)?
            {
                return Ok(Admission::Reserved(block));
            }
            guard.reserve(key, len)
        })
    }

    /// Ends a put that was decided at its admission. It is called in the put's place among the batch's
    /// commits, so that the accesses are counted in the order of the batch.
    pub fn finish_without_payload(
        &mut self,
        key: &[u8],
        status: Status,
        options: WriteOptions,
    ) -> Status {
        match (status, self.find(key)) {
            (Status::Full, _) => self.refuse(),
            (Status::Exists, Some(id)) => self.keep_existing(id, options),
            // The value has been evicted since, and there is nothing left to make durable.
            (Status::Exists, None) if options.durable => Status::Timeout,
            _ => status,
        }
    }

    fn keep_existing(&mut self, id: EntryId, options: WriteOptions) -> Status {
        if self.arriving.is_none() {
            self.store.access(id, &mut self.run, Tier::Dram);
        }
        if options.durable && !self.store.disk.is_enabled() {
            return Status::Unavailable;
        } else if options.durable {
            self.store.make_durable(id);
        }
        Status::Exists
    }

    /// Makes a filled value visible. Of racing puts, a cache keeps the first to be committed, and a
    /// retained namespace keeps the last.
    pub fn commit(
        &mut self,
        key: &[u8],
        value: Value,
        options: WriteOptions,
    ) -> Result<Status, WouldBlock> {
        let existing = self.find(key);
        if let Some(id) = existing.filter(|_| self.is_cache()) {
            return Ok(self.keep_existing(id, options));
        }
        if self.create_namespace().is_err() {
            return Ok(self.refuse());
        }
        Ok(match self.make_room(key, existing, &value, options, !self.takes_surplus, &mut 0)? {
            Status::Ok => {
                // Versions follow the clock, so that none comes again after a restart without disks.
                let version = self.store.retained.next_version.max(self.store.call.now.nanos());
                self.store.retained.next_version = version + 1;
                self.write(key, self.if_still_there(existing), value, options, version)
            }
            refusal => refusal,
        })
    }

    /// Commits a cache entry that comes from another node, where it had `usage`. It keeps its class and
    /// its age, and counts neither as a use nor as a put. An entry that is here already keeps the later
    /// of the two usages. With the default usage, the entry is among the first to be evicted.
    pub fn commit_with_usage(
        &mut self,
        key: &[u8],
        value: Value,
        options: WriteOptions,
        usage: Usage,
    ) -> Result<Status, WouldBlock> {
        self.store.learning.history.catch_up_with(usage);
        let is_older = |store: &Store, id| store.usage(id).is_older_than(usage);
        if let Some(id) = self.find(key).filter(|&id| self.is_cache() && is_older(self.store, id)) {
            self.store.move_use(id, usage, Tier::Dram);
        }
        self.arriving = Some(usage);
        let status = self.commit(key, value, options);
        self.arriving = None;
        status
    }

    /// Commits a value that a remote tier had.
    pub fn commit_fetched(
        &mut self,
        key: &[u8],
        value: Value,
        ttl: Option<Duration>,
    ) -> Result<Status, WouldBlock> {
        let status = self.commit(key, value, WriteOptions { ttl, ..WriteOptions::default() })?;
        if let Some(id) = self.find(key).filter(|_| status == Status::Ok) {
            self.store.index.update(id, |entry| entry.fetched = true);
            self.store.index[id].set_expects(Expects::Announced);
        }
        Ok(status)
    }

    /// The first half of a replicated commit. It makes room for the value, and changes no key.
    ///
    /// `promised` counts the new entries that have been prepared and not yet applied. Only a write with
    /// a `claim` is held to the quota: a follower does not refuse what its primary has taken.
    pub fn prepare(
        &mut self,
        key: &[u8],
        value: &Value,
        options: WriteOptions,
        claim: Option<&QuotaClaim>,
        promised: &mut u64,
    ) -> Result<Status, WouldBlock> {
        let existing = self.find(key);
        let growth = self.growth(existing, value.block.size());
        let status = self.make_room(key, existing, value, options, claim.is_some(), promised)?;
        if let (Status::Ok, Some(claim), Some(generation)) = (status, claim, self.generation) {
            self.store.namespaces.usage(generation).claim(growth, claim);
        }
        Ok(status)
    }

    /// The second half, which cannot be refused. The namespace must exist.
    pub fn apply(
        &mut self,
        key: &[u8],
        value: Value,
        options: WriteOptions,
        version: u64,
        claim: Option<&QuotaClaim>,
    ) -> Status {
        claim.inspect(|claim| claim.release());
        let existing = self.find(key);
        self.write(key, existing, value, options, version)
    }

    /// Replaces damaged bytes with a good copy of them, and has that written to disk again. Returns
    /// false if the key no longer has this version.
    pub fn repair(&mut self, key: &[u8], version: u64, good: Value) -> bool {
        let store = &mut *self.store;
        let is_same = |&id: &EntryId| {
            store.index.version(id) == version
                && store.index[id].checksum == good.checksum
                && store.size(id) == good.block.size()
        };
        let found = self.generation.and_then(|generation| store.index.find(generation, key));
        let Some(id) = found.filter(is_same) else { return false };
        store.drop_gpu_copy(id);
        store.set_dram_copy(id, Some(good.block));
        store.start_rewriting(id);
        store.stats.counters.mended_values += 1;
        true
    }

    /// Making room may end the lease of the very value that a put replaces.
    fn if_still_there(&self, existing: Option<EntryId>) -> Option<EntryId> {
        existing.filter(|&id| self.store.index.get(id).is_some())
    }

    /// Makes room for a value under every limit but DRAM's bytes, which its admission has seen to.
    /// Returns `Ok`, or the status with which the put is refused.
    fn make_room(
        &mut self,
        key: &[u8],
        existing: Option<EntryId>,
        value: &Value,
        options: WriteOptions,
        under_quota: bool,
        promised: &mut u64,
    ) -> Result<Status, WouldBlock> {
        let label_len = key.len() + value.layout.as_bytes().len();
        let size = value.block.size();
        if options.durable || existing.is_some_and(|id| self.store.disk.copy(id).durable) {
            match self.store.disk.can_keep(label_len, size) {
                Err(Status::Full) => return Ok(self.refuse()),
                Err(status) => return Ok(status),
                Ok(()) => {}
            }
        }
        if !self.is_cache() && self.store.cannot_flag_unwritten() {
            return Ok(Status::Unavailable);
        }
        if under_quota && self.quota().is_some() {
            let has_bytes = self.make_quota_room(self.growth(existing, size))?;
            if !has_bytes || (existing.is_none() && !self.has_quota_for_key()) {
                return Ok(self.refuse());
            }
        }
        let expires = options.ttl.is_some() || options.lease.is_some();
        let entry_bytes = self.store.index_bytes_for(label_len, self.is_cache(), expires);
        let index_growth = match self.if_still_there(existing) {
            Some(id) => entry_bytes.saturating_sub(self.store.index_bytes_of(id)),
            None => entry_bytes * (*promised + 1),
        };
        if !self.store.make_index_room(index_growth, self.need())? {
            return Ok(self.refuse());
        }
        if !self.store.make_record_room(label_len, &value.block)? {
            return Ok(self.refuse());
        }
        let is_in_dram = |id: EntryId| self.store.index[id].block.is_some();
        if !value.block.is_on_gpu() && !self.if_still_there(existing).is_some_and(is_in_dram) {
            if !self.store.make_object_room(self.need(), *promised)? {
                return Ok(self.refuse());
            }
            *promised += 1;
        }
        Ok(self.check_disks(key, self.if_still_there(existing)))
    }

    #[inline]
    fn usage_for_put(&mut self, generation: GenerationId, key: &[u8]) -> Usage {
        if !self.is_cache() {
            return self.store.retained_usage(&mut self.run);
        }
        let hash = self.store.history_hash(generation, key);
        let arriving = self.arriving.inspect(|&usage| self.store.adopt(hash, usage));
        arriving.unwrap_or_else(|| self.store.use_new(hash, &mut self.run))
    }

    fn write(
        &mut self,
        key: &[u8],
        existing: Option<EntryId>,
        Value { block, layout, checksum }: Value,
        options: WriteOptions,
        version: u64,
    ) -> Status {
        let generation = self.generation.expect("the namespace has been created");
        let usage = self.usage_for_put(generation, key);
        let store = &mut *self.store;
        if self.arriving.is_none() {
            store.stats.counters.puts += 1;
            store.stats.counters.put_bytes += block.size();
        }
        let expiry = match (options.lease, options.ttl) {
            (Some(lease), _) => Expiry::with_lease(lease),
            (None, Some(ttl)) => Expiry::at(store.call.now.after(ttl)),
            (None, None) => Expiry::NEVER,
        };
        let mut entry = Entry::new(generation, key, &layout, checksum, expiry);
        let on_gpu = block.is_on_gpu().then(|| block.clone());
        entry.block = on_gpu.is_none().then_some(block);
        let id = match existing {
            Some(id) => {
                store.drop_gpu_copy(id);
                store.set_usage(id, usage, Tier::Dram);
                store.replace_value(id, entry);
                id
            }
            None => store.insert(entry, usage),
        };
        if store.has_version(id) {
            store.index.set_version(id, version);
        }
        match on_gpu {
            Some(block) => store.add_unverified_gpu_copy(id, block, options.device),
            None => store.start_writing(id, options),
        }
        store.dram.pool.announce_change();
        Status::Ok
    }
}
