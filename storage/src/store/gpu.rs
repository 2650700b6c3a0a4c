//! What the store knows and decides about the GPU tier. `docs/gpu.md` gives the reasons.
//!
//! An entry may have a copy there beside those in DRAM and on file. Only a cache entry may have
//! no other, and only such a copy may lack a checksum.

use super::filer::{Arrival, Filing, Outcome, State};
use super::room::Need;
use super::{Change, DRAM, Loading, Store, Value, WouldBlock};
use crate::eviction::Use;
use crate::index::EntryId;
use crate::lru::Lru;
use crate::{Block, BlockMut, Pool, Timestamp};
use foldhash::HashMap;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use tensortier_common::wire::WriteOptions;
use tensortier_common::{Status, TierStats};
use tensortier_platform::pages::footprint;
use tokio::sync::watch;

/// The only list of the tier's order.
const ORDER: usize = 0;
/// A mover takes this much at a time, so that the first values arrive while others are copied.
const BATCH_BYTES: u64 = 32 << 20;
const BATCH_MOVES: usize = 1024;
/// Demoting this share of the tier at once, up to a batch, spares small puts a wait each.
const DEMOTION_SHARE: u64 = 32;

#[derive(Debug)]
struct Resident {
    block: Block,
    /// Whether the entry's checksum is that of these bytes.
    summed: bool,
    /// The writer's GPU, for the file tier's sharding.
    writer: u16,
    /// It has had its chance to reach DRAM, and goes when its turn comes.
    demoted: bool,
}

/// A copy between DRAM and the GPU.
#[derive(Debug)]
pub struct Move {
    id: EntryId,
    pub from: Value,
    pub to: BlockMut,
    /// Whether `from` has a checksum.
    summed: bool,
    outcome: watch::Sender<Outcome>,
}

/// An entry's move, while that is queued or under way.
#[derive(Debug)]
struct Moving {
    /// Of the block that it fills.
    footprint: u64,
    /// It also tells this move from a later one of the same entry.
    outcome: watch::Receiver<Outcome>,
    /// A need for room on the GPU waits for it.
    demotes: bool,
}

#[derive(Debug)]
pub(super) struct Gpu {
    pool: Arc<Pool>,
    max_objects: usize,
    residents: HashMap<EntryId, Resident>,
    order: Lru,
    resident_bytes: u64,
    pinned_bytes: u64,
    queue: VecDeque<Move>,
    moving: HashMap<EntryId, Moving>,
    demoting_bytes: u64,
    /// The DRAM that moves are filling.
    descending_bytes: u64,
    /// Entries that have to reach DRAM before they can reach a file.
    unfiled: BTreeSet<EntryId>,
}

impl Gpu {
    pub fn new(pool: Arc<Pool>, max_objects: u32) -> Self {
        Self {
            pool,
            max_objects: max_objects as usize,
            residents: HashMap::default(),
            order: Lru::new(1),
            resident_bytes: 0,
            pinned_bytes: 0,
            queue: VecDeque::new(),
            moving: HashMap::default(),
            demoting_bytes: 0,
            descending_bytes: 0,
            unfiled: BTreeSet::new(),
        }
    }

    pub fn is_on(&self) -> bool {
        self.pool.capacity_bytes() > 0
    }

    pub fn block(&self, id: EntryId) -> Option<&Block> {
        self.residents.get(&id).map(|resident| &resident.block)
    }

    pub fn objects(&self) -> u64 {
        self.residents.len() as u64
    }

    /// Pins keep values on the GPU only while they hold at most half of it. Past that, pinned values
    /// are demoted like any others, so no pin has to be refused for the GPU's sake.
    fn pins_hold(&self) -> bool {
        self.pinned_bytes <= self.pool.capacity_bytes() / 2
    }

    /// What pins keep from demotion, at most.
    fn held_bytes(&self) -> u64 {
        self.pinned_bytes.min(self.pool.capacity_bytes() / 2)
    }

    pub fn stats(&self) -> Option<TierStats> {
        let mut stats = TierStats::default();
        self.pool.add_to(&mut stats);
        stats.objects = self.objects();
        (stats.capacity_bytes > 0).then_some(stats)
    }

    pub fn in_flight_bytes(&self) -> u64 {
        self.pool.used_bytes() - self.resident_bytes
    }

    /// How many entries are on their way through DRAM, or waiting to start.
    pub fn pending(&self) -> usize {
        self.unfiled.len() + self.moving.len()
    }

