//! What a volume's writer does next, and what follows once it has.

use super::flags::QUIET;
use super::space::{GroupId, Mobility, Place, Slot};
use super::vacate::Room;
use super::{Filer, List, STUCK, State};
use crate::file::format::{
    self, CrashFlags, GROUP_OVERHEAD, MAX_EXTENTS, MAX_RECORDS, Manifest, Record, record_cost,
};
use crate::index::EntryId;
use crate::{Block, PAGE_BYTES, Store, Timestamp};
use std::time::Duration;
use tensortier_common::NamespaceKind;

/// Large enough that a round's three flushes cost a few percent of its time.
const ROUND_BYTES: u64 = 128 << 20;
/// This many take a few milliseconds to plan, under the store's lock.
const ROUND_RECORDS: usize = 8192;
/// How long small cache entries wait for others to share a group with.
const LINGER: Duration = Duration::from_millis(100);
/// Retained values are often removed again at once, and then need no write. The wait leaves a round
/// time to end within a second of the put.
const RETAINED_LINGER: Duration = Duration::from_millis(400);
/// Before a volume that is waiting for room looks again.
pub const PAUSE: Duration = Duration::from_millis(2);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(1);
pub const NOW: Timestamp = Timestamp(0);

#[derive(Debug)]
pub struct NewGroup {
    pub block: Block,
    pub records: Vec<Record>,
    /// Each record's entry, and its payload in DRAM.
    pub sources: Vec<(EntryId, Block)>,
    /// The serial of each of those entries.
    serials: Vec<u64>,
    /// The copy of a large cache entry that cuFile may write instead.
    pub on_gpu: Option<Block>,
    /// Where the payloads begin in the group. The writer fills it in.
    pub payload_offset: u64,
}

/// Which records of a group on disk are still live.
#[derive(Debug)]
pub struct Revision {
    group: GroupId,
    pub offset: u64,
    /// Empty if none is, and the group is to be erased.
    pub live: Vec<bool>,
    /// Its first page holds no payload.
    pub large: bool,
}

/// One round of a volume's writer. All of it is synced before the next.
#[derive(Debug, Default)]
pub struct Plan {
    pub manifest: Option<Manifest>,
    pub groups: Vec<NewGroup>,
    pub revisions: Vec<Revision>,
    /// Cut the file to this length.
    pub shrink_to: Option<u64>,
    pub flags: CrashFlags,
    /// How many groups are on disk, and not erased by this round.
    pub kept_groups: u64,
    /// Also test that the disk can be read.
    pub probe: bool,
}

/// The small values that will share the next group.
#[derive(Default)]
struct Packing {
    entries: Vec<EntryId>,
    bytes: u64,
    limit: u64,
}

impl Store {
    pub(super) fn round_bytes(&self) -> u64 {
        ROUND_BYTES.min(self.pool.capacity_bytes() / (4 * self.filer.volumes.len() as u64))
    }

    /// When a queue should be written.
    fn due(&self, volume: usize, list: List) -> Timestamp {
        let Filer { lists, queued_bytes, volumes, pressed, .. } = &self.filer;
        let crowded = || {
            2 * self.usage.kept > self.pool.capacity_bytes()
                || 2 * self.usage.kept_objects > self.max_objects
        };
        match list {
            _ if lists.candidate(list.of(volume)).is_none() => Timestamp::NEVER,
            _ if *pressed || self.closed || volumes[volume].faulty => NOW,
            List::Retained if !crowded() => {
                volumes[volume].retained_queued_since.after(RETAINED_LINGER)
            }
            List::Cache if queued_bytes[list.of(volume)] < format::GROUP_BYTES => {
                volumes[volume].cache_queued_since.after(LINGER)
            }
            _ => NOW,
        }
    }

    pub(super) fn due_queues(&self, volume: usize) -> impl Iterator<Item = usize> {
        let due = [List::Urgent, List::Retained, List::Cache]
            .into_iter()
            .filter(move |&list| self.due(volume, list) <= self.now);
        due.map(move |list| list.of(volume))
    }

    fn has_chores(&self, volume: usize) -> bool {
        let space = &self.filer.volumes[volume];
        !space.changed.is_empty()
            || !space.owed.is_empty()
            || space.saved_sequence < self.manifest_sequence()
            || space.cleansing
            || space.read_failed
            || self.superblock_due(volume) <= self.now
            || self.shrink_to(volume).is_some()
    }

