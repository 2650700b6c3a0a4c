//! The harness of the integration tests.
//!
//! - Real processes: [`Node`], [`Cluster`], [`Etcd`] and [`S3`]. Each is killed when it is dropped.
//! - Faults in the network: [`Relay`] for TCP and QUIC, [`S3Proxy`] for S3, and [`Impairment`] and
//!   [`Outage`] for RDMA.
//! - Values whose every byte can be checked: [`store`], [`fetch`] and [`assert_holds`]. A
//!   [`Workload`] checks that concurrent calls are linearizable.
//! - Waits for a condition instead of a fixed time: [`eventually`] and [`start_until`].

mod address;
mod client_options;
mod cluster;
mod dram_dir;
mod etcd;
mod files;
pub mod fixtures;
mod macros;
mod node;
mod process;
mod raw;
mod rdma_links;
mod relay;
mod s3;
mod s3_proxy;
mod subscriber;
mod units;
mod users;
mod values;
mod wait;
mod workload;

pub use address::free_address;
pub use client_options::{SHORT, large, options, short, short_timeout_options};
pub use cluster::{Cluster, FILES, LEASE};
pub use dram_dir::DramDir;
pub use etcd::Etcd;
pub use files::copy_dir;
pub use node::{Node, serve};
pub use process::{CommandError, Process, command, stdout_of};
pub use raw::{connect_options, hello};
pub use rdma_links::{Impairment, Outage, packets_sent, packets_sent_by};
pub use relay::{Direction, Relay};
pub use s3::S3;
pub use s3_proxy::{S3Proxy, Treatment};
pub use subscriber::{KeysByNode, Subscriber};
pub use units::{KIB, MIB, MINUTE};
pub use users::{OTHER_UID, can_change_user, run_as_other_user};
pub use values::{
    assert_holds, content, fetch, holders, keys, noise, serve_prompt, store, store_durably,
    store_with, tiers, usable, version_in,
};
pub use wait::{eventually, start_until};
pub use workload::Workload;
