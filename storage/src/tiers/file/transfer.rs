//! Moves payloads between DRAM and a data file.

use super::format::is_large;
use super::medium::Medium;
use super::plan::{NewGroup, Read};
use crate::core::disk_protocol::LoadError;
use parking_lot::Mutex;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};
use tensortier_common::wire::Extent;
use tensortier_platform::disk::{Blocks, Io};
use tensortier_platform::pages::PAGE_BYTES;
use tensortier_platform::{CursorMut, Piece, Span, checksum, copy};

/// A large value moves in pieces of this size, all at once.
const PIECE_BYTES: u64 = 1 << 20;
/// Groups of small values are assembled on the heap, this much at a time.
const ASSEMBLY_BYTES: usize = 16 << 20;
/// Reading across a gap of this size is cheaper than a second request.
const GAP_BYTES: u64 = 16 << 10;

/// The parts of the file that hold `len` bytes of a group from `skip` on, each of up to `max_len`.
pub fn locate(extents: &[Extent], mut skip: u64, mut len: u64, max_len: u64) -> Vec<Extent> {
    let mut pieces = Vec::new();
    for extent in extents {
        let mut at = skip.min(extent.len);
        skip -= at;
        while at < extent.len && len > 0 {
            let step = (extent.len - at).min(len).min(max_len);
            pieces.push(Extent { offset: extent.offset + at, len: step });
            at += step;
            len -= step;
        }
    }
    pieces
}

/// A large value's pages, whole, each piece with its offset in the file.
pub fn pair<P: Piece>(pages: impl Iterator<Item = P>, group: &[Extent]) -> Vec<(u64, P)> {
    let pages: Vec<_> = pages.collect();
    let bytes = pages.iter().map(|page| page.len() as u64).sum();
    let mut unpaired = CursorMut::new(pages);
    let mut pairs = Vec::new();
    for Extent { mut offset, len } in locate(group, PAGE_BYTES, bytes, PIECE_BYTES) {
        for span in unpaired.pieces(len as usize) {
            let end = offset + span.len() as u64;
            pairs.push((offset, span));
            offset = end;
        }
    }
    pairs
}

/// Writes new groups. `starts` has each one's marks and header. With `written_from_gpu`, the payloads that
/// have a copy on the GPU are on disk already.
pub fn write(
    medium: &dyn Medium,
    groups: &[NewGroup],
    starts: &[Vec<u8>],
    written_from_gpu: bool,
) -> io::Result<()> {
    let mut groups = groups.iter().zip(starts).peekable();
    while groups.peek().is_some() {
        let mut assembled = Vec::new();
        let mut bytes = 0;
        while let Some((group, start)) = groups.next_if(|_| bytes < ASSEMBLY_BYTES) {
            let blocks = assemble(group, start);
            bytes += blocks.len();
            assembled.push((group, blocks));
        }
        let mut batch = Vec::new();
        for (group, blocks) in &assembled {
            batch.push(Io::Write(group.block.extents()[0].offset, blocks[..].into()));
            if is_large(group.records[0].len) && !(written_from_gpu && group.on_gpu.is_some()) {
                let pages = group.sources[0].pages().map(|it| it.host().expect("it is in DRAM"));
                let pairs = pair(pages, group.block.extents());
                batch.extend(pairs.into_iter().map(|(offset, span)| Io::Write(offset, span)));
            }
        }
        medium.run_all(&mut batch)?;
    }
    Ok(())
}

/// A whole group of small values, or the first page of a large one.
fn assemble(group: &NewGroup, start: &[u8]) -> Blocks {
    if is_large(group.records[0].len) {
        return Blocks::holding(start, 0);
    }
    let mut blocks = Blocks::holding(start, group.block.size() as usize);
    let mut at = start.len();
    for span in group.sources.iter().flat_map(|value| value.spans()) {
        copy::copy(span, (&mut blocks[at..at + span.len()]).into());
        at += span.len();
    }
    blocks
}

/// Where a small value is in the file.
fn position(read: &Read) -> Range<u64> {
    let start = read.extents()[0].offset + read.offset;
    start..start + read.load.to.size()
}

/// Fills each value's pages, and verifies them.
pub fn read(
    medium: &dyn Medium,
    reads: &mut [Read],
    after_disk: impl FnOnce(),
) -> Vec<Result<(), LoadError>> {
    let mut batch = Vec::new();
    let mut stretches = Vec::<Range<u64>>::new();
    // For each read, its part of the batch if it is large, or else its stretch.
    let mut parts = Vec::with_capacity(reads.len());
    for read in reads.iter_mut() {
        let first = batch.len();
        if is_large(read.load.to.size()) {
            let pages = read.load.to.pages_mut().map(|it| it.host().expect("it is in DRAM"));
            let pairs = pair(pages, &read.location.extents);
            batch.extend(pairs.into_iter().map(|(offset, span)| Io::Read(offset, span)));
            parts.push(Ok(first..batch.len()));
            continue;
        }
        let Range { start, end } = position(read);
        match stretches.last_mut() {
            Some(last) if (last.start..=last.end + GAP_BYTES).contains(&start) => {
                last.end = last.end.max(end)
            }
            _ => stretches.push(start / PAGE_BYTES * PAGE_BYTES..end),
        }
        parts.push(Err(stretches.len() - 1));
    }
    let mut buffers: Vec<_> = stretches
        .iter()
        .map(|stretch| Blocks::new((stretch.end - stretch.start) as usize))
        .collect();
    let of_large = batch.len();
    batch.extend(
        stretches
            .iter()
            .zip(&mut buffers)
            .map(|(stretch, buffer)| Io::Read(stretch.start, (&mut buffer[..]).into())),
    );
    let results = medium.run(&mut batch);
    after_disk();

    let finish = |(read, part): (&mut Read, Result<Range<usize>, usize>)| {
        let own = part.clone().unwrap_or_else(|stretch| of_large + stretch..of_large + stretch + 1);
        if let Some(error) = results[own].iter().find_map(|result| result.as_ref().err()) {
            return Err((LoadError::Io, error.to_string()));
        }
        if let Err(stretch) = part {
            let mut rest =
                &buffers[stretch][(position(read).start - stretches[stretch].start) as usize..];
            for span in read.load.to.spans_mut() {
                copy::copy(rest.split_off(..span.len()).expect("it was read").into(), span);
            }
        }
        let spans: Vec<Span> = read.load.to.spans().collect();
        match checksum::of_large(&spans) == read.load.checksum {
            true => Ok(()),
            false => Err((LoadError::Damaged, "it does not match its checksum".into())),
        }
    };
    let outcomes: Vec<_> = reads.iter_mut().zip(parts).map(finish).collect();
    if let Some((_, why)) = outcomes.iter().find_map(|outcome| outcome.as_ref().err()) {
        let count = outcomes.iter().filter(|outcome| outcome.is_err()).count();
        log_failure(medium, count, why);
    }
    outcomes.into_iter().map(|outcome| outcome.map_err(|(error, _)| error)).collect()
}

/// At most once a second, since a failing disk fails every read. The counters have them all.
fn log_failure(medium: &dyn Medium, count: usize, why: &str) {
    static LOGGED: Mutex<Option<Instant>> = Mutex::new(None);
    let mut logged = LOGGED.lock();
    if logged.is_none_or(|logged| logged.elapsed() >= Duration::from_secs(1)) {
        *logged = Some(Instant::now());
        tracing::error!(path = ?medium, count, "cannot read a value: {why}");
    }
}
