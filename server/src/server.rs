//! Starts a node from its configuration, and serves until told to stop.

use crate::admin::{Admin, Port};
use crate::cluster;
use crate::config::Config;
use crate::descriptors::Budget;
use crate::node::{Access, Credentials, Node, Rdma};
use anyhow::{Context, Result, bail};
use futures_util::FutureExt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::map::Member;
use tensortier_cluster::node::ClusterMarker;
use tensortier_common::ByteSize;
use tensortier_common::wire::{Capabilities, Tls};
use tensortier_platform::{Arena, memory};
use tensortier_storage::{FileSettings, PAGE_BYTES, Storage, create_private_dir};
use tensortier_transport::{ListenOptions, Listener, PAUSE_AFTER_ACCEPT_ERROR, Token, Transport};

pub struct Server {
    listener: Listener,
    node: Arc<Node>,
    admin: Arc<Admin>,
    summary: String,
    flush_timeout: Duration,
    scrub_rate: u64,
}

impl Server {
    /// Logs nothing until all that can fail has succeeded, so that a failure is one line.
    pub async fn start(config: &Config) -> Result<Self> {
        let credentials = Credentials::load(config)?;
        let access = Arc::new(Access::new(config, &credentials));
        check_memory(config.dram_capacity)?;
        let wanted = config.max_connections;
        let budget = Budget::claim(config.max_connections);
        let config = &Config { max_connections: budget.streams, ..config.clone() };

        let listener = Listener::bind(ListenOptions {
            address: config.listen,
            identity: credentials.identity.clone(),
            allows_tcp: config.allows(Transport::Tcp),
            clients: credentials.clients.clone(),
            shared_memory: true,
            socket_dir: config.socket_dir.clone(),
            lobby_seats: budget.handshakes,
        })
        .await?;
        let admin_port = Port::bind(config.admin)?;
        let listen = listener.address()?;
        let admin_address = admin_port.address()?;
        let admin = Admin::new(config.clone(), credentials.clone(), access.clone());
        tokio::spawn(admin_port.serve(admin.clone(), budget.admin));

        let owned = config.clone();
        let (storage, marker) = tokio::task::spawn_blocking(move || open_storage(&owned)).await??;
        let rdma = Rdma::open(config, &storage)?;
        let greeting = listener.greeting().clone();
        let address = config.advertise.clone().unwrap_or_else(|| listen.to_string());
        let id = config.id.clone().unwrap_or_else(|| address.clone());
        let member = Member {
            id: id.clone(),
            peer_address: config.peer_address.clone().unwrap_or_else(|| address.clone()),
            address: address.clone(),
            weight: storage.stats().await.capacity_bytes(),
            max_value_bytes: storage.pool().capacity_bytes(),
            incarnation: greeting.incarnation,
            capabilities: Capabilities::OWN,
            token_fingerprint: access.token.as_ref().map(Token::fingerprint),
            ..Member::default()
        };
        let cluster = config
            .cluster()
            .map(|cluster| {
                cluster::open(
                    config,
                    cluster,
                    member,
                    (&credentials, &access),
                    &storage,
                    marker,
                    rdma.fabric().ok().cloned(),
                )
            })
            .transpose()?;
        rdma.log();
        if budget.streams < wanted {
            tracing::warn!(
                "the limit on open files allows {} of node.max_connections; raise it with ulimit -n",
                budget.streams
            );
        }
        if greeting.tls == Tls::Unverifiable && access.token.is_none() {
            tracing::info!(
                "QUIC has a generated certificate: it encrypts, but does not authenticate this node"
            );
        }
        let socket_dir = greeting.socket_dir.clone().unwrap_or_default();
        let huge_pages = storage.arena().has_huge_pages();
        let summary = format!(
            "id={id} listen={listen} admin={admin_address} socket_dir={socket_dir:?} dram=\"{}\" huge_pages={huge_pages}",
            config.dram_capacity
        );
        let node =
            Arc::new(Node::new((id, address), config, greeting, access, storage, cluster, rdma));
        admin.attach(node.clone());
        Ok(Self {
            listener,
            node,
            admin,
            summary,
            flush_timeout: config.file.flush_timeout,
            scrub_rate: config.file.scrub_rate,
        })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.address()?)
    }

    /// The streams that are still open end with the runtime.
    pub async fn serve(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let accepting = async {
            loop {
                match self.listener.accept().await {
                    Ok(accepted) => drop(tokio::spawn(self.node.clone().serve_stream(accepted))),
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(PAUSE_AFTER_ACCEPT_ERROR).await;
                    }
                }
            }
        };
        let served = tokio::select! {
            never = accepting => never,
            never = self.node.age_leases() => never,
            never = self.node.expire_namespaces() => never,
            never = self.node.scrub_forever(self.scrub_rate) => never,
            served = take_part(&self.node, &self.admin, &self.summary, self.flush_timeout, stop) => served,
        };
        let storage = &self.node.storage;
        let limit = if storage.has_files() { self.flush_timeout } else { Duration::ZERO };
        let lost = tokio::join!(storage.flush(limit), self.listener.close()).0;
        if lost > 0 && storage.has_files() {
            bail!(
                "{lost} retained values did not reach the file tier; check file.capacity, file.flush_timeout and the disks"
            );
        }
        if lost > 0 && self.node.cluster.is_none() {
            tracing::warn!(
                "{lost} retained values are lost with this stop, since the node has no [file] tier"
            );
        }
        served
    }
}

