//! What connects a node's part in its cluster to etcd, to the network and to its disks.

mod etcd;
mod peers;

pub use etcd::Etcd;

use crate::config::{ClusterConfig, Config};
use crate::node::{Access, Credentials};
use anyhow::{Context, Result};
use std::io;
use std::sync::Arc;
use tensortier_cluster::map::{Member, SLOTS};
use tensortier_cluster::node::{ClusterMarker, MarkerStore, Replica, Settings, World};
use tensortier_common::wire::{Capabilities, Hello};
use tensortier_storage::Storage;
use tensortier_transport::rdma::Fabric;
use tensortier_transport::{Transport, Trust};

/// The default of `cluster.repair_delay`, in leases. A crashed node needs one before it can even rejoin.
const REPAIR_DELAY_LEASES: u32 = 4;

pub struct Real;

impl World for Real {
    type Metadata = etcd::Etcd;
    type Network = peers::Peers;
    type Marker = Disks;
}

pub type Cluster = Replica<Real>;

pub struct Disks(Arc<Storage>);

impl MarkerStore for Disks {
    async fn save(&self, note: Vec<u8>) -> io::Result<()> {
        let storage = self.0.clone();
        tokio::task::spawn_blocking(move || storage.write_note(&note)).await?
    }
}

pub fn open(
    config: &Config,
    cluster: &ClusterConfig,
    member: Member,
    (credentials, access): (&Credentials, &Access),
    storage: &Arc<Storage>,
    marker: ClusterMarker,
    fabric: Option<Arc<Fabric>>,
) -> Result<Arc<Cluster>> {
    let settings = Settings {
        name: cluster.name.clone(),
        replicas: cluster.replicas,
        slots: SLOTS,
        lease: cluster.lease,
        repair_delay: cluster.repair_delay.unwrap_or(REPAIR_DELAY_LEASES * cluster.lease),
        without_disks: config.file.without_disks.clone(),
        member,
    };
    // Where RDMA is allowed, it is for replication too.
    let identity = credentials.identity.clone().filter(|_| !config.allows(Transport::Rdma));
    let trust = identity.map(|own| Trust::new(config.ca_file.as_deref(), Some(own)));
    let hello = Hello {
        client: settings.member.incarnation,
        namespace: "peer".into(),
        kind: None,
        create: false,
        timeout: settings.call_timeout(),
        chunk_bytes: 512 << 10,
        cluster: None,
        node: None,
        session: None,
        management: true,
        capabilities: Capabilities::OWN,
        store: None,
    };
    let trust = trust.transpose().context("security.ca_file")?;
    let peers = peers::Peers::new(hello, trust, access.token.clone(), fabric);
    let ports = (etcd::Etcd::new(cluster)?, peers, Disks(storage.clone()));
    Ok(Cluster::new(settings, ports, storage.clone(), marker))
}
