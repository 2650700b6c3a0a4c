//! Decides what a volume's next flush contains, and tells the store how it has ended.
//!
//! The planner holds no lock. It makes many store calls for one flush, each for a bounded number of
//! records, and clients go on between them.

use super::format::{self, GROUP_OVERHEAD, MAX_EXTENTS, MAX_RECORDS};
use super::plan::{FlushBatch, Location, NewGroup};
use super::space::{GroupRecord, Relocation, Space};
use super::tier::record_id;
use crate::core::QUIET_PERIOD;
use crate::core::disk_protocol::{VolumeWork, Write, WriteTicket};
use crate::ports::VolumePort;
use crate::time::Timestamp;
use std::collections::VecDeque;
use tensortier_platform::pages::PAGE_BYTES;

/// With this many bytes, the three syncs of a flush cost a few percent of its time.
const FLUSH_BYTES: u64 = 128 << 20;
const FLUSH_RECORDS: usize = 8192;
/// The writes that one store call takes or finishes, which bounds how long it holds the lock.
const WRITES_PER_CALL: usize = 256;

/// The bounds on one volume, which follow from the node's memory.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The records of one flush. They hold their pages in DRAM until it ends.
    pub flush_bytes: u64,
    /// The headers of one flush, and the buffers of one batch of reads. Both are on the heap.
    pub buffer_bytes: u64,
    /// What the groups may take of the heap before sparse ones are compacted.
    pub heap_bytes: u64,
}

impl Limits {
    pub fn new(dram_bytes: u64, index_budget: u64, volumes: usize) -> Self {
        let volumes = volumes as u64;
        Self {
            flush_bytes: FLUSH_BYTES.min(dram_bytes / (4 * volumes)),
            buffer_bytes: (index_budget / 64 / volumes).max(format::GROUP_BYTES),
            heap_bytes: index_budget / 8 / volumes,
        }
    }
}

/// The writes that have been given space so far.
#[derive(Default)]
struct Placed {
    groups: Vec<NewGroup>,
    /// The small values that will share the next group.
    open_group: Vec<Write>,
    open_bytes: u64,
    /// The most that the open group may grow to.
    open_limit: u64,
    bytes: u64,
    header_bytes: u64,
}

#[derive(Debug)]
pub struct Planner {
    pub space: Space,
    pub limits: Limits,
    /// The data file is longer than the volume's capacity.
    pub is_oversized: bool,
    /// Until the first flush, the volume may have records that only the manifest marks as void. It takes
    /// no new ones meanwhile, since the next start could not tell them apart.
    has_flushed: bool,
    /// When the volume needs an empty flush. Until one has followed a durable record, a start that finds
    /// the record damaged takes it for torn by a crash, and drops it without a warning.
    confirm_at: Timestamp,
}

impl Planner {
    pub fn new(space: Space, limits: Limits, is_oversized: bool) -> Self {
        Self { space, limits, is_oversized, has_flushed: false, confirm_at: Timestamp::NEVER }
    }

    /// The next flush, which the caller runs and then passes to [`Planner::finish`]. If there is none, it
    /// returns when to plan again, unless the writer is woken sooner.
    pub fn plan(&mut self, port: &mut impl VolumePort) -> Result<FlushBatch, Timestamp> {
        let (mut work, now) = port.call(|store| (store.poll(), store.now()));
        self.space.apply(std::mem::take(&mut work.changes));
        let mut groups = Vec::new();
        let mut is_blocked = false;
        if work.may_write && self.has_flushed {
            self.start_relocations(port, &work);
            (groups, is_blocked) = self.place_writes(port);
            is_blocked |= !work.closed && !self.space.summary.excess.is_empty();
        }
        let confirm_at =
            if work.closed || work.faulty { Timestamp::NEVER } else { self.confirm_at };
        let has_own_work = !self.space.changed.is_empty()
            || !self.has_flushed
            || self.shrink_to().is_some()
            || confirm_at <= now;
        if groups.is_empty() && !work.needs_flush && (work.faulty || !has_own_work) {
            let space = self.space.report();
            let until = port.call(|store| {
                store.report(space);
                store.sleep(is_blocked)
            });
            return Err(until.min(confirm_at));
        }
        let flush = port.call(|store| store.begin_flush());
        self.space.apply(flush.changes);
        let space = self.space.report();
        port.call(|store| store.report(space));
        let revisions = self.space.take_revisions();
        let erased = revisions.iter().filter(|revision| revision.live.is_empty()).count();
        Ok(FlushBatch {
            manifest: flush.manifest.map(|manifest| self.space.tier.manifest(manifest)),
            groups,
            revisions,
            shrink_to: self.shrink_to(),
            flags: flush.flags,
            kept_groups: (self.space.groups.len() - erased) as u64,
            probe: flush.probe,
        })
    }

