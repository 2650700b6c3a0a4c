//! One node: its store, its clients, and the conversation on each of their streams.

mod access;
mod allowance;
mod clear;
mod clustered;
mod credentials;
mod dma;
mod get;
mod handler;
mod keys;
mod leases;
mod namespace_leases;
mod places;
mod presence;
mod put;
mod rdma;
mod scrub;
mod session;
mod stream;

pub use access::{Access, Origin};
pub use credentials::Credentials;
pub use rdma::Rdma;

use crate::cluster::Cluster;
use crate::config::Config;
use crate::metrics::{self, Requests, State};
use namespace_leases::NamespaceLeases;
use parking_lot::Mutex;
use session::Sessions;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use tensortier_common::NodeStats;
use tensortier_common::cluster::{ClusterReport, key_hash};
use tensortier_common::limits::MAX_NAMESPACES;
use tensortier_common::wire::{Greeting, Refusal};
use tensortier_storage::{CrashFlags, NamespaceError, Storage};
use tensortier_transport::Error;
use tokio::sync::Semaphore;

pub struct Node {
    pub id: String,
    /// See [`tensortier_common::wire::Welcome::store`].
    store_id: Option<u128>,
    greeting: Greeting,
    access: Arc<Access>,
    /// Whether QUIC demands a client certificate.
    certifies_clients: bool,
    pub storage: Arc<Storage>,
    pub cluster: Option<Arc<Cluster>>,
    pub rdma: Rdma,
    address: String,
    sessions: Mutex<Sessions>,
    namespace_leases: NamespaceLeases,
    max_streams: usize,
    no_idle_client_until: Mutex<Instant>,
    free_streams: Semaphore,
    started: Instant,
    requests: Requests,
    /// How the previous run ended.
    crash_flags: CrashFlags,
    /// Those that the latest pass of the scrub could not mend.
    damaged_values: AtomicU64,
}

impl Node {
    pub fn new(
        (id, address): (String, String),
        config: &Config,
        greeting: Greeting,
        access: Arc<Access>,
        storage: Arc<Storage>,
        cluster: Option<Arc<Cluster>>,
        rdma: Rdma,
    ) -> Self {
        let crash_flags = storage.with_store(|store| store.crash_flags());
        if let Some(loss) = describe_loss(crash_flags, cluster.is_some()) {
            tracing::error!("{loss}");
        }
        if cluster.is_none() {
            storage.with_store(|store| store.acknowledge_crash_flags());
        }
        // An id that was not configured is only the address.
        let store_id = storage.with_store(|store| store.id_on_disk());
        let store_id = store_id.or(config.id.as_deref().map(|id| key_hash(id, b"").into()));
        Self {
            store_id,
            crash_flags,
            damaged_values: 0.into(),
            id,
            address,
            cluster,
            rdma,
            greeting,
            access,
            certifies_clients: config.client_ca_file.is_some(),
            sessions: Mutex::new(Sessions::new(storage.pool().capacity_bytes())),
            namespace_leases: NamespaceLeases::default(),
            storage,
            max_streams: config.max_connections as usize,
            no_idle_client_until: Mutex::new(Instant::now()),
            free_streams: Semaphore::new(config.max_connections as usize),
            started: Instant::now(),
            requests: Requests::new(config.log_slow_request),
        }
    }

    /// `None` until a node that has a cluster has joined it, and while it waits for a recovery.
    pub async fn cluster_report(&self) -> Option<ClusterReport> {
        match &self.cluster {
            Some(cluster) => {
                let is_waiting = cluster.state().refusal().is_some();
                Some(cluster.map().filter(|_| !is_waiting)?.report())
            }
            None => Some(ClusterReport::of_single_node(
                self.id.clone(),
                self.address.clone(),
                self.stats().await.capacity_bytes(),
            )),
        }
    }

    pub async fn stats(&self) -> NodeStats {
        let mut stats = self.storage.stats().await;
        stats.id = self.id.clone();
        stats.version = env!("CARGO_PKG_VERSION").into();
        stats.uptime_seconds = self.started.elapsed().as_secs();
        stats.clients = self.sessions.lock().count() as u64;
        stats.connections = (self.max_streams - self.free_streams.available_permits()) as u64;
        let loss = describe_loss(self.crash_flags, self.cluster.is_some());
        stats.counters.lossy_restarts = loss.is_some().into();
        stats.counters.lost_values = self.crash_flags.lost_values;
        stats.warnings.extend(loss);
        let now = tokio::time::Instant::now();
        stats.lacks_lease = self.cluster.as_ref().is_some_and(|it| !it.state().has_lease(now));
        if stats.lacks_lease {
            stats.warnings.push(
                "this node has no lease from etcd, so its retained keys are UNAVAILABLE".into(),
            );
        }
        if let count @ 1.. = self.damaged_values.load(Ordering::Relaxed) {
            stats.warnings.push(format!(
                "{count} retained values are damaged and have no good copy; the log names one"
            ));
        }
        stats.warnings.extend(self.cluster.iter().flat_map(|cluster| cluster.warnings()));
        if let Ok(fabric) = self.rdma.fabric() {
            let rdma = *fabric.stats();
            let counters = &mut stats.counters;
            counters.rdma_bytes = rdma.bytes;
            counters.rdma_failed_paths = rdma.failed_paths;
            counters.rdma_work_requests = rdma.work_requests;
        }
        stats
    }

    /// In Prometheus's text format.
    pub async fn metrics_text(&self) -> String {
        let stats = self.stats().await;
        let cluster = self.cluster_report().await;
        let now = tokio::time::Instant::now();
        let has_lease = self.cluster.as_ref().map(|cluster| cluster.state().has_lease(now));
        let state = State { stats, max_connections: self.max_streams as u64, cluster, has_lease };
        metrics::text(&self.requests, &state)
    }
}

/// What the previous run has lost, if anything.
fn describe_loss(flags: CrashFlags, clustered: bool) -> Option<String> {
    let loss = match flags {
        CrashFlags { damaged: true, .. } => {
            "this node's files were found incomplete at its start, so retained values may be lost"
                .into()
        }
        CrashFlags { lost_values: count @ 1.., .. } => {
            format!(
                "{count} retained values were lost at this node's last stop, before they reached its files"
            )
        }
        CrashFlags { unwritten: true, .. } => {
            "this node crashed with retained values that were not on file \
             yet, so the latest puts without `durable` may be lost"
                .into()
        }
        _ => return None,
    };
    Some(if clustered { loss + ", unless another node has them" } else { loss })
}

fn refusal(error: NamespaceError) -> Error {
    match error {
        NamespaceError::Kind(kind) => Refusal::Kind(kind).into(),
        NamespaceError::TooMany => {
            Refusal::Busy(format!("it has {MAX_NAMESPACES} namespaces")).into()
        }
        NamespaceError::Closed => Error::Closed,
    }
}
