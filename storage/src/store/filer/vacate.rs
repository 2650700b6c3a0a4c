//! Making room on a volume: by eviction, and by moving the survivors out of a group.

use super::space::{GroupId, Mobility, Slot};
use super::{List, State};
use crate::file::format::{GROUP_OVERHEAD, bytes_alone};
use crate::index::EntryId;
use crate::{PAGE_BYTES, Store};

/// Evictions for one plan.
const MAX_EVICTIONS: usize = 16_384;
/// Groups that are vacated together.
const MAX_GROUPS: usize = 256;

pub enum Room {
    /// After a later round.
    Coming,
    Never,
}

impl Store {
    fn evict_from(&mut self, volume: usize) -> bool {
        let list = List::Filed.of(volume);
        let Some(id) = self.filer.lists.candidate(list) else { return false };
        if self.index[id].pins > 0 {
            self.filer.lists.pass_over(list, id);
        } else if self.index[id].block.is_some() || self.gpu.block(id).is_some() {
            self.unfile(id, |_, filing| (filing.state, filing.durable) = (State::Idle, false));
        } else {
            self.discard(id);
            self.counters.evictions += 1;
        }
        true
    }

    /// Whether the entry may have a record, under `max_objects`.
    pub(super) fn make_record_room(&mut self, volume: usize, id: EntryId) -> bool {
        let volumes = self.filer.volumes.len();
        for _ in 0..MAX_EVICTIONS {
            let filer = &self.filer;
            if filer.records + filer.writing < filer.settings.max_objects.into()
                || filer.filing(id).place.is_some()
            {
                return true;
            }
            if !(0..volumes).any(|step| self.evict_from((volume + step) % volumes)) {
                break;
            }
        }
        false
    }

    /// For an entry that could not be placed.
    pub(super) fn make_room(&mut self, volume: usize, id: EntryId, cost: u64) -> Room {
        let filer = &self.filer;
        let moving = self.filer.filing(id).moving;
        let space = &filer.volumes[volume];
        let too_many = filer.records + filer.writing >= filer.settings.max_objects.into();
        if too_many && filer.filing(id).place.is_none() {
            return if filer.writing > 0 { Room::Coming } else { Room::Never };
        }
        let bytes = bytes_alone(cost, self.size(id));
        if bytes > space.reachable_bytes() + if moving { space.spare_bytes() } else { 0 } {
            return Room::Never;
        }
        // If the bytes are free already, they are in too many pieces.
        let needed = bytes + space.spare_bytes();
        let free = space.free_bytes();
        let wanted = if needed > free { needed } else { free + bytes };
        let coming = self.free_up(volume, wanted.max(self.backlog(volume)), !moving);
        if coming { Room::Coming } else { Room::Never }
    }

    /// Lets this round erase what the next one will write over.
    pub(super) fn make_room_ahead(&mut self, volume: usize) {
        self.free_up(volume, self.backlog(volume), false);
    }

    fn backlog(&self, volume: usize) -> u64 {
        let queued: u64 = self.due_queues(volume).map(|list| self.filer.queued_bytes[list]).sum();
        let space = &self.filer.volumes[volume];
        queued.min(self.round_bytes()).min(space.reachable_bytes() / 4) + space.spare_bytes()
    }

    /// Works towards `wanted` free bytes. Returns whether any more will be free later.
    fn free_up(&mut self, volume: usize, wanted: u64, may_compact: bool) -> bool {
        for _ in 0..MAX_EVICTIONS {
            let space = &self.filer.volumes[volume];
            let dying = space.dying_bytes > 0;
            if space.free_bytes() + space.dying_bytes >= wanted {
                return true;
            }
            // Below this, moving would write too many bytes for each that it frees.
            let wasteful = space.waste_bytes > space.pool.capacity_bytes() / 4;
            if wasteful && (!may_compact && dying || may_compact && self.compact(volume)) {
                return true;
            }
            if !self.evict_from(volume) {
                return dying || may_compact && self.compact(volume);
            }
        }
        true
    }

