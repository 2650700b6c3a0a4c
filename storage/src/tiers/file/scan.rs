//! Reads groups from the data file at a start: single ones that the catalog is in doubt about, or
//! all of them if the catalog is not usable.
//!
//! A group begins at a page boundary. Its header's checksum covers the volume's id and the group's
//! offset, so bytes inside a value do not pass for a header.
//!
//! The payloads of a group are verified here only if its flush is not known to be synced. All
//! others are verified when they are read for a client. Nothing here writes to the disk.

use super::format::{self, Header, RESERVED_BYTES, StoredGroup, Superblock};
use super::medium::Medium;
use super::transfer::locate;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use tensortier_platform::checksum;
use tensortier_platform::disk::{BLOCK_BYTES, Blocks, Io};
use tensortier_platform::pages::PAGE_BYTES;

/// A scan reads this much after it has found a group, since the next header is probably near. It
/// doubles the size, up to [`MAX_READ_BYTES`], while it finds none.
const MIN_READ_BYTES: u64 = 16 << 10;
const MAX_READ_BYTES: u64 = 8 << 20;

pub struct Scanner<'a> {
    medium: &'a dyn Medium,
    superblock: Superblock,
    file_bytes: u64,
    damaged_headers: Cell<u64>,
}

impl<'a> Scanner<'a> {
    pub fn new(medium: &'a dyn Medium, superblock: Superblock, file_bytes: u64) -> Self {
        Self { medium, superblock, file_bytes, damaged_headers: Cell::new(0) }
    }

    /// How many headers [`Scanner::visit_groups`] has found damaged, or torn by a crash.
    pub fn damaged_headers(&self) -> u64 {
        self.damaged_headers.get()
    }

    /// Reads `len` bytes, rounded up to whole pages. What lies past the end of the file reads as
    /// zeros.
    fn read(&self, offset: u64, len: u64) -> io::Result<Blocks> {
        let mut bytes = Blocks::new(len as usize);
        let present = (self.file_bytes / PAGE_BYTES * PAGE_BYTES)
            .saturating_sub(offset)
            .min(bytes.len() as u64);
        self.medium.run_all(&mut [Io::Read(offset, (&mut bytes[..present as usize]).into())])?;
        Ok(bytes)
    }

    /// Reads the group that begins at `offset`. Returns `None` if no intact header is there.
    pub fn group_at(&self, offset: u64) -> io::Result<Option<StoredGroup>> {
        Ok(self.parse_group(offset, &self.read(offset, PAGE_BYTES)?)?.map(|(group, _)| group))
    }

    /// Parses the group that begins at `offset`, if one does. `bytes` holds at least one page of
    /// the file from there on, and more is read if the header is longer.
    fn parse_group(&self, offset: u64, bytes: &[u8]) -> io::Result<Option<(StoredGroup, Header)>> {
        let Some(len) = format::group_start_len(&bytes[..BLOCK_BYTES]) else { return Ok(None) };
        let parse =
            |bytes: &[u8]| StoredGroup::parse(self.superblock.volume, offset, &bytes[..len]);
        let mut found =
            if len <= bytes.len() { parse(bytes) } else { parse(&self.read(offset, len as u64)?) };
        if let Some((group, header)) =
            found.as_mut().filter(|(_, header)| header.flush > self.superblock.synced_flush)
        {
            self.mark_torn_records_dead(group, header)?;
        }
        Ok(found)
    }

    /// Clears, in memory, the mark of each record whose payload does not match its checksum. A
    /// crash during a flush can leave a header on disk without all of its payloads.
    fn mark_torn_records_dead(&self, group: &mut StoredGroup, header: &Header) -> io::Result<()> {
        let extents = header.extents();
        let offsets = header.payload_offsets(group.sealed.len());
        // A group of small values is read whole, and a large value a piece at a time.
        let small_group = (!format::is_large(header.records[0].len))
            .then(|| self.read(group.offset, extents[0].len))
            .transpose()?;
        for ((record, offset), live) in header.records.iter().zip(offsets).zip(&mut group.live) {
            let mut sum = 0;
            match &small_group {
                Some(bytes) => {
                    sum = checksum::of(bytes.get(offset as usize..(offset + record.len) as usize))
                }
                None => {
                    for piece in locate(&extents, offset, record.len, MAX_READ_BYTES) {
                        sum = checksum::append(
                            sum,
                            self.read(piece.offset, piece.len)?[..piece.len as usize].into(),
                        );
                    }
                }
            }
            group.torn |= *live && sum != record.checksum;
            *live &= sum == record.checksum;
        }
        Ok(())
    }

    /// Calls `visit` for every group with an intact header, in the order of their offsets. It tests
    /// the start of each page, except those that it knows to be inside a group.
    pub fn visit_groups(&self, mut visit: impl FnMut(StoredGroup)) -> io::Result<()> {
        let end = self.superblock.scan_end.min(self.file_bytes);
        // The length by offset of each extent of the groups found so far that the scan has yet to
        // skip. A large value may consist of several extents, with other groups between them.
        let mut extents_ahead = BTreeMap::<u64, u64>::new();
        let mut offset = RESERVED_BYTES;
        let mut read_bytes = MIN_READ_BYTES;
        while offset < end {
            let start = offset;
            let bytes = self.read(offset, read_bytes.min(end - offset))?;
            read_bytes = (2 * read_bytes).min(MAX_READ_BYTES);
            while let Some(rest) =
                bytes.get((offset - start) as usize..).filter(|rest| !rest.is_empty())
            {
                if let Some((group, header)) = self.parse_group(offset, rest)? {
                    extents_ahead
                        .extend(header.extents().iter().map(|extent| (extent.offset, extent.len)));
                    visit(group);
                    read_bytes = MIN_READ_BYTES;
                } else if format::names_offset(rest, offset) {
                    tracing::warn!(path = ?self.medium, offset, "a header is damaged, or was torn by a crash");
                    self.damaged_headers.update(|count| count + 1);
                }
                offset += extents_ahead.remove(&offset).unwrap_or(0).max(PAGE_BYTES);
            }
        }
        Ok(())
    }
}
