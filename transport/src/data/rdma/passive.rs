//! The passive side of a transfer, which offers a payload's memory to the peer: in place if it is
//! registered, and otherwise through the staging ring.

use super::local::LocalBytes;
use crate::checksums::Checksums;
use crate::data::local_copy::LocalCopy;
use crate::error::StagingError;
use crate::rdma::{
    Channel, DeviceSet, Paths, Pinned, RdmaPeer, RegisteredRing, Side, mask, members,
};
use crate::staging::StagingBuffer;
use crate::{Activity, Error, StreamHalves};
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use tensortier_common::limits::MAX_PENDING_OFFERS;
use tensortier_common::wire::{Offer, RemoteRange, Reply, Request};
use tensortier_platform::cuda::Device;
use tensortier_platform::rdma::Role;
use tensortier_platform::{InFlight, Piece, Segment, SegmentMut};
use tokio::time::Instant;

/// The limits of one offer. It must fit in a frame, and end soon enough that its answer shows
/// progress.
const OFFER_BYTES: usize = 16 << 20;
const OFFER_RANGES: usize = 4096;

/// Contiguous bytes of one value.
struct Part<'a> {
    bytes: LocalBytes<'a>,
    /// Set if the peer can reach them in place.
    pinned: Option<Arc<Pinned>>,
    starts_value: bool,
}

/// An offer that the peer has not finished with.
#[derive(Default)]
struct Pending<'a, 'r> {
    offer: Offer,
    /// The registration of each region of the offer.
    pinned: Vec<Arc<Pinned>>,
    buffer: Option<StagingBuffer<'r>>,
    /// Each piece of the payload, with its place in the staging buffer if it is staged.
    pieces: Vec<(LocalBytes<'a>, Option<Range<usize>>)>,
    bytes: usize,
}

/// The memory that the peer may access, and the queue pairs through which it does. The fields drop
/// in order, so access is revoked before any memory is released.
struct Exposure<'a, 'r> {
    paths: Paths,
    pending: VecDeque<Pending<'a, 'r>>,
}

impl<'a> Pending<'a, '_> {
    /// What the peer reaches for a piece: its place in the staging buffer, or the piece itself.
    fn offered<'s>(
        &'s self,
        (piece, place): &'s (LocalBytes<'a>, Option<Range<usize>>),
    ) -> Segment<'s> {
        match place {
            Some(place) => self.buffer.as_ref().expect("the place is in it").segment(place),
            None => piece.as_segment(),
        }
    }

    fn add(
        &mut self,
        piece: (LocalBytes<'a>, Option<Range<usize>>),
        pinned: &Arc<Pinned>,
        keys: impl FnOnce() -> io::Result<Vec<u32>>,
    ) -> io::Result<()> {
        let known = self.pinned.iter().rposition(|known| Arc::ptr_eq(known, pinned));
        if known.is_none() {
            self.offer.keys.push(keys()?);
            self.pinned.push(pinned.clone());
        }
        let region = known.unwrap_or(self.pinned.len() - 1) as u16;
        let address = self.offered(&piece).address();
        let len = piece.0.len() as u32;
        match self.offer.ranges.last_mut() {
            Some(last)
                if (last.region, last.address + u64::from(last.len)) == (region, address) =>
            {
                last.len += len
            }
            _ => self.offer.ranges.push(RemoteRange { address, len, region }),
        }
        self.pieces.push(piece);
        self.bytes += len as usize;
        Ok(())
    }

    /// The GPU that the peer reaches in place. An offer's bytes are all on one, or all on the host.
    fn gpu(&self) -> Option<Device> {
        self.offered(self.pieces.first()?).device()
    }

    fn staged_bytes(&self) -> usize {
        self.pieces.iter().filter_map(|(_, place)| place.as_ref()).map(Range::len).sum()
    }

    /// Copies staged sources into the staging buffer, or staged targets out of it.
    async fn copy(&mut self, halves: &StreamHalves<'_, '_>) -> Result<(), Error> {
        let lens = [self.staged_bytes()];
        let Some(buffer) = &mut self.buffer else { return Ok(()) };
        let mut places = Vec::new();
        let mut from = Vec::new();
        let mut to = Vec::new();
        for (piece, place) in &mut self.pieces {
            let Some(place) = place else { continue };
            places.push(place.clone());
            match piece {
                LocalBytes::Source(source) => from.push(*source),
                LocalBytes::Target(target) => to.push(target.reborrow()),
            }
        }
        if to.is_empty() {
            to = buffer.segments_mut(&places);
        } else {
            from.extend(places.iter().map(|place| buffer.segment(place)));
        }
        let chunk_bytes = halves.chunk_bytes;
        let transfer =
            LocalCopy { from: &from, to: &mut to, lens: &lens, chunk_bytes, checksum: false };
        transfer.run(halves.activity).await.map(drop)
    }

    fn sum(&self, sums: &mut Checksums<'_>) {
        sums.add(self.pieces.iter().map(|piece| self.offered(piece)));
    }
}

