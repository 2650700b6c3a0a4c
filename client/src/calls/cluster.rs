//! The calls that report on nodes and on the cluster.

use crate::client::Client;
use crate::error::{Error, Message};
use crate::router::{Recipient, Router};
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::routing::Routes;
use tensortier_common::cluster::ClusterReport;
use tensortier_common::wire::{Reply, Request};
use tensortier_common::{NodeStats, Status};
use tokio::time::Instant;

const PAUSE_BETWEEN_REFRESHES: Duration = Duration::from_millis(20);

fn parse_stats(reply: Reply) -> Result<NodeStats, Error> {
    let Reply::NodeStats(json) = reply else {
        unreachable!("`Keyless` has checked the reply's variant")
    };
    serde_json::from_str(&json).map_err(|error| {
        Error::failed(Status::Corrupt, Message::with_context("unreadable statistics", error))
    })
}

impl Client {
    /// What `GET /v1/stats` returns, at the node that this client first reached.
    pub async fn node_stats(&self) -> Result<NodeStats, Error> {
        parse_stats(self.request(Recipient::SeedNode, Request::NodeStats).await?)
    }

    /// [`Client::node_stats`], at the node with this id.
    pub async fn stats_of(&self, id: &str) -> Result<NodeStats, Error> {
        let router = self.router();
        let Some(routes) = router.routes() else { return self.node_stats().await };
        let Some(node) = routes.map.number_of(id) else {
            return Err(Error::Invalid(format!("the cluster has no node {id:?}").into()));
        };
        let node_client = router.node_client(&routes.map, node)?;
        parse_stats(node_client.request(Request::NodeStats, self.deadline).await?)
    }

    /// What `GET /v1/cluster` returns. A standalone node reports itself.
    pub async fn cluster(&self) -> Result<ClusterReport, Error> {
        self.router().seed_node.check_usable()?;
        let confirm = |router: Arc<Router>, _| async move { self.confirmed_routes(&router).await };
        if let Some(routes) = self.with_router(confirm, |_| false).await? {
            return Ok(routes.map.report());
        }
        let stats = self.node_stats().await?;
        Ok(ClusterReport::of_single_node(stats.id.clone(), self.address(), stats.capacity_bytes()))
    }

    /// For how long a call keeps retrying: the client's timeout, or the deadline if that is
    /// shorter.
    pub(super) fn retry_limit(&self) -> Duration {
        self.deadline.unwrap_or(Duration::MAX).min(self.options().timeout)
    }

    /// The map, once some node has confirmed or replaced it. `None` for a standalone node.
    pub(super) async fn confirmed_routes(
        &self,
        router: &Arc<Router>,
    ) -> Result<Option<Arc<Routes>>, Error> {
        let start = Instant::now();
        while router.is_cluster() && !router.refresh_map(None, &[]).await {
            if start.elapsed() >= self.retry_limit() || !Arc::ptr_eq(router, &self.router()) {
                return Err(Error::failed(Status::Unavailable, "no node of the cluster answers"));
            }
            tokio::time::sleep(PAUSE_BETWEEN_REFRESHES).await;
        }
        Ok(router.routes())
    }
}