/// Serves until `stop`, in the node's cluster if it has one, and then leaves that.
async fn take_part(
    node: &Node,
    admin: &Admin,
    summary: &str,
    limit: Duration,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let Some(cluster) = &node.cluster else {
        admin.resume_changes(node).await;
        tracing::info!("ready {summary}");
        stop.await;
        return Ok(());
    };
    let joined = async {
        tracing::info!("joining the cluster");
        cluster.until(|state| state.me()).await;
        tracing::info!("ready {summary}");
        std::future::pending().await
    };
    let until_stopped = async {
        tokio::select! {
            () = joined => {}
            () = stop => {}
        }
        let drained = cluster.is_draining();
        // With a file tier, its copies are back when it is.
        if !node.storage.has_files()
            && tokio::time::timeout(limit, cluster.evacuate()).await != Ok(true)
        {
            let held = node.storage.with_store(|store| store.unsaved_retained());
            tracing::error!(
                "stopping with the only copy of some slots, so up to {held} retained values are lost; give \
                 nodes a [file] tier, or drain one before stopping it"
            );
        }
        cluster.stop_serving().await;
        drained
    };
    let drained = tokio::select! {
        error = admin.resume_changes(node).then(|()| cluster.run()) => Err(error),
        drained = until_stopped => Ok(drained),
    };
    // Even after an error, what is only in DRAM must still be flushed.
    cluster.leave(matches!(drained, Ok(true))).await;
    drained.map(drop)
}

fn open_storage(config: &Config) -> Result<(Arc<Storage>, ClusterMarker)> {
    let capacity = config.dram_capacity;
    let arena = Arena::new((capacity.0 / PAGE_BYTES * PAGE_BYTES) as usize);
    let arena = arena.with_context(|| format!("cannot allocate {capacity} for dram.capacity"))?;
    // In a cluster, the map records the disks too, so a node does without this where it cannot write.
    let is_usable = |dir: &PathBuf| config.cluster().is_none() || create_private_dir(dir).is_ok();
    let state_dir = config.file().and(config.state_dir()).filter(is_usable);
    let file = config.file().map(|file| FileSettings { state_dir, ..file.clone() });
    let storage = Storage::open(
        arena,
        config.dram_max_objects,
        config.gpu(),
        file.as_ref(),
        config.object(),
    )?;
    storage.set_policy(config.policy);
    storage.set_quotas(&config.quotas);
    let marker = ClusterMarker::read(&storage)?;
    if config.cluster().is_none() {
        marker.clone().detach(&storage)?;
    }
    Ok((storage, marker))
}

/// Past the available memory, faulting the arena in would end in the out-of-memory killer.
fn check_memory(capacity: ByteSize) -> Result<()> {
    match memory::available_bytes().map(ByteSize) {
        Some(available) if capacity > available => {
            bail!(
                "dram.capacity is {capacity}, but only {available} of memory is available; lower it with --dram"
            )
        }
        _ => Ok(()),
    }
}
