//! Namespaces and their generations.
//!
//! Every entry belongs to one generation of its namespace. A clear starts a new generation, which
//! hides all keys of the old one at once. Their space is freed later, in bounded steps, and a cleared
//! generation is forgotten with its last entry.

use super::index::GenerationId;
use super::journal::Signal;
use super::quota::NamespaceUsage;
use super::records::{LeasedNamespace, StoredNamespace};
use foldhash::HashMap;
use slab::Slab;
use std::collections::BTreeMap;
use std::time::Duration;
use tensortier_common::cluster::first_generation;
use tensortier_common::limits::MAX_NAMESPACES;
use tensortier_common::{NamespaceInfo, NamespaceKind};
use tensortier_platform::single_writer::{Reader, Writer};

/// A namespace as a client names it.
#[derive(Debug, Clone, Copy)]
pub struct Namespace<'a> {
    pub name: &'a str,
    pub kind: NamespaceKind,
}

/// The namespaces of a cluster's map by name, each with its kind and the uid of its generation.
pub type ClusterNamespaces = BTreeMap<String, (NamespaceKind, u64)>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NamespaceError {
    /// The namespace exists with this other kind.
    Kind(NamespaceKind),
    TooMany,
    /// The node is stopping.
    Closed,
}

/// The current generation of each name. Readers hold its lock throughout a batch, so once a clear has
/// returned, no reader is still looking at the old generation.
#[derive(Debug, Default)]
pub struct Names {
    current: HashMap<Box<str>, (GenerationId, NamespaceKind)>,
    closed: bool,
}

impl Names {
    /// `None` if the namespace does not exist.
    pub fn find(&self, namespace: Namespace<'_>) -> Result<Option<GenerationId>, NamespaceError> {
        match self.current.get(namespace.name) {
            _ if self.closed => Err(NamespaceError::Closed),
            Some(&(_, kind)) if kind != namespace.kind => Err(NamespaceError::Kind(kind)),
            found => Ok(found.map(|&(id, _)| id)),
        }
    }

    /// Makes `limits` equal to `new`. Returns each generation whose limit that changes, with the new one.
    fn changes(
        &self,
        limits: &mut BTreeMap<String, u64>,
        new: &BTreeMap<String, u64>,
    ) -> Vec<(GenerationId, Option<u64>)> {
        if limits == new {
            return Vec::new();
        }
        let old = std::mem::replace(limits, new.clone());
        let names = new.keys().chain(old.keys().filter(|&name| !new.contains_key(name)));
        let changed = names.filter(|&name| old.get(name) != new.get(name));
        let change =
            |name: &String| Some((self.current.get(name.as_str())?.0, new.get(name).copied()));
        changed.filter_map(change).collect()
    }
}

/// The state of a namespace's lease at one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NamespaceLease {
    /// This much time is left.
    Held(Duration),
    Expired,
}

#[derive(Debug)]
struct Generation {
    name: Box<str>,
    kind: NamespaceKind,
    /// Identifies the generation on disk and in the cluster.
    uid: u64,
    objects: u64,
    usage: NamespaceUsage,
    cleared: bool,
}

#[derive(Debug, Default)]
pub struct Namespaces {
    names: Writer<Names>,
    generations: Slab<Generation>,
    /// The entries that cleared generations still have.
    cleared_objects: u64,
    revision: u64,
    /// By name. A namespace may have a quota before it exists.
    quotas: BTreeMap<String, u64>,
    /// Likewise by name.
    reserves: BTreeMap<String, u64>,
    /// By name. A lease ends with its generation, so it never drops a later namespace of that name.
    /// Each comes with its ttl.
    pub leases: BTreeMap<String, (NamespaceLease, Duration)>,
    /// The generations that have been added, been deleted or got a lease, each with its uid. It is `None`
    /// if nothing takes them.
    changed: Option<Vec<(GenerationId, u64)>>,
    /// In a cluster, every node derives a new namespace's uid from this, so that all agree on it.
    pub salt: Option<u64>,
    /// Tells the subscribers to events that a namespace has been cleared or dropped.
    pub deleted: Signal,
}

