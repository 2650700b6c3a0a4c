//! The cluster's map: its members, its namespaces, and which nodes have each slot of retained keys.
//!
//! Every change works on a copy whose epoch is already the new one, and ends with [`Map::settle`].

mod change;
mod edits;
mod format_1;
mod membership;
mod placement;
mod report;

pub use change::{Change, StoredMap};
pub use edits::{Edit, EditKind};
pub use membership::Continuity;

use bincode::{Decode, Encode};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use tensortier_common::NamespaceKind;
use tensortier_common::cluster::{NodeNumber, first_generation, key_position};
use tensortier_common::wire::{self, Capabilities, WireError};

pub const SLOTS: usize = 4096;

pub type SlotId = u16;

/// Members and slots are shared between epochs, so that a change costs little in a large cluster.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Map {
    /// Random, so that nodes, clients and files of two clusters cannot mix.
    pub cluster: u128,
    pub name: String,
    /// Rises with every change.
    pub epoch: u64,
    /// The epoch at which cache keys last changed owners.
    pub owners_epoch: u64,
    pub replicas: u8,
    pub nodes: BTreeMap<NodeNumber, Arc<Member>>,
    /// Their number is a power of two.
    pub slots: Vec<Arc<Slot>>,
    /// Each one's kind and generation.
    pub namespaces: BTreeMap<String, (NamespaceKind, u64)>,
    /// How many namespaces have been deleted.
    pub drops: u64,
    /// The ticket of each namespace that is about to be cleared. Its retained keys wait meanwhile.
    pub clears: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Member {
    pub id: String,
    pub address: String,
    pub peer_address: String,
    /// Its capacity in bytes.
    pub weight: u64,
    pub max_value_bytes: u64,
    /// Random, and new with each process.
    pub incarnation: u128,
    pub capabilities: Capabilities,
    /// Of its token, if it has one. Nodes with different ones cannot talk to each other.
    pub token_fingerprint: Option<u32>,
    /// The identities of its file tier's disks.
    pub disks: Vec<u64>,
    /// How often it has started on those. It is 0 in a map of format 1, which has no `disks`.
    pub starts: u64,
    /// The epoch at which it last joined or was marked down.
    pub since: u64,
    /// It holds a lease, as far as the map knows.
    pub up: bool,
    pub condition: Condition,
    pub drain: Drain,
    /// It has been away for so long that its slots are copied to other nodes.
    pub replaced: bool,
}

