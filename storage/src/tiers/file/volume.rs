//! One path: what it holds at the start, and the order in which a round changes it.

use super::catalog::{self, Catalog, Edits, INCOMPLETE};
use super::format::{
    self, Appendix, Header, Intent, MANIFEST, Manifest, RESERVED_BYTES, SUPERBLOCK, StoredGroup,
    Superblock,
};
use super::medium::{MANIFESTS, Medium};
use super::plan::FlushBatch;
use super::scan::Scanner;
use super::{gds, transfer};
use crate::core::CrashFlags;
use crate::tiers::envelope::{self, Unreadable};
use std::io;
use std::sync::Arc;
use tensortier_platform::disk::{BLOCK_BYTES, Blocks, Io};
use tensortier_platform::pages::PAGE_BYTES;
use tensortier_platform::parallel;

const FORMATTED: usize = 0;
const BEFORE_ROUND: usize = 1;
const AFTER_ROUND: usize = 2;
const MARKS_PER_BATCH: usize = 1024;
/// A start enters what it finds on the disk into the catalog in batches of this size.
const FOUND_BYTES_PER_BATCH: usize = 1 << 20;

/// What a path says about itself, before anything is written to it.
pub struct Survey {
    pub medium: Arc<dyn Medium>,
    file_bytes: u64,
    superblocks: [Result<Superblock, Unreadable>; 3],
    intent: Option<Intent>,
    appendix: Option<Appendix>,
    manifests: [Result<Manifest, Unreadable>; 2],
}

impl Survey {
    pub fn new(medium: Arc<dyn Medium>) -> io::Result<Self> {
        let file_bytes = medium.size()?;
        let mut pages = Blocks::new(RESERVED_BYTES as usize);
        let present = file_bytes.min(RESERVED_BYTES) / PAGE_BYTES * PAGE_BYTES;
        medium.run_all(&mut [Io::Read(0, (&mut pages[..present as usize]).into())])?;
        let superblocks =
            std::array::from_fn(|at| envelope::unseal(SUPERBLOCK, 0, &pages[at * BLOCK_BYTES..]));
        let [first, second] = MANIFESTS.map(|name| match medium.read_file(name) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            bytes => Ok(envelope::unseal(MANIFEST, 0, &bytes.unwrap_or_default())),
        });
        let page = |at: usize| &pages[at * BLOCK_BYTES..][..BLOCK_BYTES];
        let intent = Intent::after_superblock(page(BEFORE_ROUND));
        let read = |at| envelope::unseal::<(Superblock, Appendix)>(SUPERBLOCK, 0, page(at)).ok();
        // Of one round, the copy from after it counts.
        let latest =
            [BEFORE_ROUND, AFTER_ROUND].into_iter().filter_map(read).max_by_key(|it| it.0.round);
        let is_current = |(own, _): &(Superblock, _)| {
            let all: &[Result<Superblock, _>; 3] = &superblocks;
            all.iter().flatten().all(|other| other.round <= own.round)
        };
        let appendix = latest.filter(is_current).map(|(_, appendix)| appendix);
        Ok(Self { medium, file_bytes, superblocks, intent, appendix, manifests: [first?, second?] })
    }

    pub fn newer_format(&self) -> Option<u32> {
        envelope::newer_format(&self.superblocks).or(envelope::newer_format(&self.manifests))
    }

    pub fn identity(&self) -> Option<&Superblock> {
        self.superblocks.iter().flatten().next()
    }

    pub fn manifests(&self) -> impl Iterator<Item = &Manifest> {
        self.manifests.iter().flatten()
    }

    /// Whether the path was in use, and has lost its data file's identity since.
    pub fn is_lost(&self) -> bool {
        self.identity().is_none() && self.manifests().next().is_some()
    }

    pub fn has_been_written(&self) -> bool {
        self.superblocks.iter().flatten().any(|state| state.high_water > 0)
    }
}

/// What a start has found on a volume.
#[derive(Debug)]
pub struct Contents {
    pub id: u64,
    pub capacity_bytes: u64,
    /// The data file's length when it was found.
    pub file_bytes: u64,
    pub groups: Vec<StoredGroup>,
    pub damaged_groups: u64,
    pub flags: CrashFlags,
}