impl RdmaPeer {
    fn parts<'a>(
        &self,
        local: Vec<LocalBytes<'a>>,
        lens: &[usize],
        devices: DeviceSet,
    ) -> VecDeque<Part<'a>> {
        let mut parts = VecDeque::new();
        let mut lens = lens.iter();
        let mut left_of_value = 0usize;
        for bytes in local.into_iter().filter(|bytes| !bytes.is_empty()) {
            let starts_value = left_of_value == 0;
            if starts_value {
                left_of_value = lens.find(|&&len| len > 0).copied().unwrap_or(0);
            }
            left_of_value = left_of_value.saturating_sub(bytes.len());
            let pinned = self.fabric.find(bytes.address(), bytes.len() as u64, bytes.is_target());
            let pinned = pinned.filter(|pinned| {
                bytes.allows_rdma()
                    && pinned.role == Role::Passive
                    && self.fabric.reaches(pinned, devices)
            });
            parts.push_back(Part { bytes, pinned, starts_value });
        }
        parts
    }

    /// Builds one offer from the leading parts. The offer is empty if no staging buffer is free and
    /// `may_wait` is off.
    async fn fill<'a, 'r>(
        &'r self,
        parts: &mut VecDeque<Part<'a>>,
        (staging, devices): (Option<&'r RegisteredRing>, DeviceSet),
        may_wait: bool,
        activity: &Activity,
    ) -> Result<Pending<'a, 'r>, Error> {
        let mut next = Pending::default();
        while next.bytes < OFFER_BYTES
            && next.offer.ranges.len() < OFFER_RANGES
            && let Some(part) = parts.front_mut()
        {
            // The READ that follows the peer's WRITEs flushes only the memory that it reads.
            if next.bytes > 0 && next.gpu() != part.pinned.as_ref().and(part.bytes.device()) {
                break;
            }
            let len = part.bytes.len().min(OFFER_BYTES - next.bytes);
            let (place, pinned) = match (&part.pinned, staging) {
                (Some(pinned), _) => (None, pinned),
                (None, staging) => {
                    let RegisteredRing { ring, pinned } = staging.expect("made for such parts");
                    next.buffer = match next.buffer.take().or_else(|| ring.try_take(&self.quota)) {
                        None if may_wait && next.bytes == 0 => {
                            Some(activity.exempt(ring.take(&self.quota, 2 * self.timeout)).await?)
                        }
                        buffer => buffer,
                    };
                    let place = next
                        .buffer
                        .as_mut()
                        .and_then(|buffer| buffer.place(len, part.starts_value));
                    let Some(place) = place else { break };
                    (Some(place), pinned)
                }
            };
            let piece = part.bytes.take_front(place.as_ref().map_or(len, Range::len));
            next.add((piece, place), pinned, || self.fabric.keys(pinned, devices))?;
            parts.pop_front_if(|part| part.bytes.is_empty());
        }
        Ok(next)
    }

    /// Updates the paths from the peer's answer to `offer`. If the bytes have moved, returns the
    /// number of work requests that it took.
    fn conclude(
        &self,
        offer: &Pending<'_, '_>,
        paths: &mut Paths,
        reply: Reply,
    ) -> Result<u32, Error> {
        let (alive, used, work_requests) = match reply {
            Reply::Transferred { paths, used, work_requests } => (paths, used, work_requests),
            Reply::Rdma(Err(why)) => {
                return Err(io::Error::other(format!("RDMA has failed at the peer: {why}")).into());
            }
            _ => return Err(Error::unexpected("the end of a transfer")),
        };
        let had = mask(paths);
        self.fabric.stats().failed_paths += u64::from((had & !alive).count_ones());
        if had & alive == 0 {
            let why = io::Error::other("every RDMA path has failed");
            match offer.gpu() {
                Some(_) => self.fabric.gpu_failed(),
                None => self.back_off_all(had, &why),
            }
            return Err(why.into());
        }
        for device in members(had) {
            if alive >> device & 1 == 0 {
                // A failed path's packets may still be in transit, so its queue pair is destroyed
                // before the bytes are used.
                paths[device] = None;
                self.back_off(device);
            } else if used >> device & 1 == 1 {
                self.backoff.lock().worked(device, Instant::now());
            }
        }
        if offer.gpu().is_some() {
            self.fabric.gpu_worked();
        }
        Ok(work_requests)
    }
}

