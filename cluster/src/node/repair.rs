//! A primary brings each of its slots to the nodes that should have it, and any node erases the copies
//! that have been replaced.

use super::backfill::{Backfill, Obstacle};
use super::messages::{KeyVersion, Write};
use super::ports::World;
use super::{Replica, TICK};
use crate::map::{Edit, EditKind, Map, SlotId, SyncState};
use futures_util::future::join_all;
use std::collections::BTreeMap;
use std::convert::Infallible;
use tensortier_common::cluster::{NodeNumber, key_position};
use tokio::time::Instant;

/// A follower's slots are promoted this many at a time, so that a long repair shows progress.
const SLOTS_PER_STEP: usize = 512;
/// A few are usual while the map changes.
const INTERRUPTIONS_BEFORE_REST: u32 = 8;

/// Nodes that repair has failed on: until when they are left alone, unless they join again.
#[derive(Default)]
pub(super) struct Resting {
    /// Each with the epoch at which it had joined.
    until: BTreeMap<NodeNumber, (Instant, u64)>,
    /// How many backfills in a row have broken off.
    interruptions: BTreeMap<NodeNumber, u32>,
}

impl Resting {
    pub fn has(&self, map: &Map, node: NodeNumber) -> bool {
        self.until.get(&node).is_some_and(|&(until, since)| {
            Instant::now() < until && map.nodes[&node].since == since
        })
    }

    pub fn add(&mut self, map: &Map, node: NodeNumber, time: std::time::Duration) {
        self.until.insert(node, (Instant::now() + time, map.nodes[&node].since));
    }
}

/// What a primary's slots lack.
#[derive(Default)]
struct Work {
    /// By node, the slots of which it should have a copy, and gets no writes.
    admissions: BTreeMap<NodeNumber, Vec<SlotId>>,
    backfills: BTreeMap<NodeNumber, Vec<SlotId>>,
    releases: Vec<Edit>,
    salvages: Vec<SlotId>,
    /// Some work has to wait.
    is_put_off: bool,
}

impl Backfill<'_> {
    /// Counts the completed copies as in sync.
    pub(super) fn promotions(&self) -> impl Iterator<Item = Edit> {
        self.slots.iter().filter_map(|&slot| {
            let copy =
                self.map.slot(slot).copy(self.node).filter(|it| it.state != SyncState::InSync)?;
            Some(self.map.edit(slot, self.node, EditKind::Promote(self.map.copy_epoch(copy))))
        })
    }
}

impl<W: World> Replica<W> {
    pub(super) async fn repair_forever(&self) -> Infallible {
        let mut resting = Resting::default();
        loop {
            let (map, me) = self.until_serving().await;
            let Work { admissions, backfills, releases, salvages, is_put_off } =
                self.find_work(&map, me, &resting);
            let is_idle = !is_put_off
                && admissions.is_empty()
                && backfills.is_empty()
                && releases.is_empty()
                && salvages.is_empty();
            let mut edits = releases;
            if !salvages.is_empty() && self.salvage(&map, me, &salvages).await.is_some() {
                edits.extend(salvages.iter().map(|&slot| map.edit(slot, me, EditKind::Salvaged)));
            }
            // A follower that cannot be reached would hold up writes.
            let answers = join_all(admissions.keys().map(|&node| self.ping(&map, node))).await;
            for ((node, slots), answered) in admissions.into_iter().zip(answers) {
                match answered {
                    true => edits
                        .extend(slots.into_iter().map(|it| map.edit(it, node, EditKind::Admit))),
                    false => self.note_silence(&map, node),
                }
            }
            let mut running = Vec::new();
            for (&node, slots) in &backfills {
                running.push(self.backfill(&map, node, &slots[..slots.len().min(SLOTS_PER_STEP)]));
            }
            for backfill in join_all(running).await {
                edits.extend(backfill.promotions());
                self.note_outcome(&backfill, &mut resting);
            }
            self.propose(&map, edits).await;
            self.until_later(map.epoch, (!is_idle).then_some(TICK)).await;
        }
    }

