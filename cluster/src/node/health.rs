//! Failures that do not end a node's membership lease: being cut off from its peers, and a failed
//! disk. The node detects these itself, and records its condition in the map.
//!
//! The loop that does so also makes the other changes of the map that fall due with time.

use super::cluster_node::ClusterNode;
use super::io::World;
use super::messages::{Answer, Message};
use super::settings::TICK;
use crate::map::{Condition, Map};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tokio::time::{Instant, sleep};

/// After a probe has failed, this many nodes are probed at once.
const PROBED_AFTER_FAILURE: usize = 3;
/// A disk that takes longer than this for one flush counts as failed.
const DISK_HANG: Duration = Duration::from_secs(20);
/// A clear that is not finished within this time is cancelled, because it holds back keys.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(2);

impl<W: World> ClusterNode<W> {
    /// Keeps checking that this node and at least one other can reach each other, in both
    /// directions.
    pub(super) async fn probe_forever(&self) -> Infallible {
        let lease = self.settings.lease;
        // While probes succeed, they go to the same node and need no new connection.
        let mut offset = 0;
        let mut failures = 0;
        loop {
            sleep(if failures == 0 { lease / 4 } else { TICK }).await;
            let (map, me) = self.until_serving().await;
            let started = Instant::now();
            let others = map.members_after(me);
            let others = others.filter(|(_, member)| member.is_reachable()).map(|(&node, _)| node);
            let count =
                if failures == 0 { 1 } else { PROBED_AFTER_FAILURE.min(map.nodes.len() - 1) };
            let probed: Vec<_> = others.cycle().skip(offset).take(count).collect();
            let probes =
                probed.iter().map(|&node| self.call(&map, node, Message::Probe { from: me }));
            let (answers, ()) =
                tokio::join!(biased; join_all(probes), self.ping_unresponsive(&map));
            let working = answers.iter().position(|answer| matches!(answer, Some(Answer::Done(_))));
            offset = (offset + working.unwrap_or(count)) % map.nodes.len();

            let mut state = self.state.write();
            // A probe proves nothing if this node lost its membership while the probe ran.
            let lapsed = state.joined.is_none_or(|joined| joined > started);
            if working.is_some() || probed.is_empty() || lapsed {
                failures = 0;
                state.probes_failing = None;
                state.unreachable = false;
                continue;
            }
            failures += 1;
            // No answer at all may also mean that the probed nodes have died. In that case, wait
            // long enough for their membership leases to end.
            let got_answer = answers.iter().any(Option::is_some);
            let limit = if got_answer { lease * 3 / 4 } else { lease * 3 / 2 };
            let failing_for = state.probes_failing.get_or_insert(started).elapsed();
            state.unreachable |= failing_for >= limit && failures > 1;
        }
    }

    async fn ping_unresponsive(&self, map: &Map) {
        let unresponsive: Vec<_> = self.state().unresponsive.iter().copied().collect();
        let retry = async |node: NodeNumber| {
            if self.ping(map, node).await {
                self.state.write().unresponsive.remove(&node);
            }
        };
        join_all(unresponsive.into_iter().map(retry)).await;
    }

    pub(super) async fn answer_probe(&self, from: NodeNumber) -> Answer {
        match self.map() {
            Some(map) if self.ping(&map, from).await => Answer::Done(Vec::new()),
            _ => Answer::Failed,
        }
    }

    pub(super) fn has_failed_disk(&self) -> bool {
        let cannot_record = self.state().cannot_record;
        self.store.has_disks() && (cannot_record || self.store.has_failed_disk(DISK_HANG))
    }

    /// The condition that the map should show for this node. A node reports itself unreachable only
    /// if another healthy node can take over.
    fn own_condition(&self, map: &Map, me: NodeNumber) -> Condition {
        let has_successor =
            || map.nodes.iter().any(|(&node, member)| node != me && member.is_healthy());
        let unreachable = self.state().unreachable;
        if unreachable && has_successor() {
            Condition::Unreachable
        } else if self.has_failed_disk() {
            Condition::DiskFailed
        } else {
            Condition::Healthy
        }
    }

    /// The keys whose start time is more than `limit` ago, plus this node's stagger delay.
    fn overdue<K: Copy>(
        &self,
        starts: &BTreeMap<K, Instant>,
        limit: Duration,
        map: &Map,
        me: NodeNumber,
    ) -> Vec<K> {
        // The first comparison usually saves computing the delay.
        let is_overdue = |start: &Instant| {
            start.elapsed() >= limit && start.elapsed() >= limit + self.stagger_delay(map, me)
        };
        starts.iter().filter(|(_, start)| is_overdue(start)).map(|(&key, _)| key).collect()
    }

    /// Makes the changes that fall due with time: updates this node's condition, replaces nodes
    /// that have been absent for `repair_delay`, and cancels clears that were never finished.
    pub(super) async fn keep_map_current_forever(&self) -> Infallible {
        loop {
            sleep(TICK).await;
            let (map, me) = self.until_serving().await;
            let overdue = self.overdue(&self.state().absent, self.settings.repair_delay, &map, me);
            let expired = self.overdue(&self.state().tickets, CLEAR_TIMEOUT, &map, me);
            if overdue.is_empty()
                && expired.is_empty()
                && map.nodes[&me].condition == self.own_condition(&map, me)
            {
                continue;
            }
            self.update_own(|map, me| {
                let condition = self.own_condition(map, me);
                if map.nodes[&me].condition != condition {
                    self.state.write().is_leaving_view |= condition == Condition::Unreachable;
                    map.set_condition(me, condition);
                }
                for &node in &overdue {
                    if map.nodes.get(&node).is_some_and(|member| !member.is_healthy()) {
                        map.member_mut(node).replaced = true;
                    }
                }
                map.clears.retain(|_, ticket| !expired.contains(ticket));
            })
            .await;
            self.state.write().is_leaving_view = false;
        }
    }
}
