//! What the mock of etcd stores. Its behaviour is in `etcd`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tensortier_cluster::map::{Map, SlotId};
use tensortier_cluster::node::{Event, Snapshot};
use tokio::time::Instant;

#[derive(Debug, Default, Clone, Copy)]
pub struct Traffic {
    /// Lease renewals and checks of watches, which happen even in an idle cluster.
    pub routine_bytes: u64,
    pub other_bytes: u64,
    pub changes: u64,
}

#[derive(Default, Clone)]
pub struct Etcd {
    pub data: Snapshot,
    /// Each node id's lease, and when that ends.
    pub leases: BTreeMap<String, (i64, Instant)>,
    pub next_lease: i64,
    /// Every event since the last restart, with its revision.
    pub events: Vec<(i64, Event)>,
    /// How often etcd has restarted. A restart breaks all watches and calls in flight.
    pub restarts: u64,
    /// While this is set, watches deliver nothing.
    pub holds_events: bool,
    /// The current map, decoded.
    pub map: Option<Arc<Map>>,
    /// Slots that have been reopened by accept-loss.
    pub salvaged: BTreeSet<SlotId>,
    /// Slots whose primary has been a copy that had lost values which were not durable.
    pub lossy: BTreeSet<SlotId>,
    pub traffic: Traffic,
}