    /// Starts to move the survivors of the emptiest groups into one. Returns whether that helps.
    fn compact(&mut self, volume: usize) -> bool {
        let space = &self.filer.volumes[volume];
        let limit = space.max_group_bytes().min(self.round_bytes());
        let mut chosen = Vec::new();
        let mut best = (0, 0);
        let mut live = GROUP_OVERHEAD;
        let mut held = 0;
        for &(_, id) in space.sparse.iter().take(MAX_GROUPS) {
            let group = &space.groups[id as usize];
            live += group.live_bytes;
            held += group.bytes();
            if live > space.free_bytes() || (live > limit && best.0 > 0) {
                break;
            }
            chosen.push(id);
            // New groups have padding too.
            let gain = held.saturating_sub(live + live / 16 + PAGE_BYTES);
            best = best.max((gain, chosen.len()));
        }
        let helps = best.0 > 0;
        for &group in chosen.iter().take(if helps { best.1 } else { 0 }) {
            self.vacate(volume, group, volume as u8);
        }
        helps
    }

    /// Merges sparse groups if they take too much of the index's budget. A group keeps a slot for each
    /// record that it was written with, and on a large disk nothing else would ever move its survivors.
    pub(super) fn compact_for_index(&mut self, volume: usize) {
        let filer = &self.filer;
        let space = &filer.volumes[volume];
        let is_mostly_dead = space.sparse.first().is_some_and(|&(fullness, _)| fullness < 250);
        if is_mostly_dead
            && space.index_bytes > self.index_budget() / 8 / filer.volumes.len() as u64
            && filer.moving_loads == 0
            && !self.closed
        {
            self.compact(volume);
        }
    }

    /// Brings groups back within a capacity that has shrunk, a round's worth at a time.
    pub(super) fn move_stranded(&mut self, volume: usize) {
        let filer = &self.filer;
        if filer.volumes[volume].stranded.is_empty()
            || filer.urgent_records + filer.moving_loads > 0
            || self.closed
        {
            return;
        }
        // What does not fit is the oldest, wherever it lies.
        for _ in 0..MAX_EVICTIONS {
            let healthy = self.filer.volumes.iter().filter(|space| !space.faulty);
            let room: u64 = healthy
                .map(|space| {
                    (space.free_bytes() + space.dying_bytes).saturating_sub(space.spare_bytes())
                })
                .sum();
            let space = &self.filer.volumes[volume];
            if space.stranded_live_bytes <= room || !self.evict_from(volume) {
                break;
            }
        }
        let mut bytes = 0;
        for _ in 0..MAX_GROUPS {
            let space = &self.filer.volumes[volume];
            let Some(&group) = space.stranded.first().filter(|_| bytes < self.round_bytes()) else {
                break;
            };
            bytes += space.groups[group as usize].live_bytes;
            let rooms =
                self.filer.volumes.iter().map(|space| {
                    if space.faulty { 0 } else { space.free_bytes() + space.dying_bytes }
                });
            let (_, target) = rooms.zip(0..).max().expect("there are volumes");
            if !self.vacate(volume, group, target) {
                break;
            }
        }
    }

    /// Has a group's records written again, by way of DRAM. Returns false if that has no room yet.
    fn vacate(&mut self, volume: usize, group: GroupId, target: u8) -> bool {
        for slot in 0..self.filer.volumes[volume].groups[group as usize].slots.len() {
            let id = self.filer.volumes[volume].groups[group as usize].slots[slot].entry;
            if id == Slot::DEAD || self.filer.filing(id).state != State::Filed {
                continue;
            }
            if self.index[id].block.is_some() {
                self.start_moving(id, target);
            } else if self.load(id, Some(target)).is_err() {
                return false;
            }
        }
        self.filer.volumes[volume].set_mobility(group, Mobility::Vacated);
        true
    }

    pub(super) fn start_moving(&mut self, id: EntryId, volume: u8) {
        self.update(id, |_, filing| {
            filing.state = State::Queued;
            filing.volume = volume;
            filing.refusals = 0;
            filing.urgent = true;
            filing.moving = true;
        });
    }
}
