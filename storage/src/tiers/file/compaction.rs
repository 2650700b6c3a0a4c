//! Making room on a volume: by eviction, and by relocating the live records of sparse groups.

use super::format::GROUP_OVERHEAD;
use super::plan::GroupId;
use super::space::{Relocation, Space};
use crate::ports::VolumePort;
use std::sync::atomic::Ordering;
use tensortier_platform::pages::PAGE_BYTES;

/// The records that are evicted for one flush, at most.
const MAX_EVICTIONS: usize = 16_384;
/// The groups that are relocated together, at most.
const MAX_GROUPS: usize = 256;
/// The records that one store call relocates, which bounds how long it holds the lock.
const RELOCATIONS_PER_CALL: usize = 256;

impl Space {
    /// Has the store evict about `bytes`. Returns how many records it has deleted, at least one, or `None`
    /// if it had nothing to evict.
    fn evict(&mut self, port: &mut impl VolumePort, bytes: u64) -> Option<usize> {
        let (evicted, changes) = port.call(|store| (store.evict(bytes), store.take_changes()));
        let count = changes.len().max(1);
        self.apply(changes);
        evicted.then_some(count)
    }

    /// Works towards `wanted` free bytes, and returns whether more will be free after a later flush. With
    /// a `compaction_limit`, it may also compact that many live bytes.
    pub fn free_up(
        &mut self,
        port: &mut impl VolumePort,
        wanted: u64,
        compaction_limit: Option<u64>,
    ) -> bool {
        let mut evictions = 0;
        while evictions < MAX_EVICTIONS && self.soon_free_bytes() < wanted {
            // With less waste than this, a compaction would write too many bytes for each that it frees.
            if self.summary.waste_bytes > self.capacity_bytes() / 4 {
                let is_enough = match compaction_limit {
                    Some(limit) => self.compact(port, limit),
                    None => self.summary.erasable_bytes > 0,
                };
                if is_enough {
                    return true;
                }
            }
            let Some(count) = self.evict(port, wanted.saturating_sub(self.soon_free_bytes()))
            else {
                return self.summary.erasable_bytes > 0
                    || compaction_limit.is_some_and(|limit| self.compact(port, limit));
            };
            evictions += count;
        }
        true
    }

    /// Starts to relocate the live records of the emptiest groups into one, of at most about `limit`
    /// bytes. Returns whether that frees any space.
    pub fn compact(&mut self, port: &mut impl VolumePort, limit: u64) -> bool {
        let limit = self.max_group_bytes().min(limit);
        let mut candidates = Vec::new();
        // The highest gain so far, and how many of the candidates achieve it.
        let mut best = (0, 0);
        let mut live_bytes = GROUP_OVERHEAD;
        let mut held_bytes = 0;
        for &(_, id) in self.summary.sparse.iter().take(MAX_GROUPS) {
            let group = &self.groups[id as usize];
            live_bytes += group.live_bytes;
            held_bytes += group.location.bytes();
            if live_bytes > self.free_bytes() || (live_bytes > limit && best.0 > 0) {
                break;
            }
            candidates.push(id);
            // The new group has padding too.
            let gain = held_bytes.saturating_sub(live_bytes + live_bytes / 16 + PAGE_BYTES);
            best = best.max((gain, candidates.len()));
        }
        let (gain, count) = best;
        if gain == 0 {
            return false;
        }
        // Only a group that is relocated whole frees space, so none is begun after an unfinished one.
        for &group in &candidates[..count] {
            if !self.relocate(port, group, self.number) {
                break;
            }
        }
        true
    }

    /// Whether sparse groups take too much of the heap. A group keeps an item for every record that it was
    /// written with, and on a large disk nothing else would ever relocate its last few.
    pub fn wastes_heap(&self, heap_limit: u64) -> bool {
        let has_mostly_deleted =
            self.summary.sparse.first().is_some_and(|&(fullness, _)| fullness < 250);
        has_mostly_deleted && self.summary.heap_bytes > heap_limit
    }

    /// Starts to bring groups back within a capacity that has been lowered, about `limit` bytes of them.
    pub fn relocate_excess(&mut self, port: &mut impl VolumePort, limit: u64) {
        let healthy = port.call(|store| store.healthy_volumes());
        // If not all of them fit, the oldest cache entries go, wherever on the volume those are.
        let mut evictions = 0;
        while evictions < MAX_EVICTIONS {
            let room =
                self.free_by_volume(&healthy).map(|(free, spare)| free.saturating_sub(spare));
            let missing = self.summary.excess_live_bytes.saturating_sub(room.sum());
            let Some(count) = (missing > 0).then(|| self.evict(port, missing / 2)).flatten() else {
                break;
            };
            evictions += count;
        }
        let mut bytes = 0;
        for _ in 0..MAX_GROUPS {
            let Some(&group) = self.summary.excess.first().filter(|_| bytes < limit) else { break };
            bytes += self.groups[group as usize].live_bytes;
            let free = self.free_by_volume(&healthy).map(|(free, _)| free);
            let (_, emptiest) = free.zip(0..).max().expect("the tier has a volume");
            if !self.relocate(port, group, emptiest) {
                break;
            }
        }
    }

    /// Each volume's free and spare bytes, as its writer has last published them.
    fn free_by_volume(&self, healthy: &[bool]) -> impl Iterator<Item = (u64, u64)> {
        self.report();
        self.tier.volumes.iter().zip(healthy).map(|(volume, &is_healthy)| match is_healthy {
            true => (
                volume.free_bytes.load(Ordering::Relaxed),
                volume.spare_bytes.load(Ordering::Relaxed),
            ),
            false => (0, 0),
        })
    }

    /// Has the store write a group's records again. Returns false if DRAM has no room for them yet.
    fn relocate(&mut self, port: &mut impl VolumePort, group: GroupId, target: usize) -> bool {
        let records = self.live_records(group);
        let mut calls = records.chunks(RELOCATIONS_PER_CALL);
        let is_started = calls.all(|records| port.call(|store| store.relocate(records, target)));
        if is_started {
            self.set_relocation(group, Relocation::Requested);
        }
        is_started
    }
}
