//! Moves payloads (the bytes of values) between DRAM and a volume's data file.
//!
//! The file is read and written in whole pages, so the two sizes of values take different ways:
//!
//! - A *large* value (see [`is_large`]) is a group by itself, and its payload begins at the group's
//!   second page. It moves directly between the file and its own pages in DRAM.
//! - *Small* values lie back to back in their group, with no alignment. They move through a
//!   temporary buffer on the heap.
//!
//! A reader thread calls [`read`], and the volume's writer calls [`write`]. Both block until the
//! disk has answered, and neither calls the store.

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

/// A large value is split into requests of at most this size, which are submitted together.
const PIECE_BYTES: u64 = 1 << 20;
/// A write assembles groups on the heap until they take this much, and then submits them.
const ASSEMBLY_BYTES: usize = 16 << 20;
/// Small values that are at most this far apart share a request, since reading the gap between them
/// is cheaper than a second request.
const GAP_BYTES: u64 = 16 << 10;

/// Translates `len` bytes of a group, beginning `skip` bytes into it, to ranges of the file.
/// `extents` are the ranges that the whole group consists of. No result is longer than `max_len`.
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

/// Splits the memory of a large value into pieces that are contiguous in the file too, and returns
/// each with its offset there. `group` has the extents of the value's group, whose first page is
/// skipped because it holds the header.
pub fn with_file_offsets<P: Piece>(
    pages: impl Iterator<Item = P>,
    group: &[Extent],
) -> Vec<(u64, P)> {
    let pages: Vec<_> = pages.collect();
    let bytes = pages.iter().map(|page| page.len() as u64).sum();
    let mut remaining = CursorMut::new(pages);
    let mut pieces = Vec::new();
    for Extent { mut offset, len } in locate(group, PAGE_BYTES, bytes, PIECE_BYTES) {
        for span in remaining.pieces(len as usize) {
            let end = offset + span.len() as u64;
            pieces.push((offset, span));
            offset = end;
        }
    }
    pieces
}

/// Writes new groups, and does not sync them. `starts` has the encoded marks and header of each. If
/// `written_from_gpu` is set, the payloads that have a copy on the GPU are in the file already.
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
                let pieces = with_file_offsets(pages, group.block.extents());
                batch.extend(pieces.into_iter().map(|(offset, span)| Io::Write(offset, span)));
            }
        }
        medium.run_all(&mut batch)?;
    }
    Ok(())
}

/// Builds a whole group of small values on the heap. Of a large value it builds only the first
/// page.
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

/// The bytes of the file that hold a small value. A group of small values has only one extent.
fn small_value_range(read: &Read) -> Range<u64> {
    let start = read.extents()[0].offset + read.offset;
    start..start + read.load.to.size()
}

/// How the bytes of one value get from the file to its pages.
enum Source {
    /// A large value is read straight into its pages, by the requests at these indices of the
    /// batch.
    Direct(Range<usize>),
    /// A small value is copied out of the temporary buffer with this index.
    Buffer(usize),
}

/// Extends the last of `ranges` over a small value, if the value begins within it or shortly after
/// it. Otherwise it adds a range from the start of the value's first page. Returns the index of the
/// range that covers the value.
fn cover(ranges: &mut Vec<Range<u64>>, Range { start, end }: Range<u64>) -> usize {
    match ranges.last_mut() {
        Some(last) if (last.start..=last.end + GAP_BYTES).contains(&start) => {
            last.end = last.end.max(end)
        }
        _ => ranges.push(start / PAGE_BYTES * PAGE_BYTES..end),
    }
    ranges.len() - 1
}

