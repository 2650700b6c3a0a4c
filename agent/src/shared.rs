//! The state that an agent shares with its background tasks.

use crate::inbox::Inbox;
use crate::options::Options;
use crate::wire::Info;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use tensortier_common::wire::RemoteError;
use tensortier_transport::Token;
use tensortier_transport::rdma::Fabric;
use tensortier_transport::staging::StagingQuota;
use tokio::sync::watch;

/// What an agent shares with its tasks.
pub struct Shared {
    /// Tells this agent's notifications from those of another agent with the same name.
    pub id: u128,
    pub info: Info,
    pub options: Options,
    pub token: Option<Token>,
    /// Holds the registered memory, whether or not RDMA works.
    pub fabric: Arc<Fabric>,
    /// Why RDMA is not used.
    pub no_rdma: Option<RemoteError>,
    /// The staging quota of the transfers that this agent starts. Those that it serves have their
    /// own, since with a single quota two agents could wait for each other.
    pub own_quota: StagingQuota,
    pub served_quota: StagingQuota,
    pub inbox: Inbox,
    pub next_notification: AtomicU64,
    pub closed: watch::Sender<bool>,
}

impl Shared {
    pub async fn until_closed(&self) {
        drop(self.closed.subscribe().wait_for(|closed| *closed).await);
    }
}
