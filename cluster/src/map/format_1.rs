//! Converts a map that etcd holds in format 1, the format of the first release.

use super::cluster_map::Map;
use super::member::{Drain, Member};
use super::slot::{Slot, SlotReplica, SyncState};
use bincode::Decode;
use std::collections::BTreeMap;
use std::sync::Arc;
use tensortier_common::NamespaceKind;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::{self, WireError};

#[derive(Decode)]
struct OldMap {
    cluster: u128,
    name: String,
    epoch: u64,
    owners_epoch: u64,
    replicas: u8,
    nodes: BTreeMap<NodeNumber, OldMember>,
    slots: Vec<OldSlot>,
    namespaces: BTreeMap<String, (NamespaceKind, u64)>,
    drops: u64,
}

#[derive(Decode)]
struct OldMember {
    id: String,
    address: String,
    peer_address: String,
    weight: u64,
    max_value_bytes: u64,
    incarnation: u128,
    up: bool,
    draining: bool,
}

#[derive(Decode)]
struct OldSlot {
    term: u64,
    /// Each copy's node, the epoch at which it began, and how complete it is. The first copy is the
    /// primary.
    chain: Vec<(NodeNumber, u64, OldState)>,
    /// The slot's last copy was on a node that had crashed, and that may have started without a
    /// disk since.
    lost: bool,
}

#[derive(Decode, PartialEq)]
enum OldState {
    /// The copy is incomplete. The other two states are complete copies.
    Learning,
    Exact,
    Ahead,
}

fn member(old: OldMember, epoch: u64) -> Member {
    let OldMember { id, address, peer_address, weight, max_value_bytes, incarnation, up, .. } = old;
    Member {
        id,
        address,
        peer_address,
        weight,
        max_value_bytes,
        incarnation,
        since: epoch,
        up,
        has_signed_off: !up,
        away_since: (!up).then_some(epoch),
        drain: if old.draining { Drain::Yes } else { Drain::No },
        ..Member::default()
    }
}

fn slot(old: &OldSlot, is_up: impl Fn(NodeNumber) -> bool) -> Slot {
    let copy = |(node, since, state): &(NodeNumber, u64, OldState)| {
        let complete = !old.lost && *state != OldState::Learning;
        let state = if complete { SyncState::InSync } else { SyncState::Stale };
        SlotReplica { node: *node, since: *since, state }
    };
    let copies: Vec<_> = old.chain.iter().map(copy).collect();
    let primary = copies.first().filter(|copy| copy.is_usable() && is_up(copy.node));
    Slot {
        primary: primary.map(|copy| copy.node),
        term: old.term,
        targets: copies.iter().map(|copy| copy.node).collect(),
        copies,
        salvaging: false,
    }
}

pub(super) fn migrate(body: &[u8]) -> Result<Map, WireError> {
    let old: OldMap = wire::decode(body)?;
    let is_up = |node| old.nodes.get(&node).is_some_and(|member| member.up);
    let slots = old.slots.iter().map(|it| Arc::new(slot(it, is_up))).collect();
    let nodes = old.nodes.into_iter().map(|(node, it)| (node, Arc::new(member(it, old.epoch))));
    Ok(Map {
        cluster: old.cluster,
        name: old.name,
        epoch: old.epoch,
        owners_epoch: old.owners_epoch,
        previous_owners_epoch: 0,
        replicas: old.replicas,
        nodes: nodes.collect(),
        slots,
        namespaces: old.namespaces,
        drops: old.drops,
        clears: BTreeMap::new(),
        limits: BTreeMap::new(),
        removals: BTreeMap::new(),
        removals_floor: 0,
    })
}