impl Channel {
    /// Lets the peer read the spans, which hold values of the lengths `lens`. Once this has ended
    /// or been dropped, nothing touches them.
    ///
    /// If `summed`, it returns each value's checksum, or `None` for one that the network card read
    /// or wrote straight on a GPU.
    pub(super) async fn offer_source(
        &mut self,
        spans: &[Segment<'_>],
        lens: &[usize],
        summed: bool,
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        self.offer(LocalBytes::sources(spans), (lens, summed), halves).await
    }

    /// Like [`Self::offer_source`], but the peer fills the spans. Those that do not allow RDMA
    /// writes are staged.
    pub(super) async fn offer_target(
        &mut self,
        targets: &mut [SegmentMut<'_>],
        lens: &[usize],
        summed: bool,
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        // The queue pairs are in the inner future, and so are destroyed before this is dropped.
        let mut targets = InFlight::new(targets);
        self.offer(LocalBytes::targets(targets.segments_mut()), (lens, summed), halves).await
    }

    /// Backs off from the stream's devices, after an error that names none. For example, if a node's devices
    /// retry for longer than the node lets a request stall, it just closes the stream.
    fn fall_back(&mut self, peer: &RdmaPeer, devices: DeviceSet, error: &Error) {
        if !peer.required && matches!(error, Error::Closed | Error::Io(_)) {
            peer.back_off_all(devices, error);
            self.may_resend = true;
        }
    }

    async fn offer(
        &mut self,
        local: Vec<LocalBytes<'_>>,
        (lens, summed): (&[usize], bool),
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        let Some(Side::Passive(peer)) = self.side.clone() else {
            return Err(Error::unexpected("queue pairs before their use"));
        };
        let is_filled = local.iter().any(LocalBytes::is_target);
        let device = local.iter().find_map(Piece::device);
        let devices = self.devices();
        let mut parts = peer.parts(local, lens, devices);
        let staged = parts.iter().any(|part| part.pinned.is_none());
        let staging = staged.then(|| peer.fabric.staging(devices)).transpose();
        // After an I/O error the call is sent again without RDMA, where that is allowed.
        let staging = staging.map_err(|error| match peer.required {
            true => StagingError::Allocation(error).into(),
            false => Error::from(error),
        });
        let staging = staging.inspect_err(|error| self.fall_back(&peer, devices, error))?;
        if let Some((staging, device)) = staging.as_ref().zip(device) {
            staging.ring.pin(device);
        }
        let mut sums = Checksums::new(if summed { lens } else { &[] });

        let mut exposure =
            Exposure { paths: std::mem::take(&mut self.paths), pending: VecDeque::new() };
        peer.backoff.lock().began(Instant::now());
        loop {
            while exposure.pending.len() < MAX_PENDING_OFFERS && !parts.is_empty() {
                let may_wait = exposure.pending.is_empty();
                let mut next = peer
                    .fill(&mut parts, (staging.as_deref(), devices), may_wait, halves.activity)
                    .await?;
                if next.bytes == 0 {
                    break;
                }
                if !is_filled {
                    next.copy(halves).await?;
                }
                let offer = Request::Offer(std::mem::take(&mut next.offer));
                exposure.pending.push_back(next);
                halves
                    .send(&offer)
                    .await
                    .inspect_err(|error| self.fall_back(&peer, devices, error))?;
            }
            let Some(oldest) = exposure.pending.front_mut() else { break };
            let reply = halves.receiver.reply().await;
            let reply = reply.inspect_err(|error| self.fall_back(&peer, devices, error))?;
            let outcome = peer.conclude(oldest, &mut exposure.paths, reply);
            self.may_resend = matches!(outcome, Err(Error::Io(_)));
            let work_requests = outcome?;
            if is_filled {
                oldest.copy(halves).await?;
            }
            oldest.sum(&mut sums);
            let mut stats = peer.fabric.stats();
            stats.bytes += oldest.bytes as u64;
            stats.staged_bytes += oldest.staged_bytes() as u64;
            stats.work_requests += u64::from(work_requests);
            exposure.pending.pop_front();
        }
        peer.backoff.lock().ended();
        self.paths = std::mem::take(&mut exposure.paths);
        Ok(sums.finish())
    }
}
