//! Bringing values back from a file. Everyone who wants one shares a single read.

use super::State;
use crate::index::EntryId;
use crate::store::room::Need;
use crate::{Block, BlockMut, Store, Timestamp, Value, WouldBlock};
use tensortier_common::{Layout, Status, Tier};
use tensortier_platform::pages::{Extents, footprint};
use tokio::sync::watch;

/// One reader takes this much at a time, so that the first values arrive while others are read.
const BATCH_BYTES: u64 = 16 << 20;
const BATCH_READS: usize = 256;

/// A value in DRAM, and its pages on the GPU if it has got there too.
#[derive(Debug, Clone)]
pub struct Arrival {
    pub value: Value,
    pub on_gpu: Option<Block>,
}

pub type Outcome = Option<Result<Arrival, Status>>;

/// A value on its way between tiers. Its pages stay allocated while this lives.
#[derive(Debug)]
pub struct Loading {
    outcome: watch::Receiver<Outcome>,
    /// Whoever waits can read the GPU tier.
    pub(in crate::store) from_gpu: bool,
}

impl Loading {
    pub(in crate::store) fn new(outcome: watch::Receiver<Outcome>) -> Self {
        Self { outcome, from_gpu: false }
    }

    pub fn outcome(&self) -> Option<Result<Value, Status>> {
        let nearest = |Arrival { value, on_gpu }| match on_gpu.filter(|_| self.from_gpu) {
            Some(block) => Value { block, ..value },
            None => value,
        };
        Some(self.outcome.borrow().clone()?.map(nearest))
    }

    pub async fn finished(&mut self) {
        // The sender goes only after it has sent, or with the store.
        let _ = self.outcome.wait_for(Option::is_some).await;
    }
}

#[derive(Debug)]
pub struct Load {
    outcome: watch::Sender<Outcome>,
    /// The gets that wait for it.
    gets: u64,
    /// The volume that the value then moves to.
    move_to: Option<u8>,
    /// It reads from the part of a file that is about to be cut off.
    pub stranded: bool,
    /// Only the scrub waits for it, so the value is verified and not kept in DRAM.
    scrub_only: bool,
}

#[derive(Debug)]
pub struct Read {
    id: EntryId,
    serial: u64,
    cached: bool,
    volume: u8,
    /// Keeps the group's space from being written over.
    _group: Block,
    pub extents: Extents,
    /// Of the payload in the group.
    pub offset: u64,
    pub block: BlockMut,
    layout: Layout,
    pub checksum: u32,
    /// Pages of the GPU tier to fill as well.
    pub on_gpu: Option<BlockMut>,
}

impl Store {
    /// Starts to read an entry that is only on file, unless that has begun.
    pub(in crate::store) fn load(
        &mut self,
        id: EntryId,
        move_to: Option<u8>,
    ) -> Result<Result<Loading, Status>, WouldBlock> {
        self.load_to(id, move_to, false)
    }

    /// With `promote`, a read that this starts brings the value to the GPU tier too.
    pub(in crate::store) fn load_to(
        &mut self,
        id: EntryId,
        move_to: Option<u8>,
        promote: bool,
    ) -> Result<Result<Loading, Status>, WouldBlock> {
        let filing = self.filer.filing(id);
        let cached = self.is_cached(id);
        let failure = |status| Ok(Err(if cached { Status::NotFound } else { status }));
        let mut stranded = false;
        if !self.filer.loads.contains_key(&(id, filing.serial)) {
            let capacity = self.pool.capacity_bytes();
            if filing.size > capacity {
                return failure(Status::TooLarge);
            }
            // A disk that hangs must not collect all of DRAM.
            if self.filer.loading_bytes > 0
                && self.filer.loading_bytes + footprint(filing.size) > capacity / 4
            {
                return Err(WouldBlock::Transfers);
            }
            let promote = promote && self.gpu.block(id).is_none();
            // A read never waits for room there. Its value can still be promoted afterwards.
            let on_gpu = promote.then(|| self.find_gpu_space(filing.size, false).ok()?).flatten();
            let Some(block) = self.find_space(filing.size, Need::Load)? else {
                return failure(Status::Full);
            };
            if self.filer.filing(id).serial != filing.serial {
                return Ok(Err(Status::NotFound));
            }
            let entry = &self.index[id];
            let place = filing.place.expect("it is on file");
            let space = &mut self.filer.volumes[usize::from(place.volume)];
            let group = &space.groups[place.group as usize];
            stranded = group.block.size() < group.bytes();
            self.filer.loading_bytes += block.footprint();
            space.reads.push_back(Read {
                id,
                serial: filing.serial,
                cached,
                volume: place.volume,
                _group: group.block.clone(),
                extents: group.extents.clone(),
                offset: place.offset.into(),
                block,
                layout: entry.layout(),
                checksum: entry.checksum,
                on_gpu,
            });
        }
        let fresh = || Load {
            outcome: watch::Sender::new(None),
            gets: 0,
            move_to: None,
            stranded,
            scrub_only: false,
        };
        let load = self.filer.loads.entry((id, filing.serial)).or_insert_with(fresh);
        load.scrub_only = false;
        self.filer.moving_loads += u64::from(load.move_to.is_none() && move_to.is_some());
        load.move_to = load.move_to.or(move_to);
        Ok(Ok(Loading::new(load.outcome.subscribe())))
    }

