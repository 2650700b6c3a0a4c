//! Loopback transfers: between registered memory and a file.

use super::ranges::{Held, Range};
use super::{Direction, Error, Shared};
use crate::staging::Slot;
use std::fs::{File, OpenOptions};
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use tensortier_common::chunks;
use tensortier_common::wire::Route;
use tensortier_platform::cuda::Copying;
use tensortier_platform::cuda::file::DirectFile;
use tensortier_platform::disk::{BLOCK_BYTES, DeviceIo, Disk, Io};
use tensortier_platform::{Piece, Segment, SegmentMut};
use tokio::runtime::{Handle, RuntimeFlavor};

const PIECE_BYTES: NonZeroUsize = NonZeroUsize::new(1 << 20).unwrap();
/// A transfer can be cancelled after each this many pieces.
const STEP_PIECES: usize = 32;
/// Less than this is not worth registering the file with cuFile.
const MIN_GDS_BYTES: usize = 128 << 10;

/// It runs on the polling thread, so that a dropped transfer has let go of its memory.
fn blocking<R>(work: impl FnOnce() -> R) -> R {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}

fn pieces<P: Piece>(spans: Vec<P>, ranges: &[Range]) -> impl Iterator<Item = (u64, P)> {
    spans.into_iter().zip(ranges.iter().filter(|range| range.len > 0)).flat_map(|(span, range)| {
        let piece = move |at: std::ops::Range<usize>| {
            (range.address + at.start as u64, span.part(at.start, at.len()))
        };
        chunks(span.len(), PIECE_BYTES).map(piece)
    })
}

pub async fn transfer(
    agent: &Shared,
    direction: Direction,
    local: &Held,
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
    let batch: Vec<_> = if writes {
        pieces(local.sources(), ranges).map(|(at, from)| DeviceIo::Write(at, from)).collect()
    } else {
        check(found.len())?;
        pieces(local.targets(), ranges).map(|(at, to)| DeviceIo::Read(at, to)).collect()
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
    let mut rest = &batch[..];
    while !rest.is_empty() {
        let step = &rest[..rest.len().min(STEP_PIECES)];
        direct.take_if(|direct| blocking(|| direct.run_gds(step).iter().any(Result::is_err)));
        let done = if direct.is_some() {
            step.len()
        } else {
            let mut ring = None;
            let terms = (&agent.own_share, agent.options.timeout);
            let slot = agent.fabric.slot_for(gpu, terms, &mut ring).await;
            let slot = slot.map_err(|error| Error::Device(error.to_string()))?;
            blocking(|| run_staged(&disk, step, slot, failed))?
        };
        rest = &rest[done..];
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
    disk.use_gds(DirectFile::register(disk.file().try_clone().ok()?, None).ok()?, true);
    Some(disk)
}

/// Does as many leading transfers as have room for their GPU's bytes in `slot`, and says how many.
fn run_staged<'a>(
    disk: &Disk,
    step: &[DeviceIo<'a>],
    mut slot: Option<Slot<'a>>,
    failed: impl Fn(io::Error) -> Error,
) -> Result<usize, Error> {
    let mut from = Vec::<Segment>::new();
    let mut to = Vec::<SegmentMut>::new();
    let mut room = |len| slot.as_mut()?.place(len, true).filter(|place| place.len() == len);
    let on_host = |&io: &DeviceIo<'a>| match io {
        DeviceIo::Read(at, target) => target
            .host()
            .or_else(|| {
                let place = room(target.len())?;
                from.push(place.into());
                to.push(target);
                Some(place)
            })
            .map(|span| Io::Read(at, span)),
        DeviceIo::Write(at, source) => source
            .host()
            .or_else(|| {
                let place = room(source.len())?;
                from.push(source);
                to.push(place.into());
                Some(place.into())
            })
            .map(|span| Io::Write(at, span)),
    };
    let batch: Vec<_> = step.iter().map_while(on_host).collect();
    let copy = || Copying::run(&from, &to).map_err(|error| Error::Device(error.to_string()));
    let run = || disk.run(&batch).into_iter().collect::<io::Result<()>>().map_err(&failed);
    match step[0] {
        DeviceIo::Read(..) => run().and_then(|()| copy()),
        DeviceIo::Write(..) => copy().and_then(|()| run()),
    }
    .map(|()| batch.len())
}
