//! One store call for one namespace, and what concerns that namespace as a whole.

use crate::core::eviction::Run;
use crate::core::index::{EntryId, GenerationId};
use crate::core::namespaces::{Namespace, NamespaceError};
use crate::core::reader::Accesses;
use crate::core::restart::Topic;
use crate::core::store::state::Store;
use crate::time::Timestamp;
use tensortier_common::cache::Usage;
use tensortier_common::gpu::Locality;
use tensortier_common::{KeyInfo, KeyPage, NamespaceKind, Stat, Tier, split};

/// With the longest keys and layouts, a page of this many still fits a frame.
const KEYS_PER_PAGE: usize = 256;
/// This bounds how long a listing holds the store's lock.
const ENTRIES_SEEN_PER_PAGE: u64 = 65_536;

/// Exclusive use of the store for one namespace, at one moment, for a bounded amount of work.
///
/// The gets and puts made through one guard form one [`Run`], in the order in which they are made.
#[derive(Debug)]
pub struct StoreGuard<'a> {
    pub(super) store: &'a mut Store,
    pub(super) namespace: Namespace<'a>,
    /// `None` while the namespace does not exist.
    pub(super) generation: Option<GenerationId>,
    /// What the puts that this guard has admitted will add to a namespace that has a quota.
    pub(super) admitted_bytes: u64,
    pub(super) run: Run,
    /// The usage of the entry that is being committed, if that comes from another node.
    pub(super) arriving: Option<Usage>,
    /// Whether the values that are committed are surplus copies, which a quota does not count.
    pub(super) takes_surplus: bool,
}

impl Store {
    /// Starts a call for one namespace, which need not exist yet.
    pub fn guard<'a>(
        &'a mut self,
        namespace: Namespace<'a>,
        now: Timestamp,
    ) -> Result<StoreGuard<'a>, NamespaceError> {
        let generation = self.namespaces.find(namespace)?;
        self.begin_call(now);
        self.call.namespace = generation;
        Ok(StoreGuard {
            store: self,
            namespace,
            generation,
            admitted_bytes: 0,
            run: Run::default(),
            arriving: None,
            takes_surplus: false,
        })
    }
}

impl StoreGuard<'_> {
    /// Goes on with a batch whose first gets a [`crate::core::StoreReader`] has answered.
    pub fn continue_after(&mut self, accesses: &Accesses) {
        self.run = self.store.record_accesses(accesses);
    }

    /// Has this call prefer the memory that is near its client.
    pub fn set_locality(&mut self, locality: Locality) {
        self.store.call.locality = locality;
    }

    /// See [`Store::set_note`].
    pub fn set_note(&mut self, topic: Topic, bytes: impl FnOnce() -> Vec<u8>) {
        self.store.set_note(topic, bytes);
    }

    /// Creates the namespace if it does not exist.
    pub fn create_namespace(&mut self) -> Result<(), NamespaceError> {
        if self.generation.is_none() {
            self.generation = Some(self.store.namespaces.find_or_create(self.namespace)?);
        }
        Ok(())
    }

    /// The uid of the namespace's generation.
    pub fn generation(&self) -> Option<u64> {
        Some(self.store.namespaces.uid(self.generation?))
    }

    /// The most that the namespace may hold on this node.
    pub fn quota(&self) -> Option<u64> {
        match self.generation {
            Some(generation) => self.store.namespaces.usage(generation).quota,
            None => self.store.namespaces.quota(self.namespace.name),
        }
    }

    /// Makes the next operations on these keys faster, by loading their entries into the CPU's cache.
    pub fn prefetch<'k>(&self, keys: impl ExactSizeIterator<Item = &'k [u8]>) {
        if let Some(generation) = self.generation.filter(|_| keys.len() > 1) {
            self.store.index.prefetch(generation, keys);
        }
    }

    /// Speeds up the commits of these keys, if they are new.
    pub fn prefetch_vacancies<'k>(&self, keys: impl ExactSizeIterator<Item = &'k [u8]>) {
        if let Some(generation) = self.generation.filter(|_| keys.len() > 1) {
            self.store.index.prefetch_vacancies(generation, keys);
        }
    }

    /// The key's entry. One that has expired is removed.
    #[inline]
    pub(super) fn find(&mut self, key: &[u8]) -> Option<EntryId> {
        let id = self.store.index.find(self.generation?, key)?;
        if self.store.index[id].expiry.has_passed(self.store.call.now) {
            self.store.expire(id);
            return None;
        }
        Some(id)
    }

    pub(super) fn is_cache(&self) -> bool {
        self.namespace.kind == NamespaceKind::Cache
    }

    /// Hides every key at once, and with `delete` the namespace too. Their space is freed by
    /// [`Store::clean_up`], or by the next call that needs room.
    pub fn clear(&mut self, delete: bool) {
        if self.generation.take().is_some() {
            self.store.begin_change();
            self.store.namespaces.delete(self.namespace.name);
            if !delete {
                self.create_namespace().expect("a namespace has just made way for it");
            }
            self.store.require_manifest();
        }
    }

    /// One page of the keys that begin with `prefix`. The first cursor is 0. A key that exists
    /// throughout a listing appears in it exactly once.
    pub fn list(&self, prefix: &[u8], cursor: u64) -> KeyPage {
        self.list_up_to(prefix, cursor, KEYS_PER_PAGE)
    }

    /// [`StoreGuard::list`], with at most `limit` keys in the page. A limit of 0 counts as 1.
    pub fn list_up_to(&self, prefix: &[u8], cursor: u64, limit: usize) -> KeyPage {
        let limit = limit.clamp(1, KEYS_PER_PAGE);
        let mut page = KeyPage::default();
        for position in cursor..u64::from(self.store.index.id_limit()) {
            if page.keys.len() == limit || position - cursor == ENTRIES_SEEN_PER_PAGE {
                page.next = Some(position);
                break;
            }
            let id = position as EntryId;
            if let Some(entry) = self.store.index.get(id)
                && Some(entry.generation) == self.generation
                && !entry.expiry.has_passed(self.store.call.now)
                && entry.key().starts_with(prefix)
                && !split::is_internal(entry.key())
            {
                let stat = self.describe(id).of_whole_value();
                page.keys.push(KeyInfo::new(entry.key().to_vec(), stat, entry.pins));
            }
        }
        page
    }

    /// The tier in the result is the fastest that has the value.
    pub(super) fn describe(&self, id: EntryId) -> Stat {
        let entry = &self.store.index[id];
        let tier = match entry.block {
            _ if self.store.gpu.block(id).is_some() => Tier::Gpu,
            Some(_) => Tier::Dram,
            None => Tier::File,
        };
        let mut stat = Stat::new(self.store.size(id), entry.layout(), tier);
        stat.version = (!self.is_cache()).then(|| self.store.index.version(id));
        stat
    }
}