    pub fn is_pending(&self, id: EntryId) -> bool {
        self.unfiled.contains(&id) || self.moving.contains_key(&id)
    }

    pub fn file_later(&mut self, id: EntryId) {
        self.unfiled.insert(id);
    }

    pub fn tally(&mut self, id: EntryId, pinned: bool, change: Change) {
        if let Some(bytes) = self.block(id).map(Block::footprint) {
            self.resident_bytes = change(self.resident_bytes, bytes);
            self.pinned_bytes = change(self.pinned_bytes, if pinned { bytes } else { 0 });
        }
    }

    pub fn touch(&mut self, id: EntryId) {
        if let Some(resident) = self.residents.get_mut(&id) {
            resident.demoted = false;
            self.order.touch(ORDER, id);
        }
    }

    /// For an entry that eviction may have passed over, and need not any more.
    pub fn release(&mut self, id: EntryId) {
        self.order.release(ORDER, id);
    }

    fn forget_move(&mut self, id: EntryId) {
        if let Some(Moving { footprint, demotes: true, .. }) = self.moving.remove(&id) {
            self.demoting_bytes -= footprint;
            self.release(id);
        }
    }

    /// What holding `bytes` of this tier counts against a cap that is meant for DRAM.
    pub fn weigh(&self, bytes: u64, dram_bytes: u64) -> u64 {
        let scaled = u128::from(bytes) * u128::from(dram_bytes);
        (scaled / u128::from(self.pool.capacity_bytes())) as u64
    }
}

impl Store {
    /// Gives a store that is still empty a GPU tier.
    pub fn add_gpu(&mut self, pool: Arc<Pool>, max_objects: u32) {
        self.gpu = Gpu::new(pool, max_objects);
    }

    fn set_resident(&mut self, id: EntryId, resident: Option<Resident>) {
        self.tally(id, u64::strict_sub);
        if self.gpu.residents.remove(&id).is_some() {
            self.gpu.order.remove(ORDER, id);
        }
        if let Some(resident) = resident {
            self.gpu.residents.insert(id, resident);
            self.gpu.order.insert(ORDER, id);
        }
        self.tally(id, u64::strict_add);
    }

    /// Makes a new cache entry of pages that a client has filled from its own GPU.
    pub(super) fn install_on_gpu(&mut self, id: EntryId, block: Block, terms: WriteOptions) {
        let writer = terms.device;
        self.set_resident(id, Some(Resident { block, summed: false, writer, demoted: false }));
        if self.filer.is_on() {
            self.gpu.file_later(id);
        }
    }

    /// Adds a copy of a value that has a checksum.
    pub(super) fn promoted(&mut self, id: EntryId, block: Block) {
        if self.gpu.block(id).is_none() {
            self.set_resident(
                id,
                Some(Resident { block, summed: true, writer: 0, demoted: false }),
            );
            self.counters.gpu_promotions += 1;
        }
    }

    /// Forgets an entry's copy, and any move of it. The caller sees to it if that was the last.
    pub(super) fn leave_gpu(&mut self, id: EntryId) {
        if self.gpu.is_on() {
            self.gpu.forget_move(id);
            self.gpu.unfiled.remove(&id);
            self.set_resident(id, None);
        }
    }

    fn is_below_gpu(&self, id: EntryId) -> bool {
        self.index[id].block.is_some() || self.filer.filing(id).state == State::Filed
    }

    /// Frees the DRAM of a cache entry that is not on file, and stays on the GPU.
    pub(super) fn keep_only_on_gpu(&mut self, id: EntryId) {
        self.abandon_write(id);
        self.unfile(id, |entry, filing| (entry.block, *filing) = (None, Filing::default()));
    }

    fn evict_from_gpu(&mut self, id: EntryId) {
        if !self.is_below_gpu(id) {
            self.counters.evictions += 1;
            return self.discard(id);
        }
        self.leave_gpu(id);
        self.counters.gpu_demotions += 1;
        if self.standing(id).in_dram_order {
            self.order.touch(DRAM, id, Use::Notice);
        }
    }

