//! Offers a payload's memory to the peer: in place if it is registered, else through the ring.

use super::active::stripe_count;
use super::channel::{Channel, Paths, RdmaPeer, Side, mask};
use super::fabric::{Pinned, Staging};
use super::local::LocalBytes;
use crate::checksums::Checksums;
use crate::staging::StagingBuffer;
use crate::{Activity, Error, StreamHalves, Transfer};
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use tensortier_common::limits::MAX_PENDING_OFFERS;
use tensortier_common::wire::{Offer, RemoteRange, Reply, Request};
use tensortier_platform::cuda::Device;
use tensortier_platform::rdma::{Region, Role};
use tensortier_platform::{InFlight, Piece, Segment, SegmentMut};
use tokio::time::Instant;

/// Of one offer, so that it fits a frame and its end shows progress.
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
    /// By the offer's region.
    pinned: Vec<Arc<Pinned>>,
    slot: Option<StagingBuffer<'r>>,
    /// Each piece of the payload, with its place in the slot if it is staged.
    pieces: Vec<(LocalBytes<'a>, Option<Range<usize>>)>,
    bytes: usize,
}

/// Its fields drop in order, so access is revoked before a slot or a buffer is let go.
struct Exposure<'a, 'r> {
    paths: Paths,
    pending: VecDeque<Pending<'a, 'r>>,
}

impl<'a> Pending<'a, '_> {
    /// What the peer reaches for a piece: its place in the slot, or the piece itself.
    fn offered<'s>(
        &'s self,
        (piece, place): &'s (LocalBytes<'a>, Option<Range<usize>>),
    ) -> Segment<'s> {
        match place {
            Some(place) => self.slot.as_ref().expect("the place is in it").segment(place),
            None => piece.as_segment(),
        }
    }

    fn add(
        &mut self,
        piece: (LocalBytes<'a>, Option<Range<usize>>),
        pinned: &Arc<Pinned>,
        regions: &[Region],
    ) {
        let known = self.pinned.iter().rposition(|known| Arc::ptr_eq(known, pinned));
        let region = known.unwrap_or_else(|| {
            self.pinned.push(pinned.clone());
            self.offer.keys.push(regions.iter().map(Region::remote_key).collect());
            self.pinned.len() - 1
        }) as u16;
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
    }

    /// The GPU that the peer reaches in place. An offer's bytes are all on one, or all on the host.
    fn gpu(&self) -> Option<Device> {
        self.offered(self.pieces.first()?).device()
    }

    fn staged_bytes(&self) -> usize {
        self.pieces.iter().filter_map(|(_, place)| place.as_ref()).map(Range::len).sum()
    }

    /// Copies staged sources into the slot, or staged targets out of it.
    async fn copy(&mut self, halves: &StreamHalves<'_, '_>) -> Result<(), Error> {
        let lens = [self.staged_bytes()];
        let Some(slot) = &mut self.slot else { return Ok(()) };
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
            to = slot.segments_mut(&places);
        } else {
            from.extend(places.iter().map(|place| slot.segment(place)));
        }
        let chunk_bytes = halves.chunk_bytes;
        let transfer =
            Transfer { from: &from, to: &mut to, lens: &lens, chunk_bytes, checksum: false };
        transfer.run(halves.activity).await.map(drop)
    }

    fn sum(&self, sums: &mut Checksums<'_>) {
        sums.add(self.pieces.iter().map(|piece| self.offered(piece)));
    }
}

impl RdmaPeer {
    fn parts<'a>(&self, local: Vec<LocalBytes<'a>>, lens: &[usize]) -> VecDeque<Part<'a>> {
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
                bytes.allows_rdma() && pinned.role == Role::Passive && self.fabric.reaches(pinned)
            });
            parts.push_back(Part { bytes, pinned, starts_value });
        }
        parts
    }

    /// Takes leading parts for one offer. It is empty if no slot is free and it may not wait.
    async fn fill<'a, 'r>(
        &'r self,
        parts: &mut VecDeque<Part<'a>>,
        staging: Option<&'r Staging>,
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
                    let Staging { ring, pinned } = staging.expect("made for such parts");
                    next.slot = match next.slot.take().or_else(|| ring.try_take(&self.share)) {
                        None if may_wait && next.bytes == 0 => {
                            Some(activity.exempt(ring.take(&self.share, 2 * self.timeout)).await?)
                        }
                        slot => slot,
                    };
                    let place =
                        next.slot.as_mut().and_then(|slot| slot.place(len, part.starts_value));
                    let Some(place) = place else { break };
                    (Some(place), pinned)
                }
            };
            let piece = part.bytes.take_front(place.as_ref().map_or(len, Range::len));
            next.add((piece, place), pinned, self.fabric.regions(pinned)?);
            parts.pop_front_if(|part| part.bytes.is_empty());
        }
        Ok(next)
    }

    /// Learns from the peer's answer to `offer`, and returns its work requests if the bytes have moved.
    fn conclude(
        &self,
        offer: &Pending<'_, '_>,
        paths: &mut Paths,
        reply: Reply,
    ) -> Result<u32, Error> {
        let (alive, work_requests) = match reply {
            Reply::Transferred { paths, work_requests } => (paths, work_requests),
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
                None => self.rest_all(&why),
            }
            return Err(why.into());
        }
        let stripes = stripe_count(offer.bytes, had.count_ones() as usize);
        for (stripe, device) in (0..paths.len()).filter(|at| had >> at & 1 == 1).enumerate() {
            if alive >> device & 1 == 0 {
                // A failed path's packets may still be on their way.
                paths[device] = None;
                self.rest(device);
            } else if stripe < stripes {
                self.rests.lock().worked(device, Instant::now());
            }
        }
        if offer.gpu().is_some() {
            self.fabric.gpu_worked();
        }
        Ok(work_requests)
    }
}

