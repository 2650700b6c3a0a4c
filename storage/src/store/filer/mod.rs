//! What the store knows and decides about the file tier. `docs/tiers.md` gives the reasons.
//!
//! Each path is a volume, whose writer asks for one [`Plan`] after another. A record that should
//! no longer exist is a debt of its key until a plan has killed it on disk.

mod flags;
mod loads;
mod restore;
mod rounds;
mod space;
mod vacate;

pub(super) use loads::{Arrival, Outcome};
pub use loads::{Loading, Read};
pub use restore::Recovered;
pub use rounds::{NewGroup, Plan};

use super::{Change, Standing, Store, WouldBlock};
use crate::file::format::{self, Member, record_cost};
use crate::file::{FileSettings, Sharding};
use crate::index::{Entry, EntryId};
use crate::lru::Lru;
use crate::{Block, Timestamp, heap};
use foldhash::HashMap;
use space::{Mobility, Place, Space};
use std::task::Poll;
use std::time::Duration;
use tensortier_common::wire::WriteOptions;
use tensortier_common::{Status, TierStats};
use tensortier_platform::checksum;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    /// In DRAM only, and not on its way to a file.
    #[default]
    Idle,
    Queued,
    Writing,
    Filed,
    /// It may not be dropped, and no volume had room for it.
    Stuck,
}

/// A volume's lists. The first three are its queues, by priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum List {
    Urgent,
    Retained,
    Cache,
    Filed,
}

const LISTS_PER_VOLUME: usize = 4;
const STUCK: usize = 0;

impl List {
    fn of(self, volume: usize) -> usize {
        1 + volume * LISTS_PER_VOLUME + self as usize
    }
}

/// An entry's dealings with the file tier. Without one, no entry has any.
#[derive(Debug, Clone, Copy, Default)]
pub struct Filing {
    pub size: u64,
    /// New with each value that the entry gets, so that a transfer can tell if it is outdated.
    serial: u64,
    /// Its record. Unless it is `Filed`, that is an earlier one, which stays until the next is safe.
    place: Option<Place>,
    /// The volume that it is queued at, being written to or filed on.
    volume: u8,
    /// How many volumes have had no room for it.
    refusals: u8,
    pub state: State,
    /// It goes ahead of the rest, and is not dropped meanwhile.
    pub urgent: bool,
    pub durable: bool,
    /// It is being rewritten only so that its group can be freed.
    moving: bool,
}

impl Filing {
    fn queue(&self, cached: bool) -> List {
        match (self.urgent, cached) {
            (true, _) => List::Urgent,
            (false, true) => List::Cache,
            (false, false) => List::Retained,
        }
    }

