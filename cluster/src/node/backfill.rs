//! Making a follower's copy of some slots equal to the primary's, by sending only what differs.
//!
//! The follower gets every new write meanwhile, so one pass is enough.

use super::Replica;
use super::compare::{Comparison, Difference};
use super::messages::{Answer, Content};
use super::ports::World;
use super::store::Name;
use crate::map::{Map, SlotId};
use futures_util::future::join_all;
use std::collections::BTreeSet;
use tensortier_common::Status;
use tensortier_common::cluster::NodeNumber;

/// Of one message, during which writes to its keys wait.
const BATCH_BYTES: u64 = 8 << 20;
const BATCH_KEYS: usize = 1024;

/// Why a copy could not be completed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// The follower did not answer, or the map has changed.
    Interrupted,
    NoRoom,
    /// No node can read this value.
    Damaged(Name),
}

/// The slots that one follower is being given.
pub(super) struct Backfill<'a> {
    /// In which this node is their primary.
    pub map: &'a Map,
    pub node: NodeNumber,
    /// Once it has run, those that are complete.
    pub slots: BTreeSet<SlotId>,
    pub obstacle: Option<Obstacle>,
}

impl Backfill<'_> {
    fn fail(&mut self, slot: SlotId, obstacle: Obstacle, comparison: &mut Comparison) {
        self.slots.remove(&slot);
        self.obstacle = Some(obstacle);
        comparison.skip(slot);
    }

    /// Whether the slot still has the same term in `latest`, and the follower the same copy.
    fn holds(&self, latest: &Map, id: SlotId) -> bool {
        let tenure = |map: &Map| {
            let slot = map.slot(id);
            let copy = slot.followers().find(|copy| copy.node == self.node);
            (slot.primary, slot.term, copy.map(|copy| map.copy_epoch(copy)))
        };
        tenure(self.map) == tenure(latest)
    }
}

/// Cuts keys into messages.
pub(super) fn batches(differences: Vec<Difference>, max_value_bytes: u64) -> Vec<Vec<Name>> {
    let mut batches = Vec::<Vec<Name>>::new();
    let mut bytes = 0;
    for Difference { name, own, theirs, .. } in differences {
        let size = own.iter().chain(&theirs).map(|key| key.size).max().unwrap_or(0);
        bytes += size;
        let is_full = |batch: &Vec<Name>| {
            batch.len() == BATCH_KEYS || bytes > BATCH_BYTES.min(max_value_bytes / 16)
        };
        if batches.last().is_none_or(is_full) {
            batches.push(Vec::new());
            bytes = size;
        }
        batches.last_mut().expect("just added").push(name);
    }
    batches
}

