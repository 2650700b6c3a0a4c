//! The value under which a node registers its id in etcd, for as long as it holds a membership
//! lease: its [`Member::registrant`], followed by a [`WaitingNode`] if it waits for `cluster recover`.

use crate::map::Member;
use bincode::{Decode, Encode};
use std::collections::BTreeMap;
use tensortier_common::wire;

/// What a node that waits for `cluster recover` appends to its registration.
#[derive(Encode, Decode)]
pub(super) struct WaitingNode {
    pub member: Member,
    pub cluster: u128,
    /// The epoch of the map in the node's marker, or 0.
    pub epoch: u64,
    /// The id that the node had in that map.
    pub recorded_id: String,
}

/// The registrant with which every registration begins.
pub fn registrant_in(value: &[u8]) -> Option<u128> {
    value.first_chunk().map(|bytes| u128::from_le_bytes(*bytes))
}

/// Whether a registration belongs to a node that waits for `cluster recover`.
pub(super) fn is_waiting(registration: &[u8]) -> bool {
    registration.len() > size_of::<u128>()
}

/// The nodes among these registrations that wait for `cluster recover`.
pub(super) fn waiting_nodes_in(registrations: &BTreeMap<String, Vec<u8>>) -> Vec<WaitingNode> {
    let suffixes = registrations.values().filter_map(|value| value.get(size_of::<u128>()..));
    suffixes.filter_map(|suffix| wire::decode(suffix).ok()).collect()
}
