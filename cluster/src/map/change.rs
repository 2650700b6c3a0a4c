//! The map as etcd holds it: a whole one now and then, and the differences since.

use super::{Map, Member, Slot, SlotId, format_1};
use bincode::{Decode, Encode};
use std::collections::BTreeMap;
use std::sync::Arc;
use tensortier_common::NamespaceKind;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::{self, WireError};

/// The first byte of a stored map or change.
const FORMAT: u8 = 2;

/// What differs between a map and the one before it. It holds results and no decisions, so nodes of
/// different releases arrive at the same map.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Change {
    pub epoch: u64,
    /// Who asked for it, for the log.
    pub author: String,
    owners_epoch: u64,
    replicas: u8,
    drops: u64,
    nodes: Vec<(NodeNumber, Option<Arc<Member>>)>,
    slots: Vec<(SlotId, Arc<Slot>)>,
    namespaces: Vec<(String, Option<(NamespaceKind, u64)>)>,
    clears: Vec<(String, Option<u64>)>,
}

fn differences<K: Ord + Clone, V: PartialEq + Clone>(
    old: &BTreeMap<K, V>,
    new: &BTreeMap<K, V>,
) -> Vec<(K, Option<V>)> {
    let removed = old.keys().filter(|key| !new.contains_key(key)).map(|key| (key.clone(), None));
    let changed = new.iter().filter(|(key, value)| old.get(key) != Some(value));
    removed.chain(changed.map(|(key, value)| (key.clone(), Some(value.clone())))).collect()
}

fn patch<K: Ord, V>(map: &mut BTreeMap<K, V>, differences: Vec<(K, Option<V>)>) {
    for (key, value) in differences {
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }
}

fn stored(value: &impl Encode) -> Vec<u8> {
    [&[FORMAT][..], &wire::to_bytes(value)].concat()
}

fn body(stored: &[u8]) -> Result<&[u8], WireError> {
    let later = || WireError::Malformed("it is in a later format; upgrade this node".into());
    stored.strip_prefix(&[FORMAT]).ok_or_else(later)
}

impl Change {
    pub fn between(old: &Map, new: &Map, author: String) -> Self {
        let slots = new.slot_ids().zip(old.slots.iter().zip(&new.slots));
        let changed = slots.filter(|(_, (old, new))| old != new);
        Self {
            epoch: new.epoch,
            author,
            owners_epoch: new.owners_epoch,
            replicas: new.replicas,
            drops: new.drops,
            nodes: differences(&old.nodes, &new.nodes),
            slots: changed.map(|(id, (_, new))| (id, new.clone())).collect(),
            namespaces: differences(&old.namespaces, &new.namespaces),
            clears: differences(&old.clears, &new.clears),
        }
    }

    pub fn to_stored(&self) -> Vec<u8> {
        stored(self)
    }

    pub fn from_stored(bytes: &[u8]) -> Result<Self, WireError> {
        wire::decode(body(bytes)?)
    }
}

/// A map that has been read from etcd.
#[derive(Debug)]
pub struct StoredMap {
    pub map: Map,
    /// It was in format 1, so the next change must write it whole.
    pub migrated: bool,
}

impl Map {
    pub fn to_stored(&self) -> Vec<u8> {
        stored(self)
    }

    pub fn from_stored(bytes: &[u8]) -> Result<StoredMap, WireError> {
        match bytes {
            [1, body @ ..] => {
                Ok(StoredMap { map: format_1::migrate(body)?.checked()?, migrated: true })
            }
            _ => Ok(StoredMap { map: Self::from_bytes(body(bytes)?)?, migrated: false }),
        }
    }

    /// The map after these changes, the first of which must follow this epoch.
    pub fn after(&self, changes: impl IntoIterator<Item = Change>) -> Result<Self, WireError> {
        let mut map = self.clone();
        for change in changes {
            if change.epoch != map.epoch + 1 {
                return Err(WireError::Unexpected("the next change of the map"));
            }
            map.epoch = change.epoch;
            map.owners_epoch = change.owners_epoch;
            map.replicas = change.replicas;
            map.drops = change.drops;
            patch(&mut map.nodes, change.nodes);
            patch(&mut map.namespaces, change.namespaces);
            patch(&mut map.clears, change.clears);
            for (id, slot) in change.slots {
                let place = map.slots.get_mut(usize::from(id));
                *place.ok_or(WireError::Unexpected("a slot of the map"))? = slot;
            }
        }
        map.checked()
    }
}
