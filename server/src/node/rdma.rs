//! Opens the node's RDMA devices, and registers the arena on each.

use crate::config::Config;
use anyhow::{Result, bail};
use std::io;
use std::sync::Arc;
use tensortier_storage::Storage;
use tensortier_transport::rdma::{Fabric, Registration, Role};
use tensortier_transport::{Address, Transport};

/// Why a node does not use RDMA. A client that proposes RDMA is sent this message.
#[derive(Debug, thiserror::Error)]
pub enum RdmaOff {
    #[error("rdma.enabled is false")]
    Disabled,
    #[error("it is not encrypted, and security.allow_plaintext does not name it")]
    Unencrypted,
    #[error(transparent)]
    Device(#[from] io::Error),
}

/// The node's RDMA devices. The arena stays registered for as long as this lives.
pub struct Rdma(Result<(Arc<Fabric>, Registration), RdmaOff>);

impl Rdma {
    /// Fails only if the configuration requires RDMA. Otherwise the node runs without it.
    pub fn open(config: &Config, storage: &Storage) -> Result<Self> {
        let opened = if config.rdma_enabled == Some(false) {
            Err(RdmaOff::Disabled)
        } else if !config.allows(Transport::Rdma) {
            Err(RdmaOff::Unencrypted)
        } else {
            register_arena(config, storage).map_err(RdmaOff::Device)
        };
        match opened {
            Err(reason) if config.requires_rdma() => bail!("cannot use RDMA: {reason}"),
            opened => Ok(Self(opened)),
        }
    }

    pub fn fabric(&self) -> Result<&Arc<Fabric>, &RdmaOff> {
        self.0.as_ref().map(|(fabric, _)| fabric)
    }

    pub fn log(&self) {
        match self.fabric() {
            Ok(fabric) => tracing::info!("RDMA is on: {:?}", fabric.cards()),
            Err(reason) => tracing::info!("RDMA is off: {reason}"),
        }
    }
}

fn register_arena(config: &Config, storage: &Storage) -> io::Result<(Arc<Fabric>, Registration)> {
    // The default devices depend on the IP address at which clients reach the node. If it listens on
    // all addresses, only the advertised one can tell.
    let advertised = config.advertise.as_ref().and_then(|text| text.parse::<Address>().ok());
    let advertised_ip = advertised
        .filter(|_| config.listen.ip().is_unspecified())
        .and_then(|address| address.host().parse().ok());
    let fabric = Fabric::new(config.rdma.clone());
    fabric.open(advertised_ip.unwrap_or(config.listen.ip()))?;
    let arena = storage.pool().memory().expect("the pool is on the arena").clone();
    let registration = fabric.register(arena, Role::Active);
    registration.pin().map(|()| (fabric, registration))
}
