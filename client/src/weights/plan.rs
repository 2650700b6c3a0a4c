//! Works out which bytes of which fragments a reader's tensors take.

use super::manifest::{Catalogued, Manifest, Piece};
use super::tensor::{Target, overlap};
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::client::Client;
use crate::error::Error;
use futures_util::FutureExt;
use std::collections::BTreeMap;
use std::ops::Range;
use tensortier_common::Status;
use tensortier_common::range::{ByteRange, MAX_RANGE_RUNS, MAX_REQUEST_RUNS};
use tensortier_common::split::Internal;
use tensortier_platform::{CursorMut, Piece as _, SegmentMut};

/// One range of one fragment, and the memory that it goes to.
pub struct Read<'a> {
    pub rank: usize,
    pub fragment: usize,
    pub range: ByteRange,
    pub segments: Vec<SegmentMut<'a>>,
}

impl<'a> Read<'a> {
    pub fn key(&self, shards: &[Manifest]) -> Vec<u8> {
        shards[self.rank].key(Internal::Fragment, self.fragment)
    }

    /// The segments are moved into the buffers and back, since RDMA could not write straight to borrowed ones.
    pub async fn get(
        client: &Client,
        shards: &[Manifest],
        reads: &mut [Self],
    ) -> Result<Batch<Status>, Error> {
        let keys: Vec<_> = reads.iter().map(|read| read.key(shards)).collect();
        let lend =
            |read: &mut Self| Buffer::from_segments(read.segments.drain(..)).with_range(read.range);
        let mut buffers: Vec<_> = reads.iter_mut().map(lend).collect();
        let result = client.batch_get_into(&keys, &mut buffers).boxed().await;
        reads.iter_mut().zip(buffers).for_each(|(read, it)| read.segments.extend(it.segments));
        result
    }

    /// Adds a run to the range, if it continues that.
    fn extend(&mut self, offset: u64, len: u64) -> bool {
        let range = &mut self.range;
        let first_end = range.offset + range.len;
        if range.count == 1 && offset == first_end {
            *range = ByteRange::contiguous(range.offset, range.len + len);
            return true;
        }
        if range.count == 1 && offset > first_end && len == range.len {
            range.stride = offset - range.offset;
        }
        let is_next = len == range.len
            && range.count < MAX_RANGE_RUNS
            && offset == range.offset + u64::from(range.count) * range.stride;
        range.count += u32::from(is_next);
        is_next
    }
}

/// Cuts reads into groups of up to `max_bytes`, whose runs fit one request.
pub fn groups<'r, 'a>(reads: &'r mut [Read<'a>], max_bytes: u64) -> Vec<&'r mut [Read<'a>]> {
    let mut rest = reads;
    let mut groups = Vec::new();
    while !rest.is_empty() {
        let (mut bytes, mut runs) = (0, 0);
        let fits = |read: &&Read<'_>| {
            (bytes, runs) = (bytes + read.range.bytes(), runs + u64::from(read.range.count));
            bytes <= max_bytes && runs <= MAX_REQUEST_RUNS
        };
        let count = rest.iter().take_while(fits).count().max(1);
        groups.push(rest.split_off_mut(..count).expect("it counts some of the rest"));
    }
    groups
}

/// Consecutive bytes that a piece has for a target: their positions in the shard and in the target.
struct Run {
    from: u64,
    to: u64,
    len: u64,
}

/// The runs of what a piece has in common with a region, in the order of both.
fn runs_between(piece: &Piece, region: &[Range<u64>]) -> Vec<Run> {
    let Some(common) = overlap(&piece.region, region) else { return Vec::new() };
    let len_of = |range: &Range<u64>| range.end - range.start;
    let mut runs = vec![Run { from: piece.at, to: 0, len: piece.element_bytes }];
    let (mut from_stride, mut to_stride) = (piece.element_bytes, piece.element_bytes);
    for ((common, source), target) in common.iter().zip(&piece.region).zip(region).rev() {
        let moved = |run: &Run, index: u64| Run {
            from: run.from + (index - source.start) * from_stride,
            to: run.to + (index - target.start) * to_stride,
            len: run.len,
        };
        runs = match &runs[..] {
            [only] if only.len == from_stride && only.len == to_stride => {
                vec![Run { len: only.len * len_of(common), ..moved(only, common.start) }]
            }
            inner => (common.clone())
                .flat_map(|index| inner.iter().map(move |run| moved(run, index)))
                .collect(),
        };
        from_stride *= len_of(source);
        to_stride *= len_of(target);
    }
    runs
}

