//! Starts a node from its configuration, and serves until told to stop.

use crate::admin::Admin;
use crate::config::Config;
use crate::node::{Node, Token};
use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tensortier_common::ByteSize;
use tensortier_platform::{Arena, memory};
use tensortier_storage::{PAGE_BYTES, Storage};
use tensortier_transport::{Identity, ListenOptions, Listener};
use tokio::net::TcpListener;

/// Accepting fails when descriptors run out, and would fail again at once.
const PAUSE_AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(100);

pub struct Server {
    listener: Listener,
    node: Arc<Node>,
    /// Set with a file tier.
    flush_timeout: Option<Duration>,
}

impl Server {
    /// Logs nothing until all that can fail has succeeded, so that a failure is one line.
    pub async fn start(config: &Config) -> Result<Self> {
        let token = config
            .token_file
            .as_deref()
            .map(Token::read)
            .transpose()
            .context("security.token_file")?;
        let identity = config.tls_cert.as_deref().zip(config.tls_key.as_deref());
        let identity =
            identity.map(|(certificate, key)| Identity::load(certificate, key)).transpose()?;
        check_memory(config.dram_capacity)?;
        let files = getrlimit(Resource::Nofile).maximum;
        // The usual soft limit of 1,024 is only there for programs that use `select`.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files });

        let listener = Listener::bind(ListenOptions {
            address: config.listen,
            identity,
            socket_dir: config.socket_dir.clone(),
            max_quic_connections: config.max_connections as usize,
        })
        .await?;
        let admin_port = TcpListener::bind(config.admin).await;
        let admin_port =
            admin_port.with_context(|| format!("cannot listen on {} (admin)", config.admin))?;
        let (listen, admin_address) = (listener.address()?, admin_port.local_addr()?);
        let admin = Arc::new(Admin { node: OnceLock::new(), token: token.clone() });
        tokio::spawn(axum::serve(admin_port, admin.clone().router()).into_future());

        let (capacity, owned) = (config.dram_capacity, config.clone());
        let storage = tokio::task::spawn_blocking(move || open_storage(&owned)).await??;
        let greeting = listener.greeting().clone();
        if !greeting.requires_tls {
            tracing::info!(
                "QUIC has a generated certificate: it encrypts, but does not authenticate this node"
            );
        }
        let id = config.id.clone().unwrap_or_else(|| listen.to_string());
        let (socket_dir, huge_pages) =
            (greeting.socket_dir.clone(), storage.arena().has_huge_pages());
        let node = admin
            .node
            .get_or_init(|| Arc::new(Node::new(id.clone(), config, greeting, token, storage)))
            .clone();
        tracing::info!(%id, %listen, admin = %admin_address, socket_dir, dram = capacity.to_string(), huge_pages, "ready");
        Ok(Self { listener, node, flush_timeout: config.file().map(|file| file.flush_timeout) })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.address()?)
    }

    /// The lanes that are still open end with the runtime.
    pub async fn serve(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let accepting = async {
            loop {
                match self.listener.accept().await {
                    Ok(accepted) => drop(tokio::spawn(self.node.clone().serve_lane(accepted))),
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(PAUSE_AFTER_ACCEPT_ERROR).await;
                    }
                }
            }
        };
        tokio::select! {
            () = accepting => {}
            () = stop => {}
        }
        let flush = async {
            let Some(limit) = self.flush_timeout else { return 0 };
            tracing::info!("writing DRAM to the file tier");
            self.node.storage.flush(limit).await
        };
        match tokio::join!(flush, self.listener.close()).0 {
            0 => Ok(()),
            lost => bail!(
                "{lost} retained values did not reach the file tier; check file.capacity, file.flush_timeout and the disks"
            ),
        }
    }
}

fn open_storage(config: &Config) -> Result<Arc<Storage>> {
    let capacity = config.dram_capacity;
    let arena = Arena::new((capacity.0 / PAGE_BYTES * PAGE_BYTES) as usize);
    let arena = arena.with_context(|| format!("cannot allocate {capacity} for dram.capacity"))?;
    Ok(Storage::open(arena, config.dram_max_objects, config.file(), config.object())?)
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