impl Namespaces {
    pub fn reader(&self) -> Reader<Names> {
        self.names.reader()
    }

    /// Makes every later [`Namespaces::find`] fail.
    pub fn close(&mut self) {
        self.names.write().closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.names.closed
    }

    pub fn kind_of(&self, name: &str) -> Option<NamespaceKind> {
        self.names.current.get(name).map(|&(_, kind)| kind)
    }

    pub fn find(&self, namespace: Namespace<'_>) -> Result<Option<GenerationId>, NamespaceError> {
        self.names.find(namespace)
    }

    pub fn find_or_create(
        &mut self,
        namespace: Namespace<'_>,
    ) -> Result<GenerationId, NamespaceError> {
        if let Some(id) = self.find(namespace)? {
            return Ok(id);
        }
        if self.names.current.len() >= MAX_NAMESPACES {
            return Err(NamespaceError::TooMany);
        }
        let uid = match self.salt {
            Some(salt) => first_generation(salt, namespace.name),
            None => fastrand::u64(..),
        };
        Ok(self.add(&StoredNamespace { name: namespace.name.into(), kind: namespace.kind, uid }))
    }

    /// Adds a namespace with a known uid, whatever the limit on their number.
    pub fn add(&mut self, stored: &StoredNamespace) -> GenerationId {
        let reserve = self.reserves.get(&stored.name).copied().unwrap_or(0);
        let generation = Generation {
            name: stored.name.as_str().into(),
            kind: stored.kind,
            uid: stored.uid,
            objects: 0,
            usage: NamespaceUsage::new(self.quota(&stored.name), reserve),
            cleared: false,
        };
        let id = self.generations.insert(generation) as GenerationId;
        self.names.write().current.insert(stored.name.as_str().into(), (id, stored.kind));
        self.revision += 1;
        self.note_change(id);
        id
    }

    /// Starts the lease of a namespace, or starts its `ttl` again. It does nothing if there is no such
    /// namespace.
    pub fn renew_lease(&mut self, name: &str, ttl: Duration) {
        let Some(&(id, _)) = self.names.current.get(name) else { return };
        let before = self.leases.insert(name.into(), (NamespaceLease::Held(ttl), ttl));
        if before.is_none_or(|(_, earlier_ttl)| earlier_ttl != ttl) {
            self.note_change(id);
        }
    }

    fn note_change(&mut self, id: GenerationId) {
        let uid = self.uid(id);
        self.changed.iter_mut().for_each(|changed| changed.push((id, uid)));
    }

    /// Makes [`Namespaces::take_changes`] return every namespace, and from then on each that changes.
    pub fn track_changes(&mut self) {
        self.changed = Some(self.current().map(|id| (id, self.uid(id))).collect());
    }

    /// The uid of each generation that has changed, with its state if it is current.
    #[inline]
    pub fn take_changes(&mut self) -> Vec<(u64, Option<LeasedNamespace>)> {
        let changed = self.changed.as_mut().map(std::mem::take).unwrap_or_default();
        let describe = |(id, uid)| {
            let state = || (self.describe(id), self.leases.get(self.name(id)).map(|it| it.1));
            (uid, (self.is_current(id) && self.uid(id) == uid).then(state))
        };
        changed.into_iter().map(describe).collect()
    }

    fn describe(&self, id: GenerationId) -> StoredNamespace {
        StoredNamespace { name: self.name(id).into(), kind: self.kind(id), uid: self.uid(id) }
    }

    /// Hides the namespace and all its keys.
    pub fn delete(&mut self, name: &str) {
        let Some((id, _)) = self.names.write().current.remove(name) else { return };
        self.leases.remove(name);
        self.note_change(id);
        self.deleted.raise();
        let generation = &mut self.generations[id as usize];
        generation.cleared = true;
        self.revision += 1;
        self.cleared_objects += generation.objects;
        if generation.objects == 0 {
            self.generations.remove(id as usize);
        }
    }

