//! Resolving writes that a primary never finished, and that only some copies have.
//!
//! A follower counts each write as *unconfirmed* until the primary *confirms* that it is no longer
//! in progress. If the follower becomes the primary before that, it serves the slot only once each
//! other usable copy is equal to its own or marked `Stale`. Otherwise a reader could see the write,
//! and lose it again in the next failover.
//!
//! To *verify* a follower is to backfill a copy that is supposed to be complete. A primary does
//! that at the start of its term, when a follower rejoins, and after giving up on a write.

use super::backoff::Backoffs;
use super::cluster_node::ClusterNode;
use super::io::World;
use super::messages::{Answer, Content};
use super::settings::TICK;
use super::state::State;
use crate::map::{Edit, EditKind, Map, SlotId};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tokio::time::{sleep, timeout};

/// For each follower, the slots to verify, each with the number of its request.
type Due = BTreeMap<NodeNumber, BTreeMap<SlotId, u64>>;

/// What the verification loop has to do next.
struct Work {
    due: Due,
    /// Edits that mark `Stale` the followers which cannot be verified, and which keep a slot from
    /// being served.
    mark_stale: Vec<Edit>,
    /// Whether some verification has to be tried again later.
    is_deferred: bool,
}

impl<W: World> ClusterNode<W> {
    pub(super) async fn verify_forever(&self) -> Infallible {
        let mut backoffs = Backoffs::default();
        loop {
            let (map, _) = self.until_serving().await;
            let asked = self.state().verification_requests;
            let Work { due, mark_stale, is_deferred } = self.find_due(&map, &backoffs);
            if !mark_stale.is_empty() {
                self.submit(mark_stale, Duration::ZERO).await;
            }
            let mut running = Vec::new();
            for (&node, slots) in &due {
                let map = &map;
                running.push(async move {
                    self.backfill(map, node, &slots.keys().copied().collect::<Vec<_>>()).await
                });
            }
            let mut in_sync_edits = Vec::new();
            for backfill in join_all(running).await {
                self.back_off_if_failed(&backfill, &mut backoffs);
                in_sync_edits.extend(backfill.in_sync_edits());
                let mut state = self.state.write();
                for &slot in &backfill.slots {
                    let key = (slot, backfill.node);
                    if state.unverified.get(&key) == due[&backfill.node].get(&slot) {
                        state.unverified.remove(&key);
                    }
                }
            }
            self.resume_service(&mut self.state.write());
            self.mark_verified_in_sync(&map, in_sync_edits).await;
            let has_new_work = |it: &State| {
                it.verification_requests > asked || it.map().is_some_and(|it| it.epoch > map.epoch)
            };
            let limit = if is_deferred || !due.is_empty() { TICK } else { Duration::MAX };
            let _ = timeout(limit, self.until(|state| has_new_work(state).then_some(()))).await;
        }
    }

    /// Finds the verifications that can run. Those that keep a slot from being served go before all
    /// others.
    fn find_due(&self, map: &Map, backoffs: &Backoffs) -> Work {
        let state = &mut *self.state.write();
        self.resume_service(state);
        // After a power cut, the other nodes are about to return too. So a node marks none of them
        // `Stale` here during its first lease.
        let may_return = state.joined.is_some_and(|joined| joined.elapsed() < self.settings.lease);
        let mut urgent = Due::new();
        let mut rest = Due::new();
        let mut mark_stale = Vec::new();
        let mut is_deferred = false;
        for (&(slot, node), &request) in &state.unverified {
            let follower = map.slot(slot).followers().find(|copy| copy.node == node);
            let Some(copy) =
                follower.filter(|copy| copy.is_usable() && map.primary(slot) == state.me)
            else {
                continue;
            };
            let blocks_service = state.unconfirmed.contains_key(&slot);
            if state.can_reach(map, node) && !backoffs.has(map, node) {
                let due = if blocks_service { &mut urgent } else { &mut rest };
                due.entry(node).or_default().insert(slot, request);
                continue;
            }
            is_deferred |= blocks_service || map.is_healthy(node);
            // A primary that may itself be cut off must not make the other copies stale.
            let is_connected = state.probes_failing.is_none() && !state.unreachable;
            if blocks_service && !may_return && (is_connected || !map.is_healthy(node)) {
                mark_stale.push(map.edit(slot, node, EditKind::MarkStale(map.copy_epoch(copy))));
            }
        }
        let due = if urgent.is_empty() { rest } else { urgent };
        Work { due, mark_stale, is_deferred }
    }

