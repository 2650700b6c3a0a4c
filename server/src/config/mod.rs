//! The configuration of a node or a client, from a file, the environment, flags and arguments.

mod changes;
mod client;
mod document;
mod input;
mod load;
mod paths;
mod problem;
mod reference;
mod rules;
mod secret;
mod settings;
mod shown;
#[cfg(test)]
mod tests;
pub mod variables;

pub use changes::Changes;
pub use client::ClientConfig;
pub use document::Document;
pub use input::Input;
pub use load::{Checked, Flag, Purpose};
pub use problem::{Problem, Problems};
pub use secret::Secret;
pub use variables::Variables;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use tensortier_common::ByteSize;
use tensortier_storage::{FileSettings, GpuSettings, ObjectSettings, Policy};
use tensortier_transport::{DEFAULT_PORT, Transport, rdma};
use tracing::level_filters::LevelFilter;

/// Of a file, and of a body on the admin port.
pub const MAX_BYTES: ByteSize = ByteSize(1 << 20);
const DEFAULT_ADMIN_PORT: u16 = DEFAULT_PORT + 1;

/// [`settings`] describes each field.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub id: Option<String>,
    pub listen: SocketAddr,
    pub advertise: Option<String>,
    pub peer_address: Option<String>,
    pub admin: SocketAddr,
    pub socket_dir: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub max_connections: u32,
    pub dram_capacity: ByteSize,
    pub dram_max_objects: u32,
    pub policy: Policy,
    /// Bytes, by namespace.
    pub quotas: BTreeMap<String, u64>,
    pub gpu: GpuSettings,
    pub file: FileSettings,
    pub object: ObjectSettings,
    /// `None` uses it if it works.
    pub rdma_enabled: Option<bool>,
    pub rdma: rdma::Settings,
    pub cluster: ClusterConfig,
    pub ca_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub users: Vec<u32>,
    /// Set by `serve --insecure`: without a token, anybody is let in.
    pub insecure: bool,
    /// From `TENSORTIER_TOKEN`, in place of a file.
    pub token: Option<Secret>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub client_ca_file: Option<PathBuf>,
    pub allow_plaintext: Vec<Transport>,
    pub log_level: LevelFilter,
    pub log_format: LogFormat,
    pub log_slow_request: Duration,
    /// How the settings above differ from what the node was configured with.
    pub changes: Changes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            id: None,
            listen: (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(),
            admin: (Ipv4Addr::LOCALHOST, DEFAULT_ADMIN_PORT).into(),
            advertise: None,
            peer_address: None,
            socket_dir: None,
            state_dir: None,
            max_connections: 8192,
            dram_capacity: ByteSize(1 << 30),
            dram_max_objects: 1_000_000,
            policy: Policy::Lru,
            quotas: BTreeMap::new(),
            gpu: GpuSettings::default(),
            file: FileSettings::default(),
            object: ObjectSettings::default(),
            rdma_enabled: None,
            rdma: rdma::Settings::default(),
            cluster: ClusterConfig::default(),
            ca_file: None,
            token_file: None,
            users: Vec::new(),
            insecure: false,
            token: None,
            tls_cert: None,
            tls_key: None,
            client_ca_file: None,
            allow_plaintext: Vec::new(),
            log_level: LevelFilter::INFO,
            log_format: LogFormat::Text,
            log_slow_request: Duration::from_secs(1),
            changes: Changes::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct ClusterConfig {
    pub name: String,
    pub etcd: Vec<String>,
    pub replicas: Option<u8>,
    pub lease: Duration,
    pub repair_delay: Option<Duration>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

impl Default for ClusterConfig {
    fn default() -> Self {
        let name = "default".into();
        let lease = Duration::from_secs(5);
        Self {
            name,
            etcd: Vec::new(),
            replicas: None,
            lease,
            repair_delay: None,
            user: None,
            password_file: None,
            ca_file: None,
            tls_cert: None,
            tls_key: None,
        }
    }
}

impl Config {
    pub fn gpu(&self) -> Option<&GpuSettings> {
        Some(&self.gpu).filter(|gpu| gpu.capacity_bytes > 0)
    }

    pub fn file(&self) -> Option<&FileSettings> {
        Some(&self.file).filter(|file| !file.paths.is_empty())
    }

    pub fn cluster(&self) -> Option<&ClusterConfig> {
        Some(&self.cluster).filter(|cluster| !cluster.etcd.is_empty())
    }

    pub fn object(&self) -> Option<&ObjectSettings> {
        Some(&self.object).filter(|object| !object.endpoints.is_empty())
    }

    pub fn state_dir(&self) -> Option<PathBuf> {
        let chosen =
            std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let usual = || {
            Some(
                chosen
                    .or_else(|| Some(std::env::home_dir()?.join(".local/state")))?
                    .join("tensortier"),
            )
        };
        self.state_dir.clone().or_else(usual)
    }

    pub fn requires_rdma(&self) -> bool {
        self.rdma_enabled.unwrap_or(!self.rdma.devices.is_empty())
    }

    /// Whether the node lets this transport in, although it is not encrypted.
    pub fn allows(&self, plaintext: Transport) -> bool {
        self.tls_cert.is_none() || self.allow_plaintext.contains(&plaintext)
    }

    /// Whether the feature that a section switches on is on. Other sections always are.
    fn has_section(&self, section: &str) -> bool {
        match section {
            "gpu" => self.gpu().is_some(),
            "file" => self.file().is_some(),
            "object" => self.object().is_some(),
            "cluster" => self.cluster().is_some(),
            _ => true,
        }
    }
}
