//! Entering, clearing and dropping the namespaces of a cluster.
//!
//! A write to etcd may land long after its caller has given up, so a clear takes two. The first only
//! puts a ticket in the map, which holds back the namespace's retained keys. The second clears, and is
//! void once the ticket has been withdrawn. So no write is acknowledged while a clear could still land.

use super::messages::{Answer, Message};
use super::ports::World;
use super::update::Rejection;
use super::{RETRY, Replica};
use crate::Map;
use futures_util::future::join_all;
use std::time::Duration;
use tensortier_common::NamespaceKind;
use tensortier_common::cluster::{NodeNumber, first_generation};
use tensortier_common::limits::MAX_CLUSTER_NAMESPACES;
use tokio::time::{sleep, timeout};

/// How many nodes are told of a change at once.
const TOLD_AT_ONCE: usize = 64;
/// A cache that a full map has no place for still holds values. It is entered while they are cleared.
const PLACES_FOR_CLEARS: usize = 64;

fn enter(
    map: &mut Map,
    name: &str,
    kind: NamespaceKind,
    extra_places: usize,
) -> Result<(NamespaceKind, u64), Rejection> {
    let is_full = map.namespaces.len() >= MAX_CLUSTER_NAMESPACES + extra_places;
    if is_full && !map.namespaces.contains_key(name) {
        return Err(Rejection::Conflict(format!(
            "the cluster has {MAX_CLUSTER_NAMESPACES} namespaces"
        )));
    }
    let generation = first_generation(map.salt(), name);
    Ok(*map.namespaces.entry(name.into()).or_insert((kind, generation)))
}

impl<W: World> Replica<W> {
    /// A namespace's kind and generation. It is entered in the map if need be.
    pub async fn namespace(
        &self,
        name: &str,
        kind: NamespaceKind,
        limit: Duration,
    ) -> Result<(NamespaceKind, u64), Rejection> {
        if let Some(known) = self.map().and_then(|map| map.namespaces.get(name).copied()) {
            return Ok(known);
        }
        let entered = timeout(limit, self.update("", |map| enter(map, name, kind, 0))).await;
        entered.unwrap_or(Err(Rejection::NoAnswer))
    }

    /// Returns a ticket for [`Replica::finish_clear`], once every node holds the retained keys back.
    pub async fn begin_clear(&self, name: &str, kind: NamespaceKind) -> Result<u64, Rejection> {
        let fresh = self.rng.lock().u64(..);
        // A ticket that this node still has in its map may have been used.
        self.until_caught_up().await;
        let begin = |map: &mut Map| {
            let (kind, _) = enter(map, name, kind, PLACES_FOR_CLEARS)?;
            Ok((kind, *map.clears.entry(name.into()).or_insert(fresh)))
        };
        let (kind, ticket) = self.update("", begin).await?;
        if kind == NamespaceKind::Retained {
            self.spread().await;
        }
        Ok(ticket)
    }

    /// Empties or deletes the namespace, or returns false if the ticket has been withdrawn. It is final
    /// once every node that is up knows of it.
    pub async fn finish_clear(
        &self,
        name: &str,
        delete: bool,
        ticket: u64,
        author: &str,
    ) -> Result<bool, Rejection> {
        // Another node may have issued the ticket a moment ago.
        let has_ticket = self.map().is_some_and(|map| map.clears.get(name) == Some(&ticket));
        if !has_ticket {
            self.until_caught_up().await;
        }
        let finish = |map: &mut Map| {
            if map.clears.get(name) != Some(&ticket) {
                // This request may be a repeat.
                let generation = map.namespaces.get(name).map(|&(_, generation)| generation);
                return Ok(generation == (!delete).then_some(ticket));
            }
            map.clears.remove(name);
            if delete || map.namespaces.len() > MAX_CLUSTER_NAMESPACES {
                map.namespaces.remove(name);
                map.drops += 1;
            } else if let Some((_, generation)) = map.namespaces.get_mut(name) {
                *generation = ticket;
            }
            Ok(true)
        };
        let cleared = self.update(author, finish).await?;
        if cleared {
            self.spread().await;
            self.until_recorded(u64::MAX).await;
        }
        Ok(cleared)
    }

    /// Waits until every node that may serve keys has the map as it is now.
    pub(super) async fn spread(&self) {
        let Some((map, me)) = self.state().place() else { return };
        let may_serve = |node: NodeNumber| {
            let Some(latest) = self.map() else { return false };
            // One that has joined since has a later map.
            let Some(member) = latest.nodes.get(&node).filter(|it| it.since <= map.epoch) else {
                return false;
            };
            member.is_reachable() || latest.slots.iter().any(|slot| slot.primary == Some(node))
        };
        let tell = async |node: NodeNumber| {
            let sync = || Message::Sync { epoch: map.epoch };
            while may_serve(node)
                && !matches!(self.call(&map, node, sync()).await, Some(Answer::Done(_)))
            {
                sleep(RETRY).await;
            }
        };
        let others: Vec<_> = map.nodes.keys().copied().filter(|&node| node != me).collect();
        for some in others.chunks(TOLD_AT_ONCE) {
            join_all(some.iter().map(|&node| tell(node))).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_only_new_namespaces_are_refused() {
        let mut map = Map::new(1, "test".into(), 1, 2);
        let mut add = |number: usize| enter(&mut map, &number.to_string(), NamespaceKind::Cache, 0);
        assert!((0..MAX_CLUSTER_NAMESPACES).all(|number| add(number).is_ok()));
        let refusal = add(MAX_CLUSTER_NAMESPACES).unwrap_err();
        assert_eq!(refusal.to_string(), "the cluster has 1024 namespaces");
        assert!(add(0).is_ok());
    }
}