/// What a node that is up has found out about itself.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub enum Condition {
    #[default]
    Healthy,
    Unreachable,
    DiskFailed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub enum Drain {
    #[default]
    No,
    /// It keeps its slots while fewer other nodes than `replicas` can take them.
    Yes,
    Forced,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Slot {
    /// A node that is up and in sync, if there is one.
    pub primary: Option<NodeNumber>,
    /// The epoch at which it got its primary.
    pub term: u64,
    /// The nodes that should have it, the preferred primary first.
    pub targets: Vec<NodeNumber>,
    pub copies: Vec<SlotReplica>,
    /// Its loss has been accepted, and the primary is collecting what other nodes still hold.
    pub salvaging: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct SlotReplica {
    pub node: NodeNumber,
    /// The epoch from which it has got every write.
    pub since: u64,
    pub state: SyncState,
}

/// No write is acknowledged until every copy has it, or is `Stale`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum SyncState {
    /// It has every acknowledged write, even if its node is down.
    InSync,
    /// It has every durable one, and a crash may have cost it others.
    DurableOnly,
    /// It gets new writes, and may lack earlier ones.
    Receiving,
    /// A write has been acknowledged without it. It keeps what it has.
    Stale,
}

impl Member {
    pub fn is_reachable(&self) -> bool {
        self.up && self.condition != Condition::Unreachable
    }

    pub fn is_healthy(&self) -> bool {
        self.up && self.condition == Condition::Healthy
    }

    /// Whether its copies can outlive its process.
    pub fn may_have_disks(&self) -> bool {
        !self.disks.is_empty() || self.starts == 0
    }
}

impl SlotReplica {
    /// Whether it could become the primary without an operator.
    pub fn is_usable(&self) -> bool {
        self.state <= SyncState::DurableOnly
    }
}

impl Slot {
    pub fn copy(&self, node: NodeNumber) -> Option<&SlotReplica> {
        self.copies.iter().find(|copy| copy.node == node)
    }

    fn copy_mut(&mut self, node: NodeNumber) -> Option<&mut SlotReplica> {
        self.copies.iter_mut().find(|copy| copy.node == node)
    }

    pub fn state_of(&self, node: NodeNumber) -> Option<SyncState> {
        self.copy(node).map(|copy| copy.state)
    }

    pub fn has_in_sync(&self, node: NodeNumber) -> bool {
        self.state_of(node) == Some(SyncState::InSync)
    }

    /// The copies that the primary must give each write.
    pub fn followers(&self) -> impl Iterator<Item = &SlotReplica> + Clone {
        let follows =
            |copy: &&SlotReplica| copy.state != SyncState::Stale && Some(copy.node) != self.primary;
        self.copies.iter().filter(follows)
    }

    /// Has a node get every write from `epoch` on, unless it does already.
    fn admit(&mut self, node: NodeNumber, epoch: u64) {
        let fresh = SlotReplica { node, since: epoch, state: SyncState::Receiving };
        match self.copy_mut(node) {
            Some(copy) if copy.state == SyncState::Stale => *copy = fresh,
            Some(_) => {}
            None => self.copies.push(fresh),
        }
    }

    fn start_term(&mut self, primary: NodeNumber, epoch: u64) {
        self.primary = Some(primary);
        self.term = epoch;
    }
}

impl Map {
    pub fn new(cluster: u128, name: String, slots: usize, replicas: u8) -> Self {
        Self {
            cluster,
            name,
            epoch: 0,
            owners_epoch: 0,
            replicas,
            nodes: BTreeMap::new(),
            slots: std::iter::repeat_n(Arc::default(), slots).collect(),
            namespaces: BTreeMap::new(),
            drops: 0,
            clears: BTreeMap::new(),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        wire::to_bytes(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, WireError> {
        wire::decode::<Self>(bytes)?.checked()
    }

    /// Refuses a map that could not be routed by without a panic.
    fn checked(self) -> Result<Self, WireError> {
        let is_sound = |slot: &Arc<Slot>| {
            let holders = slot.copies.iter().map(|copy| &copy.node);
            holders.chain(&slot.targets).all(|node| self.nodes.contains_key(node))
                && slot.primary.is_none_or(|node| self.is_up(node) && slot.has_in_sync(node))
        };
        let sound = self.slots.len().is_power_of_two()
            && self.slots.len() <= SLOTS
            && self.slots.iter().all(is_sound);
        sound.then_some(self).ok_or(WireError::Unexpected("a sound map"))
    }

    pub fn number_of(&self, id: &str) -> Option<NodeNumber> {
        self.nodes.iter().find(|(_, member)| member.id == id).map(|(&number, _)| number)
    }

    pub fn member_mut(&mut self, node: NodeNumber) -> &mut Member {
        Arc::make_mut(self.nodes.get_mut(&node).expect("it is a member"))
    }

    pub fn is_up(&self, node: NodeNumber) -> bool {
        self.nodes.get(&node).is_some_and(|member| member.up)
    }

    pub fn is_healthy(&self, node: NodeNumber) -> bool {
        self.nodes.get(&node).is_some_and(|member| member.is_healthy())
    }

    pub fn slot_of(&self, key_hash: u64) -> SlotId {
        (key_hash % self.slots.len() as u64) as SlotId
    }

    /// The positions of the slot's keys.
    pub fn positions(&self, slot: SlotId) -> RangeInclusive<u64> {
        let start = key_position(slot.into());
        start..=start | u64::MAX >> self.slots.len().ilog2()
    }

    pub fn slot(&self, slot: SlotId) -> &Slot {
        &self.slots[usize::from(slot)]
    }

    fn slot_mut(&mut self, slot: SlotId) -> &mut Slot {
        Arc::make_mut(&mut self.slots[usize::from(slot)])
    }

    pub fn slot_ids(&self) -> impl Iterator<Item = SlotId> + use<> {
        0..self.slots.len() as SlotId
    }

    /// `None` while no complete copy is on a node that is up.
    pub fn primary(&self, slot: SlotId) -> Option<NodeNumber> {
        self.slot(slot).primary
    }

    pub fn is_available(&self, slot: SlotId) -> bool {
        self.primary(slot).is_some() && !self.slot(slot).salvaging
    }

    /// Since when a copy has got every write, in one process. What was sent to it earlier does not count.
    pub fn copy_epoch(&self, copy: &SlotReplica) -> u64 {
        copy.since.max(self.nodes[&copy.node].since)
    }

    /// Whether the node is healthy and has all of the slot.
    pub fn is_ready(&self, slot: &Slot, node: NodeNumber) -> bool {
        self.is_healthy(node) && slot.has_in_sync(node)
    }

    /// Whether the slot's replacements exist, so that a copy on `node` is not needed.
    pub fn can_spare(&self, slot: &Slot, node: NodeNumber) -> bool {
        let enough = slot.targets.len() >= self.replicas.into()
            || (self.nodes[&node].drain == Drain::Forced && !slot.targets.is_empty());
        enough
            && !slot.salvaging
            && slot.primary.is_some_and(|primary| primary != node)
            && slot.targets.iter().all(|&target| target != node && self.is_ready(slot, target))
    }

    pub fn has_retained(&self) -> bool {
        self.namespaces.values().any(|(kind, _)| *kind == NamespaceKind::Retained)
    }

    pub fn generation(&self, name: &str) -> u64 {
        self.namespaces
            .get(name)
            .map_or_else(|| first_generation(self.salt(), name), |&(_, generation)| generation)
    }

    /// What [`first_generation`] takes.
    pub fn salt(&self) -> u64 {
        (self.cluster as u64).wrapping_add(self.drops)
    }
}