    /// Starts to verify an entry's record. `None` if it has none, or DRAM has no room for the read.
    pub(in crate::store) fn verify_record(
        &mut self,
        id: EntryId,
    ) -> Result<Option<Loading>, WouldBlock> {
        let filing = self.filer.filing(id);
        if filing.state != State::Filed {
            return Ok(None);
        }
        let shared =
            self.filer.loads.get(&(id, filing.serial)).is_some_and(|load| !load.scrub_only);
        let loading = self.load(id, None)?.ok();
        if let Some(load) = self.filer.loads.get_mut(&(id, filing.serial)) {
            load.scrub_only = !shared;
        }
        Ok(loading)
    }

    /// Counts a get of an entry that is being loaded, once it is known how that ends.
    pub(in crate::store) fn count_cold_get(&mut self, id: EntryId) {
        let serial = self.filer.filing(id).serial;
        match self.filer.loads.get_mut(&(id, serial)) {
            Some(load) => load.gets += 1,
            // It comes from the GPU, which hardly ever fails.
            None => self.count_hits(Tier::Gpu, 1, self.size(id)),
        }
    }

    pub(crate) fn has_reads(&self, volume: usize) -> bool {
        !self.filer.volumes[volume].reads.is_empty()
    }

    pub(crate) fn take_reads(&mut self, volume: usize) -> Vec<Read> {
        let limit = BATCH_BYTES.min(self.buffer_bytes());
        let queue = &mut self.filer.volumes[volume].reads;
        let mut bytes = 0;
        let fitting = queue.iter().take(BATCH_READS).take_while(|read| {
            let room = bytes < limit;
            bytes += read.block.size();
            room
        });
        let count = fitting.count();
        queue.drain(..count).collect()
    }

    /// A failure is `Corrupt`, or `Unavailable` for an I/O error.
    pub(crate) fn finish_reads(
        &mut self,
        reads: Vec<Read>,
        results: Vec<Result<(), Status>>,
        now: Timestamp,
    ) {
        self.begin(now);
        for (Read { id, serial, cached, volume, block, layout, checksum, on_gpu, .. }, result) in
            reads.into_iter().zip(results)
        {
            let value = Value { block: block.freeze(), layout, checksum };
            let on_gpu = on_gpu.map(BlockMut::freeze);
            let load = self.filer.loads.remove(&(id, serial)).expect("every read has a load");
            self.filer.loading_bytes -= value.block.footprint();
            self.filer.moving_loads -= u64::from(load.move_to.is_some());
            let size = value.block.size();
            self.counters.file_reads += u64::from(!load.scrub_only);
            match result {
                Ok(()) => {
                    self.count_hits(Tier::File, load.gets, size);
                    self.counters.file_hits += load.gets;
                }
                Err(Status::Corrupt) => self.counters.checksum_failures += 1,
                Err(_) => {
                    self.counters.file_errors += 1;
                    self.filer.volumes[usize::from(volume)].read_failed = true;
                }
            }
            // Without a place in DRAM's index, the waiters still get their value.
            let promoted = result.is_ok()
                && !load.scrub_only
                && (self.find_index_room(Need::Load, 0) == Ok(true) || load.move_to.is_some());
            let filing = self.filer.filing(id);
            if filing.serial == serial && filing.state == State::Filed {
                if let Some(block) = on_gpu.clone().filter(|_| result.is_ok()) {
                    self.promoted(id, block);
                }
                if promoted {
                    self.update(id, |entry, _| entry.block = Some(value.block.clone()));
                    load.move_to.inspect(|&volume| self.start_moving(id, volume));
                } else if result.is_err() && cached {
                    self.discard(id);
                }
            }
            self.counters.misses += if result.is_err() && cached { load.gets } else { 0 };
            let outcome = result.map_err(|status| if cached { Status::NotFound } else { status });
            load.outcome.send_replace(Some(outcome.map(|()| Arrival { value, on_gpu })));
        }
        self.pool.announce_change();
    }
}
