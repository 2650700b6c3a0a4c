//! The backend of a build without the `rdma` feature. Its devices, regions and queue pairs cannot be
//! created.

use super::{Endpoint, Local, Port, Role, Tuning};
use crate::Memory;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

fn no_feature() -> io::Error {
    io::Error::other("this build has no RDMA; use the full wheel, or build with `--features rdma`")
}

pub fn ports() -> io::Result<Vec<Port>> {
    Err(no_feature())
}

#[derive(Debug)]
pub struct Device(Infallible);

impl Device {
    pub fn open(_: &Port) -> io::Result<Arc<Self>> {
        Err(no_feature())
    }

    pub fn port(&self) -> &Port {
        match self.0 {}
    }
}

#[derive(Debug)]
pub struct Region(Infallible);

impl Region {
    pub fn new(device: &Arc<Device>, _: Memory, _: Role) -> io::Result<Self> {
        match device.0 {}
    }

    pub fn remote_key(&self) -> u32 {
        match self.0 {}
    }
}

/// The region that a local segment lies in, and the segment's counterpart at the peer.
#[derive(Debug, Clone, Copy)]
pub struct Work<'a> {
    pub region: &'a Region,
    pub address: u64,
    pub key: u32,
}

#[derive(Debug)]
pub struct QueuePair(Infallible);

impl QueuePair {
    pub fn new(device: &Arc<Device>, _: Role, _: u32, _: u16) -> io::Result<Self> {
        match device.0 {}
    }

    pub fn endpoint(&self) -> Endpoint {
        match self.0 {}
    }

    pub fn connect(&mut self, _: &Endpoint, _: Tuning) -> io::Result<()> {
        match self.0 {}
    }

    pub fn works(&self) -> bool {
        match self.0 {}
    }

    pub async fn run(
        &self,
        _: Local<'_, '_>,
        _: &[Work<'_>],
        _: Duration,
        _: impl Fn(),
    ) -> io::Result<usize> {
        match self.0 {}
    }
}

#[test]
fn the_error_names_the_missing_feature() {
    assert!(ports().unwrap_err().to_string().contains("--features rdma"));
}
