//! The operations on keys. Those that move values are in `put` and `get`.

mod get;
mod put;

pub use get::Lookup;
pub use put::Admission;

use super::{DRAM, Store};
use crate::eviction::Use;
use crate::index::EntryId;
use crate::namespaces::GenerationId;
use crate::{Namespace, NamespaceError, Owner};
use std::task::Poll;
use std::time::Duration;
use tensortier_common::{KeyInfo, KeyPage, NamespaceKind, Stat, Status, Tier};

/// With the longest keys and layouts, a page still fits a frame.
const KEYS_PER_PAGE: usize = 256;
const ENTRIES_SEEN_PER_PAGE: u64 = 65_536;

/// Exclusive use of the store, for one namespace, at one moment, for a bounded amount of work.
#[derive(Debug)]
pub struct StoreGuard<'a> {
    store: &'a mut Store,
    namespace: Namespace<'a>,
    /// `None` while the namespace does not exist.
    generation: Option<GenerationId>,
    /// What the puts that this turn has admitted will add to a namespace that has a quota.
    admitted_bytes: u64,
    /// How many keys this turn has got or put.
    uses: u32,
}

impl<'a> StoreGuard<'a> {
    pub(super) fn new(
        store: &'a mut Store,
        namespace: Namespace<'a>,
    ) -> Result<Self, NamespaceError> {
        let generation = store.namespaces.find(namespace)?;
        Ok(Self { store, namespace, generation, admitted_bytes: 0, uses: 0 })
    }

    pub fn create_namespace(&mut self) -> Result<(), NamespaceError> {
        if self.generation.is_none() {
            self.generation = Some(self.store.namespaces.create(self.namespace)?);
        }
        Ok(())
    }

