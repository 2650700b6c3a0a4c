//! Transfers between registered memory and a local file.

use crate::ranges::{PinnedRanges, Range, claim_local};
use crate::shared::Shared;
use crate::{Direction, Error};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use tensortier_common::wire::Route;
use tensortier_platform::cuda::file::DirectFile;
use tensortier_platform::cuda::{Failures, copy_all};
use tensortier_platform::disk::{BLOCK_BYTES, DeviceIo, Disk, Io};
use tensortier_platform::{Piece, Segment, SegmentMut};
use tensortier_transport::staging::StagingBuffer;
use tokio::runtime::{Handle, RuntimeFlavor};

const PIECE_BYTES: usize = 1 << 20;
/// A transfer can be cancelled after each this many pieces.
const STEP_PIECES: usize = 32;
/// Less than this is not worth registering the file with cuFile.
const MIN_GDS_BYTES: usize = 128 << 10;

/// Runs blocking work on the polling thread, so that nothing touches a dropped transfer's memory.
fn blocking<R>(work: impl FnOnce() -> R) -> R {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Cuts the spans into pieces, each with its offset in the file.
fn pieces<P: Piece>(spans: Vec<P>, ranges: &[Range]) -> Vec<(u64, P)> {
    let mut pieces = Vec::with_capacity(spans.len());
    for (mut rest, range) in spans.into_iter().zip(ranges.iter().filter(|range| range.len > 0)) {
        while !rest.is_empty() {
            let offset = range.address + range.len - rest.len() as u64;
            pieces.push((offset, rest.take_front(rest.len().min(PIECE_BYTES))));
        }
    }
    pieces
}

pub async fn transfer(
    agent: &Shared,
    direction: Direction,
    local: &PinnedRanges,
    path: &Path,
    ranges: &[Range],
) -> Result<(), Error> {
    let writes = direction == Direction::Write;
    let failed = |error: io::Error| Error::File(format!("{path:?}: {error}"));
    let check = |size: u64| {
        let is_past =
            |range: &&Range| range.len > 0 && range.address.saturating_add(range.len) > size;
        ranges.iter().find(is_past).map_or(Ok(()), |range| {
            Err(Error::Invalid(format!(
                "{range} is past the end of {path:?}, which holds up to {size} bytes"
            )))
        })
    };
    check(i64::MAX as u64)?;
    let mut claim = claim_local(local, direction).await?;
    let mut options = OpenOptions::new();
    // Opening a pipe would otherwise wait for its other end.
    options
        .read(!writes)
        .write(writes)
        .create(writes)
        .custom_flags(rustix::fs::OFlags::NONBLOCK.bits() as i32);
    let file = blocking(|| options.open(path)).map_err(failed)?;
    let found = file.metadata().map_err(failed)?;
    if !found.is_file() {
        return Err(Error::File(format!("{path:?} is not a regular file")));
    }
    let mut batch: Vec<_> = if writes {
        let pieces = pieces(claim.segments().to_vec(), ranges);
        pieces.into_iter().map(|(at, from)| DeviceIo::Write(at, from)).collect()
    } else {
        check(found.len())?;
        let pieces = pieces(claim.segments_mut(), ranges);
        pieces.into_iter().map(|(at, to)| DeviceIo::Read(at, to)).collect()
    };
    let gpu = local.staged_device(Route::Inline);
    let is_large = || local.lens().iter().sum::<usize>() >= MIN_GDS_BYTES;
    // cuFile rewrites the whole block around an unaligned edge, and takes no lock on it.
    let is_whole = |range: &Range| (range.address | range.len).is_multiple_of(BLOCK_BYTES as u64);
    let is_safe = || !writes || ranges.iter().all(is_whole);
    let mut direct = gpu
        .filter(|_| is_large() && is_safe())
        .and_then(|_| blocking(|| open_direct(&file, writes)));
    let disk = Disk::buffered(file);
    let mut rest = &mut batch[..];
    while !rest.is_empty() {
        let count = rest.len().min(STEP_PIECES);
        let step = &mut rest[..count];
        direct.take_if(|direct| blocking(|| direct.run_gds(step).iter().any(Result::is_err)));
        let done = if direct.is_some() {
            step.len()
        } else {
            let mut ring = None;
            let quota = (&agent.own_quota, agent.options.timeout);
            let buffer = agent.fabric.staging_buffer_for(gpu, quota, &mut ring).await;
            let buffer = buffer.map_err(|error| Error::Refused(error.to_string()))?;
            blocking(|| run_staged(&disk, step, buffer, failed))?
        };
        rest = &mut rest[done..];
        tokio::task::yield_now().await;
    }
    Ok(())
}

/// The same file for cuFile, if it has GPUDirect Storage.
fn open_direct(file: &File, writes: bool) -> Option<Disk> {
    // Direct I/O is a flag of the open file.
    let again = OpenOptions::new()
        .read(true)
        .write(writes)
        .open(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let mut disk = Disk::new(again.ok()?, false);
    disk.use_gds(
        DirectFile::register(disk.file().try_clone().ok()?, Default::default()).ok()?,
        true,
    );
    Some(disk)
}

/// Runs as many leading reads or writes as have room in `buffer` for their GPU bytes, and returns
/// how many.
fn run_staged(
    disk: &Disk,
    step: &mut [DeviceIo<'_>],
    mut buffer: Option<StagingBuffer<'_>>,
    failed: impl Fn(io::Error) -> Error,
) -> Result<usize, Error> {
    let mut places = Vec::new();
    let mut has_room = |len| {
        let place = buffer.as_mut().and_then(|buffer| buffer.place(len, true));
        place.filter(|place| place.len() == len).map(|place| places.push(place)).is_some()
    };
    let fitting = step.iter().map(memory_of);
    let count = fitting.take_while(|it| it.device().is_none() || has_room(it.len())).count();
    let step = &mut step[..count];
    let mut staged = buffer.as_mut().map(|buffer| buffer.segments_mut(&places)).unwrap_or_default();
    let copy_failed = |error: Failures| Error::Device(error.to_string());
    let writes = matches!(step[0], DeviceIo::Write(..));
    if writes {
        let on_gpu = step.iter().map(memory_of).filter(|it| it.device().is_some());
        let to = staged.iter_mut().map(SegmentMut::reborrow);
        copy_all(&on_gpu.collect::<Vec<_>>(), to).map_err(copy_failed)?;
    }
    let mut batch = through_host(step, &mut staged);
    disk.run(&mut batch).into_iter().collect::<io::Result<()>>().map_err(failed)?;
    if !writes {
        let from: Vec<_> = staged.iter().map(SegmentMut::as_segment).collect();
        let on_gpu = step.iter_mut().filter_map(|io| match io {
            DeviceIo::Read(_, target) if target.device().is_some() => Some(target.reborrow()),
            _ => None,
        });
        copy_all(&from, on_gpu).map_err(copy_failed)?;
    }
    Ok(count)
}

fn memory_of<'a>(io: &'a DeviceIo<'_>) -> Segment<'a> {
    match io {
        DeviceIo::Read(_, target) => target.as_segment(),
        DeviceIo::Write(_, source) => *source,
    }
}

/// The transfers, with the next of `staged` in place of each segment that is on a GPU.
fn through_host<'a>(step: &'a mut [DeviceIo<'_>], staged: &'a mut [SegmentMut<'_>]) -> Vec<Io<'a>> {
    let mut staged = staged.iter_mut().filter_map(|place| place.reborrow().host());
    let mut next_place = || staged.next().expect("each segment on a GPU has a place");
    let on_host = step.iter_mut().map(|io| match io {
        DeviceIo::Read(at, to) => {
            Io::Read(*at, to.reborrow().host().unwrap_or_else(&mut next_place))
        }
        DeviceIo::Write(at, from) => {
            Io::Write(*at, from.host().unwrap_or_else(|| next_place().into()))
        }
    });
    on_host.collect()
}