pub struct Volume {
    pub medium: Arc<dyn Medium>,
    /// `None` once it has failed. It then falls behind, and the next start scans.
    catalog: Option<Catalog>,
    state: Superblock,
    /// Changes to the catalog that wait for the next round.
    forgotten: Vec<u64>,
    edits: Edits,
    /// What a commit to the catalog may take of the heap.
    commit_room: u64,
}

fn log_catalog_failure(medium: &dyn Medium, error: &io::Error) {
    tracing::warn!(path = ?medium, "the index has failed, so the next start will scan: {error}");
}

/// Commits to the catalog if there is one, and gives it up if that fails.
fn commit(
    catalog: &mut Option<Catalog>,
    medium: &dyn Medium,
    round: u64,
    (forgotten, edits): (Vec<u64>, Edits),
    room: u64,
) {
    if let Some(Err(error)) =
        catalog.as_mut().map(|open| open.commit(round, &forgotten, edits, room))
    {
        log_catalog_failure(medium, &error);
        *catalog = None;
        // The disk may be full, and the manifest needs room too.
        medium.index_dir().map(std::fs::remove_dir_all);
    }
}

impl Volume {
    /// Formats the path if it needs that. With a new volume, `id` is its identity. The groups that it
    /// finds keep their headers as far as those fit `header_room`.
    pub fn open(
        survey: Survey,
        store: u128,
        id: u64,
        capacity_bytes: u64,
        header_room: u64,
    ) -> io::Result<(Self, Contents)> {
        let known = survey.identity().copied();
        let Survey { medium, file_bytes, superblocks, intent, appendix, .. } = survey;
        let state = known.unwrap_or(Superblock { store, volume: id, ..Superblock::default() });
        let mut volume = Self {
            medium,
            catalog: None,
            state,
            forgotten: Vec::new(),
            edits: Edits::default(),
            commit_room: header_room,
        };
        let mut contents = Contents {
            id: state.volume,
            capacity_bytes,
            file_bytes,
            groups: Vec::new(),
            damaged_groups: 0,
            flags: appendix.unwrap_or_default().flags,
        };
        if known.is_none() {
            volume.medium.resize(capacity_bytes)?;
            contents.file_bytes = capacity_bytes;
            [FORMATTED, BEFORE_ROUND].into_iter().try_for_each(|page| volume.write_state(page))?;
            volume.medium.sync()?;
            volume.create_catalog();
            return Ok((volume, contents));
        }
        // What a killed process left in the disk's cache must not vanish after it has been seen.
        volume.medium.sync()?;
        for state in superblocks.iter().flatten() {
            volume.state.round = volume.state.round.max(state.round);
            volume.state.settled = volume.state.settled.max(state.settled);
            volume.state.high_water = volume.state.high_water.max(state.high_water);
        }
        // Only this copy is synced before a round writes. Without it, anything may have been.
        let certain = superblocks[BEFORE_ROUND].is_ok();
        if !certain {
            volume.state.high_water = file_bytes;
            contents.flags.unwritten = true;
            contents.flags.unconfirmed = true;
        }
        volume.recover(certain, intent, header_room, &mut contents)?;
        // Without a count, a header that a crash has torn cannot be told from a damaged one.
        if let Some(Appendix { groups, round, .. }) = appendix {
            let found = contents.groups.iter().filter(|group| group.round < round).count();
            contents.damaged_groups = groups.saturating_sub(found as u64);
        }
        if let groups @ 1.. = contents.damaged_groups {
            tracing::error!(path = ?volume.medium, groups, "headers are missing, and their values are lost");
        }
        if file_bytes < capacity_bytes
            && let Err(error) = volume.medium.resize(capacity_bytes)
        {
            tracing::warn!(path = ?volume.medium, "cannot grow the data file: {error}");
            contents.capacity_bytes = (file_bytes / PAGE_BYTES * PAGE_BYTES).max(RESERVED_BYTES);
        }
        Ok((volume, contents))
    }

    fn create_catalog(&mut self) {
        let created = self.medium.index_dir().map(|dir| Catalog::create(&dir, self.state.volume));
        self.catalog = created.and_then(|created| {
            created.inspect_err(|error| log_catalog_failure(&*self.medium, error)).ok()
        });
    }