impl<W: World> Replica<W> {
    pub(super) async fn backfill<'a>(
        &self,
        map: &'a Map,
        node: NodeNumber,
        slots: &[SlotId],
    ) -> Backfill<'a> {
        let mut backfill =
            Backfill { map, node, slots: slots.iter().copied().collect(), obstacle: None };
        if self.send_differences(&mut backfill).await.is_none()
            || !self.complete(&mut backfill).await
        {
            backfill.slots.clear();
            backfill.obstacle = Some(Obstacle::Interrupted);
        }
        backfill
    }

    async fn send_differences(&self, backfill: &mut Backfill<'_>) -> Option<()> {
        let map = backfill.map;
        let mut comparison = Comparison::of(map, backfill.slots.iter().copied());
        let max_value_bytes =
            self.settings.member.max_value_bytes.min(map.nodes[&backfill.node].max_value_bytes);
        while !comparison.is_done() {
            let (mut differences, mut room_bytes) =
                self.compare(backfill.node, &mut comparison).await?;
            // A slot that does not fit is not begun, since part of one is of no use.
            for of_slot in differences.chunk_by(|a, b| a.slot == b.slot) {
                let added: u64 = of_slot.iter().filter_map(|it| Some(it.own.as_ref()?.size)).sum();
                let freed: u64 =
                    of_slot.iter().filter_map(|it| Some(it.theirs.as_ref()?.size)).sum();
                match (room_bytes + freed).checked_sub(added) {
                    Some(left) => room_bytes = left,
                    None => backfill.fail(of_slot[0].slot, Obstacle::NoRoom, &mut comparison),
                }
            }
            // Removals go first, and make room for the rest.
            differences.sort_by_key(|difference| difference.own.is_some());
            for mut names in batches(differences, max_value_bytes) {
                names.retain(|name| backfill.slots.contains(&map.slot_of(name.hash())));
                for (name, obstacle) in self.copy(backfill, names).await? {
                    backfill.fail(map.slot_of(name.hash()), obstacle, &mut comparison);
                }
            }
        }
        Some(())
    }

    /// Gives the follower these keys as they are here. Returns those that it did not get.
    async fn copy(
        &self,
        backfill: &mut Backfill<'_>,
        names: Vec<Name>,
    ) -> Option<Vec<(Name, Obstacle)>> {
        let _keys = self.lock_keys(names.iter().map(Name::position).collect()).await;
        let export = async |name: &Name| match self.store.export(name).await {
            Err(Status::Corrupt | Status::Unavailable) if self.mend(name).await => {
                self.store.export(name).await
            }
            exported => exported,
        };
        let exported = join_all(names.iter().map(export)).await;
        let mut writes = Vec::with_capacity(names.len());
        let mut failed = Vec::new();
        for (name, write) in names.into_iter().zip(exported) {
            match write {
                Ok(write) => writes.push(write),
                Err(Status::Corrupt | Status::Unavailable) => {
                    failed.push((name.clone(), Obstacle::Damaged(name)))
                }
                Err(_) => failed.push((name, Obstacle::Interrupted)),
            }
        }
        let map = backfill.map;
        let statuses = self
            .send_while_current(backfill, |slots| {
                writes.retain(|write| slots.contains(&map.slot_of(write.name.hash())));
                (!writes.is_empty()).then(|| Content::Backfill(writes.clone()))
            })
            .await?;
        for (write, status) in writes.into_iter().zip(statuses) {
            let obstacle = match status {
                Status::Full | Status::TooLarge => Obstacle::NoRoom,
                Status::Corrupt if !self.scrub(&write.name).await => {
                    Obstacle::Damaged(write.name.clone())
                }
                status if status.is_failure() => Obstacle::Interrupted,
                _ => {
                    self.storage().with_store(|store| {
                        store.counters().repair_values += 1;
                        store.counters().repair_bytes += write.value.map_or(0, |it| it.info.len);
                    });
                    continue;
                }
            };
            failed.push((write.name, obstacle));
        }
        Some(failed)
    }

    /// Tells the follower what clients' recent writes came to, and waits until its disks have it all.
    pub(super) async fn complete(&self, backfill: &mut Backfill<'_>) -> bool {
        let map = backfill.map;
        let content = |slots: &BTreeSet<SlotId>| {
            let mut state = self.state.write();
            state.to_confirm.extend(slots);
            let mut dedup = state.dedup.clone();
            dedup.retain(|hash| slots.contains(&map.slot_of(hash)));
            (!slots.is_empty()).then(|| Content::Complete(slots.iter().copied().collect(), dedup))
        };
        self.send_while_current(backfill, content).await.is_some()
    }

    /// Sends what `content` makes of the slots that have not changed, and drops the others from the backfill.
    async fn send_while_current(
        &self,
        backfill: &mut Backfill<'_>,
        mut content: impl FnMut(&BTreeSet<SlotId>) -> Option<Content>,
    ) -> Option<Vec<Status>> {
        loop {
            let latest = self.map()?;
            let current =
                backfill.slots.iter().copied().filter(|&slot| backfill.holds(&latest, slot));
            backfill.slots = current.collect();
            let Some(content) = content(&backfill.slots) else { return Some(Vec::new()) };
            match self.send(&latest, backfill.node, content).await? {
                Answer::Done(statuses) => return Some(statuses),
                Answer::Epoch(_) => {}
                _ => return None,
            }
        }
    }
}
