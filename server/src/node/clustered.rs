//! What a stream does differently in a cluster.

use super::handler::RequestHandler;
use super::put::Writer;
use crate::cluster::Cluster;
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::Map;
use tensortier_cluster::node::{Caller, Message, Name, Payload, Write};
use tensortier_common::access::Rights;
use tensortier_common::cluster::key_hash;
use tensortier_common::limits::{self, MAX_PEER_MESSAGE_BYTES};
use tensortier_common::wire::{self, Operation, Refusal, Reply, RequestId, Route};
use tensortier_common::{NamespaceKind, Status};
use tensortier_storage::{Gate, KeyCheck, Namespace, OpenGate, StoreGuard};
use tensortier_transport::Error;
use tokio::time::{Instant, timeout};

/// Decides which keys of a stream's namespace this node answers for.
#[derive(Clone, Copy)]
pub struct ClusterGate<'a> {
    /// Outside a cluster, the node answers for every key.
    cluster: Option<&'a Cluster>,
    namespace: Namespace<'a>,
    client_epoch: u64,
    map_is_current: bool,
}

impl Gate for ClusterGate<'_> {
    fn hold<R>(&self, work: impl FnOnce(KeyCheck<'_>) -> R) -> R {
        let Some(cluster) = self.cluster else { return OpenGate.hold(work) };
        let Namespace { name, kind } = self.namespace;
        let state = cluster.state();
        let now = Instant::now();
        // A cache takes any key from a client whose map is as good as this node's.
        let outdated = state.map().is_some_and(|map| self.client_epoch < map.owners_epoch);
        work(&|key| match kind {
            NamespaceKind::Retained if !self.map_is_current => Err(Status::Unavailable),
            NamespaceKind::Retained => state.serves(name, key_hash(name, key), now),
            _ if outdated => Err(Status::Moved),
            _ => Ok(()),
        })
    }
}

/// A key's new value or its removal, or else a status that its write already has.
pub type Change = Result<Option<Payload>, Status>;

/// How long a client with this timeout is kept waiting for what etcd says of its namespace.
pub fn namespace_timeout(timeout: Duration) -> Duration {
    Duration::from_secs(2).min(timeout / 2)
}

/// The map without the namespaces that the rights do not cover.
pub fn visible_part(mut map: Arc<Map>, rights: &Rights) -> Arc<Map> {
    if *rights != Rights::All {
        let map = Arc::make_mut(&mut map);
        map.namespaces.retain(|name, _| rights.covers(name));
        map.clears.retain(|name, _| rights.covers(name));
    }
    map
}