    fn shrink_to(&self, volume: usize) -> Option<u64> {
        let space = &self.filer.volumes[volume];
        let ready = space.oversized
            && space.stranded_bytes == 0
            && !self.filer.loads.values().any(|load| load.stranded);
        ready.then(|| space.pool.capacity_bytes())
    }

    /// When the volume next has work.
    pub(crate) fn agenda(&self, volume: usize) -> Timestamp {
        let space = &self.filer.volumes[volume];
        let queues = [List::Urgent, List::Retained, List::Cache].map(|list| self.due(volume, list));
        let writes = queues.into_iter().min().expect("there are queues");
        if self.filer.has_stuck_to_retry() {
            return NOW;
        }
        if space.faulty {
            return writes.min(if self.closed { Timestamp::NEVER } else { space.paused_until });
        }
        if self.has_chores(volume) {
            return NOW;
        }
        let moves = if space.stranded.is_empty() || self.closed { Timestamp::NEVER } else { NOW };
        writes.min(moves).max(space.paused_until).min(self.superblock_due(volume))
    }

    /// Whether a sleeping writer has work sooner than it thinks.
    pub(crate) fn needs_writer(&self) -> bool {
        let mut volumes = self.filer.volumes.iter().enumerate();
        volumes.any(|(volume, space)| {
            space.asleep_until.is_some_and(|until| self.agenda(volume) < until)
        })
    }

    pub(crate) fn is_flushed(&self) -> bool {
        let mut volumes = self.filer.volumes.iter().enumerate();
        self.gpu.pending() == 0
            && volumes.all(|(volume, space)| {
                space.asleep_until.is_some() && self.agenda(volume) == Timestamp::NEVER
            })
    }

    /// The volume's next round, to be ended with [`Store::finish_round`], or when to ask again.
    pub(crate) fn plan_round(&mut self, volume: usize, now: Timestamp) -> Result<Plan, Timestamp> {
        self.begin(now);
        self.requeue_stuck();
        let space = &self.filer.volumes[volume];
        let faulty = space.faulty;
        let rested = space.paused_until <= self.now;
        let mut groups = Vec::new();
        if faulty {
            for _ in 0..ROUND_RECORDS {
                let Some(id) = self.next_due(volume) else { break };
                self.forward(id);
            }
        } else if rested && !space.cleansing {
            self.move_stranded(volume);
            self.compact_for_index(volume);
            groups = self.place_queued(volume);
        }
        if groups.is_empty() && !(if faulty { rested } else { self.has_chores(volume) }) {
            if self.agenda(volume) <= self.now && !faulty && rested {
                self.filer.volumes[volume].paused_until = self.now.after(PAUSE);
            }
            let until = self.agenda(volume);
            self.filer.volumes[volume].asleep_until = Some(until);
            return Err(until);
        }
        let unsaved = self.filer.volumes[volume].saved_sequence < self.manifest_sequence();
        let manifest = unsaved.then(|| self.manifest());
        let shrink_to = self.shrink_to(volume);
        let flags = self.current_flags();
        let space = &mut self.filer.volumes[volume];
        let probe = std::mem::take(&mut space.read_failed) || faulty;
        space.flags = space.flags.intersection(flags);
        space.busy_since = Some(self.now);
        space.asleep_until = None;
        space.paying = std::mem::take(&mut space.owed);
        let revisions = std::mem::take(&mut space.changed).into_iter().map(|id| {
            let group = &space.groups[id as usize];
            let slots = if group.live_bytes == 0 { &[][..] } else { &group.slots };
            let live = slots.iter().map(|slot| slot.entry != Slot::DEAD).collect();
            Revision { group: id, offset: group.extents[0].offset, live, large: group.large }
        });
        let revisions: Vec<_> = revisions.collect();
        let erased = revisions.iter().filter(|revision| revision.live.is_empty()).count();
        let kept_groups = (space.groups.len() - erased) as u64;
        Ok(Plan { manifest, groups, revisions, shrink_to, flags, kept_groups, probe })
    }

