//! The calls that concern the whole cluster.

use crate::router::{Asked, Router};
use crate::{Client, ClusterReport, Error, Key, KeyPage, NamespaceKind, NodeStats, Status};
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::routing::Routes;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::{self, Reply, Request, RequestId};
use tokio::time::Instant;

/// A cursor is a node's number, above the node's own cursor.
const CURSOR_BITS: u32 = 32;
const PAUSE: Duration = Duration::from_millis(20);

fn parse_stats(reply: Reply) -> Result<NodeStats, Error> {
    let Reply::NodeStats(json) = reply else { unreachable!("checked on arrival") };
    let unreadable = |error| Error::Failed {
        status: Status::Corrupt,
        message: format!("unreadable statistics: {error}"),
    };
    serde_json::from_str(&json).map_err(unreadable)
}

impl Client {
    /// Runs a request that names no key.
    pub(crate) async fn ask(&self, asked: Asked, request: Request<'_>) -> Result<Reply, Error> {
        let request = &request;
        let ask = |router: Arc<Router>, deadline| async move {
            router.ask(asked, request.clone(), deadline).await
        };
        self.call(ask, |_| false).await
    }

    /// What `GET /v1/stats` returns, at the node that this client first reached.
    pub async fn node_stats(&self) -> Result<NodeStats, Error> {
        parse_stats(self.ask(Asked::First, Request::NodeStats).await?)
    }

    /// The same, at the node with this id.
    pub async fn stats_of(&self, id: &str) -> Result<NodeStats, Error> {
        let router = self.router();
        let Some(routes) = router.routes() else { return self.node_stats().await };
        let node = routes
            .map
            .number_of(id)
            .ok_or_else(|| Error::Invalid(format!("the cluster has no node {id:?}")))?;
        let caller = router.caller(&routes.map, node)?;
        parse_stats(caller.ask(Request::NodeStats, self.deadline).await?)
    }

    /// What `GET /v1/cluster` returns. A node without a cluster reports itself.
    pub async fn cluster(&self) -> Result<ClusterReport, Error> {
        self.router().seed.check_usable()?;
        let fresh = |router: Arc<Router>, _| async move { self.fresh_routes(&router).await };
        match self.call(fresh, |_| false).await? {
            Some(routes) => Ok(routes.map.report()),
            None => {
                let stats = self.node_stats().await?;
                Ok(ClusterReport::of_single_node(
                    stats.id.clone(),
                    self.address(),
                    stats.capacity_bytes(),
                ))
            }
        }
    }

    fn patience(&self) -> Duration {
        self.deadline.unwrap_or(Duration::MAX).min(self.options().timeout)
    }

    /// The map, once some node has confirmed or replaced it. `None` outside a cluster.
    async fn fresh_routes(&self, router: &Arc<Router>) -> Result<Option<Arc<Routes>>, Error> {
        let start = Instant::now();
        loop {
            if router.routes().is_none() || router.refresh(None, &[]).await {
                return Ok(router.routes());
            }
            if start.elapsed() >= self.patience() || !Arc::ptr_eq(router, &self.router()) {
                return Err(Error::Failed {
                    status: Status::Unavailable,
                    message: "no node of the cluster answers".into(),
                });
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    pub(crate) async fn end_generation(&self, delete: bool) -> Result<(), Error> {
        let start = Instant::now();
        loop {
            let ask = |ticket| async move {
                let request = Request::Clear { request_id: RequestId::default(), delete, ticket };
                self.continuing(start).ask(Asked::Any, request).await
            };
            let outcome = match ask(None).await {
                Ok(Reply::Ticket(ticket)) => ask(Some(ticket)).await,
                outside_a_cluster => outside_a_cluster,
            };
            match outcome {
                Err(Error::Failed { status: Status::Moved, .. })
                    if start.elapsed() < self.patience() => {}
                Err(Error::Failed { status: Status::Moved, .. }) => {
                    return Err(Error::Failed {
                        status: Status::Timeout,
                        message: "a node did not answer in time, so nothing was cleared".into(),
                    });
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    /// One page of the keys that start with `prefix`, in no order. Begin with no cursor. Keys that
    /// change nodes meanwhile may be missed.
    pub async fn list(&self, prefix: impl Key, cursor: Option<u64>) -> Result<KeyPage, Error> {
        let prefix = prefix.as_ref();
        wire::check_prefix(prefix)?;
        self.call(|router, _| self.list_by(router, prefix, cursor), |_| false).await
    }

    async fn list_by(
        &self,
        router: Arc<Router>,
        prefix: &[u8],
        cursor: Option<u64>,
    ) -> Result<KeyPage, Error> {
        router.seed.check_usable()?;
        let routes =
            if cursor.is_none() { self.fresh_routes(&router).await? } else { router.routes() };
        let (first, mut inner) = cursor.map_or((0, 0), |cursor| {
            ((cursor >> CURSOR_BITS) as NodeNumber, cursor % (1 << CURSOR_BITS))
        });
        let page_at = async |caller: &crate::call::Caller, cursor| match caller
            .ask(Request::List { prefix, cursor }, self.deadline)
            .await?
        {
            Reply::Keys(page) => Ok::<_, Error>(page),
            _ => unreachable!("checked on arrival"),
        };
        let Some(routes) = routes else { return page_at(&router.seed, inner).await };
        let map = &routes.map;
        if router.kind() == NamespaceKind::Retained
            && map.slot_ids().any(|slot| !map.is_available(slot))
        {
            let message = "some slots have no complete copy, so a listing would miss keys".into();
            return Err(Error::Failed { status: Status::Unavailable, message });
        }
        let has_keys = |&node: &NodeNumber| {
            map.nodes[&node].is_reachable()
                || map.slot_ids().any(|it| map.primary(it) == Some(node))
        };
        let mut nodes = map.nodes.range(first..).map(|(&node, _)| node).filter(has_keys);
        let Some(node) = nodes.next() else { return Ok(KeyPage::default()) };
        inner *= u64::from(node == first);
        let mut page = page_at(&*router.caller(map, node)?, inner).await?;
        page.keys
            .retain(|info| routes.owner(self.namespace(), router.kind(), &info.key) == Some(node));
        let at = |node: NodeNumber, cursor: u64| u64::from(node) << CURSOR_BITS | cursor;
        page.next =
            page.next.map(|cursor| at(node, cursor)).or(nodes.next().map(|node| at(node, 0)));
        Ok(page)
    }
}
