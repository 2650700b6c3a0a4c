//! A copy of a volume's headers and marks in sled, which spares a start the scan.
//!
//! Nothing rests on sled's durability: a catalog that is behind the superblock, or does not match
//! its digest, is thrown away. It may lack only an unsettled round whose intent is known.

use super::format::{Intent, StoredGroup, Superblock};
use super::private;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use tensortier_platform::checksum;

const CACHE_BYTES: u64 = 4 << 20;
/// sled rewrites a row's neighbours with it, so rows stay small.
const PIECE_BYTES: usize = 2048;
/// sled has 256 lists of cached pages, and trims one only after this many uses of its pages.
const USES_PER_TRIM: usize = 64;
/// With a trim for this many bytes of rows, about 8 MiB of pages wait for theirs.
const BYTES_PER_TRIM: usize = 32 << 10;
/// What a row takes in the cache beside its bytes, with a share of its neighbours.
const ROW_OVERHEAD: usize = 256;
/// sled frees nothing during a batch, and copies a page's list of rows for each row that changes.
const BATCH_ROW_OVERHEAD: u64 = 1024;
const MIN_BATCH_BYTES: u64 = 2 << 20;
/// A catalog with this round counts as out of date, unless its volume has had no round.
pub const INCOMPLETE: u64 = 0;
/// Exists while sled reads its files, which damage can make it abort in.
const OPENING: &str = "opening";

/// The volume, the latest round and the digest of all other rows.
const SUMMARY: &[u8] = b"s";
/// Then a group's offset and a piece's number.
const HEADER: u8 = b'h';
/// Then a group's offset. The row is the round that set the marks, and a byte for each.
const MARKS: u8 = b'm';

pub struct Catalog {
    db: sled::Db,
    volume: u64,
    digest: u64,
    bytes_since_trim: Cell<usize>,
}

#[derive(Default)]
pub struct Contents {
    pub round: u64,
    pub groups: Vec<StoredGroup>,
    /// The offsets of groups that an unsettled round has touched. Only the disk knows their state.
    pub doubtful: BTreeSet<u64>,
    pub erased: Vec<u64>,
}

/// The rows that one round changes. `None` deletes one.
#[derive(Default)]
pub struct Edits {
    rows: BTreeMap<Vec<u8>, Option<Vec<u8>>>,
    /// About what they take of the heap.
    pub bytes: usize,
}

fn key(kind: u8, offset: u64) -> Vec<u8> {
    [&[kind][..], &offset.to_be_bytes()].concat()
}