    fn recover(
        &mut self,
        certain: bool,
        intent: Option<Intent>,
        mut header_room: u64,
        contents: &mut Contents,
    ) -> io::Result<()> {
        let medium = self.medium.clone();
        let scanner = Scanner {
            medium: &*medium,
            state: self.state,
            file_bytes: contents.file_bytes,
            damaged: 0.into(),
        };
        let dir = medium
            .index_dir()
            .filter(|_| certain)
            .ok_or_else(|| io::Error::other("a superblock is damaged"));
        match dir.and_then(|dir| Catalog::load(&dir, &self.state, intent, header_room)) {
            Ok((catalog, catalog::Contents { round, groups, doubtful, erased })) => {
                header_room -= groups.iter().map(|group| group.sealed.len() as u64).sum::<u64>();
                self.catalog = Some(catalog);
                self.state.round = round;
                contents.groups = groups;
                self.forgotten = doubtful.iter().copied().chain(erased).collect();
                for offset in doubtful {
                    let group = scanner.group_at(offset)?;
                    contents.groups.extend(group.map(|it| self.enter_found(it, &mut header_room)));
                }
            }
            Err(error) => {
                tracing::warn!(path = ?medium, "scanning, since the index cannot be used: {error}");
                self.create_catalog();
                scanner.visit_groups(|group| {
                    contents.groups.push(self.enter_found(group, &mut header_room))
                })?;
                if !certain {
                    let rounds = contents.groups.iter().map(|group| group.round);
                    self.state.round = rounds.fold(self.state.round + 1, u64::max);
                }
            }
        }
        contents.damaged_groups = scanner.damaged.get();
        Ok(())
    }

    fn take_changes(&mut self) -> (Vec<u64>, Edits) {
        (std::mem::take(&mut self.forgotten), std::mem::take(&mut self.edits))
    }

    /// Has a group that was read from the disk entered into the catalog.
    fn enter_found(&mut self, mut group: StoredGroup, header_room: &mut u64) -> StoredGroup {
        self.edits.add(group.offset, &group.sealed);
        self.edits.mark(group.offset, self.state.round + 1, &group.live);
        if self.edits.bytes >= FOUND_BYTES_PER_BATCH {
            let changes = self.take_changes();
            commit(&mut self.catalog, &*self.medium, INCOMPLETE, changes, self.commit_room);
        }
        group.keep_header_within(header_room);
        group
    }

    /// Gives a group that [`Volume::open`] has found its header, if it has not kept that.
    pub fn complete(&self, group: &mut StoredGroup) -> io::Result<()> {
        if !group.sealed.is_empty() {
            return Ok(());
        }
        let id = self.state.volume;
        let from_catalog = self.catalog.as_ref().and_then(|it| it.header(group.offset).ok());
        if from_catalog.is_some_and(|sealed| group.restore_header(id, sealed)) {
            return Ok(());
        }
        let medium = &*self.medium;
        let scanner =
            Scanner { medium, state: self.state, file_bytes: medium.size()?, damaged: 0.into() };
        match scanner.group_at(group.offset)? {
            Some(found) if group.restore_header(id, found.sealed.clone()) => Ok(()),
            _ => Err(io::Error::other("a header has changed since it was first read")),
        }
    }

    fn write_state(&self, page: usize) -> io::Result<()> {
        self.write_page(page, &envelope::seal(SUPERBLOCK, 0, &self.state))
    }

    fn write_page(&self, page: usize, bytes: &[u8]) -> io::Result<()> {
        let bytes = Blocks::holding(bytes, 0);
        self.medium.run_all(&mut [Io::Write((page * BLOCK_BYTES) as u64, bytes[..].into())])
    }

