//! The catalog: a copy of a volume's group headers and marks in a sled database, in the directory
//! `tensortier.index`. It spares a start the scan of the data file.
//!
//! The data file is the authority, and nothing depends on sled's durability. [`Catalog::load`]
//! fails, and the start scans, unless all of this holds:
//!
//! - The catalog belongs to this volume.
//! - It has every flush that has begun. The one exception is that it may lack the latest flush, if
//!   that is not known to be synced and its intent (the offsets of the groups that it changes) is
//!   in the superblock's page.
//! - Its rows add up to the *digest* that was stored with them, and its headers are intact.
//! - No earlier start has failed or died while loading it.
//!
//! Even then, it says nothing certain about a group that was changed by a flush which is not known
//! to be synced. Such a group is *in doubt*, and the caller reads it from the data file.
//!
//! There are three kinds of rows: [`HEADER`], [`MARKS`] and [`STATUS`]. Their numbers are
//! big-endian, so sled sorts the rows of one kind by offset.

use super::format::{Intent, StoredGroup, Superblock};
use crate::tiers::private;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use tensortier_platform::checksum;

const CACHE_BYTES: u64 = 4 << 20;
/// A header is split into rows of this size, since sled rewrites a row's neighbours with it.
const PIECE_BYTES: usize = 2048;
/// sled's cache has 256 shards, and evicts from one only after this many accesses to its pages.
const ACCESSES_PER_TRIM: usize = 64;
/// The cache is trimmed after this many bytes of rows. That keeps about 8 MiB of untrimmed pages.
const BYTES_PER_TRIM: usize = 32 << 10;
/// What a row takes in sled's cache beside its own bytes, including a share of its neighbours.
const ROW_OVERHEAD: usize = 256;
/// What a changed row takes of the heap during a batch, beside its own bytes. sled frees nothing
/// during a batch, and copies a page's list of rows for each row that changes.
const BATCH_ROW_OVERHEAD: u64 = 1024;
const MIN_BATCH_BYTES: u64 = 2 << 20;
/// The flush number of a catalog that has only part of a commit or of a scan. It makes the catalog
/// out of date for any volume that has had a flush.
pub const INCOMPLETE: u64 = 0;
/// This file exists while the catalog is being loaded. Damaged files can make sled abort the
/// process, and the next start then finds this file and does not try again.
const OPENING: &str = "opening";

/// The key of the row that holds the volume's id, the latest flush that was committed, and the
/// digest of all other rows.
const STATUS: &[u8] = b"s";
/// The first byte of the key of a piece of a header. The group's offset and the piece's number
/// follow it.
const HEADER: u8 = b'h';
/// The first byte of the key of a group's marks. The group's offset follows it. The value is the
/// number of the flush that set the marks, and then a byte for each mark. An erased group has none.
const MARKS: u8 = b'm';

