//! All that a node knows about its cluster, under one lock.

use super::dedup::DedupTable;
use super::marker::ClusterMarker;
use super::messages::Sequence;
use super::mirror::Mirror;
use super::store::Name;
use crate::map::{Edit, Map, SlotId};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::cluster::{NodeNumber, key_position};
use tokio::time::Instant;

/// After a node stops serving for want of a lease, about when others will have taken over.
const FAILOVER_GRACE: Duration = Duration::from_secs(2);

/// The latest write to a slot that this node took as a follower, and that other copies may lack.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Unconfirmed {
    pub term: u64,
    /// The number of the primary's message.
    pub call: u64,
}

/// The latest message of one primary, and the earlier ones that may yet come.
#[derive(Debug, Default)]
pub(super) struct Received {
    /// Of a map that had the primary's incarnation.
    pub epoch: u64,
    pub incarnation: u128,
    pub sequence: Sequence,
}

#[derive(Default)]
pub struct State {
    pub(super) mirror: Mirror,
    pub(super) marker: ClusterMarker,
    /// Of the marker that is on disk.
    pub(super) recorded_epoch: u64,
    /// The latest attempt to write it has failed.
    pub(super) cannot_record: bool,
    /// Why the node waits for `cluster recover`, if it does.
    pub(super) refusal: Option<String>,
    /// The map that the node acts on: the mirror's, from when that first had this incarnation.
    pub(super) map: Option<Arc<Map>>,
    /// Set if the map has this incarnation.
    pub(super) me: Option<NodeNumber>,
    /// The slots whose primary it is.
    pub(super) led: Vec<SlotId>,
    /// Since when each member has been down or unhealthy, until it is replaced.
    pub(super) absent: BTreeMap<NodeNumber, Instant>,
    /// Since when the map has had each ticket for a clear.
    pub(super) tickets: BTreeMap<u64, Instant>,

    pub(super) lease: Option<i64>,
    /// When the map was written under the current lease, after which no failover can be under way.
    pub(super) joined: Option<Instant>,
    /// Until when that lease is sure to last.
    pub(super) valid_until: Option<Instant>,
    /// It serves no client any more.
    pub(super) stopping: bool,
    /// It takes nothing from other nodes either.
    pub(super) stopped: bool,

    /// Since when no probe of another node has succeeded.
    pub(super) probes_failing: Option<Instant>,
    pub(super) unreachable: bool,
    /// Nodes that are healthy in the map, and do not answer this one.
    pub(super) silent: BTreeSet<NodeNumber>,
    /// Why the copies on each node cannot be completed.
    pub(super) repair_problems: BTreeMap<NodeNumber, String>,
    /// Edits that wait for the next change of the map.
    pub(super) edits: Vec<Edit>,

    /// Slots that are being handed over, each with the term that is ending.
    pub(super) paused: BTreeMap<SlotId, u64>,
    /// The positions of the keys that are being written or copied.
    pub(super) locked: BTreeSet<u64>,
    /// By position, the keys whose latest write a crash could still undo.
    pub(super) unsettled: BTreeMap<u64, Vec<Name>>,
    pub(super) last_version: u64,
    pub(super) dedup: DedupTable,
    /// What a clean shutdown left, until the node has joined.
    pub(super) saved_dedup: Option<DedupTable>,
    /// Of the latest message to a follower.
    pub(super) sending: Sequence,
    /// Slots with writes whose end the followers have not been told of.
    pub(super) to_confirm: BTreeSet<SlotId>,
    /// Followers that may differ from this primary, each with a number that tells a later reason for
    /// that from an earlier one.
    pub(super) unverified: BTreeMap<(SlotId, NodeNumber), u64>,
    pub(super) verifications_asked: u64,

    pub(super) received: BTreeMap<NodeNumber, Received>,
    /// A slot in here is not served until the other copies have been brought into line or passed by.
    pub(super) unconfirmed: BTreeMap<SlotId, Unconfirmed>,
}

impl State {
    pub fn map(&self) -> Option<&Arc<Map>> {
        self.map.as_ref()
    }

    pub fn cluster(&self) -> Option<u128> {
        self.marker.cluster
    }

    pub fn me(&self) -> Option<NodeNumber> {
        self.me
    }

    /// Why the node waits for `cluster recover`, if it does.
    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    /// The map and this node's number in it.
    pub(super) fn place(&self) -> Option<(Arc<Map>, NodeNumber)> {
        self.map.clone().zip(self.me)
    }

    /// Whether the map has this incarnation, and has it up.
    pub fn is_member(&self) -> bool {
        self.refusal.is_none() && self.me.zip(self.map()).is_some_and(|(me, map)| map.is_up(me))
    }

    /// The fence: nobody else can be given this node's slots while it holds.
    pub fn has_lease(&self, now: Instant) -> bool {
        self.joined.is_some() && !self.stopped && self.valid_until.is_some_and(|until| now < until)
    }

    pub(super) fn leads(&self, slot: SlotId) -> bool {
        self.me.is_some() && self.map().is_some_and(|map| map.primary(slot) == self.me)
    }

    /// Whether this node may take a write to a key, while this state stays locked.
    pub fn takes(&self, namespace: &str, key_hash: u64, now: Instant) -> Result<(), Status> {
        let map = self.map().ok_or(Status::Unavailable)?;
        let slot = map.slot_of(key_hash);
        if !self.leads(slot)
            || self.stopping
            || map.slot(slot).salvaging
            || map.clears.contains_key(namespace)
            || self.paused.contains_key(&slot)
            || self.unconfirmed.contains_key(&slot)
        {
            return Err(Status::Moved);
        }
        match self.valid_until {
            _ if self.has_lease(now) => Ok(()),
            Some(until) if now < until + FAILOVER_GRACE => Err(Status::Moved),
            _ => Err(Status::Unavailable),
        }
    }

    /// Whether this node may answer a read of a retained key, while this state stays locked.
    pub fn serves(&self, namespace: &str, key_hash: u64, now: Instant) -> Result<(), Status> {
        self.takes(namespace, key_hash, now)?;
        match self.unsettled.contains_key(&key_position(key_hash)) {
            true => Err(Status::Moved),
            false => Ok(()),
        }
    }

    /// Whether no write to the slot is in progress.
    pub(super) fn is_idle(&self, map: &Map, slot: SlotId) -> bool {
        self.locked.range(map.positions(slot)).next().is_none()
            && self.unsettled.range(map.positions(slot)).next().is_none()
    }

    /// Whether a write to the node has any prospect.
    pub(super) fn can_reach(&self, map: &Map, node: NodeNumber) -> bool {
        map.is_healthy(node) && !self.silent.contains(&node)
    }

    pub(super) fn ask_verification(&mut self, slot: SlotId, node: NodeNumber) {
        self.verifications_asked += 1;
        self.unverified.insert((slot, node), self.verifications_asked);
    }
}
