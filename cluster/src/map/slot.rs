//! What the map records about one hash slot and its copies.

use bincode::{Decode, Encode};
use tensortier_common::cluster::NodeNumber;

/// The number of hash slots in a real cluster. Tests create maps with fewer.
pub const SLOTS: usize = 4096;

pub type SlotId = u16;

/// One hash slot of retained keys: which nodes should hold it, which do, and which one serves it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Slot {
    /// The node that serves reads and orders writes. It is up and in sync. While there is no such
    /// node, the slot's keys are unavailable.
    pub primary: Option<NodeNumber>,
    /// The epoch at which the current primary was appointed. A term lasts until the next
    /// appointment.
    pub term: u64,
    /// The nodes that should hold the slot, with the preferred primary first.
    pub targets: Vec<NodeNumber>,
    /// The nodes that hold some or all of the slot, including the primary.
    pub copies: Vec<SlotReplica>,
    /// An operator has run `accept-loss` for the slot, and the primary is collecting the values
    /// that other nodes still hold. The slot is not served meanwhile.
    pub salvaging: bool,
}

/// One node's copy of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct SlotReplica {
    pub node: NodeNumber,
    /// The epoch since which the copy has been sent every write.
    pub since: u64,
    pub state: SyncState,
}

/// How complete a copy is, from best to worst. A write is acknowledged only when every copy that is
/// not `Stale` has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum SyncState {
    /// The copy has every acknowledged write. That stays true while its node is down.
    InSync,
    /// The copy has every durable write, but may have lost others in a crash.
    DurableOnly,
    /// The copy gets new writes, and may lack earlier ones.
    Receiving,
    /// The copy gets no writes, and may have missed some or lost data. Its node keeps what it has.
    Stale,
}

impl SyncState {
    /// The less complete of two states. The variants are declared from best to worst.
    pub(super) fn worse_of(one: Self, other: Self) -> Self {
        one.max(other)
    }
}

impl SlotReplica {
    /// Whether the copy could become the primary without an operator.
    pub fn is_usable(&self) -> bool {
        self.state <= SyncState::DurableOnly
    }
}

impl Slot {
    pub fn copy(&self, node: NodeNumber) -> Option<&SlotReplica> {
        self.copies.iter().find(|copy| copy.node == node)
    }

    pub(super) fn copy_mut(&mut self, node: NodeNumber) -> Option<&mut SlotReplica> {
        self.copies.iter_mut().find(|copy| copy.node == node)
    }

    pub fn state_of(&self, node: NodeNumber) -> Option<SyncState> {
        self.copy(node).map(|copy| copy.state)
    }

    pub fn has_in_sync(&self, node: NodeNumber) -> bool {
        self.state_of(node) == Some(SyncState::InSync)
    }

    /// The copies to which the primary must send each write.
    pub fn followers(&self) -> impl Iterator<Item = &SlotReplica> + Clone {
        let follows =
            |copy: &&SlotReplica| copy.state != SyncState::Stale && Some(copy.node) != self.primary;
        self.copies.iter().filter(follows)
    }

    /// Makes `node` get every write from `epoch` on, unless it gets them already.
    pub(super) fn add_follower(&mut self, node: NodeNumber, epoch: u64) {
        let fresh = SlotReplica { node, since: epoch, state: SyncState::Receiving };
        match self.copy_mut(node) {
            Some(copy) if copy.state == SyncState::Stale => *copy = fresh,
            Some(_) => {}
            None => self.copies.push(fresh),
        }
    }

    pub(super) fn start_term(&mut self, primary: NodeNumber, epoch: u64) {
        self.primary = Some(primary);
        self.term = epoch;
    }
}
