//! What follows for a node from each new map, and what it logs about that.

use super::Replica;
use super::ports::World;
use super::recovery::EPOCH_GAP;
use super::state::{State, Unconfirmed};
use crate::map::{Condition, Drain, Map, Member, SlotReplica, SyncState};
use std::sync::Arc;
use tensortier_common::cluster::NodeNumber;
use tokio::time::Instant;

impl<W: World> Replica<W> {
    /// Starts to act on the mirror's map, if that is later than this node's. `author` made it.
    pub(super) fn adopt(&self, state: &mut State, author: &str) {
        let Some(map) = state.mirror.map.clone() else { return };
        let old = state.map.clone();
        if state.refusal.is_some()
            || state.stopped
            || old.as_ref().is_some_and(|it| it.epoch >= map.epoch)
        {
            return;
        }
        let own = &self.settings.member;
        let me = map.number_of(&own.id).filter(|me| map.nodes[me].incarnation == own.incarnation);
        match (&old, me) {
            // Until the map has this incarnation, it does not say which of the copies count.
            (None, None) => return,
            (None, Some(_)) => self.take_up_copies(state, &map),
            (Some(old), _) if map.epoch - old.epoch >= EPOCH_GAP => {}
            (Some(old), _) => log_changes(old, &map, author),
        }
        if old
            .as_ref()
            .is_none_or(|old| (&old.namespaces, old.drops) != (&map.namespaces, map.drops))
        {
            self.store.storage.follow(&map.namespaces, map.salt());
        }
        state.me = me;
        state.map = Some(map.clone());
        if me.is_some_and(|me| map.is_up(me)) {
            state.marker.cluster = Some(map.cluster);
            state.marker.map = Some(map.clone());
            state.marker.id.clone_from(&own.id);
        }
        review_members(state, old.as_deref(), &map);
        review_slots(state, old.as_deref(), &map);
        self.publish_unconfirmed(state);
        if old.is_none() {
            self.store.storage.with_store(|store| store.acknowledge_crash_flags());
        }
    }

    /// For the first map, which has taken account of how the previous run ended.
    fn take_up_copies(&self, state: &mut State, map: &Map) {
        let crashed_in_format_1 =
            state.marker.format_1.take().is_some_and(|it| it.stopped.is_none());
        if self.crash_flags.unconfirmed || crashed_in_format_1 {
            state.unconfirmed.extend(map.slot_ids().map(|slot| (slot, Unconfirmed::default())));
        }
        state.marker.detached = false;
        match state.saved_dedup.take() {
            Some(dedup) => state.dedup = dedup,
            None if map.has_retained() => state.dedup.open_gaps(map.slot_ids(), map.epoch),
            None => {}
        }
    }

    /// Has the disks say whether this node has unconfirmed writes, for after a crash.
    pub(super) fn publish_unconfirmed(&self, state: &State) {
        let storage = &self.store.storage;
        if storage.has_files() {
            let now = storage.now();
            storage.with_store(|store| store.set_unconfirmed(!state.unconfirmed.is_empty(), now));
        }
    }
}

fn review_members(state: &mut State, old: Option<&Map>, map: &Map) {
    let now = Instant::now();
    let since = |map: &Map, node: &NodeNumber| map.nodes.get(node).map(|member| member.since);
    let is_unchanged = |node: &NodeNumber| {
        map.is_healthy(*node) && old.and_then(|old| since(old, node)) == since(map, node)
    };
    state.silent.retain(is_unchanged);
    state.repair_problems.retain(|node, _| is_unchanged(node));
    let absent = map.nodes.iter().filter(|(_, member)| !member.is_healthy() && !member.replaced);
    state.absent =
        absent.map(|(node, _)| (*node, *state.absent.get(node).unwrap_or(&now))).collect();
    state.tickets =
        map.clears.values().map(|it| (*it, *state.tickets.get(it).unwrap_or(&now))).collect();
}

fn review_slots(state: &mut State, old: Option<&Map>, map: &Map) {
    let me = state.me.filter(|_| map.has_retained());
    let leads = |slot| me.is_some() && map.primary(slot) == me;
    state.led = map.slot_ids().filter(|&slot| leads(slot)).collect();
    state.paused.retain(|&slot, term| leads(slot) && map.slot(slot).term == *term);
    state.to_confirm.retain(|&slot| leads(slot));
    state.unverified.retain(|&(slot, node), _| {
        leads(slot) && map.slot(slot).followers().any(|copy| copy.node == node)
    });
    let counts = |slot| {
        me.and_then(|me| map.slot(slot).state_of(me)).is_some_and(|it| it != SyncState::Stale)
    };
    state.unconfirmed.retain(|&slot, _| counts(slot));
    let old_epoch = old.map_or(0, |old| old.epoch);
    for id in state.led.clone() {
        let slot = map.slot(id);
        // It may have a write that its previous primary never finished, or have lost one in a crash.
        let may_differ = |copy: &&SlotReplica| {
            copy.is_usable() && (slot.term > old_epoch || map.copy_epoch(copy) > old_epoch)
        };
        slot.followers().filter(may_differ).for_each(|copy| state.ask_verification(id, copy.node));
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
            // This node has missed the change itself.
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

fn log_changes(old: &Map, new: &Map, by: &str) {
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
    let reopened =
        new.slots.iter().zip(&old.slots).filter(|(new, old)| new.salvaging && !old.salvaging);
    let slots = reopened.count();
    if slots > 0 {
        let absent = old.loss_report().absent_nodes;
        tracing::warn!(slots, ?absent, by, "accept-loss reopens slots with whatever survived");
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
        (1.., 0) if slots == 0 => tracing::info!("all keys are available again"),
        _ => {}
    }
}
