//! Payloads on shared memory: the node names extents of its arena, and the client copies.

use crate::{Activity, Error, Receiver, Sender};
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use tensortier_common::chunks;
use tensortier_common::wire::{Extent, Reply};
use tensortier_platform::copy::{self, Mode};
use tensortier_platform::fork::PerProcess;
use tensortier_platform::{Cursor, Mapping, Span, SpanMut, checksum, parallel};

const EXTENTS_PER_FRAME: usize = 16_384;
/// A copy blocks its task for this much at a time: a few milliseconds.
const STEP_BYTES: usize = 32 << 20;
/// Waking a helper thread costs about as much as copying half of this.
const BYTES_PER_THREAD: usize = 1 << 20;
/// Threads take small values in bundles of this size.
const BUNDLE_BYTES: usize = 128 << 10;
/// Less than this is likely to stay cached until it is used.
const STREAMING_BYTES: usize = 256 << 10;
/// Populating holds a lock of the whole process, so it goes in pieces.
const POPULATE_BYTES: usize = 32 << 20;

/// A node's arena, as a client on its host sees it.
#[derive(Debug)]
pub struct SharedArena {
    incarnation: u128,
    writable: Mapping,
    /// For views, so that a stray write faults and cannot change a stored value.
    read_only: Mapping,
}

static ARENAS: PerProcess<Mutex<Vec<Weak<SharedArena>>>> = PerProcess::new(Mutex::default);

impl SharedArena {
    /// Clients in one process share a mapping, and with it the page tables.
    pub(crate) fn map(incarnation: u128, fd: BorrowedFd<'_>) -> Result<Arc<Self>, Error> {
        let mut arenas = ARENAS.get().lock();
        arenas.retain(|arena| arena.strong_count() > 0);
        if let Some(mapped) =
            arenas.iter().filter_map(Weak::upgrade).find(|arena| arena.incarnation == incarnation)
        {
            return Ok(mapped);
        }
        let arena = Arc::new(Self {
            incarnation,
            writable: Mapping::new(fd, true)?,
            read_only: Mapping::new(fd, false)?,
        });
        let (weak, size) = (Arc::downgrade(&arena), arena.writable.size());
        arenas.push(weak.clone());
        crate::background().spawn_blocking(move || {
            chunks(size, NonZeroUsize::new(POPULATE_BYTES)?)
                .try_for_each(|range| weak.upgrade()?.writable.populate(range).ok())
        });
        Ok(arena)
    }

    /// Fails if an extent is outside the arena.
    pub fn spans(&self, extents: &[Extent]) -> Result<Vec<SpanMut<'_>>, Error> {
        let spans: Option<_> = extents
            .iter()
            .map(|extent| self.writable.span_mut(extent.offset, extent.len))
            .collect();
        spans.ok_or_else(|| Error::unexpected("extents in the arena"))
    }

    /// `None` if the extent is outside the arena, or in a forked child.
    pub fn lent_bytes(&self, extent: Extent) -> Option<&[u8]> {
        self.read_only.lent_bytes(extent.offset, extent.len)
    }
}

pub fn queue_extents(sender: &mut Sender, extents: impl Iterator<Item = Extent>) {
    let mut extents = extents.peekable();
    while extents.peek().is_some() {
        sender.queue(&Reply::Extents(extents.by_ref().take(EXTENTS_PER_FRAME).collect()));
    }
}

/// Reads the extents of a window of `bytes` bytes.
pub async fn receive_extents(
    receiver: &mut Receiver,
    mut bytes: u64,
) -> Result<Vec<Extent>, Error> {
    let mut all = Vec::new();
    while bytes > 0 {
        let Reply::Extents(extents) = receiver.reply().await? else {
            return Err(Error::unexpected("extents"));
        };
        for extent in &extents {
            let rest = bytes.checked_sub(extent.len).filter(|_| extent.len > 0);
            bytes = rest.ok_or_else(|| Error::unexpected("extents that add up to the values"))?;
        }
        all.extend(extents);
    }
    Ok(all)
}

/// Consecutive values, and the two lists of spans that they are copied between.
pub struct Transfer<'s, 'a> {
    pub from: &'s [Span<'a>],
    pub to: &'s [SpanMut<'a>],
    pub lens: &'s [usize],
    pub chunk_bytes: NonZeroUsize,
    pub checksum: bool,
}

struct Chunk<'s, 'a> {
    from: Cursor<'s, Span<'a>>,
    to: Cursor<'s, SpanMut<'a>>,
    len: usize,
    value: usize,
    sum: u32,
}

impl Transfer<'_, '_> {
    /// Returns each value's checksum, if asked for. Helper threads work only while this is being
    /// polled, so once it is dropped nothing touches the spans.
    pub async fn run(self, activity: &Activity) -> Vec<u32> {
        let mode = Mode {
            streaming: self.lens.iter().sum::<usize>() >= STREAMING_BYTES,
            checksum: self.checksum,
        };
        let mut sums = vec![0; if self.checksum { self.lens.len() } else { 0 }];
        let mut step = Vec::with_capacity(self.lens.len());
        let mut step_bytes = 0;
        let (mut from, mut to) = (Cursor::new(self.from), Cursor::new(self.to));
        for (value, &len) in self.lens.iter().enumerate() {
            for range in chunks(len, self.chunk_bytes) {
                if step_bytes >= STEP_BYTES {
                    copy_step(&mut step, std::mem::take(&mut step_bytes), mode, &mut sums);
                    activity.note();
                    tokio::task::yield_now().await;
                }
                step.push(Chunk {
                    from: from.clone(),
                    to: to.clone(),
                    len: range.len(),
                    value,
                    sum: 0,
                });
                from.advance(range.len());
                to.advance(range.len());
                step_bytes += range.len();
            }
        }
        copy_step(&mut step, step_bytes, mode, &mut sums);
        activity.note();
        sums
    }
}

fn copy_step(step: &mut Vec<Chunk<'_, '_>>, bytes: usize, mode: Mode, sums: &mut [u32]) {
    let mut bundle_bytes = 0;
    let mut bundles: Vec<_> = step
        .split_inclusive_mut(|chunk| {
            bundle_bytes += chunk.len;
            (bundle_bytes >= BUNDLE_BYTES).then(|| bundle_bytes = 0).is_some()
        })
        .collect();
    parallel::for_each(&mut bundles, bytes / BYTES_PER_THREAD, |bundle| {
        for chunk in bundle.iter_mut() {
            chunk.sum = copy::copy_next(&mut chunk.from, &mut chunk.to, chunk.len, mode);
        }
        copy::publish();
    });
    for chunk in step.drain(..).filter(|_| mode.checksum) {
        sums[chunk.value] = checksum::combine(sums[chunk.value], chunk.sum, chunk.len);
    }
}
