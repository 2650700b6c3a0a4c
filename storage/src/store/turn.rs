//! The operations on keys.

use super::{Delay, Store, Value};
use crate::index::{Entry, EntryId};
use crate::namespaces::GenerationId;
use crate::{Block, Moment, Namespace, NamespaceError, Owner};
use std::time::Duration;
use tensortier_common::limits::{MAX_BATCH_KEYS, MAX_PINS_PER_KEY};
use tensortier_common::wire::GetItem;
use tensortier_common::{KeyInfo, KeyPage, NamespaceKind, Stat, Status, Tier};

/// With the longest keys and layouts, a page still fits a frame.
const KEYS_PER_PAGE: usize = 256;
const ENTRIES_SEEN_PER_PAGE: u64 = 65_536;

/// The answer to the first half of a put.
#[derive(Debug)]
pub enum Admission {
    /// Fill these pages, then [`Turn::commit`]. Dropping them abandons the put.
    Reserved(Block),
    /// The put needs no payload.
    Settled(Status),
}

impl Admission {
    pub fn block(&self) -> Option<&Block> {
        if let Self::Reserved(block) = self { Some(block) } else { None }
    }
}

/// Exclusive use of the store, for one namespace, at one moment, for a bounded amount of work.
#[derive(Debug)]
pub struct Turn<'a> {
    store: &'a mut Store,
    namespace: Namespace<'a>,
    /// `None` while the namespace does not exist.
    generation: Option<GenerationId>,
}

impl<'a> Turn<'a> {
    pub(super) fn new(
        store: &'a mut Store,
        namespace: Namespace<'a>,
    ) -> Result<Self, NamespaceError> {
        let generation = store.namespaces.find(namespace)?;
        Ok(Self { store, namespace, generation })
    }

