//! Failures that leave a node its lease: it finds them out by itself, and says so in the map.

use super::messages::{Answer, Message};
use super::ports::World;
use super::{Replica, TICK};
use crate::map::{Condition, Map};
use futures_util::future::join_all;
use std::convert::Infallible;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tokio::time::{Instant, sleep};

/// Once a probe has failed, this many nodes are tried at once.
const PROBED_AFTER_FAILURE: usize = 3;
/// A disk that takes longer for one round has failed.
const DISK_HANG: Duration = Duration::from_secs(20);
/// A clear that has not been completed in this time is called off, since keys are waiting for it.
const TICKET_LIFE: Duration = Duration::from_secs(2);

impl<W: World> Replica<W> {
    /// Finds out whether this node and some other can reach each other, in both directions.
    pub(super) async fn probe_forever(&self) -> Infallible {
        let lease = self.settings.lease;
        // While probes succeed, they go to the same node and need no new connection.
        let mut offset = 0;
        let mut failures = 0;
        loop {
            sleep(if failures == 0 { lease / 4 } else { TICK }).await;
            let (map, me) = self.until_serving().await;
            let started = Instant::now();
            let others = map.nodes.range(me..).skip(1).chain(map.nodes.range(..me));
            let others = others.filter(|(_, member)| member.is_reachable()).map(|(&node, _)| node);
            let count =
                if failures == 0 { 1 } else { PROBED_AFTER_FAILURE.min(map.nodes.len() - 1) };
            let probed: Vec<_> = others.cycle().skip(offset).take(count).collect();
            let probes =
                probed.iter().map(|&node| self.call(&map, node, Message::Probe { from: me }));
            let (answers, ()) = tokio::join!(biased; join_all(probes), self.retry_silent(&map));
            let working = answers.iter().position(|answer| matches!(answer, Some(Answer::Done(_))));
            offset = (offset + working.unwrap_or(count)) % map.nodes.len();

            let mut state = self.state.write();
            let lapsed = state.joined.is_none_or(|joined| joined > started);
            if working.is_some() || probed.is_empty() || lapsed {
                failures = 0;
                state.probes_failing = None;
                state.unreachable = false;
                continue;
            }
            failures += 1;
            // Silence may also mean that the others have died, which their leases have to show first.
            let is_told = answers.iter().any(Option::is_some);
            let limit = if is_told { lease * 3 / 4 } else { lease * 3 / 2 };
            state.unreachable |=
                state.probes_failing.get_or_insert(started).elapsed() >= limit && failures > 1;
        }
    }

    async fn retry_silent(&self, map: &Map) {
        let silent: Vec<_> = self.state().silent.iter().copied().collect();
        let retry = async |node: NodeNumber| {
            if self.ping(map, node).await {
                self.state.write().silent.remove(&node);
            }
        };
        join_all(silent.into_iter().map(retry)).await;
    }

    pub(super) async fn answer_probe(&self, from: NodeNumber) -> Answer {
        match self.map() {
            Some(map) if self.ping(&map, from).await => Answer::Done(Vec::new()),
            _ => Answer::Failed,
        }
    }

    pub(super) fn has_failed_disk(&self) -> bool {
        let storage = self.storage();
        let now = storage.now();
        let cannot_record = self.state().cannot_record;
        storage.has_files()
            && (cannot_record || storage.with_store(|store| store.has_failed_disk(now, DISK_HANG)))
    }

    /// The last healthy node stays in service, whoever cannot reach it.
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

    /// Makes the changes that time has made due: this node's condition, the replacement of nodes that
    /// stay away, and the end of clears that were never completed.
    pub(super) async fn keep_map_current_forever(&self) -> Infallible {
        loop {
            sleep(TICK).await;
            let (map, me) = self.until_serving().await;
            let (overdue, expired): (Vec<_>, Vec<_>) = {
                let state = self.state();
                let is_past = |since: &Instant, limit| {
                    since.elapsed() >= limit && since.elapsed() >= limit + self.turn_delay(&map, me)
                };
                let absent =
                    state.absent.iter().filter(|(_, it)| is_past(it, self.settings.repair_delay));
                let tickets = state.tickets.iter().filter(|(_, it)| is_past(it, TICKET_LIFE));
                (
                    absent.map(|(&node, _)| node).collect(),
                    tickets.map(|(&ticket, _)| ticket).collect(),
                )
            };
            if overdue.is_empty()
                && expired.is_empty()
                && map.nodes[&me].condition == self.own_condition(&map, me)
            {
                continue;
            }
            self.update_own(|map, me| {
                let condition = self.own_condition(map, me);
                if map.nodes[&me].condition != condition {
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
        }
    }
}