/// Returns the tensor that a target is filled from, if the version has any of its names, and agrees on those.
fn check<'c>(
    target: &Target<'_>,
    tensors: &'c BTreeMap<String, Catalogued>,
    version: u64,
) -> Result<&'c Catalogued, Error> {
    let element_bytes = target.element_bytes()?;
    let compare = |tensor: &'c Catalogued| {
        let name = &tensor.info.name;
        let (stored, Target { dtype, shape, .. }) = (&tensor.info, target);
        let why = if (&stored.dtype, &stored.shape) != (dtype, shape) {
            format!("is {} {:?}, and not {dtype} {shape:?}", stored.dtype, stored.shape)
        } else if ![0, tensor.element_bytes].contains(&element_bytes) {
            format!("has elements of {} bytes, and not of {element_bytes}", tensor.element_bytes)
        } else {
            return Ok(tensor);
        };
        Err(Error::Invalid(format!("tensor {name:?} of version {version} {why}").into()))
    };
    let stored = target.names.iter().filter_map(|name| tensors.get(name));
    let found: Vec<_> = stored.map(compare).collect::<Result<_, _>>()?;
    let missing = || format!("version {version} has no tensor {:?}", target.names[0]);
    found.last().copied().ok_or_else(|| Error::Invalid(missing().into()))
}

/// Checks every target, and returns the reads that fill them, in the order of the shards' bytes.
pub fn plan<'a>(
    targets: Vec<Target<'a>>,
    (version, shards, tensors): (u64, &[Manifest], &BTreeMap<String, Catalogued>),
) -> Result<Vec<Read<'a>>, Error> {
    // For each piece that a target needs: its rank, and its segments with their positions in the shard.
    let mut parts: Vec<(usize, Vec<(u64, SegmentMut<'a>)>)> = Vec::new();
    for target in targets {
        let mut runs = Vec::new();
        for &(rank, index) in &check(&target, tensors, version)?.pieces {
            let of_piece = runs_between(&shards[rank].pieces[index], &target.region);
            if !of_piece.is_empty() {
                runs.extend(of_piece.into_iter().map(|run| (parts.len(), run)));
                parts.push((rank, Vec::new()));
            }
        }
        runs.sort_by_key(|(_, run)| run.to);
        let mut unassigned = CursorMut::new(target.bytes.segments);
        for (part, Run { mut from, len, .. }) in runs {
            for segment in unassigned.pieces(len as usize) {
                let next = from + segment.len() as u64;
                parts[part].1.push((std::mem::replace(&mut from, next), segment));
            }
        }
    }
    parts.sort_by_key(|(rank, segments)| (*rank, segments[0].0));
    let mut reads = Vec::<Read<'a>>::new();
    for (rank, segments) in parts {
        let bits = shards[rank].fragment_bits;
        for (mut position, mut rest) in segments {
            while !rest.is_empty() {
                let (fragment, offset) = ((position >> bits) as usize, position % (1 << bits));
                let len = ((1 << bits) - offset).min(rest.len() as u64);
                let last = reads.last_mut().filter(|it| (it.rank, it.fragment) == (rank, fragment));
                if !last.is_some_and(|last| last.extend(offset, len)) {
                    let range = ByteRange::contiguous(offset, len);
                    reads.push(Read { rank, fragment, range, segments: Vec::new() });
                }
                let read = reads.last_mut().expect("it has been extended or pushed");
                read.segments.push(rest.take_front(len as usize));
                position += len;
            }
        }
    }
    Ok(reads)
}
