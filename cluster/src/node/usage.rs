//! Exchanging a node's usage for its shares of the namespaces' limits.
//!
//! The *coordinator* is the first reachable node of the map that answers. Every node finds it by
//! itself and without etcd, so another takes over within about a second of its silence.

use super::cluster_node::ClusterNode;
use super::io::World;
use super::ledger::{REPORT_INTERVAL, Shares, UsageReport};
use super::messages::{Answer, Message};
use futures_util::future::join_all;
use std::convert::Infallible;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tokio::time::{Instant, sleep, timeout};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

impl<W: World> ClusterNode<W> {
    /// Sends a report to the coordinator. `None` means that there are no new shares this time.
    pub async fn report_usage(&self, report: UsageReport) -> Option<Shares> {
        let (map, me) = self.state().map_and_me()?;
        let coordinator = {
            let silent = self.silent_coordinators.lock();
            let mut nodes = map.nodes.iter();
            *nodes.find(|(node, member)| member.is_reachable() && !silent.contains(node))?.0
        };
        if coordinator == me {
            return self.coordinate(me, report).await;
        }
        let calling = self.call(&map, coordinator, Message::Usage { from: me, report });
        match timeout(ANSWER_TIMEOUT, calling).await {
            Ok(Some(Answer::Shares(shares))) => shares,
            _ => {
                self.silent_coordinators.lock().insert(coordinator);
                None
            }
        }
    }

    /// Answers a report as the coordinator.
    pub(super) async fn coordinate(&self, from: NodeNumber, report: UsageReport) -> Option<Shares> {
        // The sender may have heard of a change a moment before this node.
        self.until_newer_map(report.epoch.saturating_sub(1), Some(REPORT_INTERVAL)).await;
        let map = self.map()?;
        let silent = self.silent_coordinators.lock().clone();
        self.ledger.lock().exchange(&map, &silent, (from, report), Instant::now())
    }

    /// Pings the nodes that have been passed over as coordinators, until they answer again.
    pub(super) async fn ping_coordinators_forever(&self) -> Infallible {
        loop {
            let map =
                self.until(|state| state.map().filter(|it| !it.limits.is_empty()).cloned()).await;
            let ping = async |node: NodeNumber| {
                let is_reachable = map.nodes.get(&node).is_some_and(|it| it.is_reachable());
                if !is_reachable || self.ping(&map, node).await {
                    self.silent_coordinators.lock().remove(&node);
                }
            };
            let silent = self.silent_coordinators.lock().clone();
            join_all(silent.into_iter().map(ping)).await;
            sleep(REPORT_INTERVAL).await;
        }
    }
}
