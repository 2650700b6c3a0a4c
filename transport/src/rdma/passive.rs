//! Offers a payload's memory to the peer: in place if it is registered, else through the ring.

use super::active::stripe_count;
use super::channel::{Channel, Paths, RdmaPeer, Side, mask};
use super::fabric::{Pinned, Staging};
use crate::checksums::Checksums;
use crate::staging::Slot;
use crate::{Activity, Error, StreamHalves, Transfer};
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use tensortier_common::limits::MAX_PENDING_OFFERS;
use tensortier_common::wire::{Offer, RemoteRange, Reply, Request};
use tensortier_platform::cuda::Device;
use tensortier_platform::rdma::{Region, Role};
use tensortier_platform::{Cursor, Piece, Segment, SegmentMut};
use tokio::time::Instant;

/// Of one offer, so that it fits a frame and its end shows progress.
const OFFER_BYTES: usize = 16 << 20;
const OFFER_RANGES: usize = 4096;

/// Contiguous bytes of one value.
struct Part<'a> {
    span: Segment<'a>,
    /// The same bytes, if they are to be filled.
    target: Option<SegmentMut<'a>>,
    /// Set if the peer can reach them in place.
    pinned: Option<Arc<Pinned>>,
    starts_value: bool,
}

/// An offer that the peer has not finished with.
#[derive(Default)]
struct Pending<'a> {
    offer: Offer,
    /// By the offer's region.
    pinned: Vec<Arc<Pinned>>,
    slot: Option<Slot<'a>>,
    /// The copies into the slot before the offer, or out of it afterwards.
    from: Vec<Segment<'a>>,
    to: Vec<SegmentMut<'a>>,
    /// What the peer reaches: parts of the slot, or of the payload itself.
    offered: Vec<Segment<'a>>,
    bytes: usize,
}

/// Its fields drop in order, so access is revoked before a slot or a buffer is let go.
struct Exposure<'a> {
    paths: Paths,
    pending: VecDeque<Pending<'a>>,
}

impl<'a> Pending<'a> {
    fn add(&mut self, span: Segment<'a>, pinned: &Arc<Pinned>, regions: &[Region]) {
        let known = self.pinned.iter().rposition(|known| Arc::ptr_eq(known, pinned));
        let region = known.unwrap_or_else(|| {
            self.pinned.push(pinned.clone());
            self.offer.keys.push(regions.iter().map(Region::remote_key).collect());
            self.pinned.len() - 1
        }) as u16;
        let address = span.address();
        let len = span.len() as u32;
        match self.offer.ranges.last_mut() {
            Some(last)
                if (last.region, last.address + u64::from(last.len)) == (region, address) =>
            {
                last.len += len
            }
            _ => self.offer.ranges.push(RemoteRange { address, len, region }),
        }
        self.offered.push(span);
        self.bytes += span.len();
    }

    /// The GPU that the peer reaches in place. An offer's bytes are all on one, or all on the host.
    fn gpu(&self) -> Option<Device> {
        self.offered.first()?.device()
    }

    fn staged_bytes(&self) -> usize {
        self.from.iter().map(|span| span.len()).sum()
    }

    async fn copy(&self, ends: &StreamHalves<'_, '_>) -> Result<(), Error> {
        let lens = [self.staged_bytes()];
        let from = &self.from[..];
        let to = &self.to[..];
        let chunk_bytes = ends.chunk_bytes;
        Transfer { from, to, lens: &lens, chunk_bytes, checksum: false }.run(ends.activity).await?;
        Ok(())
    }
}

impl RdmaPeer {
    fn parts<'a>(
        &self,
        spans: &[Segment<'a>],
        targets: Option<&[SegmentMut<'a>]>,
        lens: &[usize],
    ) -> VecDeque<Part<'a>> {
        let mut parts = VecDeque::new();
        let mut lens = lens.iter();
        let mut left_of_value = 0usize;
        for (index, &span) in spans.iter().enumerate().filter(|(_, span)| !span.is_empty()) {
            let starts_value = left_of_value == 0;
            if starts_value {
                left_of_value = lens.find(|&&len| len > 0).copied().unwrap_or(0);
            }
            left_of_value = left_of_value.saturating_sub(span.len());
            let pinned = self.fabric.find(span.address(), span.len() as u64, targets.is_some());
            let pinned =
                pinned.filter(|pinned| pinned.role == Role::Passive && self.fabric.reaches(pinned));
            let target = targets.map(|targets| targets[index]);
            parts.push_back(Part { span, target, pinned, starts_value });
        }
        parts
    }

