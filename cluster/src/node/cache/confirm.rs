//! Serving caches without etcd.
//!
//! A node that has no membership lease may have been marked down, and have missed removals. So it goes
//! on only while most members *confirm* that they cannot reach etcd either, and still count it as one
//! of them. A member that has confirmed a node lets no view without that node settle for one lease.

use crate::directory::View;
use crate::node::cache_messages::{Question, Response};
use crate::node::cluster_node::ClusterNode;
use crate::node::io::World;
use crate::node::state::State;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use std::convert::Infallible;
use tensortier_common::cluster::NodeNumber;
use tokio::time::{Instant, sleep, sleep_until, timeout};

impl<W: World> ClusterNode<W> {
    /// Whether renewals of the lease are overdue. While they succeed, seven tenths of it are left.
    fn is_losing_lease(&self, state: &State) -> bool {
        !state.has_lease(Instant::now() + self.settings.lease * 11 / 20)
    }

    pub(super) async fn seek_confirmation_forever(&self) -> Infallible {
        let lease = self.settings.lease;
        loop {
            sleep(lease / 10).await;
            let is_due = |state: &State| {
                let left = state.confirmed_until.map(|until| until - Instant::now());
                self.is_losing_lease(state) && left.is_none_or(|left| left < lease * 7 / 10)
            };
            let Some(view) = self.view().filter(|_| is_due(&self.state())) else { continue };
            let asked = Instant::now();
            if timeout(lease / 4, self.is_confirmed_by_most(&view)).await == Ok(true) {
                self.state.write().confirmed_until = Some(asked + lease * 9 / 10);
                self.changed.notify_waiters();
            }
        }
    }

    async fn is_confirmed_by_most(&self, view: &View) -> bool {
        let incarnation = self.settings.member.incarnation;
        let ask = |node| self.ask(view, node, Question::Confirm { incarnation });
        let mut responses: FuturesUnordered<_> = view.members().map(ask).collect();
        let mut needed = responses.len() / 2 + 1;
        while let Some(response) = responses.next().await {
            needed -= usize::from(matches!(response, Some(Response::Done)));
            if needed == 0 {
                return true;
            }
        }
        false
    }

    /// Handles [`Question::Confirm`].
    pub(super) fn confirm_member(&self, node: NodeNumber, incarnation: u128) -> Response {
        let state = self.state();
        let member = state.map().and_then(|map| map.nodes.get(&node));
        let is_member = member.is_some_and(|it| it.is_reachable() && it.incarnation == incarnation);
        if !is_member || state.stopped || !self.is_losing_lease(&state) {
            return Response::NotNow;
        }
        self.cache.lock().confirmed.insert(node, Instant::now() + self.settings.lease);
        Response::Done
    }

    /// Waits until no node outside the view is serving on this node's confirmation.
    pub(super) async fn outlast_confirmations(&self, view: &View) {
        let is_outside = |node| view.map.nodes.get(node).is_none_or(|it| !it.is_reachable());
        let confirmed = self.cache.lock().confirmed.clone();
        let outside = confirmed.iter().filter(|(node, _)| is_outside(*node));
        if let Some(&latest) = outside.map(|(_, until)| until).max() {
            sleep_until(latest).await;
        }
    }
}
