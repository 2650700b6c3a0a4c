//! What a client's requests do differently in a cluster: the node answers only for its own keys,
//! and replicates the writes of a retained namespace.

use super::handler::RequestHandler;
use super::retained_quota::{Change, Charge};
use crate::cluster::Cluster;
use futures_util::future::OptionFuture;
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::node::{Caller, Name, Write};
use tensortier_common::cluster::key_hash;
use tensortier_common::wire::{Operation, Refusal, RemoteError, Reply, RequestId};
use tensortier_common::{NamespaceKind, Status};
use tensortier_storage::{Gate, KeyCheck, Namespace, OpenGate, StoreGuard};
use tensortier_transport::Error;
use tokio::task::JoinHandle;
use tokio::time::{Instant, Timeout, timeout};

/// A replicated window gets one second more than the client's timeout for each so many of its bytes.
const MIN_REPLICATED_BYTES_PER_SECOND: u64 = 16 << 20;

/// Decides which keys of a stream's namespace this node answers for. It keeps the cluster's state
/// locked during the work, so that no change of the map comes between a check and its lookup.
#[derive(Clone, Copy)]
pub struct ClusterGate<'a> {
    /// Outside a cluster, the node answers for every key.
    cluster: Option<&'a Cluster>,
    namespace: Namespace<'a>,
    /// The epoch, or version number, of the client's map.
    client_epoch: u64,
    map_is_current: bool,
}

impl Gate for ClusterGate<'_> {
    fn hold<R>(&self, work: impl FnOnce(KeyCheck<'_>) -> R) -> R {
        let Some(cluster) = self.cluster else { return OpenGate.hold(work) };
        let Namespace { name, kind } = self.namespace;
        let state = cluster.state();
        let now = Instant::now();
        // A cache accepts any key, unless the client's map may have led it to the wrong node.
        let serves_cache = match self.client_epoch < state.caches_epoch() {
            true => Err(Status::Moved),
            false => state.serves_caches(now),
        };
        work(&|key| match kind {
            NamespaceKind::Retained if !self.map_is_current => Err(Status::Unavailable),
            NamespaceKind::Retained => state.serves(name, key_hash(name, key), now),
            _ => serves_cache,
        })
    }
}

/// Changes on their way to all their copies. They go on if this is dropped, and after a `Timeout`.
pub struct Replication<'a> {
    /// For each change, its status if it was decided before it could be replicated.
    known_statuses: Vec<Option<Status>>,
    writing: Option<Timeout<JoinHandle<Vec<Status>>>>,
    _charge: Option<Charge<'a>>,
}

impl Replication<'_> {
    /// Waits for each change's status.
    pub async fn statuses(self) -> Vec<Status> {
        let written = OptionFuture::from(self.writing).await.and_then(|it| it.ok()?.ok());
        let mut written = written.into_iter().flatten();
        let status = |known: &Option<Status>| known.or_else(|| written.next());
        self.known_statuses.iter().map(status).map(|it| it.unwrap_or(Status::Timeout)).collect()
    }
}

/// How long a client with this timeout may be kept waiting while etcd is asked about its namespace.
pub fn namespace_timeout(client_timeout: Duration) -> Duration {
    Duration::from_secs(2).min(client_timeout / 2)
}