    /// `None` means that the value has to do with DRAM. It waits for the node's own copies, but for
    /// space that clients hold only if `yielding`.
    pub(super) fn find_gpu_space(
        &mut self,
        len: u64,
        yielding: bool,
    ) -> Result<Option<BlockMut>, WouldBlock> {
        let bytes = footprint(len);
        let capacity = self.gpu.pool.capacity_bytes();
        let enough = bytes.max(BATCH_BYTES.min(capacity / DEMOTION_SHARE));
        if len == 0 || self.gpu.held_bytes() + bytes > capacity {
            return Ok(None);
        }
        loop {
            let gpu = &self.gpu;
            if gpu.residents.len() < gpu.max_objects
                && let Some(block) = gpu.pool.allocate(len)
            {
                return Ok(Some(block));
            }
            self.spend_step()?;
            if self.reclaim_one() {
                continue;
            }
            let gpu = &self.gpu;
            let crowded = gpu.held_bytes() + gpu.in_flight_bytes() + bytes > capacity;
            let wanted = !crowded && gpu.demoting_bytes < enough;
            let progressed = match gpu.order.candidate(ORDER).filter(|_| wanted) {
                Some(id) => match self.demote(id) {
                    Err(WouldBlock::Transfers) => false,
                    demoted => demoted.map(|()| true)?,
                },
                None => false,
            };
            if !progressed {
                let waits = self.gpu.demoting_bytes > 0 || (crowded && yielding);
                return if waits { Err(WouldBlock::Transfers) } else { Ok(None) };
            }
        }
    }

    /// Evicts the oldest copy, or passes over it while it is pinned or on its way to DRAM.
    fn demote(&mut self, id: EntryId) -> Result<(), WouldBlock> {
        let given_up = self.gpu.residents[&id].demoted && !self.gpu.moving.contains_key(&id);
        let is_last_copy = given_up && !self.is_below_gpu(id);
        if self.index[id].pins > 0 && (self.gpu.pins_hold() || is_last_copy) {
            self.gpu.order.pass_over(ORDER, id);
        } else if given_up || self.is_below_gpu(id) {
            self.evict_from_gpu(id);
        } else {
            self.descend(id, Need::CachePut)?;
            let Gpu { residents, moving, order, demoting_bytes, .. } = &mut self.gpu;
            residents.entry(id).and_modify(|resident| resident.demoted = true);
            if let Some(Moving { footprint, demotes, .. }) = moving.get_mut(&id) {
                *demoting_bytes += if std::mem::replace(demotes, true) { 0 } else { *footprint };
                order.pass_over(ORDER, id);
            }
        }
        Ok(())
    }

    fn start_move(&mut self, id: EntryId, from: Block, to: BlockMut) {
        let entry = &self.index[id];
        let (outcome, receiver) = watch::channel(None);
        let summed = self.gpu.residents.get(&id).is_none_or(|resident| resident.summed);
        self.gpu.descending_bytes += if from.is_on_gpu() { to.footprint() } else { 0 };
        self.gpu
            .moving
            .insert(id, Moving { footprint: to.footprint(), outcome: receiver, demotes: false });
        let from = Value { block: from, layout: entry.layout(), checksum: entry.checksum };
        self.gpu.queue.push_back(Move { id, from, to, summed, outcome });
    }

    fn move_of(&self, id: EntryId) -> Option<Loading> {
        self.gpu.moving.get(&id).map(|moving| Loading::new(moving.outcome.clone()))
    }

    /// Starts to copy an entry from the GPU to DRAM, unless that has begun. `None` means that DRAM
    /// has no room for it, or that it has expired meanwhile.
    pub(super) fn descend(
        &mut self,
        id: EntryId,
        need: Need,
    ) -> Result<Option<Loading>, WouldBlock> {
        let from = self.gpu.residents[&id].block.clone();
        if !self.gpu.moving.contains_key(&id) {
            let to = self.find_space(from.size(), need)?;
            let Some(to) = to.filter(|_| self.gpu.block(id) == Some(&from)) else {
                return Ok(None);
            };
            self.start_move(id, from, to);
        }
        Ok(self.move_of(id))
    }

    /// Starts to copy an entry from DRAM to the GPU, unless that has begun or it cannot go there.
    pub(super) fn ascend(&mut self, id: EntryId) -> Result<Option<Loading>, WouldBlock> {
        let from = self.index[id].block.clone().filter(|_| self.gpu.block(id).is_none());
        let Some(from) = from else { return Ok(None) };
        if !self.gpu.moving.contains_key(&id) {
            let to = self.find_gpu_space(from.size(), false)?;
            // Demotions may have pushed it out of DRAM.
            let stayed =
                self.index.get(id).is_some_and(|entry| entry.block.as_ref() == Some(&from));
            let Some(to) = to.filter(|_| stayed) else { return Ok(None) };
            self.start_move(id, from, to);
        }
        Ok(self.move_of(id))
    }