    fn manifest(&mut self) -> Manifest {
        let namespaces = self.namespaces.describe();
        let current: foldhash::HashSet<u64> =
            namespaces.iter().map(|namespace| namespace.uid).collect();
        let retained = namespaces.iter().filter(|it| it.kind == NamespaceKind::Retained);
        for member in &mut self.filer.members {
            member.stale.retain(|uid| current.contains(uid));
            // A volume that is missing cannot kill its records, so they are all void.
            if self.filer.volumes.iter().all(|space| space.id != member.volume) {
                member.stale.extend(retained.clone().map(|namespace| namespace.uid));
            }
        }
        let store = self.filer.store_id;
        let members = self.filer.members.clone();
        Manifest { store, sequence: self.manifest_sequence(), namespaces, members }
    }

    fn requeue_stuck(&mut self) {
        let filer = &mut self.filer;
        if filer.retries_left == 0 && std::mem::take(&mut filer.retry_stuck) {
            filer.retries_left = filer.stuck;
        }
        let count = filer.retries_left.min(ROUND_RECORDS as u64);
        filer.retries_left -= count;
        for _ in 0..count {
            let Some(id) = self.filer.lists.candidate(STUCK) else { break };
            self.enqueue(id);
        }
    }

    fn next_due(&self, volume: usize) -> Option<EntryId> {
        self.due_queues(volume).find_map(|list| self.filer.lists.candidate(list))
    }

    /// Finds space for a round's worth of the queues, and has room made for the next.
    fn place_queued(&mut self, volume: usize) -> Vec<NewGroup> {
        let mut groups = Vec::new();
        let mut packing = Packing::default();
        // Records that move together must land together, or nothing is gained.
        if self.filer.moving_loads > 0 {
            return groups;
        }
        // Taking entries must not make the rest of their queue wait again.
        let queues = self.due_queues(volume).collect::<Vec<_>>();
        let mut bytes = 0;
        let mut header_bytes = 0;
        for _ in 0..ROUND_RECORDS {
            let Some(id) = queues.iter().find_map(|&list| self.filer.lists.candidate(list)) else {
                break;
            };
            let cost = record_cost(self.index[id].label_len(), self.size(id));
            header_bytes += record_cost(self.index[id].label_len(), 0);
            if bytes > 0
                && (bytes + cost > self.round_bytes() || header_bytes > self.buffer_bytes())
            {
                self.pack(volume, &mut packing, &mut groups);
                self.make_room_ahead(volume);
                break;
            }
            if self.make_record_room(volume, id)
                && self.place(volume, id, cost, &mut packing, &mut groups)
            {
                self.update(id, |_, filing| filing.state = State::Writing);
                self.filer.writing += 1;
                bytes += cost;
                continue;
            }
            match self.make_room(volume, id, cost) {
                Room::Never if bytes == 0 => self.forward(id),
                _ => break,
            }
        }
        self.pack(volume, &mut packing, &mut groups);
        groups
    }

    fn place(
        &mut self,
        volume: usize,
        id: EntryId,
        cost: u64,
        packing: &mut Packing,
        groups: &mut Vec<NewGroup>,
    ) -> bool {
        let large = format::is_large(self.size(id));
        if large || packing.bytes + cost > packing.limit || packing.entries.len() == MAX_RECORDS {
            self.pack(volume, packing, groups);
            let space = &self.filer.volumes[volume];
            let spare = if self.filer.filing(id).moving { 0 } else { space.spare_bytes() };
            let usable = space.free_bytes().saturating_sub(spare);
            if large {
                let block = (cost <= usable).then(|| space.pool.allocate(cost)).flatten();
                let block = block.filter(|block| block.extents().len() <= MAX_EXTENTS);
                return block
                    .map(|block| groups.push(self.new_group(block.freeze(), &[id])))
                    .is_some();
            }
            let wanted =
                space.max_group_bytes().max((GROUP_OVERHEAD + cost).next_multiple_of(PAGE_BYTES));
            let limit = wanted.min(usable).min(space.pool.longest_run_bytes());
            if GROUP_OVERHEAD + cost > limit {
                return false;
            }
            packing.bytes = GROUP_OVERHEAD;
            packing.limit = limit;
        }
        packing.entries.push(id);
        packing.bytes += cost;
        true
    }

    fn pack(&mut self, volume: usize, packing: &mut Packing, groups: &mut Vec<NewGroup>) {
        let Packing { entries, bytes, .. } = std::mem::take(packing);
        if !entries.is_empty() {
            let block =
                self.filer.volumes[volume].pool.allocate(bytes.next_multiple_of(PAGE_BYTES));
            groups
                .push(self.new_group(block.expect("the limit was a free run").freeze(), &entries));
        }
    }

