//! The node's RDMA devices, with the arena registered on each.

use crate::config::Config;
use anyhow::{Result, bail};
use std::io;
use std::sync::Arc;

use tensortier_storage::Storage;
use tensortier_transport::rdma::{Fabric, Registration, Role};
use tensortier_transport::{Address, Transport};

pub struct Rdma(Result<(Arc<Fabric>, Registration), String>);

impl Rdma {
    /// Fails only if RDMA was asked for.
    pub fn open(config: &Config, storage: &Arc<Storage>) -> Result<Self> {
        let opened = match config.rdma_enabled {
            Some(false) => Err("rdma.enabled is false".into()),
            _ if !config.allows(Transport::Rdma) => {
                Err("it is not encrypted, and security.allow_plaintext does not name it".into())
            }
            _ => register(config, storage).map_err(|error| error.to_string()),
        };
        match opened {
            Err(why) if config.requires_rdma() => {
                bail!("cannot use RDMA: {why}")
            }
            opened => Ok(Self(opened)),
        }
    }

    /// The error says why there is none.
    pub fn fabric(&self) -> Result<&Arc<Fabric>, &str> {
        self.0.as_ref().map(|(fabric, _)| fabric).map_err(String::as_str)
    }

    pub fn log(&self) {
        match self.fabric() {
            Ok(fabric) => tracing::info!("RDMA is on: {:?}", fabric.devices()),
            Err(why) => tracing::info!("RDMA is off: {why}"),
        }
    }
}

fn register(config: &Config, storage: &Arc<Storage>) -> io::Result<(Arc<Fabric>, Registration)> {
    let advertised = config.advertise.as_ref().and_then(|text| text.parse::<Address>().ok());
    let control = advertised
        .filter(|_| config.listen.ip().is_unspecified())
        .and_then(|address| address.host().parse().ok());
    let fabric = Fabric::new(config.rdma.clone());
    fabric.open(control.unwrap_or(config.listen.ip()))?;
    let arena = storage.pool().memory().expect("the pool is on the arena").clone();
    let registration = fabric.register(arena, Role::Active);
    registration.pin().map(|()| (fabric, registration))
}