impl<'a> RequestHandler<'a, '_> {
    /// The cluster, if this stream's cache is not in its map and etcd is worth asking about that.
    fn lacking_cache(&self) -> Option<&'a Arc<Cluster>> {
        let is_cache = self.namespace.kind == NamespaceKind::Cache && !self.etcd_has_failed;
        let cluster = self.cluster.filter(|_| is_cache)?;
        let state = cluster.state();
        let is_missing = !state.map()?.namespaces.contains_key(self.namespace.name);
        (is_missing && state.has_lease(Instant::now())).then_some(cluster)
    }

    /// Enters a cache in the map at its first put. Without etcd, it works all the same.
    pub async fn enter_cache(&mut self) {
        if let Some(cluster) = self.lacking_cache() {
            let Namespace { name, kind } = self.namespace;
            let entering = cluster.namespace(name, kind, namespace_timeout(self.timeout));
            self.etcd_has_failed = entering.await.is_err();
        }
    }

    /// The cluster, if this stream's writes have to be replicated.
    pub fn replicating(&self) -> Option<&'a Arc<Cluster>> {
        self.cluster.filter(|_| self.namespace.kind == NamespaceKind::Retained)
    }

    /// Waits out what would briefly keep this node from answering for retained keys.
    pub async fn until_readable<'k>(&mut self, keys: impl Iterator<Item = &'k [u8]>) {
        if let Some(cluster) = self.replicating() {
            let keys: Vec<_> = keys.collect();
            self.map_is_current = cluster.until_readable(self.namespace.name, &keys).await;
        } else if let Some(cluster) = self.lacking_cache() {
            // Another client may just have created it as a retained one, and put these keys.
            let reading = cluster.until_readable(self.namespace.name, &[]);
            self.etcd_has_failed =
                timeout(namespace_timeout(self.timeout), reading).await != Ok(true);
        }
    }

    /// Replaces a retained value that cannot be read here with another node's copy.
    pub async fn mend(&mut self, key: &[u8]) -> bool {
        let Some((cluster, map)) = self.replicating().and_then(|it| Some((it, it.map()?))) else {
            return false;
        };
        let namespace = self.namespace.name;
        cluster
            .repair_value(&Name {
                namespace: namespace.into(),
                generation: map.generation(namespace),
                key: key.into(),
            })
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

    /// Runs `work` under the store's lock, while the gate's answers hold.
    pub fn with_keys<R>(
        &self,
        work: impl FnOnce(&mut StoreGuard<'_>, KeyCheck<'_>) -> R,
    ) -> Result<R, Error> {
        self.gate().hold(|check| self.with_guard(|guard| work(guard, check)))
    }

    /// A turn in which a put is admitted. A key that is not readable yet may still be written.
    pub fn with_keys_to_write<R>(
        &self,
        work: impl FnOnce(&mut StoreGuard<'_>, KeyCheck<'_>) -> R,
    ) -> Result<R, Error> {
        let Some(cluster) = self.replicating() else { return self.with_keys(work) };
        let state = cluster.state();
        let now = Instant::now();
        let gate =
            |key: &[u8]| state.takes(self.namespace.name, key_hash(self.namespace.name, key), now);
        self.with_guard(|turn| work(turn, &gate))
    }

    pub async fn replicate(
        &mut self,
        cluster: &Arc<Cluster>,
        request_id: &RequestId,
        writes: Vec<(&[u8], Change)>,
    ) -> Result<Vec<Status>, Error> {
        let origin =
            request_id.origin.as_ref().filter(|origin| origin.indices.len() >= writes.len());
        let origin = origin.ok_or_else(|| Error::unexpected("a write that names its call"))?;
        let generation = match cluster
            .namespace(self.namespace.name, self.namespace.kind, self.timeout / 2)
            .await
        {
            Ok((NamespaceKind::Retained, generation)) => generation,
            Ok((kind, _)) => return Err(Refusal::Kind(kind).into()),
            Err(_) => return Ok(vec![Status::Unavailable; writes.len()]),
        };
        let mut decided = Vec::with_capacity(writes.len());
        let mut open = Vec::new();
        for ((key, value), &index) in writes.into_iter().zip(&origin.indices) {
            let name = Name { namespace: self.namespace.name.into(), generation, key: key.into() };
            decided.push(
                value.map(|value| open.push(Write { name, value, index: Some(index) })).err(),
            );
        }
        let caller = Caller::new(self.session.client, origin, self.timeout);
        // A large window moves for longer than a timeout, and a stalled follower is soon passed by.
        let bytes: u64 = open.iter().filter_map(|write| Some(write.value.as_ref()?.info.len)).sum();
        let limit = self.timeout + Duration::from_secs(bytes >> 24);
        let cluster = cluster.clone();
        let writing = tokio::spawn(async move { cluster.write(caller, open).await });
        let statuses = timeout(limit, writing).await.ok().and_then(Result::ok);
        let mut statuses = statuses.into_iter().flatten();
        Ok(decided
            .into_iter()
            .map(|status| status.or_else(|| statuses.next()).unwrap_or(Status::Timeout))
            .collect())
    }

    /// Takes a message from another node.
    pub async fn hear_peer(&mut self, len: u64, route: Route) -> Result<Reply, Error> {
        let cluster = self.cluster.ok_or_else(|| Error::unexpected("no peer outside a cluster"))?;
        limits::check_range("a peer's message", len, 1, MAX_PEER_MESSAGE_BYTES as u64)?;
        let mut message: Message = wire::decode_large(&self.receive_bytes(len as usize).await?)?;
        let mut patience = 4 * self.timeout;
        let mut places = Vec::new();
        let mut blocks = Vec::new();
        // For each block, where it goes in the message and the checksum that it must have.
        let mut destinations = Vec::new();
        let mut expected = Vec::new();
        for Write { name, value, .. } in message.writes_mut() {
            limits::check_namespace(&name.namespace).and(limits::check_key(&name.key))?;
            let Some(Payload { info, pages, .. }) = value else { continue };
            let reserved =
                self.storage.reserve_for_copy(name.retained(), &name.key, info.len, patience).await;
            // This message's own values may be what holds the room.
            if matches!(reserved, Err(Status::Full)) {
                patience = Duration::ZERO;
            }
            places.push((info.len, reserved.is_ok()));
            match reserved {
                Ok(block) => {
                    blocks.push(block);
                    destinations.push(pages);
                    expected.push(info.checksum);
                }
                Err(status) => *pages = Err(status),
            }
        }
        let checksums = self.fill(route, &places, &mut blocks, Writer::Peer(&expected)).await?;
        self.report_damage(&checksums);
        for ((pages, block), checksum) in destinations.into_iter().zip(blocks).zip(checksums) {
            *pages = checksum.map(|_| block.freeze()).ok_or(Status::Corrupt);
        }
        Ok(Reply::Peer(wire::to_bytes(&cluster.receive(message).await)))
    }

    /// Who asks for a change, for the log.
    pub fn author(&self) -> String {
        match self.peer {
            Some(address) => format!("a client at {address}, through node {}", self.node.id),
            None => format!("a client on the host of node {}", self.node.id),
        }
    }

    pub async fn operate(&mut self, operation: &Operation) -> Reply {
        Reply::Operated(match self.cluster {
            Some(cluster) => cluster
                .operate(operation, &self.author(), self.timeout)
                .await
                .map_err(|rejection| rejection.to_string()),
            None => Err("this node is in no cluster".into()),
        })
    }
}