    /// Carries out a flush, and syncs it.
    pub fn run(&mut self, flush: &mut FlushBatch) -> io::Result<()> {
        self.state.round += 1;
        let starts = self.seal(flush);
        let before =
            Appendix { flags: flush.flags, groups: flush.kept_groups, round: self.state.round };
        let has_catalog = self.catalog.is_some();
        let round = self.state.round;
        let mut catalog = self.catalog.take();
        let changes = self.take_changes();
        let medium = &*self.medium;
        let room = self.commit_room;
        let enter = || commit(&mut catalog, medium, round, changes, room);
        let changed = flush.groups.iter().map(|group| group.block.extents()[0].offset);
        let changed = changed.chain(flush.revisions.iter().map(|revision| revision.offset));
        let write = |page: &[u8]| self.write_round(page, flush, &starts);
        // With the intent on disk, a start can do without this round's rows, so the disk need
        // not idle while sled writes them.
        let with_intent = self.state.with_intent(before, changed);
        let ((), written) = match with_intent.filter(|_| has_catalog && flush.manifest.is_none()) {
            Some(page) => parallel::beside(enter, || write(&page)),
            None => (enter(), write(&self.state.seal(before))),
        };
        self.catalog = catalog;
        written?;

        self.state.settled = self.state.round;
        let erased = flush.revisions.iter().filter(|revision| revision.live.is_empty());
        self.forgotten.extend(erased.map(|revision| revision.offset));
        // It only spares the next start a look at this round.
        let after = Appendix {
            groups: before.groups + flush.groups.len() as u64,
            round: before.round + 1,
            ..before
        };
        let _ = self.write_page(AFTER_ROUND, &self.state.seal(after));
        Ok(())
    }

    fn write_round(
        &self,
        superblock: &[u8],
        flush: &FlushBatch,
        starts: &[Vec<u8>],
    ) -> io::Result<()> {
        if let Some(manifest) = &flush.manifest {
            let bytes = envelope::seal(MANIFEST, 0, manifest);
            MANIFESTS.iter().try_for_each(|name| self.medium.replace_file(name, &bytes))?;
            self.medium.record_in_use(manifest.has_retained().then_some(self.state.volume));
        }
        self.write_page(BEFORE_ROUND, superblock)?;
        self.medium.sync()?;
        if flush.probe {
            self.medium.run_all(&mut [Io::Read(0, (&mut Blocks::new(BLOCK_BYTES)[..]).into())])?;
        }

        self.revise(flush)?;
        let written_from_gpu = gds::write(&*self.medium, &flush.groups);
        transfer::write(&*self.medium, &flush.groups, starts, written_from_gpu)?;
        flush.shrink_to.map_or(Ok(()), |len| self.medium.resize(len))?;
        self.medium.sync()
    }

    /// Notes the flush's rows for the catalog. Returns each new group's marks and header.
    fn seal(&mut self, flush: &mut FlushBatch) -> Vec<Vec<u8>> {
        let round = self.state.round;
        let edits = &mut self.edits;
        let mut starts = Vec::with_capacity(flush.groups.len());
        for group in &mut flush.groups {
            let offset = group.block.extents()[0].offset;
            let count = group.records.len();
            let header =
                Header::new(round, group.block.extents(), std::mem::take(&mut group.records));
            let sealed = header.seal(self.state.volume);
            group.offsets = header.payload_offsets(sealed.len());
            group.records = header.records;
            edits.add(offset, &sealed);
            edits.mark(offset, round, &vec![true; count]);
            starts.push(format::group_start(count, &sealed));
            self.state.high_water = self.state.high_water.max(offset + PAGE_BYTES);
        }
        flush
            .revisions
            .iter()
            .for_each(|revision| edits.mark(revision.offset, round, &revision.live));
        starts
    }

    fn revise(&self, flush: &FlushBatch) -> io::Result<()> {
        let zeros = Blocks::new(BLOCK_BYTES);
        for revisions in flush.revisions.chunks(MARKS_PER_BATCH) {
            let (erased, marked): (Vec<_>, Vec<_>) = revisions
                .iter()
                .partition(|revision| revision.is_large && revision.live.is_empty());
            let mut pages = Blocks::new(marked.len() * BLOCK_BYTES);
            let reads = marked
                .iter()
                .zip(pages.chunks_mut(BLOCK_BYTES))
                .map(|(revision, page)| Io::Read(revision.offset, page.into()));
            for result in self.medium.run(&mut reads.collect::<Vec<_>>()) {
                // A group that has been cut off has no marks left to keep.
                result.or_else(|error| {
                    if error.kind() == io::ErrorKind::UnexpectedEof { Ok(()) } else { Err(error) }
                })?;
            }
            let mut writes: Vec<_> = erased
                .iter()
                .map(|revision| Io::Write(revision.offset, zeros[..].into()))
                .collect();
            for (revision, page) in marked.iter().zip(pages.chunks_mut(BLOCK_BYTES)) {
                format::set_marks(page, &revision.live);
                writes.push(Io::Write(revision.offset, (&*page).into()));
            }
            self.medium.run_all(&mut writes)?;
        }
        Ok(())
    }
}
