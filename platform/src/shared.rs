//! A client's access to the arena of a node on its host.

use crate::arena::Mapping;
use crate::claims::{Access, ClaimError, ClaimGuard, Claims, RangeList};
use crate::cuda::{self, Device, OpenedTier};
use crate::{Segment, SegmentMut};
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use tensortier_common::gpu::find_pool;
use tensortier_common::wire::Extent;

/// A node's arena, mapped by a client.
///
/// Within this process, every access needs a claim on its extents, so threads cannot race whatever
/// extents they ask for. Between processes, safety rests on the protocol: the node names only extents
/// that nobody else writes (for a put, that nobody else touches) until the client has answered, and
/// every client keeps to the extents that it was given. Whoever has the arena's descriptor is trusted
/// in that way, as with any file that is mapped.
#[derive(Debug)]
pub struct SharedMapping {
    writable: Mapping,
    /// Views use this second mapping, so that a stray write faults and cannot change a stored value.
    read_only: Mapping,
    /// The claims of this process, by the offsets that the node uses.
    claims: Arc<Claims>,
}

impl SharedMapping {
    pub fn new(fd: BorrowedFd<'_>) -> io::Result<Arc<Self>> {
        let writable = Mapping::new(fd, true)?;
        let read_only = Mapping::new(fd, false)?;
        Ok(Arc::new(Self { writable, read_only, claims: Claims::new() }))
    }

    pub fn size(&self) -> usize {
        self.writable.size()
    }

    /// Fills in page tables, so that first accesses do not fault. Before Linux 5.14 it does nothing.
    pub fn populate(&self, range: Range<usize>) -> io::Result<()> {
        self.writable.populate(range)
    }

    /// Pins more of the arena for CUDA, and returns whether some is left.
    pub fn pin_more(&self, device: Device) -> Result<bool, cuda::Error> {
        self.writable.pin_more(device)
    }

    /// Claims extents of the arena, and of the node's GPU tier if that has been imported. In a forked
    /// child, every extent of the arena is out of bounds.
    pub fn claim<'a>(
        &'a self,
        extents: &[Extent],
        tier: Option<&'a OpenedTier>,
        access: Access,
    ) -> Result<SharedPages<'a>, ClaimError> {
        let mut segments = Vec::with_capacity(extents.len());
        for &Extent { offset, len } in extents {
            let location = match find_pool(offset) {
                Some((pool, offset)) => tier
                    .and_then(|tier| Some((tier.locate(pool, offset, len)?, Some(tier.device())))),
                None => self.writable.locate(offset, len).map(|address| (address, None)),
            };
            let (address, device) = location.ok_or(ClaimError::OutOfBounds)?;
            // SAFETY: the range stays mapped for `'a`, and is used only with the guard below.
            segments.push(unsafe { Segment::from_raw(address, len as usize, device) });
        }
        let list = RangeList::new(extents.iter().map(|it| it.offset..it.offset + it.len), access)?;
        let guard = self.claims.add(list).map_err(|_| ClaimError::Busy)?;
        Ok(SharedPages { segments, guard })
    }

    /// Claims an extent of the arena for reading in place. An empty one is out of bounds.
    pub fn view(self: &Arc<Self>, extent: Extent) -> Result<SharedView, ClaimError> {
        if extent.len == 0 || self.read_only.locate(extent.offset, extent.len).is_none() {
            return Err(ClaimError::OutOfBounds);
        }
        self.claims.add_view(extent.offset..extent.offset + extent.len)?;
        Ok(SharedView { mapping: self.clone(), extent })
    }
}

/// Claimed extents. Drop this before telling the node that they have been copied.
#[derive(Debug)]
pub struct SharedPages<'a> {
    segments: Vec<Segment<'a>>,
    guard: ClaimGuard,
}

impl SharedPages<'_> {
    pub fn segments(&self) -> &[Segment<'_>] {
        &self.segments
    }

    /// Panics if the claim is only for reading.
    pub fn segments_mut(&mut self) -> Vec<SegmentMut<'_>> {
        assert!(self.guard.access() == Access::Write, "the claim is only for reading");
        // SAFETY: the guard excludes all other access, and its extents are disjoint.
        self.segments.iter().map(|&segment| unsafe { SegmentMut::exclusive(segment) }).collect()
    }
}

/// A value that is read in place. Drop this before returning the view to the node.
#[derive(Debug)]
pub struct SharedView {
    mapping: Arc<SharedMapping>,
    extent: Extent,
}

impl SharedView {
    /// The value's bytes, or `None` in a forked child, which lacks the mapping.
    pub fn bytes(&self) -> Option<&[u8]> {
        let Extent { offset, len } = self.extent;
        let address = self.mapping.read_only.locate(offset, len)?;
        let start = std::ptr::with_exposed_provenance(address as usize);
        // SAFETY: the range is mapped while `self` lives, and the claim keeps writers away.
        Some(unsafe { std::slice::from_raw_parts(start, len as usize) })
    }
}

impl Drop for SharedView {
    fn drop(&mut self) {
        self.mapping.claims.remove_view(self.extent.offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Arena, huge_page_bytes};

    #[test]
    #[cfg_attr(miri, ignore = "Miri cannot map a file")]
    fn mappings_share_bytes_and_check_bounds_and_claims() {
        let size = 2 * huge_page_bytes() as u64 + 4096;
        let arena = Arena::new(size as usize).unwrap();
        let writer = SharedMapping::new(arena.fd()).unwrap();
        let reader = SharedMapping::new(arena.fd()).unwrap();
        let end = Extent { offset: size - 3, len: 3 };
        let mut pages = writer.claim(&[end], None, Access::Write).unwrap();
        crate::copy::copy(b"end"[..].into(), pages.segments_mut().remove(0).host().unwrap());
        assert_eq!(writer.view(end).err(), Some(ClaimError::Busy));
        drop(pages);

        let view = reader.view(end).unwrap();
        assert_eq!(view.bytes().unwrap(), b"end");
        assert_eq!(reader.claim(&[end], None, Access::Write).err(), Some(ClaimError::Busy));
        let twice = writer.claim(&[end, end], None, Access::Write);
        assert_eq!(twice.err(), Some(ClaimError::Overlapping));
        for outside in [Extent { len: 4, ..end }, Extent { offset: u64::MAX, len: 2 }] {
            let claim = reader.claim(&[outside], None, Access::Read);
            assert_eq!(claim.err(), Some(ClaimError::OutOfBounds));
            assert_eq!(reader.view(outside).err(), Some(ClaimError::OutOfBounds));
        }
        assert!(rustix::fs::ftruncate(arena.fd(), 0).is_err());
    }
}