    fn new_group(&self, block: Block, entries: &[EntryId]) -> NewGroup {
        let describe = |&id: &EntryId| {
            let entry = &self.index[id];
            let filing = self.filer.filing(id);
            let record = Record {
                namespace: self.namespaces.uid(entry.generation),
                key: entry.key().to_vec(),
                version: self.index.version(id),
                len: filing.size,
                layout: entry.layout(),
                checksum: entry.checksum,
                expiry: entry.expiry.stored(),
                durable: filing.durable,
            };
            (record, (id, entry.block.clone().expect("what is queued is in DRAM")))
        };
        let (records, sources) = entries.iter().map(describe).unzip();
        let direct = format::is_large(self.size(entries[0])) && self.is_cached(entries[0]);
        let on_gpu = self.gpu.block(entries[0]).filter(|_| direct).cloned();
        let serials = entries.iter().map(|&id| self.filer.filing(id).serial).collect();
        NewGroup { block, records, sources, serials, on_gpu, payload_offset: 0 }
    }

    /// After a failure, any part of the plan may be on disk.
    pub(crate) fn finish_round(
        &mut self,
        volume: usize,
        plan: Plan,
        succeeded: bool,
        now: Timestamp,
    ) {
        self.begin(now);
        let filer = &mut self.filer;
        let space = &mut filer.volumes[volume];
        let paid = std::mem::take(&mut space.paying);
        filer.retry_stuck |= succeeded && space.faulty;
        space.faulty = !succeeded;
        space.busy_since = None;
        if succeeded {
            space.flags = plan.flags;
            let durable = plan.groups.iter().flat_map(|it| &it.records).any(|it| it.durable);
            space.settle_at = if durable { self.now.after(QUIET) } else { Timestamp::NEVER };
            for revision in plan.revisions.iter().filter(|revision| revision.live.is_empty()) {
                space.free(revision.group);
            }
            space.saved_sequence =
                plan.manifest.map_or(space.saved_sequence, |saved| saved.sequence);
            space.oversized &= plan.shrink_to.is_none();
            if std::mem::take(&mut space.cleansing) {
                let own = filer.members.iter_mut().filter(|member| member.volume == space.id);
                own.for_each(|member| {
                    filer.sequence_base += std::mem::take(&mut member.stale).len() as u64
                });
            }
        } else {
            space.owed.extend(paid);
            space.changed.extend(plan.revisions.iter().map(|revision| revision.group));
            space.paused_until = self.now.after(PAUSE_AFTER_FAULT);
            self.counters.file_errors += 1;
        }
        if !plan.groups.is_empty() {
            filer.pressed = false;
            filer.waiting_since = None;
        }
        for group in plan.groups {
            self.finish_group(volume, group, succeeded);
        }
        self.filer.rounds += 1;
        self.pool.announce_change();
    }

    fn finish_group(&mut self, volume: usize, written: NewGroup, succeeded: bool) {
        let NewGroup { block, records, sources, serials, payload_offset, .. } = written;
        let slots = records
            .iter()
            .zip(&sources)
            .map(|(record, &(entry, _))| Slot { entry, cost: record.cost() as u32 });
        let extents = block.extents().into();
        let large = format::is_large(records[0].len);
        let group = self.filer.volumes[volume].add(extents, block, slots.collect(), large);
        if sources.iter().any(|&(id, _)| self.filer.filing(id).moving) {
            self.filer.volumes[volume].set_mobility(group, Mobility::Settled);
        }
        let mut offset = payload_offset;
        for (slot, (record, (id, _))) in (0..).zip(records.iter().zip(sources)) {
            let place = Place { group, offset: offset as u32, slot, volume: volume as u8 };
            offset += record.len;
            self.filer.writing -= 1;
            let current = self.filer.filing(id).serial == serials[usize::from(slot)];
            if current && succeeded {
                self.unfile(id, |_, filing| {
                    filing.state = State::Filed;
                    filing.place = Some(place);
                    filing.urgent = false;
                    filing.moving = false;
                });
                self.counters.file_writes += 1;
                self.counters.file_written_bytes += record.len;
                continue;
            }
            let debt = current.then(|| self.index.key_hash(id));
            self.filer.volumes[volume].kill(place, debt);
            if current {
                self.forward(id);
            }
        }
    }

    /// Counts rounds, so that whoever waits for one can tell that the disks are moving.
    pub(crate) fn rounds(&self) -> u64 {
        self.filer.rounds
    }
}
