//! What a node needs of the world: etcd, other nodes, and a place for its marker. The server has the
//! real ones, and the simulation its own.

use super::messages::{Answer, Message};
use crate::map::Member;
use anyhow::Result;
use std::collections::BTreeMap;
use std::time::Duration;

pub trait World: Sized + 'static {
    type Metadata: MetadataStore;
    type Network: Network;
    type Marker: MarkerStore;
}

/// What etcd holds at one revision.
#[derive(Debug, Clone, Default)]
pub struct Snapshot {
    pub revision: i64,
    /// The revision of the latest change, or 0.
    pub head: i64,
    /// The map, as it was last written whole.
    pub checkpoint: Option<Vec<u8>>,
    /// The changes since, in order.
    pub changes: Vec<Vec<u8>>,
    /// What each id that has a lease was registered with.
    pub live: BTreeMap<String, Vec<u8>>,
}

/// Enough of a [`Snapshot`] to tell whether a watch has missed something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Summary {
    pub head: i64,
    pub has_checkpoint: bool,
    pub live: usize,
}

#[derive(Debug, Clone)]
pub enum Event {
    Change {
        revision: i64,
        change: Vec<u8>,
    },
    /// An id has been registered, or without a value, has lost its lease.
    Live {
        id: String,
        value: Option<Vec<u8>>,
    },
}

#[derive(Debug, Clone)]
pub struct Commit {
    /// It fails unless this is still the revision of the latest change.
    pub head: i64,
    /// It also fails unless the map in etcd has the epoch before `epoch`. After a restore, revisions
    /// are given out again, so `head` alone could match another change.
    pub checks_epoch: bool,
    /// It also fails unless this id is still registered with this value.
    pub holder: Option<(String, Vec<u8>)>,
    pub epoch: u64,
    pub change: Vec<u8>,
    /// The whole new map, which replaces all earlier changes.
    pub checkpoint: Option<Vec<u8>>,
}

/// etcd. A call that fails may still take effect, at any later time.
pub trait MetadataStore: Send + Sync + 'static {
    type Watch: Send;

    fn snapshot(&self) -> impl Future<Output = Result<Snapshot>> + Send;
    fn summary(&self) -> impl Future<Output = Result<Summary>> + Send;
    /// Returns the new head, or `None` if a condition did not hold.
    fn commit(&self, commit: Commit) -> impl Future<Output = Result<Option<i64>>> + Send;
    /// Starts to watch for what happens after `revision`.
    fn watch(&self, revision: i64) -> impl Future<Output = Result<Self::Watch>> + Send;
    /// The next events, in order. After an error, some may have been missed.
    fn events(&self, watch: &mut Self::Watch) -> impl Future<Output = Result<Vec<Event>>> + Send;
    /// Takes an id under a new lease, unless it is held with a value of another [`incarnation_in`].
    fn register(
        &self,
        id: &str,
        value: &[u8],
        ttl: Duration,
    ) -> impl Future<Output = Result<Option<i64>>> + Send;
    /// `false` if the lease has ended.
    fn keep_alive(&self, lease: i64) -> impl Future<Output = Result<bool>> + Send;
    fn revoke(&self, lease: i64) -> impl Future<Output = Result<()>> + Send;
    /// Whether a lease may end while its holder still counts on it. `true` if that is unknown.
    fn may_end_leases_early(&self) -> impl Future<Output = bool> + Send;
}

/// A registered value begins with the incarnation of its node.
pub fn incarnation_in(value: &[u8]) -> Option<u128> {
    value.first_chunk().map(|bytes| u128::from_le_bytes(*bytes))
}

/// A message may be lost, repeated, or delivered long after its call has given up. It reaches only the
/// incarnation that it is meant for.
pub trait Network: Send + Sync + 'static {
    /// `None` once the other node has been silent for [`super::Settings::patience`].
    fn call(
        &self,
        cluster: u128,
        to: &Member,
        message: Message,
    ) -> impl Future<Output = Option<Answer>> + Send;
}

pub trait MarkerStore: Send + Sync + 'static {
    /// Durably replaces the note on the node's disks.
    fn save(&self, note: Vec<u8>) -> impl Future<Output = std::io::Result<()>> + Send;
}