    /// The namespaces as a disk tier stores them.
    pub fn stored(&self) -> Vec<StoredNamespace> {
        self.current().map(|id| self.describe(id)).collect()
    }

    /// Counts the changes to what [`Namespaces::stored`] returns.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn report(&self) -> Vec<NamespaceInfo> {
        let report = |id| NamespaceInfo {
            name: self.name(id).into(),
            kind: self.kind(id),
            objects: self.objects(id),
            bytes: self.usage(id).counted_bytes(),
            quota_bytes: self.usage(id).quota,
        };
        self.current().map(report).collect()
    }

    /// The generations that have not been cleared.
    pub fn current(&self) -> impl Iterator<Item = GenerationId> {
        self.names.current.values().map(|&(id, _)| id)
    }

    pub fn all(&self) -> impl Iterator<Item = GenerationId> {
        self.generations.iter().map(|(id, _)| id as GenerationId)
    }

    /// Unlike the other questions about a generation, this may be asked of one that is forgotten.
    pub fn is_current(&self, id: GenerationId) -> bool {
        self.generations.get(id as usize).is_some_and(|generation| !generation.cleared)
    }

    /// Returns the generations whose quota has changed.
    pub fn set_quotas(&mut self, quotas: &BTreeMap<String, u64>) -> Vec<GenerationId> {
        let changes = self.names.changes(&mut self.quotas, quotas);
        for &(id, quota) in &changes {
            self.usage_mut(id).quota = quota;
        }
        changes.into_iter().map(|(id, _)| id).collect()
    }

    /// Returns whether the reserve of any generation has changed.
    pub fn set_reserves(&mut self, reserves: &BTreeMap<String, u64>) -> bool {
        let changes = self.names.changes(&mut self.reserves, reserves);
        for &(id, reserve) in &changes {
            self.usage_mut(id).reserve = reserve.unwrap_or(0);
        }
        !changes.is_empty()
    }

    pub fn quota(&self, name: &str) -> Option<u64> {
        self.quotas.get(name).copied()
    }

    pub fn usage(&self, id: GenerationId) -> &NamespaceUsage {
        &self.generations[id as usize].usage
    }

    pub fn usage_mut(&mut self, id: GenerationId) -> &mut NamespaceUsage {
        &mut self.generations[id as usize].usage
    }

    pub fn name(&self, id: GenerationId) -> &str {
        &self.generations[id as usize].name
    }

    pub fn uid(&self, id: GenerationId) -> u64 {
        self.generations[id as usize].uid
    }

    pub fn kind(&self, id: GenerationId) -> NamespaceKind {
        self.generations[id as usize].kind
    }

    pub fn objects(&self, id: GenerationId) -> u64 {
        self.generations[id as usize].objects
    }

    pub fn cleared_objects(&self) -> u64 {
        self.cleared_objects
    }

    pub fn count_added(&mut self, id: GenerationId) {
        let generation = &mut self.generations[id as usize];
        assert!(!generation.cleared, "a cleared generation gets no new entry");
        generation.objects += 1;
    }

    pub fn count_removed(&mut self, id: GenerationId) {
        let generation = &mut self.generations[id as usize];
        generation.objects -= 1;
        self.cleared_objects -= u64::from(generation.cleared);
        if generation.cleared && generation.objects == 0 {
            self.generations.remove(id as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_only_new_namespaces_are_refused() {
        let mut namespaces = Namespaces::default();
        let mut create = |number: usize| {
            let name = &number.to_string();
            namespaces.find_or_create(Namespace { name, kind: NamespaceKind::Cache })
        };
        assert!((0..MAX_NAMESPACES).all(|number| create(number).is_ok()));
        assert_eq!(create(MAX_NAMESPACES), Err(NamespaceError::TooMany));
        assert!(create(0).is_ok());
    }
}