    pub fn create_namespace(&mut self) -> Result<(), NamespaceError> {
        if self.generation.is_none() {
            self.generation = Some(self.store.namespaces.create(self.namespace)?);
        }
        Ok(())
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

    fn count_use(&mut self, id: EntryId) {
        if self.is_cache() {
            self.store.lru.touch(id);
        }
    }

    /// Counts a use of the key, if it exists.
    fn touch(&mut self, key: &[u8]) -> bool {
        self.find(key).map(|id| self.count_use(id)).is_some()
    }

    fn refuse(&mut self) -> Status {
        self.store.counters.refusals += 1;
        Status::Full
    }

    /// Reserves pages for a value. Nothing is visible, and the key is not locked.
    pub fn admit(&mut self, key: &[u8], len: u64) -> Result<Admission, Delay> {
        if len > self.store.pool.capacity_bytes() {
            return Ok(Admission::Settled(Status::TooLarge));
        }
        if self.is_cache() && self.touch(key) {
            return Ok(Admission::Settled(Status::Exists));
        }
        Ok(match self.store.find_space(len)? {
            Some(block) => Admission::Reserved(block),
            None => Admission::Settled(Status::Full),
        })
    }

    /// Ends a put that was settled at admission, in its place among the batch's commits, so that
    /// the order of use is the batch's.
    pub fn settle(&mut self, key: &[u8], status: Status) -> Status {
        match status {
            Status::Full => return self.refuse(),
            Status::Exists => _ = self.touch(key),
            _ => {}
        }
        status
    }

    /// Makes a filled value visible. Of racing puts, a cache keeps the first to get here and a
    /// retained namespace the last.
    pub fn commit(
        &mut self,
        key: &[u8],
        value: Value,
        ttl: Option<Duration>,
    ) -> Result<Status, Delay> {
        let existing = self.find(key);
        if let Some(id) = existing.filter(|_| self.is_cache()) {
            self.count_use(id);
            return Ok(Status::Exists);
        }
        let created = self.create_namespace().ok().and(self.generation);
        let Some(generation) = created else { return Ok(self.refuse()) };
        if existing.is_none() && !self.store.find_index_room()? {
            return Ok(self.refuse());
        }
        self.store.counters.puts += 1;
        self.store.counters.put_bytes += value.block.size();
        let expiry = ttl.map_or(Moment::NEVER, |ttl| self.store.now.after(ttl));
        let entry = Entry::new(generation, key, value, expiry);
        match existing {
            Some(id) => self.store.replace(id, entry),
            None => self.store.insert(entry),
        }
        self.store.pool.announce_change();
        Ok(Status::Ok)
    }

    /// Looks a value up for reading, which counts as a use. `may_hold` is asked first with the
    /// value's size; if it declines, nothing is counted and the result is `None`.
    pub fn get(
        &mut self,
        item: &GetItem<'_>,
        may_hold: impl FnOnce(u64) -> bool,
    ) -> Option<Result<Value, Status>> {
        let Some(id) = self.find(item.key) else {
            self.store.counters.misses += 1;
            return Some(Err(Status::NotFound));
        };
        let value = self.value(id);
        let size = value.block.size();
        if item.len.is_some_and(|len| len != size) || !value.layout.accepts(item.dtype) {
            return Some(Err(Status::Mismatch));
        }
        may_hold(size).then(|| {
            self.count_use(id);
            self.store.counters.hits += 1;
            self.store.counters.hit_bytes += size;
            Ok(value)
        })
    }

    /// A value, without counting a use.
    pub fn peek(&mut self, key: &[u8]) -> Option<Value> {
        self.find(key).map(|id| self.value(id))
    }

    fn value(&self, id: EntryId) -> Value {
        let entry = &self.store.index[id];
        Value { block: entry.block.clone(), layout: entry.layout(), checksum: entry.checksum }
    }

    /// Records that `damaged` failed its checksum. A cache drops it, so that it can be put again.
    pub fn report_damage(&mut self, key: &[u8], damaged: &Value) {
        self.store.counters.checksum_failures += 1;
        let found = self.find(key).filter(|&id| self.store.index[id].block == damaged.block);
        if let Some(id) = found.filter(|_| self.is_cache()) {
            self.store.discard(id);
        }
    }

    pub fn exists(&mut self, key: &[u8]) -> Status {
        self.find(key).map_or(Status::NotFound, |_| Status::Ok)
    }

    pub fn stat(&mut self, key: &[u8]) -> Option<Stat> {
        self.find(key).map(|id| describe(&self.store.index[id]))
    }

    pub fn remove(&mut self, key: &[u8]) -> Status {
        let Some(id) = self.find(key) else { return Status::NotFound };
        self.store.discard(id);
        self.store.counters.removals += 1;
        Status::Ok
    }

    /// Keeps a value from eviction, but not from removal or its own expiry. It is not a use.
    pub fn pin(&mut self, key: &[u8], owner: Owner, ttl: Duration) -> Status {
        let Some(id) = self.find(key) else { return Status::NotFound };
        if self.store.pins.count() >= self.store.max_objects.max(MAX_BATCH_KEYS)
            || self.store.index[id].pins >= MAX_PINS_PER_KEY
        {
            return Status::Full;
        }
        self.store.pins.add(id, owner, self.store.now.after(ttl));
        self.store.update(id, |entry| entry.pins += 1);
        Status::Ok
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
        }
    }

    /// A key that exists throughout a listing appears in it exactly once.
    pub fn list(&self, prefix: &[u8], cursor: u64) -> KeyPage {
        let mut page = KeyPage::default();
        for id in cursor..u64::from(self.store.index.id_limit()) {
            if page.keys.len() == KEYS_PER_PAGE || id - cursor == ENTRIES_SEEN_PER_PAGE {
                page.next = Some(id);
                break;
            }
            let Some(entry) = self.store.index.get(id as EntryId) else { continue };
            let visible =
                Some(entry.generation) == self.generation && entry.expiry > self.store.now;
            if visible && entry.key().starts_with(prefix) {
                page.keys.push(KeyInfo::new(entry.key().to_vec(), describe(entry), entry.pins));
            }
        }
        page
    }
}

fn describe(entry: &Entry) -> Stat {
    Stat::new(entry.block.size(), entry.layout(), Tier::Dram)
}
