//! Brings a reader's tensors from the version that they hold to a later one, by deltas.

use super::delta::for_each_change;
use super::index::{Entry, Index};
use super::manifest::Manifest;
use super::plan::{Read, groups};
use crate::client::Client;
use crate::error::Error;
use crate::ops::RangeChecksums;
use std::collections::BTreeMap;
use tensortier_common::range::ByteRange;
use tensortier_common::split::Internal;
use tensortier_platform::cuda::copy_all;
use tensortier_platform::{Piece, Segment, SegmentMut, SpanMut, checksum, parallel};

/// The bytes of tensors that are patched between two rounds of requests.
const STEP_BYTES: u64 = 64 << 20;

/// For each rank, the manifests whose deltas lead from the reader's version to the wanted one, oldest first.
/// A rank has `None` if no deltas do.
pub type Chains = Vec<Option<Vec<Manifest>>>;

/// The versions between the two are not held, since a delta that goes missing only costs a full read.
pub async fn chains(
    client: &Client,
    index: &Index,
    (wanted, shards): (&Entry, &[Manifest]),
    have: u64,
) -> Result<Chains, Error> {
    let version = wanted.info.version;
    let mut between = BTreeMap::new();
    for entry in
        index.entries.iter().filter(|it| have < it.info.version && it.info.version < version)
    {
        between.insert(entry.info.version, Manifest::read_all(client, &entry.leases).await?);
    }
    let chain = |(rank, newest): (usize, &Manifest)| {
        let mut chain = Vec::new();
        let mut reached = version;
        while reached != have {
            let step = if reached == version {
                newest
            } else {
                between.get(&reached)?.as_ref()?.get(rank)?
            };
            reached = step.base.filter(|&base| base < reached)?;
            chain.insert(0, step.clone());
        }
        Some(chain)
    };
    Ok(shards.iter().enumerate().map(chain).collect())
}

/// Patches what it can, and returns the reads whose bytes still differ from the version's.
pub async fn patch<'a>(
    client: &Client,
    shards: &[Manifest],
    chains: &Chains,
    reads: Vec<Read<'a>>,
) -> Result<Vec<Read<'a>>, Error> {
    let mut wanted_bytes = BTreeMap::<_, u64>::new();
    for read in &reads {
        *wanted_bytes.entry((read.rank, read.fragment)).or_default() += read.range.bytes();
    }
    // A delta is of a whole fragment, so for a small part of one it may be the dearer way.
    let is_cheaper = |read: &Read<'_>| {
        let sizes = chains[read.rank]
            .as_ref()?
            .iter()
            .map(|it| it.fragments.get(read.fragment)?.delta_bytes);
        Some(sizes.sum::<Option<u64>>()? <= wanted_bytes[&(read.rank, read.fragment)] / 2)
    };
    let (mut patched, mut stale): (Vec<_>, Vec<_>) =
        reads.into_iter().partition(|read| is_cheaper(read) == Some(true));
    let mut is_right = Vec::with_capacity(patched.len());
    for group in groups(&mut patched, STEP_BYTES) {
        is_right.extend(patch_group(client, shards, chains, group).await?);
    }
    stale.extend(patched.into_iter().zip(is_right).filter(|(_, it)| !it).map(|(read, _)| read));
    Ok(stale)
}

/// Says for each read whether its memory now has the checksum of the version's bytes.
async fn patch_group(
    client: &Client,
    shards: &[Manifest],
    chains: &Chains,
    reads: &mut [Read<'_>],
) -> Result<Vec<bool>, Error> {
    let delta_keys = |read: &Read<'_>| -> Vec<_> {
        let steps = chains[read.rank].iter().flatten();
        let changing = steps.filter(|step| step.fragments[read.fragment].delta_bytes != Some(0));
        changing.map(|step| step.key(Internal::Delta, read.fragment)).collect()
    };
    let mut wanted: Vec<_> = reads.iter().flat_map(delta_keys).collect();
    wanted.sort_unstable();
    wanted.dedup();
    let keys: Vec<_> = reads.iter().map(|read| read.key(shards)).collect();
    let keys: Vec<_> = keys.iter().map(Vec::as_slice).collect();
    let ranges: Vec<_> = reads.iter().map(|read| read.range).collect();
    let ask = RangeChecksums { keys: &keys, ranges: &ranges };
    let (found, expected) = tokio::try_join!(client.batch_get(&wanted), client.run(&ask))?;
    let found = found.into_results().into_iter().map(|it| it.ok().flatten());
    let found: BTreeMap<_, _> = wanted.iter().zip(found).collect();
    let mut tasks: Vec<_> = reads.iter_mut().map(|read| (read, None)).collect();
    parallel::for_each(&mut tasks, usize::MAX, |(read, sum)| {
        let keys = delta_keys(read);
        let deltas = keys.iter().map(|key| Some(&found[key].as_ref()?.bytes[..]));
        *sum = deltas.collect::<Option<Vec<_>>>().and_then(|deltas| apply(read, &deltas));
    });
    let is_right =
        |(task, expected): (&(_, Option<u32>), _)| task.1.is_some_and(|sum| expected == Ok(sum));
    Ok(tasks.iter().zip(expected.results).map(is_right).collect())
}

/// Returns the checksum of the read's memory afterwards. Memory on a GPU is patched on the host.
fn apply(read: &mut Read<'_>, deltas: &[&[u8]]) -> Option<u32> {
    let on_host: Option<Vec<_>> = read.segments.iter_mut().map(|it| it.reborrow().host()).collect();
    if let Some(mut spans) = on_host {
        return apply_on_host(&mut spans, read.range, deltas);
    }
    let mut staged = vec![0; read.range.bytes() as usize];
    let from: Vec<_> = read.segments.iter().map(SegmentMut::as_segment).collect();
    copy_all(&from, [SegmentMut::from(&mut staged[..])]).ok()?;
    let sum = apply_on_host(&mut [staged.as_mut_slice().into()], read.range, deltas)?;
    copy_all(&[Segment::from(&staged[..])], read.segments.iter_mut().map(SegmentMut::reborrow))
        .ok()?;
    Some(sum)
}

fn apply_on_host(spans: &mut [SpanMut<'_>], range: ByteRange, deltas: &[&[u8]]) -> Option<u32> {
    for delta in deltas {
        // Changes come in rising order, so the span that one falls into only moves forward.
        let (mut span, mut span_start) = (0, 0);
        for_each_change(delta, |position, byte| {
            let in_span =
                range.offset_of(position).and_then(|it| (it as usize).checked_sub(span_start));
            let Some(mut offset) = in_span else { return };
            while offset >= spans[span].len() {
                offset -= spans[span].len();
                span_start += spans[span].len();
                span += 1;
            }
            spans[span].set(offset, byte);
        })?;
    }
    Some(checksum::of(spans.iter().map(SpanMut::as_span)))
}