    pub fn list(&self, cached: bool) -> Option<usize> {
        match self.state {
            State::Queued => Some(self.queue(cached).of(self.volume.into())),
            State::Filed if cached => Some(List::Filed.of(self.volume.into())),
            State::Stuck => Some(STUCK),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct Filer {
    settings: FileSettings,
    volumes: Vec<Space>,
    filings: Vec<Filing>,
    lists: Lru,
    /// The bytes that the entries of each queue will take on disk, by list.
    queued_bytes: Vec<u64>,
    next_serial: u64,
    /// Entries that are queued or being written.
    pending: u64,
    /// Records in the plans in progress.
    writing: u64,
    rounds: u64,
    urgent_bytes: u64,
    urgent_records: u64,
    records: u64,
    /// Those of retained or pinned entries.
    protected_records: u64,
    /// Those of pinned cache entries.
    pinned_records: u64,
    largest_retained: u64,
    /// Someone is waiting for a write to make room in DRAM.
    pressed: bool,
    /// Since when, if that is for a cache entry and no write has ended since.
    waiting_since: Option<Timestamp>,
    /// Room has come free, so the stuck entries get another try.
    retry_stuck: bool,
    /// How many of them have yet to have it.
    retries_left: u64,
    stuck: u64,
    stuck_urgent: u64,
    /// By entry and serial.
    loads: HashMap<(EntryId, u64), loads::Load>,
    loading_bytes: u64,
    /// Loads of entries that are moving.
    moving_loads: u64,
    store_id: u128,
    members: Vec<Member>,
    /// The manifest's sequence is this plus the namespaces' revision.
    sequence_base: u64,
    /// Writes are not acknowledged before the manifest of this sequence is saved.
    required_sequence: u64,
    flags: flags::FlagState,
}

impl Default for Filer {
    fn default() -> Self {
        Self::new(FileSettings::default(), Vec::new())
    }
}

impl Filer {
    fn new(settings: FileSettings, volumes: Vec<Space>) -> Self {
        let lists = 1 + volumes.len() * LISTS_PER_VOLUME;
        Self {
            settings,
            volumes,
            filings: Vec::new(),
            lists: Lru::new(lists),
            queued_bytes: vec![0; lists],
            next_serial: 1,
            pending: 0,
            writing: 0,
            rounds: 0,
            urgent_bytes: 0,
            urgent_records: 0,
            records: 0,
            protected_records: 0,
            pinned_records: 0,
            largest_retained: 0,
            pressed: false,
            waiting_since: None,
            retry_stuck: false,
            retries_left: 0,
            stuck: 0,
            stuck_urgent: 0,
            loads: HashMap::default(),
            loading_bytes: 0,
            moving_loads: 0,
            store_id: 0,
            members: Vec::new(),
            sequence_base: 0,
            required_sequence: 0,
            flags: flags::FlagState::default(),
        }
    }

    pub fn is_on(&self) -> bool {
        !self.volumes.is_empty()
    }

    pub fn filing(&self, id: EntryId) -> Filing {
        self.filings.get(id as usize).copied().unwrap_or_default()
    }

    pub fn set_filing(&mut self, id: EntryId, filing: Filing) {
        if self.is_on() {
            heap::extend_to(&mut self.filings, id, Filing::default());
            self.filings[id as usize] = filing;
        }
    }

    pub fn stats(&self) -> Option<TierStats> {
        let mut stats = TierStats::default();
        self.volumes.iter().for_each(|space| space.pool.add_to(&mut stats));
        stats.objects = self.records;
        stats.pending_objects = self.pending;
        self.is_on().then_some(stats)
    }

    pub(super) fn tally(&mut self, id: EntryId, entry: &Entry, standing: Standing, change: Change) {
        let filing = self.filing(id);
        if standing.retained && entry.block.is_some() && !filing.durable && filing.place.is_none() {
            self.flags.unwritten_values = change(self.flags.unwritten_values, 1);
        }
        if matches!(filing.state, State::Queued | State::Writing) {
            let cost = record_cost(entry.label_len(), filing.size);
            self.pending = change(self.pending, 1);
            if let Some(list) = standing.file_list {
                self.queued_bytes[list] = change(self.queued_bytes[list], cost);
            }
            if filing.urgent {
                self.urgent_bytes = change(self.urgent_bytes, cost);
                self.urgent_records = change(self.urgent_records, 1);
            }
        }
        if filing.state == State::Stuck {
            self.stuck = change(self.stuck, 1);
            self.stuck_urgent = change(self.stuck_urgent, filing.urgent.into());
        }
        if let Some(place) = filing.place {
            self.records = change(self.records, 1);
            let space = &mut self.volumes[usize::from(place.volume)];
            if standing.protected {
                space.protected_bytes = change(space.protected_bytes, space.cost(place));
                self.protected_records = change(self.protected_records, 1);
                if !standing.retained {
                    space.pinned_bytes = change(space.pinned_bytes, space.cost(place));
                    self.pinned_records = change(self.pinned_records, 1);
                }
            } else {
                let bytes = space.cost(place) + crate::PAGE_BYTES;
                space.evictable_bytes = change(space.evictable_bytes, bytes);
            }
        }
    }

    pub(super) fn relist(
        &mut self,
        id: EntryId,
        before: Standing,
        after: Standing,
        now: Timestamp,
    ) {
        if before.file_list != after.file_list {
            before.file_list.inspect(|&list| self.lists.remove(list, id));
            if let Some(list) = after.file_list {
                let volume = usize::from(self.filings[id as usize].volume);
                let space = &mut self.volumes[volume];
                match self.lists.candidate(list) {
                    None if list == List::Cache.of(volume) => space.cache_queued_since = now,
                    None if list == List::Retained.of(volume) => space.retained_queued_since = now,
                    _ => {}
                }
                self.lists.insert(list, id);
            }
        } else if let Some(list) = after.file_list.filter(|_| before.protected && !after.protected)
        {
            self.lists.release(list, id);
            self.retry_stuck = true;
        }
    }

    /// The DRAM that retained values which are not on file must leave to reads and cache puts.
    pub fn read_reserve(&self, dram_bytes: u64) -> u64 {
        if self.is_on() { self.largest_retained.max(dram_bytes / 8) } else { 0 }
    }

    /// The bytes and the number of cache entries that fit beside the retained values.
    pub fn room_for_cache(&self) -> (u64, u64) {
        let working = self.volumes.iter().filter(|space| !space.faulty);
        let bytes: u64 = working.map(|space| space.reachable_bytes() + space.pinned_bytes).sum();
        let retained_records = self.protected_records - self.pinned_records;
        let records = u64::from(self.settings.max_objects).saturating_sub(retained_records);
        (bytes, if bytes == 0 { 0 } else { records })
    }

    /// What the groups of records take of the heap.
    pub fn index_bytes(&self) -> u64 {
        self.volumes.iter().map(|space| space.index_bytes).sum()
    }

    /// Makes all that is queued due. Returns whether anything is on its way to a file.
    pub fn press(&mut self) -> bool {
        self.pressed = self.pending > 0 || self.has_stuck_to_retry();
        self.pressed
    }

    fn has_stuck_to_retry(&self) -> bool {
        (self.retry_stuck || self.retries_left > 0) && self.stuck > 0
    }

    /// Waits for a disk that is keeping up, and for no other.
    pub fn brief_wait(&mut self, now: Timestamp) -> Result<(), WouldBlock> {
        let until = self.waiting_since.get_or_insert(now).after(self.settings.put_wait);
        if now < until { Err(WouldBlock::Disk(until.since(now))) } else { Ok(()) }
    }

    /// The first volume from `start` on that takes writes.
    fn healthy_from(&self, start: usize) -> Option<u8> {
        let mut volumes = (0..self.volumes.len()).map(|step| (start + step) % self.volumes.len());
        volumes.find(|&volume| !self.volumes[volume].faulty).map(|volume| volume as u8)
    }

    /// Whether a record could be written without dropping any that is retained or pinned.
    pub fn can_keep(&self, label_len: usize, size: u64) -> Result<(), Status> {
        let cost = record_cost(label_len, size);
        let rooms = self.volumes.iter().filter(|space| !space.faulty).map(|space| {
            // What is being written has its pages, and may be evictable once it is there.
            match self.writing > 0 && space.evictable_bytes > 0 {
                true => space.reachable_bytes(),
                false => space.room_bytes(),
            }
        });
        let largest = rooms.clone().max().ok_or(Status::Unavailable)?;
        let fits = self.stuck_urgent == 0
            && format::bytes_alone(cost, size) <= largest
            && cost + self.urgent_bytes <= rooms.sum()
            && self.protected_records + self.urgent_records < self.settings.max_objects.into();
        if fits { Ok(()) } else { Err(Status::Full) }
    }

    /// The volumes that still have to kill a record of the key.
    fn debtors(&self, key_hash: u64) -> impl Iterator<Item = &Space> {
        self.volumes.iter().filter(move |space| space.owes(key_hash))
    }
}

impl Store {
    /// Bounds the keys of one round and the buffers of one batch of reads, which are on the heap. It
    /// matters only where memory is short.
    fn buffer_bytes(&self) -> u64 {
        (self.index_budget() / 64 / self.filer.volumes.len() as u64).max(format::GROUP_BYTES)
    }

    fn manifest_sequence(&self) -> u64 {
        self.filer.sequence_base + self.namespaces.revision()
    }

    /// Has every write wait until the manifest, as it is now, is saved.
    pub(super) fn require_manifest(&mut self) {
        self.filer.required_sequence = self.manifest_sequence();
    }

    /// Gives an entry its value, and sends that on its way to a file.
    pub(super) fn install(&mut self, id: EntryId, block: Block, terms: WriteOptions) {
        if !self.filer.is_on() {
            return self.update(id, |entry, _| entry.block = Some(block));
        }
        self.abandon_write(id);
        let old = self.filer.filing(id);
        let size = block.size();
        let serial = self.filer.next_serial;
        let durable = terms.durable || old.durable;
        self.filer.next_serial += 1;
        let home = match self.filer.settings.sharding {
            Sharding::ByKey => checksum::of([self.index[id].key()]),
            Sharding::ByGpu => terms.device.into(),
        };
        let volume = (home as usize % self.filer.volumes.len()) as u8;
        let fresh = Filing { size, serial, volume, durable, urgent: durable, ..Filing::default() };
        let change = |entry: &mut Entry, filing: &mut Filing| {
            entry.block = Some(block);
            *filing = Filing { place: filing.place, ..fresh };
        };
        // A crash must leave a durable key one of its values.
        if durable {
            self.update(id, change)
        } else {
            self.unfile(id, change)
        }
        if !durable && !self.is_cached(id) {
            self.filer.flags.note_unwritten(self.now);
        }
        self.note_size(id);
        self.enqueue(id);
    }

    fn note_size(&mut self, id: EntryId) {
        if self.is_cached(id) {
            return;
        }
        if self.filer.protected_records + self.usage.kept_objects <= 1 {
            self.filer.largest_retained = 0;
        }
        let bytes = tensortier_platform::pages::footprint(self.size(id));
        if bytes <= self.pool.capacity_bytes() {
            self.filer.largest_retained = self.filer.largest_retained.max(bytes);
        }
    }

    /// Makes a cache entry that already exists durable.
    pub(super) fn make_durable(&mut self, id: EntryId) {
        let filing = self.filer.filing(id);
        let unfiled = filing.state != State::Filed && !filing.moving;
        self.update(id, |_, filing| {
            (filing.durable, filing.urgent) = (true, filing.urgent || unfiled)
        });
        if matches!(filing.state, State::Idle | State::Stuck) {
            self.enqueue(id);
        }
    }

    fn enqueue(&mut self, id: EntryId) {
        if self.index[id].block.is_none() {
            return self.gpu.file_later(id);
        }
        match self.filer.healthy_from(self.filer.filing(id).volume.into()) {
            Some(volume) => self.update(id, |_, filing| {
                filing.state = State::Queued;
                filing.volume = volume;
                filing.refusals = 0;
            }),
            None => self.give_up(id),
        }
    }

    /// Sends an entry that its volume cannot take on to the next.
    fn forward(&mut self, id: EntryId) {
        let Filing { volume, refusals, .. } = self.filer.filing(id);
        let next = self.filer.healthy_from(usize::from(volume) + 1);
        match next.filter(|_| usize::from(refusals) + 1 < self.filer.volumes.len()) {
            Some(next) => self.update(id, |_, filing| {
                filing.state = State::Queued;
                filing.volume = next;
                filing.refusals = refusals + 1;
            }),
            None => self.give_up(id),
        }
    }

    fn give_up(&mut self, id: EntryId) {
        let cached = self.is_cached(id);
        self.update(id, |_, filing| match filing.place.filter(|_| filing.moving) {
            Some(place) => {
                filing.state = State::Filed;
                filing.volume = place.volume;
                filing.urgent = false;
                filing.moving = false;
            }
            None if cached => (filing.state, filing.urgent) = (State::Idle, false),
            None => filing.state = State::Stuck,
        });
        if let Some(place) = self.filer.filing(id).place {
            self.filer.volumes[usize::from(place.volume)]
                .set_mobility(place.group, Mobility::Settled);
        }
        // Whoever waits for this write should look again.
        self.pool.announce_change();
    }

    /// Counts a use of a cache entry, which also gives one that is not on file another chance.
    pub(super) fn touch_on_file(&mut self, id: EntryId) {
        let filing = self.filer.filing(id);
        match filing.list(true) {
            Some(list) => self.filer.lists.touch(list, id),
            None => self.file_if_idle(id),
        }
    }

    pub(super) fn file_if_idle(&mut self, id: EntryId) {
        if self.filer.is_on() && self.filer.filing(id).state == State::Idle {
            self.enqueue(id);
        }
    }

    /// For an entry whose value is about to go: a write in progress will leave a record to kill.
    pub(super) fn abandon_write(&mut self, id: EntryId) {
        let filing = self.filer.filing(id);
        if filing.state == State::Writing {
            let key_hash = self.index.key_hash(id);
            self.filer.volumes[usize::from(filing.volume)].owed.insert(key_hash);
        }
    }

    /// Updates an entry and kills the record that it had, if any.
    pub(super) fn unfile(&mut self, id: EntryId, change: impl FnOnce(&mut Entry, &mut Filing)) {
        let place = self.filer.filing(id).place;
        self.update(id, |entry, filing| {
            filing.place = None;
            change(entry, filing);
        });
        let Some(place) = place else { return };
        // The manifest is what keeps a cleared key from coming back.
        let debt = (!self.namespaces.is_cleared(self.index[id].generation))
            .then(|| self.index.key_hash(id));
        self.filer.volumes[usize::from(place.volume)].kill(place, debt);
        self.filer.retry_stuck = true;
    }

    /// Whether a write to the key would have to wait for a volume that has failed.
    pub(super) fn is_on_faulty_volume(&self, key_hash: u64, id: Option<EntryId>) -> bool {
        let place = id.and_then(|id| self.filer.filing(id).place);
        let own = place.map(|place| &self.filer.volumes[usize::from(place.volume)]);
        self.filer.debtors(key_hash).chain(own).any(|space| space.faulty)
    }

    /// Whether the disks have what the key's writes so far have promised.
    pub(super) fn durability(&self, key_hash: u64, id: Option<EntryId>) -> Poll<bool> {
        let filing =
            id.map(|id| self.filer.filing(id)).filter(|filing| filing.durable && !filing.moving);
        match filing.map(|filing| filing.state) {
            Some(State::Queued | State::Writing) => return Poll::Pending,
            Some(State::Idle) if id.is_some_and(|id| self.gpu.is_pending(id)) => {
                return Poll::Pending;
            }
            Some(State::Idle | State::Stuck) => return Poll::Ready(false),
            Some(State::Filed) | None => {}
        }
        match self.filer.debtors(key_hash).map(|space| space.faulty).max() {
            Some(true) => Poll::Ready(false),
            Some(false) => Poll::Pending,
            None => match id.map_or(Poll::Ready(true), |id| self.flag_durability(id)) {
                Poll::Ready(true) => self.manifest_durability(),
                other => other,
            },
        }
    }

    pub(super) fn manifest_durability(&self) -> Poll<bool> {
        let Filer { volumes, required_sequence, .. } = &self.filer;
        let saved = |space: &Space| space.saved_sequence >= *required_sequence;
        match volumes.iter().all(|space| saved(space) || space.faulty) {
            true => Poll::Ready(volumes.is_empty() || volumes.iter().any(saved)),
            false => Poll::Pending,
        }
    }

    /// Pins end with the node, and must not keep retained values off the disk.
    pub(super) fn prepare_flush(&mut self) {
        while let Some(pin) = self.pins.any_expired(Timestamp::NEVER) {
            self.unpin(pin);
        }
        self.filer.retry_stuck = true;
        self.flush_gpu();
    }

    /// How many retained values exist in DRAM only.
    pub fn unsaved_retained(&self) -> usize {
        let unsaved = |&id: &EntryId| {
            let filing = self.filer.filing(id);
            self.index.get(id).is_some_and(|entry| self.is_live_retained(entry))
                && filing.state != State::Filed
                && !filing.moving
        };
        (0..self.index.id_limit()).filter(unsaved).count()
    }

    /// Whether a disk has failed its latest round, or has been at one for longer than `limit`.
    pub fn has_failed_disk(&self, now: Timestamp, limit: Duration) -> bool {
        let hangs = |space: &Space| space.busy_since.is_some_and(|since| now.since(since) > limit);
        self.filer.volumes.iter().any(|space| space.faulty || hangs(space))
    }

    /// The identities of the volumes in use.
    pub fn disks(&self) -> Vec<u64> {
        self.filer.volumes.iter().map(|space| space.id).collect()
    }

    /// About how many more bytes of retained values fit the largest tier. With `leave_headroom`, a tenth
    /// of it does not count.
    pub fn room_for_retained(&self, leave_headroom: bool) -> u64 {
        if self.is_index_full() {
            return 0;
        }
        let dram_bytes = self.pool.capacity_bytes();
        let working = self.filer.volumes.iter().filter(|space| !space.faulty);
        let file_bytes: u64 = working.clone().map(|space| space.pool.capacity_bytes()).sum();
        let room = if file_bytes >= dram_bytes {
            // Groups of small values have padding, which their sizes do not show.
            working.map(Space::room_bytes).sum::<u64>().saturating_sub(file_bytes / 50)
        } else {
            dram_bytes.saturating_sub(self.filer.read_reserve(dram_bytes))
        };
        let headroom = if leave_headroom { dram_bytes.max(file_bytes) / 10 } else { 0 };
        room.saturating_sub(self.usage.kept + headroom)
    }

    /// Whether any value is on its way to a file.
    pub(crate) fn is_writing(&self) -> bool {
        self.filer.pending > 0
    }
}