    /// Makes all that is only on the GPU due for the file tier.
    pub(super) fn flush_gpu(&mut self) {
        let residents = self.gpu.residents.keys().copied();
        let unfiled: Vec<_> = residents.filter(|&id| !self.is_below_gpu(id)).collect();
        self.gpu.unfiled.extend(unfiled.into_iter().filter(|_| self.filer.is_on()));
    }

    /// Whether [`Store::take_moves`] may have any, now or once DRAM has room.
    pub fn has_moves(&self) -> bool {
        !self.gpu.queue.is_empty() || !self.gpu.unfiled.is_empty()
    }

    /// The next copies to make, which [`Store::finish_moves`] ends.
    pub fn take_moves(&mut self, now: Timestamp) -> Vec<Move> {
        self.begin(now);
        let share = (2 * BATCH_BYTES).min(self.pool.capacity_bytes() / 4);
        while let Some(&id) = self.gpu.unfiled.first().filter(|_| self.gpu.descending_bytes < share)
        {
            let need = if self.closed { Need::Load } else { Need::CachePut };
            if self.spend_step().is_err()
                || (!self.is_below_gpu(id) && self.descend(id, need).is_err())
            {
                break;
            }
            self.gpu.unfiled.remove(&id);
            self.pool.announce_change();
        }
        let mut bytes = 0;
        let fitting = self.gpu.queue.iter().take(BATCH_MOVES).take_while(|next| {
            let room = bytes < BATCH_BYTES;
            bytes += next.to.size();
            room
        });
        let count = fitting.count();
        self.gpu.queue.drain(..count).collect()
    }

    /// Each result is the checksum of the value's bytes in DRAM, or `None` if the copy failed.
    pub fn finish_moves(&mut self, moves: Vec<Move>, results: Vec<Option<u32>>, now: Timestamp) {
        self.begin(now);
        for (Move { id, from, to, summed, outcome }, sum) in moves.into_iter().zip(results) {
            self.counters.gpu_errors += u64::from(sum.is_none());
            let to = to.freeze();
            let arrival = if to.is_on_gpu() {
                if self.end_move(id, &outcome) && sum.is_some() {
                    self.promoted(id, to.clone());
                }
                Ok(Arrival { value: from, on_gpu: sum.and(Some(to)) })
            } else {
                let damaged = summed && sum.is_some_and(|sum| sum != from.checksum);
                self.counters.checksum_failures += u64::from(damaged);
                self.finish_descent(id, &outcome, from, to, sum.filter(|_| !damaged))
            };
            outcome.send_replace(Some(arrival));
        }
        self.pool.announce_change();
    }

    fn is_current_move(&self, id: EntryId, outcome: &watch::Sender<Outcome>) -> bool {
        self.gpu
            .moving
            .get(&id)
            .is_some_and(|moving| moving.outcome.same_channel(&outcome.subscribe()))
    }

    /// Returns false if the entry has gone or changed since the move began.
    fn end_move(&mut self, id: EntryId, outcome: &watch::Sender<Outcome>) -> bool {
        self.is_current_move(id, outcome).then(|| self.gpu.forget_move(id)).is_some()
    }

    fn finish_descent(
        &mut self,
        id: EntryId,
        outcome: &watch::Sender<Outcome>,
        from: Value,
        to: Block,
        sum: Option<u32>,
    ) -> Result<Arrival, Status> {
        self.gpu.descending_bytes -= to.footprint();
        // Without a place in DRAM's index, the waiters still get their value.
        let has_place = self.is_current_move(id, outcome)
            && (self.index[id].pins == 0 || self.can_keep_pinned(&to))
            && self.find_index_room(Need::Load, 0) == Ok(true);
        let current = self.end_move(id, outcome);
        let Some(checksum) = sum else {
            match current {
                true if self.is_below_gpu(id) => self.leave_gpu(id),
                true => self.discard(id),
                false => {}
            }
            return Err(Status::NotFound);
        };
        if current {
            let resident = self.gpu.residents.get_mut(&id).expect("its move would have gone too");
            let terms = WriteOptions { device: resident.writer, ..WriteOptions::default() };
            resident.summed = true;
            self.index[id].checksum = checksum;
            if has_place && self.is_below_gpu(id) {
                self.update(id, |entry, _| _ = entry.block.get_or_insert(to.clone()));
            } else if has_place {
                self.install(id, to.clone(), terms);
            }
        }
        let on_gpu = Some(from.block);
        Ok(Arrival { value: Value { block: to, layout: from.layout, checksum }, on_gpu })
    }
}