    /// Clears the unconfirmed mark of each slot of this primary that has no usable follower left to
    /// verify. Those slots are served again.
    fn resume_service(&self, state: &mut State) {
        let Some((map, me)) = state.map_and_me() else { return };
        let State { unconfirmed, unverified, .. } = state;
        unconfirmed.retain(|&id, _| {
            let slot = map.slot(id);
            slot.primary != Some(me)
                || slot
                    .followers()
                    .any(|it| it.is_usable() && unverified.contains_key(&(id, it.node)))
        });
        self.update_unconfirmed_flag(state);
    }

    /// Has verified copies marked in sync. If that does not reach the map, the copy is verified
    /// again.
    async fn mark_verified_in_sync(&self, map: &Map, in_sync_edits: Vec<Edit>) {
        self.propose(map, in_sync_edits.clone()).await;
        let mut state = self.state.write();
        let Some(latest) = state.map.clone() else { return };
        for Edit { slot, node, .. } in in_sync_edits {
            let is_behind = latest.slot(slot).copy(node).is_some_and(|it| it.is_usable())
                && !latest.slot(slot).has_in_sync(node);
            if is_behind && state.is_primary_of(slot) {
                state.request_verification(slot, node);
            }
        }
    }

    /// Regularly confirms finished writes to the followers.
    pub(super) async fn confirm_forever(&self) -> Infallible {
        loop {
            sleep(TICK).await;
            self.state().check();
            // If a disk was slow, the write that marked a key as unsynced may have stopped waiting
            // for it. Nothing else would then release the key.
            let unsynced: Vec<_> = self.state().unsynced.keys().copied().collect();
            self.release_synced(unsynced.into_iter());
            self.confirm().await;
        }
    }

    /// Sends [`Content::Confirm`] for the slots that await it and have no write in progress.
    pub(super) async fn confirm(&self) {
        let mut by_follower = BTreeMap::<NodeNumber, Vec<SlotId>>::new();
        let (map, last_call) = {
            let state = &mut *self.state.write();
            let Some(map) = state.map.clone().filter(|_| !state.to_confirm.is_empty()) else {
                return;
            };
            let can_confirm = |&slot: &SlotId| {
                state.is_primary_of(slot)
                    && state.is_idle(&map, slot)
                    && !state.unconfirmed.contains_key(&slot)
            };
            for slot in state.to_confirm.iter().copied().filter(can_confirm).collect::<Vec<_>>() {
                state.to_confirm.remove(&slot);
                // A follower that is down or unverified is skipped. Its verification puts the slot
                // back in `to_confirm`.
                for node in map.slot(slot).followers().map(|copy| copy.node) {
                    if state.unresponsive.contains(&node) {
                        state.to_confirm.insert(slot);
                    } else if map.is_up(node) && !state.unverified.contains_key(&(slot, node)) {
                        by_follower.entry(node).or_default().push(slot);
                    }
                }
            }
            (map, state.sending.call)
        };
        let tell = async |(node, slots): (NodeNumber, Vec<SlotId>)| {
            let answer =
                self.send(&map, node, Content::Confirm { slots: slots.clone(), last_call }).await;
            if !matches!(answer, Some(Answer::Done(_))) {
                self.state.write().to_confirm.extend(slots);
            }
        };
        join_all(by_follower.into_iter().map(tell)).await;
    }
}