    /// The length to cut an oversized data file to, once nothing beyond that is in use.
    fn shrink_to(&self) -> Option<u64> {
        let is_ready = self.is_oversized
            && self.space.summary.excess_bytes == 0
            && !self.space.shared().has_excess_reads();
        is_ready.then(|| self.space.capacity_bytes())
    }

    /// Starts the relocations that no write is waiting for.
    fn start_relocations(&mut self, port: &mut impl VolumePort, work: &VolumeWork) {
        if work.closed || work.relocating {
            return;
        }
        if !self.space.summary.excess.is_empty() && !work.has_urgent_writes {
            self.space.relocate_excess(port, self.limits.flush_bytes);
        } else if self.space.wastes_heap(self.limits.heap_bytes) {
            self.space.compact(port, self.limits.flush_bytes);
        }
    }

    /// Finds space for as many of the store's writes as one flush takes, and makes room for the next. The
    /// flag says whether writes are left that cannot be taken or placed now.
    fn place_writes(&mut self, port: &mut impl VolumePort) -> (Vec<NewGroup>, bool) {
        let mut placed = Placed::default();
        let mut taken = VecDeque::new();
        // It grows with each success, so that a volume without room does not take many writes in vain.
        let mut count = 4;
        let mut is_blocked = false;
        for _ in 0..FLUSH_RECORDS {
            if taken.is_empty() {
                let bytes = self.limits.flush_bytes.saturating_sub(placed.bytes) + 1;
                let (writes, backlog) =
                    port.call(|store| (store.take_writes(count, bytes), store.backlog_bytes()));
                is_blocked = writes.is_empty() && backlog > 0;
                taken = writes.into();
                count = WRITES_PER_CALL.min(4 * count);
            }
            let Some(write) = taken.pop_front() else { break };
            let bytes = format::bytes_of(&write.record);
            let header_bytes = placed.header_bytes + format::header_bytes_of(&write.record);
            let is_full = placed.bytes + bytes > self.limits.flush_bytes
                || header_bytes > self.limits.buffer_bytes;
            if is_full && placed.bytes > 0 {
                taken.push_front(write);
                give_back(port, &mut taken);
                self.close_group(&mut placed);
                // This flush erases what the next one will write over.
                let wanted = self.wanted_for_backlog(port, 0);
                self.space.free_up(port, wanted, None);
                break;
            }
            let Err(write) = self.place(write, &mut placed) else {
                placed.bytes += bytes;
                placed.header_bytes = header_bytes;
                continue;
            };
            give_back(port, &mut taken);
            count = 1;
            // The groups of this flush may turn out to be evictable, and then there is room after all.
            if self.make_room(port, &write) || placed.bytes > 0 {
                taken.push_front(*write);
                is_blocked = true;
                break;
            }
            port.call(|store| store.refuse_write(write.ticket));
        }
        give_back(port, &mut taken);
        self.close_group(&mut placed);
        (placed.groups, is_blocked)
    }

    /// Gives a write space, or returns it if there is none.
    fn place(&mut self, write: Write, placed: &mut Placed) -> Result<(), Box<Write>> {
        let bytes = format::bytes_of(&write.record);
        let is_large = format::is_large(write.record.len);
        // Only relocations may use the spare bytes, so no other write may join their group.
        let is_like_open =
            placed.open_group.last().is_some_and(|it| it.relocates == write.relocates);
        if is_large
            || !is_like_open
            || placed.open_bytes + bytes > placed.open_limit
            || placed.open_group.len() == MAX_RECORDS
        {
            self.close_group(placed);
            let space = &self.space;
            let pool = &space.shared().pool;
            let spare = if write.relocates { 0 } else { space.spare_bytes() };
            let usable = space.free_bytes().saturating_sub(spare);
            if is_large {
                let block = (bytes <= usable).then(|| pool.allocate(bytes)).flatten();
                let Some(block) = block.filter(|block| block.extents().len() <= MAX_EXTENTS) else {
                    return Err(write.into());
                };
                placed.groups.push(NewGroup::new(block.freeze(), vec![write]));
                return Ok(());
            }
            let wanted =
                space.max_group_bytes().max((GROUP_OVERHEAD + bytes).next_multiple_of(PAGE_BYTES));
            let limit = wanted.min(usable).min(pool.longest_run_bytes());
            if GROUP_OVERHEAD + bytes > limit {
                return Err(write.into());
            }
            placed.open_bytes = GROUP_OVERHEAD;
            placed.open_limit = limit;
        }
        placed.open_group.push(write);
        placed.open_bytes += bytes;
        Ok(())
    }