thread_local! {
    static IS_LOADING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is loading a catalog, or is one of sled's own. Damaged files can make those
/// panic, and [`Catalog::load`] then fails.
pub fn is_catalog_thread() -> bool {
    IS_LOADING.get() || std::thread::current().name().is_some_and(|name| name.starts_with("sled-"))
}

pub struct Catalog {
    db: sled::Db,
    volume: u64,
    /// The wrapping sum of [`row_digest`] over all rows but [`STATUS`].
    digest: u64,
    bytes_since_trim: Cell<usize>,
}

/// What [`Catalog::load`] has found.
#[derive(Default)]
pub struct Contents {
    /// The latest flush that the catalog or the intent knows of.
    pub flush: u64,
    /// The groups that are not in doubt.
    pub groups: Vec<StoredGroup>,
    /// The offsets at which a flush that is not known to be synced has written, changed or erased a
    /// group. Only the data file can tell what is there.
    pub in_doubt: BTreeSet<u64>,
    /// The offsets of groups that a synced flush has erased, and whose rows have yet to be deleted.
    pub erased: Vec<u64>,
}

/// The rows that one commit changes.
#[derive(Default)]
pub struct Edits {
    /// The new values by key. `None` deletes a row.
    rows: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    /// About what the rows take of the heap.
    pub heap_bytes: usize,
}

fn row_key(kind: u8, offset: u64) -> Vec<u8> {
    [&[kind][..], &offset.to_be_bytes()].concat()
}

fn row_digest(key: &[u8], value: &[u8]) -> u64 {
    // A checksum is linear, so without the mixing, changes to two rows could cancel out.
    let sum = u64::from(checksum::of([key, value]));
    (sum << 32 | sum).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

fn read_u64(bytes: &[u8], at: usize) -> io::Result<u64> {
    let field = bytes.get(at..).and_then(|rest| rest.first_chunk());
    field
        .map(|field| u64::from_be_bytes(*field))
        .ok_or_else(|| io::Error::other("a row is too short"))
}

impl Edits {
    fn insert(&mut self, key: Vec<u8>, value: Vec<u8>) {
        self.heap_bytes += ROW_OVERHEAD + value.len();
        self.rows.insert(key, Some(value));
    }

    pub fn set_header(&mut self, offset: u64, sealed: &[u8]) {
        for (number, piece) in (0u16..).zip(sealed.chunks(PIECE_BYTES)) {
            self.insert(
                [row_key(HEADER, offset), number.to_be_bytes().into()].concat(),
                piece.into(),
            );
        }
    }

    /// Records the marks that `flush` gives a group. An empty `live` means that it erases the
    /// group.
    pub fn set_marks(&mut self, offset: u64, flush: u64, live: &[bool]) {
        let row = flush.to_be_bytes().into_iter().chain(live.iter().map(|&live| live.into()));
        self.insert(row_key(MARKS, offset), row.collect());
    }
}

impl Catalog {
    fn open(dir: &Path, volume: u64) -> io::Result<Self> {
        let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None);
        private::create_private_dir(dir)?;
        let db = config.open();
        // sled creates its files with the umask's mode, and all of them here, since rows are small.
        private::restrict(dir);
        Ok(Self { db: db?, volume, digest: 0, bytes_since_trim: Cell::new(0) })
    }

    /// Keeps sled's cache near its capacity, by repeating accesses until sled evicts. Call it after
    /// reading or writing a row. Otherwise sled keeps up to 16,384 pages that were accessed once,
    /// which at a start is the whole catalog.
    fn trim_cache(&self, key: &[u8], row_bytes: usize) -> io::Result<()> {
        self.bytes_since_trim.update(|bytes| bytes + ROW_OVERHEAD + row_bytes);
        if self.bytes_since_trim.get() >= BYTES_PER_TRIM {
            self.bytes_since_trim.set(0);
            (0..ACCESSES_PER_TRIM).try_for_each(|_| self.db.contains_key(key).map(drop))?;
        }
        Ok(())
    }

    /// Yields the group's offset and the value of each row, and adds the row to `digest`.
    fn rows<'a>(
        &'a self,
        rows: sled::Iter,
        digest: &'a Cell<u64>,
    ) -> impl Iterator<Item = io::Result<(u64, sled::IVec)>> {
        rows.map(|row| {
            let (key, value) = row?;
            digest.update(|digest| digest.wrapping_add(row_digest(&key, &value)));
            self.trim_cache(&key, value.len())?;
            Ok((read_u64(&key, 1)?, value))
        })
    }

    /// The sealed header of the group at `offset`. It has not been verified.
    pub fn header(&self, offset: u64) -> io::Result<Vec<u8>> {
        let mut sealed = Vec::new();
        for row in self.rows(self.db.scan_prefix(row_key(HEADER, offset)), &Cell::new(0)) {
            sealed.extend_from_slice(&row?.1);
        }
        Ok(sealed)
    }

    /// Creates an empty catalog in place of whatever is at `dir`.
    pub fn create(dir: &Path, volume: u64) -> io::Result<Self> {
        let _ = std::fs::remove_dir_all(dir).or_else(|_| std::fs::remove_file(dir));
        Self::open(dir, volume)
    }

    /// Opens and reads the catalog, or says why it is not usable. The groups keep their headers in
    /// memory up to `header_budget` bytes in all.
    pub fn load(
        dir: &Path,
        superblock: &Superblock,
        intent: Option<Intent>,
        header_budget: u64,
    ) -> io::Result<(Self, Contents)> {
        std::fs::File::create_new(dir.join(OPENING))?;
        let load = || {
            let mut catalog = Self::open(dir, superblock.volume)?;
            catalog.read(superblock, intent, header_budget).map(|contents| (catalog, contents))
        };
        IS_LOADING.set(true);
        let loaded = catch_unwind(AssertUnwindSafe(load));
        IS_LOADING.set(false);
        let loaded = loaded.map_err(|_| io::Error::other("sled panicked"))??;
        std::fs::remove_file(dir.join(OPENING))?;
        Ok(loaded)
    }

    fn read(
        &mut self,
        superblock: &Superblock,
        intent: Option<Intent>,
        mut header_budget: u64,
    ) -> io::Result<Contents> {
        let status = self.db.get(STATUS)?.unwrap_or_default();
        let mut contents = Contents { flush: read_u64(&status, 8)?, ..Contents::default() };
        // The intent makes up for one missing flush: all that it may have changed is in doubt.
        let is_next = |intent: &Intent| {
            intent.flush.checked_sub(1) == Some(contents.flush)
                && intent.flush > superblock.synced_flush
        };
        if let Some(intent) = intent.filter(is_next) {
            contents.flush = intent.flush;
            contents.in_doubt = intent.offsets;
        }
        if read_u64(&status, 0)? != superblock.volume || contents.flush < superblock.begun_flush {
            return Err(io::Error::other("it is out of date"));
        }
        let digest = Cell::new(0);
        // Headers and marks are both sorted by offset, so one pass over each pairs them up.
        let mut pieces = self.rows(self.db.range(..[MARKS]), &digest).peekable();
        for row in self.rows(self.db.range(&[MARKS][..]..STATUS), &digest) {
            let (offset, value) = row?;
            let mut sealed = Vec::new();
            while let Some(piece) = pieces.next_if(|it| !matches!(it, Ok((at, _)) if *at > offset))
            {
                let (at, piece) = piece?;
                if at == offset {
                    sealed.extend_from_slice(&piece);
                }
            }
            // The value is a flush number of 8 bytes, followed by the marks.
            if read_u64(&value, 0)? > superblock.synced_flush || contents.in_doubt.contains(&offset)
            {
                contents.in_doubt.insert(offset);
            } else if value.len() == 8 {
                contents.erased.push(offset);
            } else {
                let live = value[8..].iter().map(|&mark| mark != 0).collect();
                let (mut group, _) = StoredGroup::new(superblock.volume, offset, live, sealed)
                    .ok_or_else(|| io::Error::other("a header is damaged"))?;
                group.keep_header_within(&mut header_budget);
                contents.groups.push(group);
            }
        }
        // The remaining rows count towards the digest too.
        for piece in pieces {
            piece?;
        }
        self.digest = digest.get();
        match self.digest == read_u64(&status, 16)? {
            true => Ok(contents),
            false => Err(io::Error::other("rows are missing or damaged")),
        }
    }

    /// Deletes the rows of the groups at the offsets `removed`, applies the edits, records `flush`
    /// as the latest flush, and syncs.
    ///
    /// This is one atomic batch if it fits `heap_bytes` of the heap. Otherwise it is several, and
    /// the catalog is marked [`INCOMPLETE`] until the last.
    pub fn commit(
        &mut self,
        flush: u64,
        removed: &[u64],
        Edits { mut rows, .. }: Edits,
        heap_bytes: u64,
    ) -> io::Result<()> {
        for &offset in removed {
            rows.entry(row_key(MARKS, offset)).or_default();
            for piece in self.db.scan_prefix(row_key(HEADER, offset)) {
                let (key, value) = piece?;
                self.trim_cache(&key, value.len())?;
                rows.entry(key.to_vec()).or_default();
            }
        }
        let mut rows = rows.into_iter().peekable();
        loop {
            let mut batch = sled::Batch::default();
            let mut changed = Vec::new();
            let mut left = heap_bytes.max(MIN_BATCH_BYTES);
            while let Some((key, value)) = rows.next_if(|_| left > 0) {
                let old = self.db.get(&key)?;
                let old = old.as_deref();
                let new = value.as_deref();
                let digest = |row: Option<&[u8]>| row.map_or(0, |row| row_digest(&key, row));
                self.digest = self.digest.wrapping_sub(digest(old)).wrapping_add(digest(new));
                let bytes = old.map_or(0, <[u8]>::len).max(new.map_or(0, <[u8]>::len));
                left = left.saturating_sub(BATCH_ROW_OVERHEAD + bytes as u64);
                changed.push((key.clone(), bytes));
                match value {
                    Some(value) => batch.insert(key, value),
                    None => batch.remove(key),
                }
            }
            let is_last = rows.peek().is_none();
            let status = [self.volume, if is_last { flush } else { INCOMPLETE }, self.digest];
            batch.insert(STATUS, status.map(u64::to_be_bytes).concat());
            self.db.apply_batch(batch)?;
            changed.into_iter().try_for_each(|(key, bytes)| self.trim_cache(&key, bytes))?;
            if is_last {
                return Ok(self.db.flush().map(drop)?);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_catalog_may_lack_only_an_unsynced_flush_whose_intent_is_known() {
        let dir = tempfile::tempdir().unwrap();
        Catalog::create(dir.path(), 7).unwrap().commit(4, &[], Edits::default(), 0).unwrap();
        for (flush, synced_flush, has_intent, usable) in
            [(5, 4, true, true), (5, 4, false, false), (5, 5, true, false), (6, 4, true, false)]
        {
            let superblock =
                Superblock { volume: 7, begun_flush: flush, synced_flush, ..Default::default() };
            let page = superblock.with_intent(Default::default(), [8192].into_iter()).unwrap();
            let intent = Intent::after_superblock(&page).filter(|_| has_intent);
            let _ = std::fs::remove_file(dir.path().join("opening"));
            // sled's threads may hold its lock for a moment after it is dropped.
            std::fs::File::open(dir.path().join("db")).unwrap().lock().unwrap();
            let in_doubt =
                Catalog::load(dir.path(), &superblock, intent, 0).ok().map(|(_, it)| it.in_doubt);
            assert_eq!(in_doubt, usable.then(|| [8192].into()));
        }
    }
}
