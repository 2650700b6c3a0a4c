//! Writes that a primary never finished, and which only some copies may have.
//!
//! A follower counts each write as unconfirmed until the primary says that it is over. If it becomes the
//! primary before that, it serves the slot only once each other copy equals its own or is stale.
//! Otherwise a reader could see a write, and lose it again in the next failover.

use super::messages::{Answer, Content};
use super::ports::World;
use super::repair::Resting;
use super::state::State;
use super::{Replica, TICK};
use crate::map::{Edit, EditKind, Map, SlotId};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tokio::time::{sleep, timeout};

/// By follower: the slots to verify, each with the number of the reason for it.
type Due = BTreeMap<NodeNumber, BTreeMap<SlotId, u64>>;

impl<W: World> Replica<W> {
    pub(super) async fn verify_forever(&self) -> Infallible {
        let mut resting = Resting::default();
        loop {
            let (map, _) = self.until_serving().await;
            let asked = self.state().verifications_asked;
            let (due, passes, is_put_off) = self.find_due(&map, &resting);
            if !passes.is_empty() {
                self.submit(passes, Duration::ZERO).await;
            }
            let mut running = Vec::new();
            for (&node, slots) in &due {
                let map = &map;
                running.push(async move {
                    self.backfill(map, node, &slots.keys().copied().collect::<Vec<_>>()).await
                });
            }
            let mut promotions = Vec::new();
            for backfill in join_all(running).await {
                self.note_outcome(&backfill, &mut resting);
                promotions.extend(backfill.promotions());
                let mut state = self.state.write();
                for &slot in &backfill.slots {
                    let key = (slot, backfill.node);
                    if state.unverified.get(&key) == due[&backfill.node].get(&slot) {
                        state.unverified.remove(&key);
                    }
                }
            }
            self.resume_service(&mut self.state.write());
            self.promote_verified(&map, promotions).await;
            let has_news = |it: &State| {
                it.verifications_asked > asked || it.map().is_some_and(|it| it.epoch > map.epoch)
            };
            let limit = if is_put_off || !due.is_empty() { TICK } else { Duration::MAX };
            let _ = timeout(limit, self.until(|state| has_news(state).then_some(()))).await;
        }
    }

    /// Returns the followers to verify, the edits that pass by those which hold up a slot and cannot be
    /// verified, and whether anything has to wait.
    fn find_due(&self, map: &Map, resting: &Resting) -> (Due, Vec<Edit>, bool) {
        let state = &mut *self.state.write();
        self.resume_service(state);
        // After a power cut, the others are about to return too.
        let may_return = state.joined.is_some_and(|joined| joined.elapsed() < self.settings.lease);
        let mut urgent = Due::new();
        let mut rest = Due::new();
        let mut passes = Vec::new();
        let mut is_put_off = false;
        for (&(slot, node), &reason) in &state.unverified {
            let follower = map.slot(slot).followers().find(|copy| copy.node == node);
            let Some(copy) =
                follower.filter(|copy| copy.is_usable() && map.primary(slot) == state.me)
            else {
                continue;
            };
            let holds_up = state.unconfirmed.contains_key(&slot);
            if state.can_reach(map, node) && !resting.has(map, node) {
                let due = if holds_up { &mut urgent } else { &mut rest };
                due.entry(node).or_default().insert(slot, reason);
                continue;
            }
            is_put_off |= holds_up || map.is_healthy(node);
            // A primary that may itself be cut off must not make the other copies stale.
            let is_connected = state.probes_failing.is_none() && !state.unreachable;
            if holds_up && !may_return && (is_connected || !map.is_healthy(node)) {
                passes.push(map.edit(slot, node, EditKind::PassBy(map.copy_epoch(copy))));
            }
        }
        (if urgent.is_empty() { rest } else { urgent }, passes, is_put_off)
    }

    /// Serves the slots whose other copies now have all that this one has.
    fn resume_service(&self, state: &mut State) {
        let Some((map, me)) = state.place() else { return };
        let State { unconfirmed, unverified, .. } = state;
        unconfirmed.retain(|&id, _| {
            let slot = map.slot(id);
            slot.primary != Some(me)
                || slot
                    .followers()
                    .any(|it| it.is_usable() && unverified.contains_key(&(id, it.node)))
        });
        self.publish_unconfirmed(state);
    }

    /// A copy whose promotion does not reach the map is verified again, and proposed again.
    async fn promote_verified(&self, map: &Map, promotions: Vec<Edit>) {
        self.propose(map, promotions.clone()).await;
        let mut state = self.state.write();
        let Some(latest) = state.map.clone() else { return };
        for Edit { slot, node, .. } in promotions {
            let is_behind = latest.slot(slot).copy(node).is_some_and(|it| it.is_usable())
                && !latest.slot(slot).has_in_sync(node);
            if is_behind && state.leads(slot) {
                state.ask_verification(slot, node);
            }
        }
    }

    pub(super) async fn confirm_forever(&self) -> Infallible {
        loop {
            sleep(TICK).await;
            // Their writers have stopped waiting for a disk that was slow or failing.
            let unsettled: Vec<_> = self.state().unsettled.keys().copied().collect();
            self.review_unsettled(unsettled.into_iter());
            self.confirm().await;
        }
    }

    /// Tells the followers of the slots that have no write in progress.
    pub(super) async fn confirm(&self) {
        let mut by_follower = BTreeMap::<NodeNumber, Vec<SlotId>>::new();
        let (map, last_call) = {
            let state = &mut *self.state.write();
            let Some(map) = state.map.clone().filter(|_| !state.to_confirm.is_empty()) else {
                return;
            };
            let is_over = |&slot: &SlotId| {
                state.leads(slot)
                    && state.is_idle(&map, slot)
                    && !state.unconfirmed.contains_key(&slot)
            };
            for slot in state.to_confirm.iter().copied().filter(is_over).collect::<Vec<_>>() {
                state.to_confirm.remove(&slot);
                // One that is skipped here is confirmed after it has been verified.
                for node in map.slot(slot).followers().map(|copy| copy.node) {
                    if state.silent.contains(&node) {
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