impl<'a> RequestHandler<'a, '_> {
    /// Returns the cluster if this stream's cache is missing from its map, and etcd is likely to
    /// answer a question about it.
    fn cluster_lacking_cache(&self) -> Option<&'a Arc<Cluster>> {
        let is_cache = self.namespace.kind == NamespaceKind::Cache;
        let cluster = self.cluster.filter(|_| is_cache && !self.etcd_has_failed)?;
        let state = cluster.state();
        let is_missing = !state.map()?.namespaces.contains_key(self.namespace.name);
        (is_missing && state.has_lease(Instant::now())).then_some(cluster)
    }

    /// Adds this stream's cache to the map before a put, if it is missing. The cache works even if
    /// that fails.
    pub async fn add_cache_to_map(&mut self) {
        if let Some(cluster) = self.cluster_lacking_cache() {
            let Namespace { name, kind } = self.namespace;
            let adding = cluster.namespace(name, kind, namespace_timeout(self.timeout));
            self.etcd_has_failed = adding.await.is_err();
        }
    }

    /// Returns the cluster if this stream's writes have to be replicated.
    pub fn replicating(&self) -> Option<&'a Arc<Cluster>> {
        self.cluster.filter(|_| self.namespace.kind == NamespaceKind::Retained)
    }

    /// Returns the cluster if this stream's keys may be on any of its nodes.
    pub fn pooling(&self) -> Option<&'a Cluster> {
        self.cluster.filter(|_| self.namespace.kind == NamespaceKind::Cache).map(|it| &**it)
    }

    /// Waits for the brief conditions that keep this node from answering for retained keys, such as
    /// a write that is not synced yet, to pass.
    pub async fn until_readable<'k>(&mut self, keys: impl Iterator<Item = &'k [u8]>) {
        if let Some(cluster) = self.replicating() {
            let keys: Vec<_> = keys.collect();
            self.map_is_current = cluster.until_readable(self.namespace.name, &keys).await;
        } else if let Some(cluster) = self.cluster_lacking_cache() {
            // Another client may just have created the namespace as a retained one, and put these
            // keys. A miss would then be false, so the node first catches up with etcd.
            let catching_up = cluster.until_readable(self.namespace.name, &[]);
            self.etcd_has_failed =
                timeout(namespace_timeout(self.timeout), catching_up).await != Ok(true);
        }
    }

    /// Resolves once the map's epoch is not `epoch`, and never outside a cluster.
    pub async fn until_other_epoch(cluster: Option<&Arc<Cluster>>, epoch: u64) {
        let Some(cluster) = cluster else { return std::future::pending().await };
        cluster.until(|state| (state.map()?.epoch != epoch).then_some(())).await
    }

    /// Replaces a retained value that cannot be read here with another node's copy, and returns
    /// whether that has succeeded.
    pub async fn repair(&mut self, key: &[u8]) -> bool {
        let Some(cluster) = self.replicating() else { return false };
        let Some(map) = cluster.map() else { return false };
        let namespace = self.namespace.name;
        let generation = map.generation(namespace);
        cluster
            .repair_value(&Name { namespace: namespace.into(), generation, key: key.into() })
            .await
    }

    pub fn gate(&self) -> ClusterGate<'a> {
        ClusterGate {
            cluster: self.cluster.map(|cluster| &**cluster),
            namespace: self.namespace,
            client_epoch: self.client_epoch,
            map_is_current: self.map_is_current,
        }
    }

    /// Runs `work` under the locks of the cluster's state and of the store. It is given the check of
    /// whether this node answers for a key.
    pub fn with_keys<R>(
        &self,
        work: impl FnOnce(&mut StoreGuard<'_>, KeyCheck<'_>) -> R,
    ) -> Result<R, Error> {
        self.gate().hold(|check_key| self.with_guard(|guard| work(guard, check_key)))
    }

    /// Like [`Self::with_keys`], but its check also accepts a key that may be written and cannot be
    /// read yet.
    pub fn with_keys_to_write<R>(
        &self,
        work: impl FnOnce(&mut StoreGuard<'_>, KeyCheck<'_>) -> R,
    ) -> Result<R, Error> {
        if let Some(cluster) = self.pooling() {
            let takes = cluster.state().takes_cache_entries(Instant::now());
            return self.with_keys(|guard, serves| work(guard, &|key| serves(key).and(takes)));
        }
        let Some(cluster) = self.replicating() else { return self.with_keys(work) };
        let state = cluster.state();
        let now = Instant::now();
        let name = self.namespace.name;
        let check_key = |key: &[u8]| state.takes(name, key_hash(name, key), now);
        self.with_guard(|guard| work(guard, &check_key))
    }

    /// Starts to apply the changes here and on the keys' other copies.
    pub async fn replicate(
        &mut self,
        cluster: &Arc<Cluster>,
        request_id: &RequestId,
        mut changes: Vec<(&[u8], Change)>,
    ) -> Result<Replication<'a>, Error> {
        let origin = request_id.origin.as_ref().filter(|it| it.indices.len() >= changes.len());
        let origin = origin.ok_or_else(|| Error::unexpected("a write that names its call"))?;
        let Namespace { name: namespace, kind } = self.namespace;
        let generation = match cluster.namespace(namespace, kind, self.timeout / 2).await {
            Ok((NamespaceKind::Retained, generation)) => generation,
            Ok((other_kind, _)) => return Err(Refusal::Kind(other_kind).into()),
            Err(_) => {
                let known_statuses = vec![Some(Status::Unavailable); changes.len()];
                return Ok(Replication { known_statuses, writing: None, _charge: None });
            }
        };
        let _charge = self.charge_quota(cluster, &mut changes).await?;
        let mut known_statuses = Vec::with_capacity(changes.len());
        let mut writes = Vec::new();
        for ((key, change), &index) in changes.into_iter().zip(&origin.indices) {
            known_statuses.push(change.as_ref().err().copied());
            if let Ok(value) = change {
                let name = Name { namespace: namespace.into(), generation, key: key.into() };
                writes.push(Write { name, value, index: Some(index) });
            }
        }
        let caller = Caller::new(self.session.client, origin, self.timeout);
        // Copying a large window takes longer than the client's timeout. A stalled follower does not
        // use up the extra time, since the primary soon goes on without it.
        let bytes: u64 = writes.iter().filter_map(|it| Some(it.value.as_ref()?.info.len)).sum();
        let limit = self.timeout + Duration::from_secs(bytes / MIN_REPLICATED_BYTES_PER_SECOND);
        // `ClusterNode::write` must be polled to its end, so it gets a task of its own.
        let cluster = cluster.clone();
        let writing = tokio::spawn(async move { cluster.write(caller, writes).await });
        Ok(Replication { known_statuses, writing: Some(timeout(limit, writing)), _charge })
    }

    /// Describes this stream's client, for the log of the changes that it asks for.
    pub fn author(&self) -> String {
        match self.peer {
            Some(address) => format!("a client at {address}, through node {}", self.node.id),
            None => format!("a client on the host of node {}", self.node.id),
        }
    }

    /// Carries out an operator's change to the cluster. A rejection is sent as its message.
    pub async fn operate(&mut self, operation: &Operation) -> Reply {
        Reply::Operated(match self.cluster {
            Some(cluster) => cluster
                .operate(operation, &self.author(), self.timeout)
                .await
                .map_err(RemoteError::new),
            None => self.operate_standalone(operation).await,
        })
    }
}
