//! Format 1 of a path's files. `docs/internals/formats.md` describes it. Fields may never be
//! reordered.

use crate::core::{CrashFlags, Record, StoredNamespace};
use crate::tiers::envelope::{self, Magic};
use bincode::{Decode, Encode};
use std::collections::BTreeSet;
use tensortier_common::NamespaceKind;
use tensortier_common::wire::Extent;
use tensortier_platform::pages::Extents;
use tensortier_platform::pages::PAGE_BYTES;

pub const SUPERBLOCK: &Magic = b"TTVOLUME";
pub const MANIFEST: &Magic = b"TTNAMESP";
pub const NOTE: &Magic = b"TTMEMBER";
pub const INTENT: &Magic = b"TTINTENT";
pub const GROUP: &Magic = b"TTRECORD";

/// Three superblocks: from formatting, from before a round, and from after one.
pub const RESERVED_BYTES: u64 = 3 * PAGE_BYTES;
/// From here on, a value is a group by itself and moves straight between DRAM and the disk.
const LARGE_BYTES: u64 = 128 << 10;
pub const GROUP_BYTES: u64 = 512 << 10;
/// With these two, a large value's header and any group's marks fit the first page.
pub const MAX_EXTENTS: usize = 256;
pub const MAX_RECORDS: usize = 2048;
/// Upper bounds: on the header of a contiguous group, and on a record beside its key and layout.
pub const GROUP_OVERHEAD: u64 = 64;
const RECORD_OVERHEAD: u64 = 48;
const COUNT_BYTES: usize = 2;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub struct Superblock {
    /// Shared by the paths of one node.
    pub store: u128,
    pub volume: u64,
    /// The latest round that has begun.
    pub round: u64,
    /// All that rounds up to this one wrote is on disk, or has been erased.
    pub settled: u64,
    /// No group has ever begun at or past this offset.
    pub high_water: u64,
}

/// What follows a superblock in its envelope. The first release ignores it, and leaves none.
#[derive(Debug, Clone, Copy, Default, Encode, Decode)]
pub struct Appendix {
    pub flags: CrashFlags,
    /// The file has at least this many groups from before `round`. A header can vanish without a trace,
    /// and only this shows it.
    pub groups: u64,
    pub round: u64,
}

impl Superblock {
    pub fn seal(&self, appendix: Appendix) -> Vec<u8> {
        envelope::seal(SUPERBLOCK, 0, &(self, appendix))
    }

    /// Its page, followed by the offsets of the groups that its round changes. `None` if they are
    /// too many.
    pub fn with_intent(
        &self,
        appendix: Appendix,
        offsets: impl Iterator<Item = u64>,
    ) -> Option<Vec<u8>> {
        let pages: Vec<u64> = offsets.map(|offset| offset / PAGE_BYTES).collect();
        let intent = envelope::seal(INTENT, 0, &(self.round, pages));
        Some([self.seal(appendix), intent].concat()).filter(|page| page.len() as u64 <= PAGE_BYTES)
    }
}

/// A round, and where it changes groups.
pub struct Intent {
    pub round: u64,
    pub offsets: BTreeSet<u64>,
}