    /// Allocates the open group, now that its size is known.
    fn close_group(&self, placed: &mut Placed) {
        let writes = std::mem::take(&mut placed.open_group);
        let bytes = std::mem::take(&mut placed.open_bytes).next_multiple_of(PAGE_BYTES);
        placed.open_limit = 0;
        if !writes.is_empty() {
            let block = self.space.shared().pool.allocate(bytes).expect("its limit was a free run");
            placed.groups.push(NewGroup::new(block.freeze(), writes));
        }
    }

    /// Starts to make room for a write that could not be placed. Returns false if there will never be any.
    fn make_room(&mut self, port: &mut impl VolumePort, write: &Write) -> bool {
        let bytes = format::bytes_alone(write.record.label_len(), write.record.len);
        let spare = self.space.spare_bytes();
        let space = self.space.report();
        let reachable = port.call(|store| {
            store.report(space);
            store.reachable_bytes()
        });
        if bytes > reachable + if write.relocates { spare } else { 0 } {
            return false;
        }
        let free = self.space.free_bytes();
        // If enough bytes are free already, they are in too many pieces.
        let wanted = if bytes + spare > free { bytes + spare } else { free + bytes };
        let wanted = wanted.max(self.wanted_for_backlog(port, bytes));
        // A relocation must not start another one.
        self.space.free_up(port, wanted, (!write.relocates).then_some(self.limits.flush_bytes))
    }

    /// The free bytes with which the next flush could take what is due, and `taken_bytes` more.
    fn wanted_for_backlog(&self, port: &mut impl VolumePort, taken_bytes: u64) -> u64 {
        let (backlog, reachable) =
            port.call(|store| (store.backlog_bytes(), store.reachable_bytes()));
        (backlog + taken_bytes).min(self.limits.flush_bytes).min(reachable / 4)
            + self.space.spare_bytes()
    }

    /// Ends a flush. If it has failed, any part of it may be on disk.
    pub fn finish(&mut self, port: &mut impl VolumePort, flush: FlushBatch, succeeded: bool) {
        let FlushBatch { groups, revisions, shrink_to, .. } = flush;
        let mut manifest_has_changed = false;
        if succeeded {
            let erased = revisions.iter().filter(|revision| revision.live.is_empty());
            erased.for_each(|revision| self.space.free(revision.group));
            self.is_oversized &= shrink_to.is_none();
            if !std::mem::replace(&mut self.has_flushed, true) {
                manifest_has_changed =
                    self.space.tier.clear_void_namespaces(self.space.shared().id);
            }
        } else {
            self.space.changed.extend(revisions.iter().map(|revision| revision.group));
        }
        let mut written = Vec::new();
        // The payloads' blocks are dropped here, so that evicting a written value frees its DRAM at once.
        for NewGroup { block, records, tickets, relocates, offsets, .. } in groups {
            let describe = |(ticket, record): (&WriteTicket, _)| GroupRecord {
                entry: ticket.entry(),
                bytes: format::bytes_of(record) as u32,
            };
            let offsets = offsets.into_iter().map(|offset| offset as u32).collect();
            let location = Location { extents: block.extents().into(), block, offsets };
            let is_large = format::is_large(records[0].len);
            let group = self.space.add(
                location,
                tickets.iter().zip(&records).map(describe).collect(),
                is_large,
            );
            if relocates {
                self.space.set_relocation(group, Relocation::Postponed);
            }
            for (index, (ticket, record)) in tickets.into_iter().zip(records).enumerate() {
                written.push((ticket, record_id(group, index), record));
            }
        }
        let space = self.space.report();
        let now = port.call(|store| {
            store.report(space);
            if manifest_has_changed {
                store.renew_manifest();
            }
            store.finish_flush(succeeded);
            store.now()
        });
        if succeeded {
            let has_durable = written.iter().any(|(_, _, record)| record.durable);
            self.confirm_at = if has_durable { now.after(QUIET_PERIOD) } else { Timestamp::NEVER };
        }
        for writes in written.chunks(WRITES_PER_CALL) {
            port.call(|store| store.finish_writes(writes));
        }
    }
}

/// Returns writes that have got no space to the store's queues.
fn give_back(port: &mut impl VolumePort, writes: &mut VecDeque<Write>) {
    let tickets: Vec<_> = writes.drain(..).map(|write| write.ticket).collect();
    if !tickets.is_empty() {
        port.call(|store| store.return_writes(&tickets));
    }
}
