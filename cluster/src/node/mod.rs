//! A node's part in its cluster. `docs/replication.md` explains why it keeps retained keys
//! linearizable, and loses nothing that a disk still holds.
//!
//! [`Replica::run`] drives the background work, and requests call the other methods. All of them share
//! one [`State`], whose lock is taken before the store's and never held across an `await`.

mod adopt;
mod backfill;
mod compare;
mod dedup;
mod follow;
mod hand_over;
mod health;
mod marker;
mod membership;
mod mend;
mod messages;
mod mirror;
mod namespaces;
mod operations;
mod ports;
mod recovery;
mod repair;
mod state;
mod store;
mod update;
mod verify;
mod write;

pub use marker::ClusterMarker;
pub use messages::{Answer, Caller, Message, Sequence, Write};
pub use ports::{
    Commit, Event, MarkerStore, MetadataStore, Network, Snapshot, Summary, World, incarnation_in,
};
pub use state::State;
pub use store::{Name, Payload};
pub use update::Rejection;

use crate::map::{Map, Member};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use std::sync::Arc;
use std::time::Duration;
use store::ReplicaStore;
use tensortier_common::cluster::NodeNumber;
use tensortier_storage::{CrashFlags, Storage};
use tokio::sync::Notify;

/// The pause before a failed call is tried again.
const RETRY: Duration = Duration::from_millis(100);
/// How often the loops look for work that nothing wakes them for.
const TICK: Duration = Duration::from_millis(200);

pub struct Settings {
    pub name: String,
    /// `None` takes the cluster's, or founds one with [`DEFAULT_REPLICAS`].
    pub replicas: Option<u8>,
    pub slots: usize,
    pub lease: Duration,
    /// How long a node that has disks may be away before its slots are copied to others.
    pub repair_delay: Duration,
    /// Missing disks that the operator has chosen to go on without.
    pub without_disks: Vec<u64>,
    pub member: Member,
}

pub const DEFAULT_REPLICAS: u8 = 2;

impl Settings {
    /// How long another node may stay silent in a call.
    pub fn patience(&self) -> Duration {
        (self.lease / 4).max(Duration::from_secs(1))
    }
}

pub struct Replica<W: World> {
    settings: Settings,
    /// What the previous run left, as the store found it.
    crash_flags: CrashFlags,
    metadata: W::Metadata,
    network: W::Network,
    marker_store: W::Marker,
    store: ReplicaStore,
    state: RwLock<State>,
    /// For the map, the lease, and new background work.
    changed: Notify,
    /// For keys that have been unlocked or have settled.
    released: Notify,
    /// Has the mirror compared with etcd at once.
    check_mirror: Notify,
    /// One change of the map at a time.
    changing: tokio::sync::Mutex<()>,
    rng: Mutex<fastrand::Rng>,
}

impl<W: World> Replica<W> {
    pub fn new(
        mut settings: Settings,
        (metadata, network, marker_store): (W::Metadata, W::Network, W::Marker),
        storage: Arc<Storage>,
        mut marker: ClusterMarker,
    ) -> Arc<Self> {
        marker.starts += 1;
        settings.member.starts = marker.starts;
        let crash_flags = storage.with_store(|store| {
            store.order_by_position();
            settings.member.disks = store.disks();
            store.crash_flags()
        });
        let saved_dedup = marker.clean_shutdown.take().map(|it| it.dedup);
        let state =
            State { recorded_epoch: marker.epoch(), marker, saved_dedup, ..State::default() };
        Arc::new(Self {
            crash_flags,
            metadata,
            network,
            marker_store,
            store: ReplicaStore { storage, patience: 4 * settings.patience() },
            state: RwLock::new(state),
            changed: Notify::new(),
            released: Notify::new(),
            check_mirror: Notify::new(),
            changing: tokio::sync::Mutex::default(),
            rng: Mutex::new(fastrand::Rng::with_seed(settings.member.incarnation as u64)),
            settings,
        })
    }

    pub fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    pub fn map(&self) -> Option<Arc<Map>> {
        self.state().map.clone()
    }

    pub fn storage(&self) -> &Arc<Storage> {
        &self.store.storage
    }

    /// Runs until the node cannot stay in the cluster, and says why.
    pub async fn run(&self) -> anyhow::Error {
        tokio::select! {
            biased;
            error = self.mirror_etcd() => error,
            error = self.hold_membership() => error,
            never = self.record_maps_forever() => match never {},
            never = self.mark_down_forever() => match never {},
            never = self.probe_forever() => match never {},
            never = self.keep_map_current_forever() => match never {},
            never = self.verify_forever() => match never {},
            never = self.confirm_forever() => match never {},
            never = self.hand_over_forever() => match never {},
            never = self.repair_forever() => match never {},
            never = self.erase_surplus_forever() => match never {},
        }
    }

    /// Waits until `check` gives a result. It is asked again whenever the map or the lease changes.
    pub async fn until<T>(&self, check: impl Fn(&State) -> Option<T>) -> T {
        self.until_notified(&self.changed, check).await
    }

    async fn until_notified<T>(&self, notify: &Notify, check: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let notified = notify.notified();
            if let Some(result) = check(&self.state()) {
                return result;
            }
            notified.await;
        }
    }

    /// Waits until the node has a map that is later than `epoch`, or for `limit`.
    async fn until_later(&self, epoch: u64, limit: Option<Duration>) {
        let later = self.until(|state| state.map().filter(|map| map.epoch > epoch).map(drop));
        let _ = tokio::time::timeout(limit.unwrap_or(Duration::MAX), later).await;
    }

    /// Waits until the node is in the map and holds its lease.
    async fn until_serving(&self) -> (Arc<Map>, NodeNumber) {
        self.until(|state| state.place().filter(|_| state.has_lease(tokio::time::Instant::now())))
            .await
    }

    async fn call(&self, map: &Map, node: NodeNumber, message: Message) -> Option<Answer> {
        self.network.call(map.cluster, map.nodes.get(&node)?, message).await
    }

    async fn ping(&self, map: &Map, node: NodeNumber) -> bool {
        matches!(self.call(map, node, Message::Ping).await, Some(Answer::Done(_)))
    }

    /// What an operator should know about this node.
    pub fn warnings(&self) -> Vec<String> {
        let state = self.state();
        state.refusal.iter().chain(state.repair_problems.values()).cloned().collect()
    }
}
