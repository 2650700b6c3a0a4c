//! The operator's commands that change the map, and the checks that keep them from losing data by
//! accident.

use super::cluster_node::ClusterNode;
use super::error::{Conflict, Rejection};
use super::io::World;
use super::limits::LimitsChange;
use crate::map::{Drain, Map};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::limits::{MAX_REPLICAS, check_range};
use tensortier_common::wire::{Operation, Outcome};
use tokio::time::{Instant, timeout, timeout_at};

impl<W: World> ClusterNode<W> {
    /// Runs an operator's command, within about `limit`. `author` says who asked, and appears in
    /// every node's log.
    pub async fn operate(
        &self,
        operation: &Operation,
        author: &str,
        limit: Duration,
    ) -> Result<Outcome, Rejection> {
        if let Operation::Recover { force } = *operation {
            let recovered = timeout(limit, self.recover(force, author, limit * 4 / 5)).await;
            return recovered.unwrap_or(Err(Rejection::NoAnswer)).map(Outcome::Count);
        }
        // A rejection must be based on the current map, and not on an older one in the mirror.
        let deadline = Instant::now() + limit;
        timeout_at(deadline, self.until_caught_up()).await.map_err(|_| Rejection::EtcdDown)?;
        let operate = async {
            let mut first_outcome = None;
            // If a transaction succeeds but its answer is lost, the retry finds nothing left to do.
            // So the outcome of the first attempt is the one to report.
            let attempt = |map: &mut Map| match (apply(map, operation), &first_outcome) {
                (Ok(outcome), None) => Ok(first_outcome.insert(outcome).clone()),
                (Ok(_) | Err(Rejection::UnknownNode(_)), Some(outcome)) => Ok(outcome.clone()),
                (Err(rejection), _) => Err(rejection),
            };
            self.update(author, attempt).await
        };
        let outcome = timeout_at(deadline, operate).await.unwrap_or(Err(Rejection::NoAnswer))?;
        let _ = timeout(limit / 10, self.broadcast_epoch()).await;
        Ok(outcome)
    }
}

fn apply(map: &mut Map, operation: &Operation) -> Result<Outcome, Rejection> {
    match operation {
        Operation::Drain { node, force } => {
            Ok(Outcome::Count(drain(map, find(map, node)?, *force)?))
        }
        Operation::Undrain { node } => {
            let node = find(map, node)?;
            map.member_mut(node).drain = Drain::No;
            Ok(Outcome::Count(slots_on(map, node)))
        }
        Operation::AssessLoss => Ok(Outcome::Loss(map.loss_report())),
        Operation::AcceptLoss { at_most } => Ok(accept_loss(map, *at_most)?),
        Operation::SetReplicas(replicas) => {
            check_range("the number of replicas", *replicas, 1, MAX_REPLICAS)
                .map_err(Conflict::ReplicasOutOfRange)?;
            Ok(Outcome::Count(std::mem::replace(&mut map.replicas, *replicas).into()))
        }
        &Operation::SetLimits { ref namespace, quota_bytes, reserve_bytes } => {
            let staying = map.nodes.values().filter(|member| member.drain == Drain::No);
            let capacity_bytes = staying.map(|member| member.weight).fold(0, u64::saturating_add);
            let change = LimitsChange { namespace: namespace.clone(), quota_bytes, reserve_bytes };
            change.apply(&mut map.limits, capacity_bytes).map_err(Conflict::Limits)?;
            Ok(Outcome::Count(0))
        }
        Operation::Recover { .. } => unreachable!("`operate` handles a recovery itself"),
    }
}

fn find(map: &Map, id: &str) -> Result<NodeNumber, Rejection> {
    map.number_of(id).ok_or_else(|| Rejection::UnknownNode(id.into()))
}

fn slots_on(map: &Map, node: NodeNumber) -> u64 {
    map.slots.iter().filter(|slot| slot.copy(node).is_some()).count() as u64
}

/// Starts to drain a node, and returns how many slots it has. A node that is down has nothing to
/// move, and is removed from the map.
fn drain(map: &mut Map, node: NodeNumber, force: bool) -> Result<u64, Conflict> {
    let id = &map.nodes[&node].id;
    if !map.is_up(node) {
        let slots = map.sole_copies(node);
        if slots > 0 {
            return Err(Conflict::HasLastCopies { id: id.clone(), slots });
        }
        map.forget(node);
        return Ok(0);
    }
    let others = map.nodes.iter().filter(|&(&other, _)| other != node);
    let staying = others.filter(|(_, it)| it.is_healthy() && it.drain == Drain::No).count();
    if staying == 0 {
        return Err(Conflict::NoOtherNode { id: id.clone() });
    }
    let is_short = staying < map.replicas.into();
    if is_short && map.has_retained() && !force {
        return Err(Conflict::TooFewNodes {
            id: id.clone(),
            remaining: staying,
            replicas: map.replicas,
        });
    }
    let member = map.member_mut(node);
    if member.drain == Drain::No {
        member.drain = Drain::Yes;
    }
    if is_short || force {
        // Otherwise the nodes that were drained earlier would take this one's slots.
        for member in map.nodes.values_mut().filter(|member| member.drain == Drain::Yes) {
            Arc::make_mut(member).drain = Drain::Forced;
        }
    }
    Ok(slots_on(map, node))
}

/// `at_most` is the number of slots that the operator has agreed to give up.
fn accept_loss(map: &mut Map, at_most: u64) -> Result<Outcome, Conflict> {
    let report = map.loss_report();
    if report.slots > at_most {
        return Err(Conflict::LossHasGrown { actual: report.slots, agreed: at_most });
    }
    if report.slots > 0 && !map.nodes.values().any(|member| member.is_healthy()) {
        return Err(Conflict::NoHealthyNode);
    }
    map.accept_loss();
    Ok(Outcome::Loss(report))
}