fn row_digest(key: &[u8], value: &[u8]) -> u64 {
    // A checksum is linear, so without the mixing, changes to two rows could cancel out.
    let sum = u64::from(checksum::of([key, value]));
    (sum << 32 | sum).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

fn number(bytes: &[u8], at: usize) -> io::Result<u64> {
    let digits = bytes.get(at..).and_then(|rest| rest.first_chunk());
    digits
        .map(|digits| u64::from_be_bytes(*digits))
        .ok_or_else(|| io::Error::other("a row is too short"))
}

impl Edits {
    fn insert(&mut self, key: Vec<u8>, value: Vec<u8>) {
        self.bytes += ROW_OVERHEAD + value.len();
        self.rows.insert(key, Some(value));
    }

    pub fn add(&mut self, offset: u64, sealed: &[u8]) {
        for (number, piece) in (0u16..).zip(sealed.chunks(PIECE_BYTES)) {
            self.insert([key(HEADER, offset), number.to_be_bytes().into()].concat(), piece.into());
        }
    }

    /// No marks mean that the group is erased.
    pub fn mark(&mut self, offset: u64, round: u64, live: &[bool]) {
        let row = round.to_be_bytes().into_iter().chain(live.iter().map(|&live| live.into()));
        self.insert(key(MARKS, offset), row.collect());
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

    /// Keeps sled's cache near its capacity after a row has been read or written. Left to itself, sled
    /// keeps up to 16,384 pages that were used once, which at a start is the whole catalog.
    fn trim_cache(&self, key: &[u8], row_bytes: usize) -> io::Result<()> {
        self.bytes_since_trim.update(|bytes| bytes + ROW_OVERHEAD + row_bytes);
        if self.bytes_since_trim.get() >= BYTES_PER_TRIM {
            self.bytes_since_trim.set(0);
            (0..USES_PER_TRIM).try_for_each(|_| self.db.contains_key(key).map(drop))?;
        }
        Ok(())
    }

    /// The offset and the value of each row, which it adds to `digest`.
    fn rows<'a>(
        &'a self,
        rows: sled::Iter,
        digest: &'a Cell<u64>,
    ) -> impl Iterator<Item = io::Result<(u64, sled::IVec)>> {
        rows.map(|row| {
            let (key, value) = row?;
            digest.update(|digest| digest.wrapping_add(row_digest(&key, &value)));
            self.trim_cache(&key, value.len())?;
            Ok((number(&key, 1)?, value))
        })
    }

    /// The sealed header of the group at `offset`. It has not been verified.
    pub fn header(&self, offset: u64) -> io::Result<Vec<u8>> {
        let mut sealed = Vec::new();
        for row in self.rows(self.db.scan_prefix(key(HEADER, offset)), &Cell::new(0)) {
            sealed.extend_from_slice(&row?.1);
        }
        Ok(sealed)
    }

    /// Replaces whatever is in `dir`.
    pub fn create(dir: &Path, volume: u64) -> io::Result<Self> {
        let _ = std::fs::remove_dir_all(dir).or_else(|_| std::fs::remove_file(dir));
        Self::open(dir, volume)
    }

    /// The groups keep their headers as far as those fit `header_room`.
    pub fn load(
        dir: &Path,
        state: &Superblock,
        intent: Option<Intent>,
        header_room: u64,
    ) -> io::Result<(Self, Contents)> {
        std::fs::File::create_new(dir.join(OPENING))?;
        let load = || {
            let mut catalog = Self::open(dir, state.volume)?;
            catalog.read(state, intent, header_room).map(|contents| (catalog, contents))
        };
        let loaded = catch_unwind(AssertUnwindSafe(load))
            .map_err(|_| io::Error::other("sled panicked"))??;
        std::fs::remove_file(dir.join(OPENING))?;
        Ok(loaded)
    }

    fn read(
        &mut self,
        state: &Superblock,
        intent: Option<Intent>,
        mut header_room: u64,
    ) -> io::Result<Contents> {
        let summary = self.db.get(SUMMARY)?.unwrap_or_default();
        let mut contents = Contents { round: number(&summary, 8)?, ..Contents::default() };
        let is_next = |intent: &Intent| {
            intent.round.checked_sub(1) == Some(contents.round) && intent.round > state.settled
        };
        if let Some(intent) = intent.filter(is_next) {
            contents.round = intent.round;
            contents.doubtful = intent.offsets;
        }
        if number(&summary, 0)? != state.volume || contents.round < state.round {
            return Err(io::Error::other("it is out of date"));
        }
        let digest = Cell::new(0);
        let mut pieces = self.rows(self.db.range(..[MARKS]), &digest).peekable();
        for row in self.rows(self.db.range(&[MARKS][..]..SUMMARY), &digest) {
            let (offset, value) = row?;
            let mut sealed = Vec::new();
            while let Some(piece) = pieces.next_if(|it| !matches!(it, Ok((at, _)) if *at > offset))
            {
                let (at, piece) = piece?;
                if at == offset {
                    sealed.extend_from_slice(&piece);
                }
            }
            if number(&value, 0)? > state.settled || contents.doubtful.contains(&offset) {
                contents.doubtful.insert(offset);
            } else if value.len() == 8 {
                contents.erased.push(offset);
            } else {
                let live = value[8..].iter().map(|&mark| mark != 0).collect();
                let (mut group, _) = StoredGroup::new(state.volume, offset, live, sealed)
                    .ok_or_else(|| io::Error::other("a header is damaged"))?;
                group.keep_header_within(&mut header_room);
                contents.groups.push(group);
            }
        }
        for piece in pieces {
            piece?;
        }
        self.digest = digest.get();
        match self.digest == number(&summary, 16)? {
            true => Ok(contents),
            false => Err(io::Error::other("rows are missing or damaged")),
        }
    }

    /// Forgets some groups, then applies the edits. It does so all at once if that takes no more of the
    /// heap than `room`. Otherwise a crash meanwhile leaves the catalog out of date.
    pub fn commit(
        &mut self,
        round: u64,
        forgotten: &[u64],
        Edits { mut rows, .. }: Edits,
        room: u64,
    ) -> io::Result<()> {
        for &offset in forgotten {
            rows.entry(key(MARKS, offset)).or_default();
            for piece in self.db.scan_prefix(key(HEADER, offset)) {
                let (key, value) = piece?;
                self.trim_cache(&key, value.len())?;
                rows.entry(key.to_vec()).or_default();
            }
        }
        let mut rows = rows.into_iter().peekable();
        loop {
            let mut batch = sled::Batch::default();
            let mut changed = Vec::new();
            let mut left = room.max(MIN_BATCH_BYTES);
            while let Some((key, value)) = rows.next_if(|_| left > 0) {
                let old = self.db.get(&key)?;
                let [old, new] = [old.as_deref(), value.as_deref()];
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
            let summary = [self.volume, if is_last { round } else { INCOMPLETE }, self.digest];
            batch.insert(SUMMARY, summary.map(u64::to_be_bytes).concat());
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
    fn a_catalog_may_lack_only_an_unsettled_flush_whose_intent_is_known() {
        let dir = tempfile::tempdir().unwrap();
        Catalog::create(dir.path(), 7).unwrap().commit(4, &[], Edits::default(), 0).unwrap();
        for (round, settled, known, usable) in
            [(5, 4, true, true), (5, 4, false, false), (5, 5, true, false), (6, 4, true, false)]
        {
            let state = Superblock { volume: 7, round, settled, ..Default::default() };
            let page = state.with_intent(Default::default(), [8192].into_iter()).unwrap();
            let intent = Intent::after_superblock(&page).filter(|_| known);
            let _ = std::fs::remove_file(dir.path().join("opening"));
            // sled's threads may hold its lock for a moment after it is dropped.
            std::fs::File::open(dir.path().join("db")).unwrap().lock().unwrap();
            let doubtful =
                Catalog::load(dir.path(), &state, intent, 0).ok().map(|(_, it)| it.doubtful);
            assert_eq!(doubtful, usable.then(|| [8192].into()));
        }
    }
}