    /// Makes the next operations on these keys faster, and changes nothing.
    pub fn prefetch<'k>(&self, keys: impl ExactSizeIterator<Item = &'k [u8]>) {
        if let Some(generation) = self.generation.filter(|_| keys.len() > 1) {
            self.store.index.prefetch(generation, keys);
        }
    }

    fn find(&mut self, key: &[u8]) -> Option<EntryId> {
        let id = self.store.index.find(self.generation?, key)?;
        if self.store.index[id].expiry > self.store.now {
            return Some(id);
        }
        self.store.discard(id);
        self.store.counters.expirations += 1;
        None
    }

    fn is_cache(&self) -> bool {
        self.namespace.kind == NamespaceKind::Cache
    }

    /// Numbers a get or a put among those of its batch. Retained keys depend on no others.
    fn next_use(&mut self, kind: fn(u32) -> Use) -> Use {
        self.uses += 1;
        if self.is_cache() { kind(self.uses - 1) } else { Use::ALONE }
    }

    /// A use that leaves a spare copy in DRAM to age.
    fn count_use_on_gpu(&mut self, id: EntryId, cause: Use) {
        self.store.gpu.touch(id);
        if self.is_cache() {
            self.store.touch_in_namespace(id, cause);
            self.store.touch_on_file(id);
        }
    }

    fn count_use(&mut self, id: EntryId, cause: Use) {
        self.count_use_on_gpu(id, cause);
        if self.store.is_in_dram_order(id, self.is_cache()) {
            // Above a file tier, a miss in DRAM does not end a prefix.
            let alone = matches!(cause, Use::Get(_)) && self.store.filer.is_on();
            self.store.order.touch(DRAM, id, if alone { Use::ALONE } else { cause });
        }
    }

    /// Keeps the key, if it exists, for a use that is about to come.
    pub(crate) fn touch(&mut self, key: &[u8]) -> bool {
        self.find(key).map(|id| self.count_use(id, Use::Notice)).is_some()
    }

    fn key_hash(&self, key: &[u8]) -> Option<u64> {
        Some(self.store.index.full_hash(self.generation?, key))
    }

    pub fn generation(&self) -> Option<u64> {
        Some(self.store.namespaces.uid(self.generation?))
    }

    /// A retained key cannot change while a disk that has a record of it has failed.
    fn check_disks(&self, key: &[u8], id: Option<EntryId>) -> Status {
        let key_hash =
            (!self.is_cache() && self.store.filer.is_on()).then(|| self.key_hash(key)).flatten();
        match key_hash.is_some_and(|key_hash| self.store.is_on_faulty_volume(key_hash, id)) {
            true => Status::Unavailable,
            false => Status::Ok,
        }
    }

    /// Whether a crash would now leave the key as its writes so far have promised. `false` means
    /// that a disk has failed or is full.
    pub fn durability(&mut self, key: &[u8]) -> Poll<bool> {
        let id = self.find(key);
        match self.key_hash(key) {
            Some(key_hash) => self.store.durability(key_hash, id),
            None => self.store.manifest_durability(),
        }
    }

    pub fn version(&mut self, key: &[u8]) -> Option<u64> {
        self.find(key).map(|id| self.store.index.version(id))
    }

    /// Whether the key's value is durable, which makes the one that replaces it durable too.
    pub fn is_durable(&mut self, key: &[u8]) -> bool {
        self.find(key).is_some_and(|id| self.store.filer.filing(id).durable)
    }

    pub fn exists(&mut self, key: &[u8]) -> Status {
        self.find(key).map_or(Status::NotFound, |_| Status::Ok)
    }

    pub fn stat(&mut self, key: &[u8]) -> Option<Stat> {
        self.find(key).map(|id| self.describe(id))
    }

    pub fn remove(&mut self, key: &[u8]) -> Status {
        match self.prepare_removal(key) {
            Status::Ok => self.apply_removal(key),
            refusal => refusal,
        }
    }

    pub fn prepare_removal(&mut self, key: &[u8]) -> Status {
        let found = self.find(key);
        self.check_disks(key, found)
    }

    pub fn apply_removal(&mut self, key: &[u8]) -> Status {
        let Some(id) = self.find(key) else { return Status::NotFound };
        self.store.discard(id);
        self.store.counters.removals += 1;
        Status::Ok
    }

    /// Evicts the value with this checksum, since the object tier has an earlier one of its key. A value
    /// that is pinned or durable stays, as its client was promised.
    pub(crate) fn give_way(&mut self, key: &[u8], checksum: u32) {
        let Some(id) = self.find(key) else { return };
        let entry = &self.store.index[id];
        if entry.checksum == checksum && entry.pins == 0 && !self.store.filer.filing(id).durable {
            self.store.discard(id);
        }
    }

    /// Keeps a value from eviction, but not from removal or its own expiry. It is not a use.
    /// `Full` if the owner, or all clients together, would hold more than their share.
    pub fn pin(&mut self, key: &[u8], owner: Owner, ttl: Duration) -> Status {
        let Some(id) = self.find(key) else { return Status::NotFound };
        let expiry = self.store.now.after(ttl);
        if self.store.pin(id, owner, expiry) { Status::Ok } else { Status::Full }
    }

    /// `NotFound` if the owner has no pin on the key.
    pub fn unpin(&mut self, key: &[u8], owner: Owner) -> Status {
        let pin = self.find(key).and_then(|id| self.store.pins.shortest(id, owner));
        pin.map(|pin| self.store.unpin(pin)).map_or(Status::NotFound, |()| Status::Ok)
    }

    /// Ends the pin that the owner has just made with `ttl`.
    pub fn retract(&mut self, key: &[u8], owner: Owner, ttl: Duration) -> Status {
        let limit = self.store.now.after(ttl);
        let pin = self.find(key).and_then(|id| self.store.pins.longest(id, owner, limit));
        pin.map(|pin| self.store.unpin(pin)).map_or(Status::NotFound, |()| Status::Ok)
    }

    /// Hides every key at once. [`Store::tidy`], or the next need for room, frees their space.
    pub fn clear(&mut self, delete: bool) {
        if self.generation.take().is_some() {
            self.store.namespaces.delete(self.namespace.name);
            if !delete {
                self.create_namespace().expect("its place has just been freed");
            }
            self.store.require_manifest();
        }
    }

    /// A key that exists throughout a listing appears in it exactly once.
    pub fn list(&self, prefix: &[u8], cursor: u64) -> KeyPage {
        self.list_up_to(prefix, cursor, KEYS_PER_PAGE)
    }

    /// [`StoreGuard::list`], with a page of at most `limit` keys, and room for at least one.
    pub fn list_up_to(&self, prefix: &[u8], cursor: u64, limit: usize) -> KeyPage {
        let limit = limit.clamp(1, KEYS_PER_PAGE);
        let mut page = KeyPage::default();
        for id in cursor..u64::from(self.store.index.id_limit()) {
            if page.keys.len() == limit || id - cursor == ENTRIES_SEEN_PER_PAGE {
                page.next = Some(id);
                break;
            }
            let Some(entry) = self.store.index.get(id as EntryId) else { continue };
            let visible =
                Some(entry.generation) == self.generation && entry.expiry > self.store.now;
            if visible && entry.key().starts_with(prefix) {
                page.keys.push(KeyInfo::new(
                    entry.key().to_vec(),
                    self.describe(id as EntryId),
                    entry.pins,
                ));
            }
        }
        page
    }

    fn describe(&self, id: EntryId) -> Stat {
        let entry = &self.store.index[id];
        let tier = match entry.block {
            _ if self.store.gpu.block(id).is_some() => Tier::Gpu,
            Some(_) => Tier::Dram,
            None => Tier::File,
        };
        Stat::new(self.store.size(id), entry.layout(), tier)
    }
}
