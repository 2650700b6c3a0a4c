//! Marking down the members whose membership lease has ended.
//!
//! Such a member is *fenced*: it stops serving by its own clock before etcd ends its lease. So its
//! slots can go to other nodes without any answer from it.

use super::cluster_node::ClusterNode;
use super::io::{MetadataStore, World};
use super::registration::registrant_in;
use super::settings::RETRY;
use super::state::State;
use crate::map::{Map, Member};
use std::convert::Infallible;
use tensortier_common::cluster::NodeNumber;
use tokio::time::sleep;

impl State {
    /// Whether the member holds a membership lease, as far as the mirror knows.
    pub(super) fn is_registered(&self, member: &Member) -> bool {
        self.mirror.registrations.get(&member.id).and_then(|it| registrant_in(it))
            == Some(member.registrant())
    }

    /// The members that are up in `map`, but are known to have lost their membership lease. A
    /// member that joined after the mirror's registrations were read does not count.
    fn dead_members<'a>(&'a self, map: &'a Map) -> impl Iterator<Item = NodeNumber> {
        let is_dead = |it: &Member| {
            it.up && it.since <= self.mirror.registrations_epoch && !self.is_registered(it)
        };
        map.nodes.iter().filter(move |(_, member)| is_dead(member)).map(|(&node, _)| node)
    }
}

/// Which of the members without a membership lease are certain to have stopped serving.
pub(super) enum Fenced {
    All,
    /// Only these, each given with the epoch at which it had joined.
    Only(Vec<(NodeNumber, u64)>),
}

impl Fenced {
    /// The members that may be marked down in `map`.
    pub fn among_dead(&self, state: &State, map: &Map) -> Vec<NodeNumber> {
        let is_fenced = |node: &NodeNumber| match self {
            Self::All => true,
            Self::Only(members) => members.contains(&(*node, map.nodes[node].since)),
        };
        state.dead_members(map).filter(is_fenced).collect()
    }
}

impl<W: World> ClusterNode<W> {
    /// Marks down the other members whose membership lease has ended. The same change of the map
    /// elects new primaries for their slots.
    pub(super) async fn mark_down_forever(&self) -> Infallible {
        let has_dead = |state: &State| {
            state.map_and_me().filter(|(map, _)| state.dead_members(map).next().is_some())
        };
        loop {
            let (map, me) = self.until(has_dead).await;
            let fenced = self.wait_for_fence().await;
            sleep(self.stagger_delay(&map, me)).await;
            let Some((map, _)) = has_dead(&self.state()) else { continue };
            self.update_own(|map, me| {
                let dead = fenced.among_dead(&self.state(), map);
                for node in dead.into_iter().filter(|&node| node != me) {
                    map.mark_down(node);
                }
            })
            .await;
            self.until_newer_map(map.epoch, Some(RETRY)).await;
        }
    }

    /// Waits until members without a membership lease are certain to have stopped serving. That is
    /// so at once, unless etcd may end a lease early: its holder then serves for up to one more
    /// lease.
    pub(super) async fn wait_for_fence(&self) -> Fenced {
        if !self.metadata.may_end_leases_early().await {
            return Fenced::All;
        }
        let mut dead = Vec::new();
        {
            let state = self.state();
            if let Some(map) = &state.mirror.map {
                dead.extend(state.dead_members(map).map(|node| (node, map.nodes[&node].since)));
            }
        }
        if !dead.is_empty() {
            sleep(self.settings.lease).await;
        }
        Fenced::Only(dead)
    }
}
