//! How the map is stored in etcd: a checkpoint of the whole map, and one [`Change`] for each epoch
//! since the checkpoint.

use super::cluster_map::Map;
use super::format_1;
use super::member::Member;
use super::slot::{Slot, SlotId};
use bincode::{Decode, Encode};
use std::collections::BTreeMap;
use std::sync::Arc;
use tensortier_common::NamespaceKind;
use tensortier_common::cache::NamespaceLimits;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::{self, WireError};

/// The first byte of a stored map or change.
const FORMAT: u8 = 2;

/// The difference between a map and the one before it. A change holds the resulting values and not
/// the operation that produced them, so nodes of different releases arrive at the same map.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Change {
    pub epoch: u64,
    /// Who asked for the change. Every node logs this.
    pub author: String,
    owners_epoch: u64,
    previous_owners_epoch: u64,
    replicas: u8,
    drops: u64,
    nodes: Vec<(NodeNumber, Option<Arc<Member>>)>,
    slots: Vec<(SlotId, Arc<Slot>)>,
    namespaces: Vec<(String, Option<(NamespaceKind, u64)>)>,
    clears: Vec<(String, Option<u64>)>,
    limits: Vec<(String, Option<NamespaceLimits>)>,
    removals: Vec<(u64, Option<Arc<[u64]>>)>,
    removals_floor: u64,
}

/// The entries that differ in `new`, with `None` for each that was removed.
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

/// Encodes a value behind the format byte.
fn encode_stored(value: &impl Encode) -> Vec<u8> {
    [&[FORMAT][..], &wire::to_bytes(value)].concat()
}

/// Checks and strips the format byte.
fn strip_format(stored: &[u8]) -> Result<&[u8], WireError> {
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
            previous_owners_epoch: new.previous_owners_epoch,
            replicas: new.replicas,
            drops: new.drops,
            nodes: differences(&old.nodes, &new.nodes),
            slots: changed.map(|(id, (_, new))| (id, new.clone())).collect(),
            namespaces: differences(&old.namespaces, &new.namespaces),
            clears: differences(&old.clears, &new.clears),
            limits: differences(&old.limits, &new.limits),
            removals: differences(&old.removals, &new.removals),
            removals_floor: new.removals_floor,
        }
    }

    pub fn to_stored(&self) -> Vec<u8> {
        encode_stored(self)
    }

    pub fn from_stored(bytes: &[u8]) -> Result<Self, WireError> {
        wire::decode(strip_format(bytes)?)
    }
}

/// A map that has been read from etcd.
#[derive(Debug)]
pub struct StoredMap {
    pub map: Map,
    /// etcd held the map in format 1, so the next change must write a checkpoint.
    pub is_format_1: bool,
}

impl Map {
    pub fn to_stored(&self) -> Vec<u8> {
        encode_stored(self)
    }

    pub fn from_stored(bytes: &[u8]) -> Result<StoredMap, WireError> {
        match bytes {
            [1, body @ ..] => {
                Ok(StoredMap { map: format_1::migrate(body)?.validated()?, is_format_1: true })
            }
            _ => Ok(StoredMap { map: Self::from_bytes(strip_format(bytes)?)?, is_format_1: false }),
        }
    }

    /// The map that results from `changes`, which must have consecutive epochs, starting with the
    /// one after this map's.
    pub fn after(&self, changes: impl IntoIterator<Item = Change>) -> Result<Self, WireError> {
        let mut map = self.clone();
        for change in changes {
            if change.epoch != map.epoch + 1 {
                return Err(WireError::Unexpected("the next change of the map"));
            }
            map.epoch = change.epoch;
            map.owners_epoch = change.owners_epoch;
            map.previous_owners_epoch = change.previous_owners_epoch;
            map.removals_floor = change.removals_floor;
            map.replicas = change.replicas;
            map.drops = change.drops;
            patch(&mut map.nodes, change.nodes);
            patch(&mut map.namespaces, change.namespaces);
            patch(&mut map.clears, change.clears);
            patch(&mut map.limits, change.limits);
            patch(&mut map.removals, change.removals);
            for (id, slot) in change.slots {
                let place = map.slots.get_mut(usize::from(id));
                *place.ok_or(WireError::Unexpected("a slot of the map"))? = slot;
            }
        }
        map.validated()
    }
}