    fn find_work(&self, map: &Map, me: NodeNumber, resting: &Resting) -> Work {
        let mut state = self.state.write();
        let mut work = Work::default();
        let mut incomplete = Vec::new();
        for &id in state.led.iter().filter(|&&id| map.primary(id) == Some(me)) {
            let slot = map.slot(id);
            if slot.salvaging {
                work.salvages.push(id);
                incomplete.push(me);
                continue;
            }
            for &node in
                slot.targets.iter().filter(|&&node| map.is_healthy(node) && !slot.has_in_sync(node))
            {
                incomplete.push(node);
                match slot.state_of(node) {
                    Some(SyncState::DurableOnly) => {}
                    _ if resting.has(map, node) || !state.can_reach(map, node) => {
                        work.is_put_off = true
                    }
                    Some(SyncState::Receiving) => work.backfills.entry(node).or_default().push(id),
                    _ => work.admissions.entry(node).or_default().push(id),
                }
            }
            let stand_ins = slot.followers().filter(|it| it.state == SyncState::Receiving);
            for copy in stand_ins.filter(|copy| map.can_spare(slot, copy.node)) {
                match slot.targets.iter().all(|&node| state.can_reach(map, node)) {
                    true => work.releases.push(map.edit(id, copy.node, EditKind::Release)),
                    false => work.is_put_off = true,
                }
            }
        }
        state.repair_problems.retain(|node, _| incomplete.contains(node));
        work
    }

    /// Lets a node rest whose copies could not be completed, and says why.
    pub(super) fn note_outcome(&self, backfill: &Backfill<'_>, resting: &mut Resting) {
        let Backfill { map, node, .. } = *backfill;
        let id = &map.nodes[&node].id;
        let problem = match &backfill.obstacle {
            None => {
                resting.interruptions.remove(&node);
                return;
            }
            Some(Obstacle::Interrupted) => {
                let count = resting.interruptions.entry(node).or_default();
                *count += 1;
                if *count < INTERRUPTIONS_BEFORE_REST {
                    return resting.add(map, node, self.settings.patience() / 2);
                }
                format!(
                    "repair is resting: node {id:?} does not answer, or its disk is full or failing; see its log"
                )
            }
            Some(Obstacle::NoRoom) => {
                format!(
                    "repair is resting: node {id:?} has no room for more copies; add a node, or remove values"
                )
            }
            Some(Obstacle::Damaged(name)) => format!(
                "repair is resting: no node can read key \"{}\" of namespace {:?}, so its slot cannot be \
                 copied to node {id:?}; remove the key, or put it again",
                name.key.escape_ascii(),
                name.namespace
            ),
        };
        resting.add(map, node, 2 * self.settings.lease);
        if self.state.write().repair_problems.insert(node, problem.clone()).as_ref()
            != Some(&problem)
        {
            tracing::warn!("{problem}");
        }
    }

    pub(super) async fn erase_surplus_forever(&self) -> Infallible {
        loop {
            // What a recovery starts from must not list a copy that has been erased.
            let is_recorded =
                |it: &super::State| it.is_member() && it.recorded_epoch >= it.marker.epoch();
            let (map, _) = self.until(|state| state.place().filter(|_| is_recorded(state))).await;
            let mut from = Some(0);
            while let Some(position) =
                from.and_then(|from| self.storage().with_store(|it| it.next_position(from)))
            {
                // Reversing the bits once more gives the hash.
                let slot = map.slot_of(key_position(position));
                from = self.erase_step(&map, slot, position).await.checked_add(1);
            }
            self.until_later(map.epoch, None).await;
        }
    }

    /// Erases the slot's next keys from `position` on, if the map does not count on this copy and its
    /// replacements exist. Returns the last position that has been dealt with.
    async fn erase_step(&self, map: &Map, slot: SlotId, position: u64) -> u64 {
        let last = *map.positions(slot).end();
        let is_surplus =
            |map: &Map, me| map.slot(slot).copy(me).is_none() && map.can_spare(map.slot(slot), me);
        let covered = {
            let state = &mut *self.state.write();
            let Some((latest, me)) = state.place() else { return last };
            if !(is_surplus(&latest, me) && map.nodes.contains_key(&me) && is_surplus(map, me)) {
                return last;
            }
            let (keys, covered) = self.store.list(position..=last);
            let removal = |key: KeyVersion| Write { name: key.name, value: None, index: None };
            self.apply(state, None, &keys.into_iter().map(removal).collect::<Vec<_>>());
            covered
        };
        tokio::task::yield_now().await;
        covered
    }
}
