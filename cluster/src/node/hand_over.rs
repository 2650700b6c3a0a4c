//! Hand-over: a primary that is up passes slots to another node, either to the slot's preferred
//! primary or because it has become unhealthy itself.
//!
//! The primary stops serving the slots first. A healthy one then lets their writes finish, and
//! sends each successor its deduplication entries. Last, it has the map name the successors.

use super::backfill::Backfill;
use super::backoff::Backoffs;
use super::cluster_node::ClusterNode;
use super::io::World;
use super::settings::TICK;
use super::state::State;
use super::update::collection_time;
use crate::map::{EditKind, Map, SlotId};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use tensortier_common::cluster::NodeNumber;
use tokio::time::timeout;

/// The most times that a hand-over is postponed because the map keeps changing.
const MAX_WAITS: usize = 8;

/// The next primary of each slot.
type Moves = BTreeMap<SlotId, NodeNumber>;

impl<W: World> ClusterNode<W> {
    pub(super) async fn hand_over_forever(&self) -> Infallible {
        let mut backoffs = Backoffs::default();
        loop {
            let (map, me) = self.until_map_is_stable().await;
            let is_healthy = map.is_healthy(me);
            let (mut moves, is_idle) = self.pause_slots(&map, me, &backoffs);
            if is_healthy && !moves.is_empty() {
                moves = self.prepare_successors(&map, moves, &mut backoffs).await;
                self.state.write().paused.retain(|slot, _| moves.contains_key(slot));
            }
            // An edit that has been sent may reach the map at any later time, so its slot stays
            // paused until the term has ended.
            while let Some(latest) = self.map() {
                moves.retain(|slot, _| self.state().paused.contains_key(slot));
                if moves.is_empty() {
                    break;
                }
                let edits =
                    moves.iter().map(|(&slot, &node)| map.edit(slot, node, EditKind::HandOver));
                self.propose(&latest, edits.collect()).await;
            }
            self.until_newer_map(map.epoch, (!is_idle).then_some(TICK)).await;
        }
    }

    /// Waits until the map has stopped changing. While copies are being marked in sync, more slots
    /// become ready to move, and waiting lets all primaries hand over in one change. An unhealthy
    /// node does not wait.
    async fn until_map_is_stable(&self) -> (Arc<Map>, NodeNumber) {
        for _ in 0..MAX_WAITS {
            let (map, me) = self.until_serving().await;
            if !map.is_healthy(me) {
                break;
            }
            self.until_newer_map(map.epoch, Some(collection_time(&map) * 3 / 2)).await;
            if self.map().is_some_and(|latest| latest.epoch == map.epoch) {
                break;
            }
        }
        self.until_serving().await
    }

    /// Stops serving the slots that should move and can move now, and returns them. The flag is
    /// true if no slot should move at all.
    fn pause_slots(&self, map: &Map, me: NodeNumber, backoffs: &Backoffs) -> (Moves, bool) {
        let mut state = self.state.write();
        if state.map().is_none_or(|latest| latest.epoch != map.epoch) {
            return (Moves::new(), false);
        }
        let wanted = state
            .primary_slots
            .iter()
            .filter_map(|&it| Some((it, map.preferred_primary(map.slot(it))?)));
        let mut moves: Moves = wanted.collect();
        let is_idle = moves.is_empty();
        if map.is_healthy(me) {
            moves.retain(|&slot, &mut node| {
                state.can_reach(map, node)
                    && !backoffs.has(map, node)
                    && !state.unconfirmed.contains_key(&slot)
                    && !state.unverified.contains_key(&(slot, node))
            });
        }
        state.paused.extend(moves.keys().map(|&slot| (slot, map.slot(slot).term)));
        (moves, is_idle)
    }

    /// Lets the writes in progress finish, and gives each successor what it needs to serve at once.
    /// Returns the moves for which that succeeded.
    async fn prepare_successors(
        &self,
        map: &Map,
        mut moves: Moves,
        backoffs: &mut Backoffs,
    ) -> Moves {
        let all_idle =
            |state: &State| moves.keys().all(|&slot| state.is_idle(map, slot)).then_some(());
        let _ = timeout(
            self.settings.call_timeout() / 4,
            self.until_notified(&self.released, all_idle),
        )
        .await;
        moves.retain(|&slot, _| self.state().is_idle(map, slot));
        let mut by_successor = BTreeMap::new();
        for (&slot, &node) in &moves {
            let empty = || Backfill { map, node, slots: Default::default(), failure: None };
            by_successor.entry(node).or_insert_with(empty).slots.insert(slot);
        }
        let answered = join_all(by_successor.values_mut().map(|it| self.complete(it))).await;
        for (&node, _) in by_successor.keys().zip(answered).filter(|(_, answered)| !answered) {
            backoffs.add(map, node, self.settings.lease);
            moves.retain(|_, successor| *successor != node);
        }
        self.confirm().await;
        moves
    }
}