impl Channel {
    /// Has the peer read the spans, which `lens` cuts into values. Once it has ended or been
    /// dropped, nothing touches them. If `summed`, it returns each value's checksum, or `None` for one
    /// that went straight from or to a GPU.
    pub async fn offer_source(
        &mut self,
        spans: &[Segment<'_>],
        lens: &[usize],
        summed: bool,
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        self.offer(LocalBytes::sources(spans), (lens, summed), halves).await
    }

    /// Has the peer fill the spans, in the same way. Those that do not allow RDMA writes are staged.
    pub async fn offer_target(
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

    /// Leaves RDMA after an error that names no path. A peer whose devices retry for longer than it
    /// bears a stalled request, for one, only closes the stream.
    fn fall_back(&mut self, crossing: &RdmaPeer, error: &Error) {
        if !crossing.required && matches!(error, Error::Closed | Error::Io(_)) {
            crossing.rest_all(error);
            self.may_resend = true;
        }
    }

    async fn offer(
        &mut self,
        local: Vec<LocalBytes<'_>>,
        (lens, summed): (&[usize], bool),
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        let Some(Side::Passive(crossing)) = self.side.clone() else {
            return Err(Error::unexpected("queue pairs before their use"));
        };
        let is_filled = local.iter().any(LocalBytes::is_target);
        let device = local.iter().find_map(Piece::device);
        let mut parts = crossing.parts(local, lens);
        let staged = parts.iter().any(|part| part.pinned.is_none());
        let staging = staged.then(|| crossing.fabric.staging()).transpose().map_err(Error::from);
        let staging = staging.inspect_err(|error| self.fall_back(&crossing, error))?;
        if let Some((staging, device)) = staging.as_ref().zip(device) {
            staging.ring.pin(device);
        }
        let mut sums = Checksums::new(if summed { lens } else { &[] });

        let mut exposure =
            Exposure { paths: std::mem::take(&mut self.paths), pending: VecDeque::new() };
        crossing.rests.lock().began(Instant::now());
        loop {
            while exposure.pending.len() < MAX_PENDING_OFFERS && !parts.is_empty() {
                let may_wait = exposure.pending.is_empty();
                let mut next = crossing
                    .fill(&mut parts, staging.as_deref(), may_wait, halves.activity)
                    .await?;
                if next.bytes == 0 {
                    break;
                }
                if !is_filled {
                    next.copy(halves).await?;
                }
                let offer = Request::Offer(std::mem::take(&mut next.offer));
                exposure.pending.push_back(next);
                halves.send(&offer).await.inspect_err(|error| self.fall_back(&crossing, error))?;
            }
            let Some(oldest) = exposure.pending.front_mut() else { break };
            let reply = halves.receiver.reply().await;
            let reply = reply.inspect_err(|error| self.fall_back(&crossing, error))?;
            let outcome = crossing.conclude(oldest, &mut exposure.paths, reply);
            self.may_resend = matches!(outcome, Err(Error::Io(_)));
            let work_requests = outcome?;
            if is_filled {
                oldest.copy(halves).await?;
            }
            oldest.sum(&mut sums);
            let mut stats = crossing.fabric.stats();
            stats.bytes += oldest.bytes as u64;
            stats.staged_bytes += oldest.staged_bytes() as u64;
            stats.work_requests += u64::from(work_requests);
            exposure.pending.pop_front();
        }
        crossing.rests.lock().ended();
        self.paths = std::mem::take(&mut exposure.paths);
        Ok(sums.finish())
    }
}