impl Intent {
    pub fn after_superblock(page: &[u8]) -> Option<Self> {
        let rest = page.get(envelope::sealed_len(SUPERBLOCK, page)?..)?;
        let (round, pages): (u64, Vec<u64>) = envelope::unseal(INTENT, 0, rest).ok()?;
        let offsets = pages.iter().map(|page| page.checked_mul(PAGE_BYTES));
        Some(Self { round, offsets: offsets.collect::<Option<_>>()? })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Manifest {
    pub store: u128,
    pub sequence: u64,
    pub namespaces: Vec<StoredNamespace>,
    pub members: Vec<Member>,
}

impl Manifest {
    pub fn retained(&self) -> impl Iterator<Item = &StoredNamespace> {
        self.namespaces.iter().filter(|namespace| namespace.kind == NamespaceKind::Retained)
    }

    pub fn has_retained(&self) -> bool {
        self.retained().next().is_some()
    }

    /// The volumes that may hold retained values which still count.
    pub fn needed_volumes(&self) -> impl Iterator<Item = u64> {
        let is_needed =
            |member: &&Member| self.retained().any(|it| !member.stale.contains(&it.uid));
        self.members.iter().filter(is_needed).map(|member| member.volume)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Member {
    pub volume: u64,
    /// Namespaces that went on without this volume. Its records of them are dead.
    pub stale: BTreeSet<u64>,
}

pub fn is_large(len: u64) -> bool {
    len >= LARGE_BYTES
}

/// The most that a value takes on disk. `label_len` counts its key and its layout.
pub fn record_bytes(label_len: usize, len: u64) -> u64 {
    match is_large(len) {
        true => PAGE_BYTES + len.next_multiple_of(PAGE_BYTES),
        false => RECORD_OVERHEAD + label_len as u64 + len,
    }
}

/// What a value takes in a group of its own.
pub fn bytes_alone(label_len: usize, len: u64) -> u64 {
    let bytes = record_bytes(label_len, len);
    if is_large(len) { bytes } else { (bytes + GROUP_OVERHEAD).next_multiple_of(PAGE_BYTES) }
}

pub fn label_len(record: &Record) -> usize {
    record.key.len() + record.layout.as_bytes().len()
}

pub fn bytes_of(record: &Record) -> u64 {
    record_bytes(label_len(record), record.len)
}

/// The most that a record takes of its group's header.
pub fn header_bytes_of(record: &Record) -> u64 {
    record_bytes(label_len(record), 0)
}

#[derive(Debug, Encode, Decode)]
pub struct Header {
    pub round: u64,
    /// The group's runs of pages, each a start and a count.
    runs: Vec<(u32, u32)>,
    pub records: Vec<Record>,
}

impl Header {
    pub fn new(round: u64, extents: &[Extent], records: Vec<Record>) -> Self {
        let run = |extent: &Extent| {
            ((extent.offset / PAGE_BYTES) as u32, (extent.len / PAGE_BYTES) as u32)
        };
        Self { round, runs: extents.iter().map(run).collect(), records }
    }

    pub fn extents(&self) -> Extents {
        let bytes = |pages: u32| u64::from(pages) * PAGE_BYTES;
        self.runs
            .iter()
            .map(|&(start, count)| Extent { offset: bytes(start), len: bytes(count) })
            .collect()
    }

    fn first_payload_offset(&self, sealed_len: usize) -> u64 {
        match is_large(self.records[0].len) {
            true => PAGE_BYTES,
            false => (COUNT_BYTES + self.records.len() + sealed_len) as u64,
        }
    }

    /// Where each record's payload is in the group.
    pub fn payload_offsets(&self, sealed_len: usize) -> Vec<u64> {
        let mut next = self.first_payload_offset(sealed_len);
        let starts = self.records.iter().map(|record| {
            next += record.len;
            next - record.len
        });
        starts.collect()
    }

    /// Whether a node could have written it, so that sums and reads that follow it stay in bounds.
    fn is_sound(&self, sealed_len: usize) -> bool {
        let extents = self.extents();
        let shaped = match self.records.iter().any(|record| is_large(record.len)) {
            true => self.records.len() == 1,
            false => extents.len() == 1 && extents[0].len <= 2 * GROUP_BYTES,
        };
        let start = self.first_payload_offset(sealed_len);
        let end = self.records.iter().try_fold(start, |end, record| end.checked_add(record.len));
        shaped
            && end.is_some_and(|end| end <= extents.iter().map(|extent| extent.len).sum())
            && extents.iter().all(|extent| extent.len > 0)
            && self.records.iter().all(|record| record.version < u64::MAX)
    }

    pub fn seal(&self, volume: u64) -> Vec<u8> {
        envelope::seal(GROUP, seed(volume, self.extents()[0].offset), self)
    }
}

/// A header counts only on its own volume and at its own offset, so no payload can pose as one.
pub fn seed(volume: u64, offset: u64) -> u32 {
    tensortier_platform::checksum::of([&volume.to_le_bytes()[..], &offset.to_le_bytes()])
}

/// A group begins with its number of records, a mark for each, and its sealed header.
pub fn group_start(records: usize, sealed: &[u8]) -> Vec<u8> {
    [&(records as u16).to_le_bytes()[..], &vec![0xff; records], sealed].concat()
}

/// Without marks, erases the group. Nothing else in its first page changes, so a torn write of that
/// leaves each record either whole or dead.
pub fn set_marks(page: &mut [u8], live: &[bool]) {
    if live.is_empty() {
        let marks = split_marks(page).map_or(0, |(marks, _)| marks.len().min(MAX_RECORDS));
        page[..COUNT_BYTES + marks + GROUP.len()].fill(0);
    }
    for (mark, &live) in page[COUNT_BYTES..].iter_mut().zip(live) {
        *mark = if live { 0xff } else { 0 };
    }
}

fn split_marks(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (count, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u16::from_le_bytes(*count).into())
}

/// How many bytes the marks and the header take, if a group seems to begin with this page.
pub fn group_start_len(page: &[u8]) -> Option<usize> {
    let (marks, rest) = split_marks(page)?;
    let len = COUNT_BYTES + marks.len() + envelope::sealed_len(GROUP, rest)?;
    Some(len).filter(|&len| len as u64 <= GROUP_BYTES)
}

/// Whether a header that may be damaged says that it belongs at `offset`, as no payload would.
pub fn claims_offset(bytes: &[u8], offset: u64) -> bool {
    let body =
        group_start_len(bytes).and_then(|_| split_marks(bytes)?.1.get(envelope::FRAME_BYTES..));
    // The round, the number of runs, and the first one's start.
    let start = body.and_then(|body| {
        bincode::decode_from_slice::<(u64, u64, u32), _>(body, bincode::config::standard()).ok()
    });
    start.is_some_and(|((_, _, page), _)| u64::from(page) * PAGE_BYTES == offset)
}

/// A group that has been found. Its header stays encoded, which takes half the memory.
#[derive(Debug, Clone)]
pub struct StoredGroup {
    pub offset: u64,
    pub live: Vec<bool>,
    /// Empty once [`StoredGroup::keep_header_within`] has dropped it.
    pub sealed: Vec<u8>,
    pub round: u64,
    pub first_version: u64,
    /// Some payloads were never written whole, and their marks on disk do not say so yet.
    pub torn: bool,
    seed: u32,
}

impl StoredGroup {
    /// `None` unless the header is intact, and belongs at this place.
    pub fn new(
        volume: u64,
        offset: u64,
        live: Vec<bool>,
        sealed: Vec<u8>,
    ) -> Option<(Self, Header)> {
        let seed = seed(volume, offset);
        let header: Header = envelope::unseal(GROUP, seed, &sealed).ok()?;
        let first_version = header.records.first()?.version;
        let fitting = header.records.len() == live.len()
            && header.extents().first()?.offset == offset
            && header.is_sound(sealed.len());
        let round = header.round;
        fitting.then_some((
            Self { offset, live, sealed, round, first_version, torn: false, seed },
            header,
        ))
    }

    /// Reads the first [`group_start_len`] bytes of a group. A flipped bit changes no mark.
    pub fn parse(volume: u64, offset: u64, bytes: &[u8]) -> Option<(Self, Header)> {
        let (marks, sealed) = split_marks(bytes)?;
        Self::new(
            volume,
            offset,
            marks.iter().map(|mark| mark.count_ones() > 4).collect(),
            sealed.to_vec(),
        )
    }

    /// Takes the header's size from `room`, or drops the header, which then has to be read again.
    pub fn keep_header_within(&mut self, room: &mut u64) {
        match room.checked_sub(self.sealed.len() as u64) {
            Some(left) => *room = left,
            None => self.sealed = Vec::new(),
        }
        self.sealed.shrink_to_fit();
    }

    /// Takes back a header that was dropped. Returns false if `sealed` is not that one.
    pub fn restore_header(&mut self, volume: u64, sealed: Vec<u8>) -> bool {
        let found = Self::new(volume, self.offset, self.live.clone(), sealed);
        let same = found.filter(|(group, _)| group.round == self.round);
        same.map(|(group, _)| self.sealed = group.sealed).is_some()
    }

    pub fn header(&self) -> Header {
        envelope::unseal(GROUP, self.seed, &self.sealed).expect("checked when it was found")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_common::{Framework, Layout};

    #[test]
    fn a_header_that_no_node_would_write_is_refused_despite_its_checksum() {
        let opens = |pages: &[u32], lens: &[u64], version| {
            let record = |&len| Record {
                namespace: 1,
                key: b"key".to_vec(),
                version,
                len,
                layout: Layout::default(),
                checksum: 0,
                expiry: None,
                durable: false,
            };
            let header = Header {
                round: 1,
                runs: pages.iter().map(|&count| (3, count)).collect(),
                records: lens.iter().map(record).collect(),
            };
            StoredGroup::new(0, RESERVED_BYTES, vec![true; lens.len()], header.seal(0)).is_some()
        };
        assert!(opens(&[1], &[100, 200], 1) && opens(&[1, 32], &[LARGE_BYTES], 1));
        assert!(!opens(&[1], &[100], u64::MAX), "no later version is left");
        assert!(!opens(&[1], &[PAGE_BYTES], 1) && !opens(&[32], &[LARGE_BYTES], 1), "too short");
        assert!(!opens(&[33], &[u64::MAX], 1) && !opens(&[33], &[1, u64::MAX], 1), "overflow");
        assert!(!opens(&[33, 0], &[LARGE_BYTES], 1), "an empty run");
        assert!(!opens(&[64], &[1, LARGE_BYTES], 1), "a large value among others");
        assert!(!opens(&[1, 1], &[1], 1) && !opens(&[u32::MAX], &[1], 1), "not one short run");
    }

    #[test]
    fn the_largest_headers_stay_within_their_bounds() {
        let layout = Layout::tensor(Framework::Torch, &"x".repeat(253), &[]).unwrap();
        let most = u64::MAX;
        let record = Record {
            namespace: most,
            key: vec![0; 1024],
            version: most,
            len: most,
            layout,
            checksum: u32::MAX,
            expiry: Some(most),
            durable: true,
        };
        let run = Extent {
            offset: u64::from(u32::MAX) * PAGE_BYTES,
            len: u64::from(u32::MAX) * PAGE_BYTES,
        };
        let len = |runs, count| {
            group_start(
                count,
                &Header::new(most, &vec![run; runs], vec![record.clone(); count]).seal(0),
            )
            .len() as u64
        };
        assert!(len(MAX_EXTENTS, 1) <= PAGE_BYTES);
        for count in [1, MAX_RECORDS] {
            assert!(len(1, count) <= GROUP_OVERHEAD + count as u64 * record_bytes(1024 + 255, 0));
        }
    }
}