    /// Takes leading parts for one offer. It is empty if no slot is free and it may not wait.
    async fn fill<'a>(
        &'a self,
        parts: &mut VecDeque<Part<'a>>,
        staging: Option<&'a Staging>,
        may_wait: bool,
        activity: &Activity,
    ) -> Result<Pending<'a>, Error> {
        let mut next = Pending::default();
        while next.bytes < OFFER_BYTES
            && next.offer.ranges.len() < OFFER_RANGES
            && let Some(part) = parts.front_mut()
        {
            // The READ that follows the peer's WRITEs flushes only the memory that it reads.
            if next.bytes > 0 && next.gpu() != part.pinned.as_ref().and(part.span.device()) {
                break;
            }
            let len = part.span.len().min(OFFER_BYTES - next.bytes);
            let (offered, pinned) = match (&part.pinned, staging) {
                (Some(pinned), _) => (part.span.part(0, len), pinned),
                (None, staging) => {
                    let Staging { ring, pinned } = staging.expect("made for such parts");
                    next.slot = match next.slot.take().or_else(|| ring.try_take(&self.share)) {
                        None if may_wait && next.bytes == 0 => {
                            Some(activity.excuse(ring.take(&self.share, 2 * self.timeout)).await?)
                        }
                        slot => slot,
                    };
                    let place =
                        next.slot.as_mut().and_then(|slot| slot.place(len, part.starts_value));
                    let Some(place) = place else { break };
                    let (from, to) = match part.target {
                        Some(target) => (place.into(), target.part(0, place.len())),
                        None => (part.span.part(0, place.len()), place.into()),
                    };
                    next.from.push(from);
                    next.to.push(to);
                    (place.into(), pinned)
                }
            };
            next.add(offered, pinned, self.fabric.regions(pinned)?);
            part.span = part.span.split_at(offered.len()).1;
            part.target = part.target.map(|target| target.split_at(offered.len()).1);
            parts.pop_front_if(|part| part.span.is_empty());
        }
        Ok(next)
    }

    /// Learns from the peer's answer to `offer`, and returns its work requests if the bytes have moved.
    fn conclude(&self, offer: &Pending<'_>, paths: &mut Paths, reply: Reply) -> Result<u32, Error> {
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
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        self.offer(spans, None, (lens, summed), ends).await
    }

    /// Has the peer fill the spans, in the same way.
    pub async fn offer_target(
        &mut self,
        targets: &[SegmentMut<'_>],
        lens: &[usize],
        summed: bool,
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        let spans: Vec<Segment> = targets.iter().map(|&span| span.into()).collect();
        self.offer(&spans, Some(targets), (lens, summed), ends).await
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
        spans: &[Segment<'_>],
        targets: Option<&[SegmentMut<'_>]>,
        (lens, summed): (&[usize], bool),
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        let Some(Side::Passive(crossing)) = self.side.clone() else {
            return Err(Error::unexpected("queue pairs before their use"));
        };
        let mut parts = crossing.parts(spans, targets, lens);
        let staged = parts.iter().any(|part| part.pinned.is_none());
        let staging = staged.then(|| crossing.fabric.staging()).transpose().map_err(Error::from);
        let staging = staging.inspect_err(|error| self.fall_back(&crossing, error))?;
        if let Some((staging, device)) =
            staging.as_ref().zip(spans.iter().find_map(|span| span.device()))
        {
            staging.ring.pin(device);
        }
        let mut sums = Checksums::new(if summed { lens } else { &[] });
        sums.advance(Cursor::new(spans), 0);
        let mut exposure =
            Exposure { paths: std::mem::take(&mut self.paths), pending: VecDeque::new() };
        crossing.rests.lock().began(Instant::now());
        loop {
            while exposure.pending.len() < MAX_PENDING_OFFERS && !parts.is_empty() {
                let may_wait = exposure.pending.is_empty();
                let mut next =
                    crossing.fill(&mut parts, staging.as_deref(), may_wait, ends.activity).await?;
                if next.bytes == 0 {
                    break;
                }
                if targets.is_none() {
                    next.copy(ends).await?;
                }
                let offer = Request::Offer(std::mem::take(&mut next.offer));
                exposure.pending.push_back(next);
                ends.send(&offer).await.inspect_err(|error| self.fall_back(&crossing, error))?;
            }
            let Some(oldest) = exposure.pending.front() else { break };
            let reply = ends.receiver.reply().await;
            let reply = reply.inspect_err(|error| self.fall_back(&crossing, error))?;
            let outcome = crossing.conclude(oldest, &mut exposure.paths, reply);
            self.may_resend = matches!(outcome, Err(Error::Io(_)));
            let work_requests = outcome?;
            if targets.is_some() {
                oldest.copy(ends).await?;
            }
            sums.advance(Cursor::new(&oldest.offered), oldest.bytes);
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
