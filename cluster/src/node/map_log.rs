//! The log lines that every node writes when the map changes.

use super::limits::log_limits;
use crate::map::{Condition, Drain, Map, Member};
use std::sync::Arc;

/// Logs what an operator would want to know about the step from `old` to `new`. `by` is its author.
pub(super) fn log_changes(old: &Map, new: &Map, by: &str) {
    for (number, member) in
        new.nodes.iter().filter(|(it, member)| old.nodes.get(it) != Some(member))
    {
        log_member(old.nodes.get(number), member, by);
    }
    for (_, member) in old.nodes.iter().filter(|(number, _)| !new.nodes.contains_key(number)) {
        tracing::info!(node = member.id, by, "a node has left for good, and is forgotten");
    }
    if new.replicas != old.replicas {
        tracing::warn!(
            from = old.replicas,
            to = new.replicas,
            by,
            "the number of replicas has changed"
        );
    }
    for (namespace, before) in &old.namespaces {
        match new.namespaces.get(namespace) {
            None => tracing::warn!(namespace, by, "a namespace is dropped"),
            Some(after) if after != before => {
                tracing::warn!(namespace, by, "a namespace is cleared")
            }
            Some(_) => {}
        }
    }
    log_limits(&old.limits, &new.limits, by);
    let reopened =
        new.slots.iter().zip(&old.slots).filter(|(new, old)| new.salvaging && !old.salvaging);
    let reopened = reopened.count();
    if reopened > 0 {
        let absent = old.loss_report().absent_nodes;
        tracing::warn!(
            slots = reopened,
            ?absent,
            by,
            "accept-loss reopens slots with whatever survived"
        );
    }
    let without_primary =
        |map: &Map| map.slots.iter().filter(|slot| slot.primary.is_none()).count();
    match (without_primary(old), without_primary(new)) {
        (before, slots) if slots > before && new.has_retained() => {
            tracing::error!(
                slots,
                "keys are unavailable: no node that is up has all of their slots"
            )
        }
        (1.., 0) if reopened == 0 => tracing::info!("all keys are available again"),
        _ => {}
    }
}

fn log_member(old: Option<&Arc<Member>>, new: &Member, by: &str) {
    let node = new.id.as_str();
    let Some(old) = old.filter(|old| old.incarnation == new.incarnation && (old.up || !new.up))
    else {
        return tracing::info!(node, address = new.address, "a node has joined");
    };
    if old.up && !new.up {
        return match by.strip_prefix("node ") {
            Some(author) if author == node => {
                tracing::info!(node, "a node is down: it was stopped")
            }
            Some(_) => tracing::warn!(node, by, "a node is down: its lease has ended"),
            // This node did not see the change itself, so it does not know the author.
            None => tracing::warn!(node, "a node is down"),
        };
    }
    match new.condition {
        _ if new.condition == old.condition => {}
        Condition::Healthy => tracing::info!(node, "a node is healthy again"),
        Condition::Unreachable => {
            tracing::warn!(node, "a node is cut off from its peers, and steps down")
        }
        Condition::DiskFailed => tracing::warn!(node, "a node has a failed disk, and steps down"),
    }
    match new.drain {
        _ if new.drain == old.drain => {}
        Drain::No => tracing::info!(node, by, "a node is undrained"),
        drain => tracing::info!(node, by, forced = drain == Drain::Forced, "a node is draining"),
    }
    if new.replaced && !old.replaced && new.condition == old.condition {
        tracing::warn!(
            node,
            "a node has been away for cluster.repair_delay, so others take its slots"
        );
    }
}