/// Reads each value into its pages in DRAM (`load.to`), and verifies it:
///
/// 1. Build one batch of requests for all values. Consecutive small values that are near each other
///    in the file share a buffer and a request.
/// 2. Run the batch, and then call `after_disk`, so that the caller can let another thread use the
///    disk while this one copies and verifies.
/// 3. Copy each small value from its buffer to its pages.
/// 4. Compare each value's checksum with the one that the store expects.
///
/// The results are in the order of `reads`. A failed request fails only the values that depend on
/// it, with [`LoadError::Io`]. A wrong checksum gives [`LoadError::Damaged`]. Nothing is retried
/// here.
pub fn read(
    medium: &dyn Medium,
    reads: &mut [Read],
    after_disk: impl FnOnce(),
) -> Vec<Result<(), LoadError>> {
    // Step 1. The batch gets the requests of the large values, and then one for each buffer.
    let mut batch = Vec::new();
    let mut buffer_ranges = Vec::new();
    let mut sources = Vec::with_capacity(reads.len());
    for read in reads.iter_mut() {
        if is_large(read.load.to.size()) {
            let first = batch.len();
            let pages = read.load.to.pages_mut().map(|it| it.host().expect("it is in DRAM"));
            let pieces = with_file_offsets(pages, &read.location.extents);
            batch.extend(pieces.into_iter().map(|(offset, span)| Io::Read(offset, span)));
            sources.push(Source::Direct(first..batch.len()));
        } else {
            sources.push(Source::Buffer(cover(&mut buffer_ranges, small_value_range(read))));
        }
    }
    let new_buffer = |range: &Range<u64>| Blocks::new((range.end - range.start) as usize);
    let mut buffers: Vec<_> = buffer_ranges.iter().map(new_buffer).collect();
    let direct_requests = batch.len();
    for (range, buffer) in buffer_ranges.iter().zip(&mut buffers) {
        batch.push(Io::Read(range.start, (&mut buffer[..]).into()));
    }

    // Step 2.
    let io_results = medium.run(&mut batch);
    after_disk();

    // Steps 3 and 4. A failure comes with its I/O error, if it has one, for the log.
    let finish = |(read, source): (&mut Read, Source)| {
        let requests = match &source {
            Source::Direct(requests) => &io_results[requests.clone()],
            Source::Buffer(buffer) => std::slice::from_ref(&io_results[direct_requests + buffer]),
        };
        if let Some(error) = requests.iter().find_map(|result| result.as_ref().err()) {
            return Err((LoadError::Io, Some(error)));
        }
        if let Source::Buffer(buffer) = source {
            let skip = small_value_range(read).start - buffer_ranges[buffer].start;
            let mut rest = &buffers[buffer][skip as usize..];
            for span in read.load.to.spans_mut() {
                copy::copy(rest.split_off(..span.len()).expect("it was read").into(), span);
            }
        }
        let spans: Vec<Span> = read.load.to.spans().collect();
        match checksum::of_large(&spans) == read.load.checksum {
            true => Ok(()),
            false => Err((LoadError::Damaged, None)),
        }
    };
    let outcomes: Vec<_> = reads.iter_mut().zip(sources).map(finish).collect();
    if let Some(&(_, cause)) = outcomes.iter().find_map(|outcome| outcome.as_ref().err()) {
        let count = outcomes.iter().filter(|outcome| outcome.is_err()).count();
        log_failure(medium, count, cause);
    }
    outcomes.into_iter().map(|outcome| outcome.map_err(|(error, _)| error)).collect()
}

/// Logs that `count` values could not be read, with the cause of the first. `None` stands for a
/// wrong checksum. It logs at most once a second, since a failing disk fails every read. The node's
/// counters still count every failure.
fn log_failure(medium: &dyn Medium, count: usize, cause: Option<&io::Error>) {
    static LOGGED: Mutex<Option<Instant>> = Mutex::new(None);
    let mut logged = LOGGED.lock();
    if logged.is_none_or(|logged| logged.elapsed() >= Duration::from_secs(1)) {
        *logged = Some(Instant::now());
        let why = cause.map_or("it does not match its checksum".into(), io::Error::to_string);
        tracing::error!(path = ?medium, count, "cannot read a value: {why}");
    }
}
