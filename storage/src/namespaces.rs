//! Namespaces and their generations. Clearing starts a new generation, which hides all of the
//! old one's keys at once; their space comes back in later, bounded steps.

use crate::file::format::StoredNamespace;
use crate::quota::Share;
use foldhash::HashMap;
use slab::Slab;
use std::collections::BTreeMap;
use tensortier_common::cluster::first_generation;
use tensortier_common::limits::MAX_NAMESPACES;
use tensortier_common::{NamespaceInfo, NamespaceKind};

pub type GenerationId = u32;

/// A namespace as a client knows it.
#[derive(Debug, Clone, Copy)]
pub struct Namespace<'a> {
    pub name: &'a str,
    pub kind: NamespaceKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NamespaceError {
    /// It exists with this other kind.
    Kind(NamespaceKind),
    TooMany,
    /// The node is stopping.
    Closed,
}

#[derive(Debug)]
struct Generation {
    name: Box<str>,
    kind: NamespaceKind,
    /// Identifies it on disk.
    uid: u64,
    objects: u64,
    share: Share,
    cleared: bool,
}

#[derive(Debug, Default)]
pub struct Namespaces {
    current: HashMap<Box<str>, GenerationId>,
    generations: Slab<Generation>,
    cleared_objects: u64,
    revision: u64,
    /// By name, also of namespaces that do not exist.
    quotas: BTreeMap<String, u64>,
    /// In a cluster, what a new namespace's generation comes from.
    pub salt: Option<u64>,
}

impl Namespaces {
    pub fn kind_of(&self, name: &str) -> Option<NamespaceKind> {
        self.current.get(name).map(|&id| self.kind(id))
    }

    pub fn find(&self, namespace: Namespace<'_>) -> Result<Option<GenerationId>, NamespaceError> {
        match self.current.get(namespace.name) {
            Some(&id) if self.kind(id) != namespace.kind => {
                Err(NamespaceError::Kind(self.kind(id)))
            }
            found => Ok(found.copied()),
        }
    }

    pub fn create(&mut self, namespace: Namespace<'_>) -> Result<GenerationId, NamespaceError> {
        if let Some(id) = self.find(namespace)? {
            return Ok(id);
        }
        if self.current.len() >= MAX_NAMESPACES {
            return Err(NamespaceError::TooMany);
        }
        let name = namespace.name.into();
        let kind = namespace.kind;
        Ok(self.restore(&StoredNamespace {
            name,
            kind,
            uid: self
                .salt
                .map_or_else(|| fastrand::u64(..), |salt| first_generation(salt, namespace.name)),
        }))
    }

    pub fn restore(&mut self, stored: &StoredNamespace) -> GenerationId {
        let mut share = Share::default();
        share.quota = self.quota(&stored.name);
        let generation = Generation {
            name: stored.name.as_str().into(),
            kind: stored.kind,
            uid: stored.uid,
            objects: 0,
            share,
            cleared: false,
        };
        let id = self.generations.insert(generation) as GenerationId;
        self.current.insert(stored.name.as_str().into(), id);
        self.revision += 1;
        id
    }

    pub fn describe(&self) -> Vec<StoredNamespace> {
        let describe = |(name, &id): (&str, _)| StoredNamespace {
            name: name.into(),
            kind: self.kind(id),
            uid: self.uid(id),
        };
        self.current.iter().map(|(name, id)| describe((name, id))).collect()
    }

    pub fn report(&self) -> Vec<NamespaceInfo> {
        let report = |id: GenerationId| {
            let Generation { name, kind, objects, share, .. } = &self.generations[id as usize];
            let name = name.to_string();
            let kind = *kind;
            let objects = *objects;
            NamespaceInfo { name, kind, objects, bytes: share.bytes, quota_bytes: share.quota }
        };
        self.current().map(report).collect()
    }

    pub fn current(&self) -> impl Iterator<Item = GenerationId> {
        self.current.values().copied()
    }

    pub fn is_current(&self, id: GenerationId) -> bool {
        self.generations.get(id as usize).is_some_and(|generation| !generation.cleared)
    }

    pub fn set_quotas(&mut self, quotas: &BTreeMap<String, u64>) {
        self.quotas.clone_from(quotas);
        for (name, &id) in &self.current {
            self.generations[id as usize].share.quota = quotas.get(&**name).copied();
        }
    }

    pub fn quota(&self, name: &str) -> Option<u64> {
        self.quotas.get(name).copied()
    }

    pub fn share(&self, id: GenerationId) -> &Share {
        &self.generations[id as usize].share
    }

    pub fn share_mut(&mut self, id: GenerationId) -> &mut Share {
        &mut self.generations[id as usize].share
    }

    /// Counts changes to what [`Namespaces::describe`] returns.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn name(&self, id: GenerationId) -> &str {
        &self.generations[id as usize].name
    }

    pub fn uid(&self, id: GenerationId) -> u64 {
        self.generations[id as usize].uid
    }

    pub fn delete(&mut self, name: &str) {
        let Some(id) = self.current.remove(name) else { return };
        let generation = &mut self.generations[id as usize];
        generation.cleared = true;
        self.revision += 1;
        self.cleared_objects += generation.objects;
        if generation.objects == 0 {
            self.generations.remove(id as usize);
        }
    }

    pub fn kind(&self, id: GenerationId) -> NamespaceKind {
        self.generations[id as usize].kind
    }

    pub fn is_cleared(&self, id: GenerationId) -> bool {
        self.generations[id as usize].cleared
    }

    pub fn objects(&self, id: GenerationId) -> u64 {
        self.generations[id as usize].objects
    }

    pub fn has_cleared_objects(&self) -> bool {
        self.cleared_objects > 0
    }

    pub fn count_added(&mut self, id: GenerationId) {
        self.generations[id as usize].objects += 1;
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
            namespaces.create(Namespace { name: &number.to_string(), kind: NamespaceKind::Cache })
        };
        assert!((0..MAX_NAMESPACES).all(|number| create(number).is_ok()));
        assert_eq!(create(MAX_NAMESPACES), Err(NamespaceError::TooMany));
        assert!(create(0).is_ok());
    }
}
