//! The state that an agent shares with its background tasks.

use crate::inbox::Inbox;
use crate::options::Options;
use crate::wire::Info;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::Poll;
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
    /// How many streams other agents have open to this one.
    pub served_streams: AtomicUsize,
    pub closed: watch::Sender<bool>,
}

impl Shared {
    pub async fn until_closed(&self) {
        drop(self.closed.subscribe().wait_for(|closed| *closed).await);
    }
}

/// Runs `work`, and abandons it once `flag` is set. Work that ends without waiting never registers a wait
/// for the flag.
pub async fn unless_set<T>(
    flag: &watch::Sender<bool>,
    mut work: Pin<&mut impl Future<Output = T>>,
) -> Option<T> {
    let unless_set = poll_fn(|cx| {
        let is_set = *flag.borrow();
        if is_set { Poll::Ready(None) } else { work.as_mut().poll(cx).map(Some) }
    });
    tokio::select! {
        biased;
        outcome = unless_set => outcome,
        () = async { _ = flag.subscribe().wait_for(|is_set| *is_set).await } => None,
    }
}
