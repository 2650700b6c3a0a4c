//! The two halves of a put: reserving pages, and making the filled ones visible.

use super::StoreGuard;
use crate::eviction::Use;
use crate::index::{Entry, EntryId};
use crate::store::room::Need;
use crate::store::{Value, WouldBlock};
use crate::{BlockMut, Claim, Timestamp};
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::wire::WriteOptions;
use tensortier_platform::pages::footprint;

/// The answer to the first half of a put.
#[derive(Debug)]
pub enum Admission {
    /// Fill and freeze these pages, then [`StoreGuard::commit`]. Dropping them abandons the put.
    Reserved(BlockMut),
    /// The put needs no payload.
    Settled(Status),
}

impl Admission {
    pub fn block(&self) -> Option<&BlockMut> {
        if let Self::Reserved(block) = self { Some(block) } else { None }
    }
}

impl StoreGuard<'_> {
    fn need(&self) -> Need {
        if self.is_cache() { Need::CachePut } else { Need::RetainedPut }
    }

    fn refuse(&mut self) -> Status {
        self.store.counters.refusals += 1;
        Status::Full
    }

    /// The most that the namespace may hold on this node.
    pub(crate) fn quota(&self) -> Option<u64> {
        match self.generation {
            Some(generation) => self.store.namespaces.share(generation).quota,
            None => self.store.namespaces.quota(self.namespace.name),
        }
    }

    /// What a put of `len` bytes adds to the namespace.
    fn growth(&self, existing: Option<EntryId>, len: u64) -> u64 {
        match existing {
            None => footprint(len),
            Some(_) if self.is_cache() => 0,
            Some(id) => footprint(len).saturating_sub(footprint(self.store.size(id))),
        }
    }

    /// Empty values take no bytes, and retained ones are never evicted. So that they cannot take every
    /// place in the index, a quota allows only as many keys as it would values of one byte.
    fn has_quota_for_key(&self) -> bool {
        let Some(quota) = self.quota().filter(|_| !self.is_cache()) else { return true };
        let keys =
            self.generation.map_or(0, |generation| self.store.namespaces.objects(generation));
        keys < quota / footprint(1)
    }

    fn find_quota_room(&mut self, bytes: u64) -> Result<bool, WouldBlock> {
        match self.generation {
            Some(generation) => self.store.find_quota_room(generation, bytes),
            None => Ok(self.quota().is_none_or(|quota| bytes <= quota)),
        }
    }

    /// The commit has the last word on the quota. Asking before `reserve` as well keeps a namespace
    /// that is at its quota from taking pages from the others.
    fn within_quota(
        &mut self,
        key: &[u8],
        len: u64,
        reserve: impl FnOnce(&mut Self) -> Result<Admission, WouldBlock>,
    ) -> Result<Admission, WouldBlock> {
        if self.quota().is_none() || len > self.store.pool.capacity_bytes() {
            return reserve(self);
        }
        let existing = self.find(key);
        let growth = self.growth(existing, len);
        if growth > 0 && !self.find_quota_room(self.admitted_bytes + growth)? {
            return Ok(Admission::Settled(Status::Full));
        }
        let admission = reserve(self)?;
        self.admitted_bytes += admission.block().map_or(0, |_| growth);
        Ok(admission)
    }

    /// Reserves pages for a value. Nothing is visible, and the key is not locked. `Full` may
    /// change once the others that this turn has admitted are committed.
    pub fn admit(&mut self, key: &[u8], len: u64) -> Result<Admission, WouldBlock> {
        self.within_quota(key, len, |turn| turn.reserve(key, len))
    }

    /// [`StoreGuard::admit`], whatever the quota.
    pub(crate) fn reserve(&mut self, key: &[u8], len: u64) -> Result<Admission, WouldBlock> {
        if len > self.store.pool.capacity_bytes() {
            return Ok(Admission::Settled(Status::TooLarge));
        }
        if self.is_cache() && self.touch(key) {
            return Ok(Admission::Settled(Status::Exists));
        }
        Ok(match self.store.find_space(len, self.need())? {
            Some(block) => Admission::Reserved(block),
            None => Admission::Settled(Status::Full),
        })
    }

    /// [`StoreGuard::admit`], but with pages on the GPU if the value may be only there and they can be
    /// had. With `yielding`, space there that transfers hold is worth a delay.
    pub fn admit_to_gpu(
        &mut self,
        key: &[u8],
        len: u64,
        yielding: bool,
    ) -> Result<Admission, WouldBlock> {
        self.within_quota(key, len, |turn| {
            if turn.is_cache()
                && len <= turn.store.pool.capacity_bytes()
                && turn.find(key).is_none()
                && let Some(block) = turn.store.find_gpu_space(len, yielding)?
            {
                return Ok(Admission::Reserved(block));
            }
            turn.reserve(key, len)
        })
    }

    /// Ends a put that was settled at admission, in its place among the batch's commits, so that
    /// the order of use is the batch's.
    pub fn settle(&mut self, key: &[u8], status: Status, terms: WriteOptions) -> Status {
        match (status, self.find(key)) {
            (Status::Full, _) => self.refuse(),
            (Status::Exists, Some(id)) => self.keep_existing(id, terms),
            // It has been evicted since, and there is nothing left to make durable.
            (Status::Exists, None) if terms.durable => Status::Timeout,
            _ => status,
        }
    }

    fn keep_existing(&mut self, id: EntryId, terms: WriteOptions) -> Status {
        let cause = self.next_use(Use::Put);
        self.count_use(id, cause);
        if terms.durable && !self.store.filer.is_on() {
            return Status::Unavailable;
        } else if terms.durable {
            self.store.make_durable(id);
        }
        Status::Exists
    }

    /// Makes a filled value visible. Of racing puts, a cache keeps the first to get here and a
    /// retained namespace the last.
    pub fn commit(
        &mut self,
        key: &[u8],
        value: Value,
        terms: WriteOptions,
    ) -> Result<Status, WouldBlock> {
        let existing = self.find(key);
        if let Some(id) = existing.filter(|_| self.is_cache()) {
            return Ok(self.keep_existing(id, terms));
        }
        if self.create_namespace().is_err() {
            return Ok(self.refuse());
        }
        Ok(match self.make_way(key, existing, &value, terms, true, &mut 0)? {
            Status::Ok => {
                let version = self.store.next_version;
                self.store.next_version += 1;
                self.write(key, self.surviving(existing), value, terms, version)
            }
            refusal => refusal,
        })
    }

    /// Commits a value that the object tier had.
    pub(crate) fn commit_download(
        &mut self,
        key: &[u8],
        value: Value,
        ttl: Option<Duration>,
    ) -> Result<Status, WouldBlock> {
        let status = self.commit(key, value, WriteOptions { ttl, ..WriteOptions::default() })?;
        if let Some(id) = self.find(key).filter(|_| status == Status::Ok) {
            self.store.index[id].downloaded = true;
            self.count_use(id, Use::Notice);
        }
        Ok(status)
    }

    /// The first half of a commit, for a write that other nodes must take before it is visible.
    /// `promised` counts the new entries that have been prepared and not yet applied. Only a write
    /// with a `claim` is held to the quota: a copy of one that another node has taken is not.
    pub fn prepare(
        &mut self,
        key: &[u8],
        value: &Value,
        terms: WriteOptions,
        claim: Option<&Claim>,
        promised: &mut u64,
    ) -> Result<Status, WouldBlock> {
        let existing = self.find(key);
        let growth = self.growth(existing, value.block.size());
        let status = self.make_way(key, existing, value, terms, claim.is_some(), promised)?;
        if let (Status::Ok, Some(claim), Some(generation)) = (status, claim, self.generation) {
            self.store.namespaces.share(generation).set_aside(growth, claim);
        }
        Ok(status)
    }

    /// The second half, which cannot fail. The namespace must exist.
    pub fn apply(
        &mut self,
        key: &[u8],
        value: Value,
        terms: WriteOptions,
        version: u64,
        claim: Option<&Claim>,
    ) -> Status {
        claim.inspect(|claim| claim.release());
        let existing = self.find(key);
        self.write(key, existing, value, terms, version)
    }

    /// Replaces the bytes of a value with a good copy of them, if the key still has this version.
    pub fn mend(&mut self, key: &[u8], version: u64, good: Value) -> bool {
        let same = |&id: &EntryId| {
            let entry = &self.store.index[id];
            (self.store.index.version(id), entry.checksum, self.store.size(id))
                == (version, good.checksum, good.block.size())
        };
        let found = self.generation.and_then(|generation| self.store.index.find(generation, key));
        let Some(id) = found.filter(same) else { return false };
        self.store.leave_gpu(id);
        self.store.install(id, good.block, WriteOptions::default());
        self.store.counters.mended_values += 1;
        true
    }

    /// Making room may end the lease of the value that a put replaces.
    fn surviving(&self, existing: Option<EntryId>) -> Option<EntryId> {
        existing.filter(|&id| self.store.index.get(id).is_some())
    }

    fn make_way(
        &mut self,
        key: &[u8],
        existing: Option<EntryId>,
        value: &Value,
        terms: WriteOptions,
        under_quota: bool,
        promised: &mut u64,
    ) -> Result<Status, WouldBlock> {
        if terms.durable || existing.is_some_and(|id| self.store.filer.filing(id).durable) {
            match self
                .store
                .filer
                .can_keep(key.len() + value.layout.as_bytes().len(), value.block.size())
            {
                Err(Status::Full) => return Ok(self.refuse()),
                Err(status) => return Ok(status),
                Ok(()) => {}
            }
        }
        if !self.is_cache() && self.store.cannot_flag_unwritten() {
            return Ok(Status::Unavailable);
        }
        if under_quota
            && self.quota().is_some()
            && !self.find_quota_room(self.growth(existing, value.block.size()))?
        {
            return Ok(self.refuse());
        }
        if under_quota && existing.is_none() && !self.has_quota_for_key() {
            return Ok(self.refuse());
        }
        let label_len = key.len() + value.layout.as_bytes().len();
        let expires = terms.ttl.is_some() || terms.lease.is_some();
        let entry_bytes = self.store.index_bytes_for(label_len, self.is_cache(), expires);
        let index_growth = match self.surviving(existing) {
            Some(id) => entry_bytes.saturating_sub(self.store.index_bytes_of(id)),
            None => entry_bytes * (*promised + 1),
        };
        if !self.store.find_index_bytes(index_growth, self.need())? {
            return Ok(self.refuse());
        }
        let existing = self.surviving(existing);
        if !value.block.is_on_gpu()
            && existing.is_none_or(|id| self.store.index[id].block.is_none())
        {
            if !self.store.find_index_room(self.need(), *promised)? {
                return Ok(self.refuse());
            }
            *promised += 1;
        }
        Ok(self.check_disks(key, self.surviving(existing)))
    }

    fn write(
        &mut self,
        key: &[u8],
        existing: Option<EntryId>,
        value: Value,
        terms: WriteOptions,
        version: u64,
    ) -> Status {
        let Value { block, layout, checksum } = value;
        let generation = self.generation.expect("it has been created");
        self.store.counters.puts += 1;
        self.store.counters.put_bytes += block.size();
        let expiry = match terms.lease {
            Some(lease) => Timestamp::of_lease(lease),
            None => terms.ttl.map_or(Timestamp::NEVER, |ttl| self.store.now.after(ttl)),
        };
        let entry = Entry::new(generation, key, &layout, checksum, expiry);
        self.store.cause = self.next_use(Use::Put);
        let id = match existing {
            Some(id) => {
                self.store.leave_gpu(id);
                self.store.relabel(id, entry);
                self.count_use(id, self.store.cause);
                id
            }
            None => self.store.insert(entry),
        };
        if !self.is_cache() || self.store.filer.is_on() {
            self.store.index.set_version(id, version);
        }
        match block.is_on_gpu() {
            true => self.store.install_on_gpu(id, block, terms),
            false => self.store.install(id, block, terms),
        }
        self.store.cause = Use::ALONE;
        self.store.pool.announce_change();
        Status::Ok
    }
}
