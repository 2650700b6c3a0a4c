//! Finds groups on the disk itself.

use super::format::{self, Header, RESERVED_BYTES, StoredGroup, Superblock};
use super::medium::Medium;
use super::transfer::locate;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use tensortier_platform::checksum;
use tensortier_platform::disk::{BLOCK_BYTES, Blocks, Io};
use tensortier_platform::pages::PAGE_BYTES;

/// A scan reads little after a group, since another likely follows, and more while it finds none.
const MIN_WINDOW_BYTES: u64 = 16 << 10;
const MAX_WINDOW_BYTES: u64 = 8 << 20;

pub struct Scanner<'a> {
    pub medium: &'a dyn Medium,
    pub state: Superblock,
    pub file_bytes: u64,
    /// Headers that a scan has found broken.
    pub damaged: Cell<u64>,
}

impl Scanner<'_> {
    /// What lies past the end of the file reads as zeros.
    fn read(&self, offset: u64, len: u64) -> io::Result<Blocks> {
        let mut bytes = Blocks::new(len as usize);
        let present = (self.file_bytes / PAGE_BYTES * PAGE_BYTES)
            .saturating_sub(offset)
            .min(bytes.len() as u64);
        self.medium.run_all(&mut [Io::Read(offset, (&mut bytes[..present as usize]).into())])?;
        Ok(bytes)
    }

    pub fn group_at(&self, offset: u64) -> io::Result<Option<StoredGroup>> {
        Ok(self.group_in(offset, &self.read(offset, PAGE_BYTES)?)?.map(|(group, _)| group))
    }

    /// `bytes` are at least a page from `offset` on.
    fn group_in(&self, offset: u64, bytes: &[u8]) -> io::Result<Option<(StoredGroup, Header)>> {
        let Some(len) = format::group_start_len(&bytes[..BLOCK_BYTES]) else { return Ok(None) };
        let parse = |bytes: &[u8]| StoredGroup::parse(self.state.volume, offset, &bytes[..len]);
        let mut found =
            if len <= bytes.len() { parse(bytes) } else { parse(&self.read(offset, len as u64)?) };
        if let Some((group, header)) =
            found.as_mut().filter(|(_, header)| header.round > self.state.settled)
        {
            self.drop_torn(group, header)?;
        }
        Ok(found)
    }

    /// A header may have reached the disk without its payloads.
    fn drop_torn(&self, group: &mut StoredGroup, header: &Header) -> io::Result<()> {
        let extents = header.extents();
        let offsets = header.payload_offsets(group.sealed.len());
        let small = (!format::is_large(header.records[0].len))
            .then(|| self.read(group.offset, extents[0].len))
            .transpose()?;
        for ((record, offset), live) in header.records.iter().zip(offsets).zip(&mut group.live) {
            let mut sum = 0;
            match &small {
                Some(bytes) => {
                    sum = checksum::of(bytes.get(offset as usize..(offset + record.len) as usize))
                }
                None => {
                    for piece in locate(&extents, offset, record.len, MAX_WINDOW_BYTES) {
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

    pub fn visit_groups(&self, mut visit: impl FnMut(StoredGroup)) -> io::Result<()> {
        let end = self.state.high_water.min(self.file_bytes);
        let mut known = BTreeMap::<u64, u64>::new();
        let mut offset = RESERVED_BYTES;
        let mut window = MIN_WINDOW_BYTES;
        while offset < end {
            let start = offset;
            let bytes = self.read(offset, window.min(end - offset))?;
            window = (2 * window).min(MAX_WINDOW_BYTES);
            while let Some(rest) =
                bytes.get((offset - start) as usize..).filter(|rest| !rest.is_empty())
            {
                if let Some((group, header)) = self.group_in(offset, rest)? {
                    known.extend(header.extents().iter().map(|extent| (extent.offset, extent.len)));
                    visit(group);
                    window = MIN_WINDOW_BYTES;
                } else if format::claims_offset(rest, offset) {
                    tracing::warn!(path = ?self.medium, offset, "a header is damaged, or was torn by a crash");
                    self.damaged.update(|count| count + 1);
                }
                offset += known.remove(&offset).unwrap_or(0).max(PAGE_BYTES);
            }
        }
        Ok(())
    }
}
