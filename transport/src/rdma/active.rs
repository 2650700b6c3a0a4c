//! Moves a payload between registered memory and the ranges that the peer offers.

use super::channel::{Channel, Path, Side, mask};
use super::fabric::{Fabric, Pinned};
use crate::checksums::Checksums;
use crate::{Error, StreamHalves};
use futures_util::future::join_all;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::{Offer, Reply, Request};
use tensortier_platform::rdma::{Direction, Work};
use tensortier_platform::{Cursor, Piece, Segment, SegmentMut};

/// Less than this on a device costs more in requests than it gains.
const MIN_STRIPE_BYTES: usize = 256 << 10;

/// Local bytes and their place at the peer, on any path.
#[derive(Clone)]
struct Move<'a> {
    local: Segment<'a>,
    pinned: Arc<Pinned>,
    address: u64,
    /// By path.
    keys: &'a [u32],
}

/// Pairs the offer's ranges with the next local bytes.
fn moves<'a>(
    (fabric, held): (&Fabric, &[Arc<Pinned>]),
    offer: &'a Offer,
    unmoved: &mut Cursor<'_, Segment<'a>>,
    (direction, paths): (Direction, usize),
) -> Result<Vec<Move<'a>>, Error> {
    let mut moves = Vec::<Move>::new();
    let writable = direction == Direction::Read;
    for range in &offer.ranges {
        let keys = offer.keys.get(usize::from(range.region)).filter(|keys| keys.len() == paths);
        let keys = keys.ok_or_else(|| Error::unexpected("a key for each path"))?;
        let mut done = 0;
        for local in unmoved.pieces(range.len as usize) {
            let start = local.address();
            let len = local.len() as u64;
            let mut known = moves.last().map(|last| &last.pinned).into_iter().chain(held);
            let near = known.find(|pinned| pinned.holds(start, len, writable));
            let pinned = fabric.find_near(near, start, len, writable);
            let pinned = pinned.ok_or_else(|| io::Error::other("the memory is not registered"))?;
            moves.push(Move { local, pinned, address: range.address.wrapping_add(done), keys });
            done += len;
        }
        if done != u64::from(range.len) {
            return Err(Error::unexpected("ranges that add up to the payload"));
        }
    }
    if moves.is_empty() { Err(Error::unexpected("some ranges")) } else { Ok(moves) }
}

/// Over how many of these paths so many bytes are spread. They are the first ones.
pub(super) fn stripe_count(bytes: usize, paths: usize) -> usize {
    paths.clamp(1, (bytes / MIN_STRIPE_BYTES).max(1))
}

/// Cuts the moves into up to `paths` stripes of equal size.
fn stripe(moves: Vec<Move<'_>>, paths: usize) -> Vec<Vec<Move<'_>>> {
    let bytes: usize = moves.iter().map(|it| it.local.len()).sum();
    let each = bytes.div_ceil(stripe_count(bytes, paths));
    let mut stripes = Vec::new();
    let mut room = 0;
    for mut rest in moves {
        while !rest.local.is_empty() {
            if room == 0 {
                stripes.push(Vec::new());
                room = each;
            }
            let (now, later) = rest.local.split_at(rest.local.len().min(room));
            stripes.last_mut().expect("there is one").push(Move { local: now, ..rest.clone() });
            rest.local = later;
            rest.address = rest.address.wrapping_add(now.len() as u64);
            room -= now.len();
        }
    }
    stripes
}

async fn next_offer(ends: &mut StreamHalves<'_, '_>) -> Result<Offer, Error> {
    let pick = |request: Request<'_>| match request {
        Request::Offer(offer) => Some(offer),
        _ => None,
    };
    ends.receiver.interjection(pick).await
}

/// Tells the peer that no path is left, so that it sends its request again in another way.
async fn give_up(fabric: &Fabric, on_gpu: bool, ends: &mut StreamHalves<'_, '_>) -> Error {
    let reply = if on_gpu {
        fabric.gpu_failed();
        Reply::Rdma(Err("its devices cannot reach its GPU memory".into()))
    } else {
        Reply::Transferred { paths: 0, work_requests: 0 }
    };
    // Closing with unread input would reset the connection, and lose the reply.
    if ends.send(&reply).await.is_ok() {
        ends.receiver.closed().await;
    }
    io::Error::other("every RDMA path has failed").into()
}

impl Channel {
    fn active(&self) -> Result<Arc<Fabric>, Error> {
        match &self.side {
            Some(Side::Active(fabric)) => Ok(fabric.clone()),
            _ => Err(Error::unexpected("queue pairs before their use")),
        }
    }

    /// Keeps this memory for the next transfers, and says whether the devices can reach all of it.
    pub(crate) fn hold<'p>(&mut self, memory: impl Iterator<Item = &'p Arc<Pinned>>) -> bool {
        let mut seen = std::collections::HashSet::new();
        self.held = memory.filter(|&pinned| seen.insert(Arc::as_ptr(pinned))).cloned().collect();
        self.active().is_ok_and(|fabric| self.held.iter().all(|pinned| fabric.reaches(pinned)))
    }

    /// Writes the spans, which are registered, to the peer. If dropped, it has let go of them.
    pub(crate) async fn push(
        &mut self,
        spans: &[Segment<'_>],
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<(), Error> {
        self.transfer(Direction::Write, spans, &[], ends).await.map(drop)
    }

    /// Fills the spans from the peer. `lens` cuts them into the values whose checksums are returned.
    pub(crate) async fn pull(
        &mut self,
        spans: &[SegmentMut<'_>],
        lens: &[usize],
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<u32>, Error> {
        let spans: Vec<Segment> = spans.iter().map(|&span| span.into()).collect();
        self.transfer(Direction::Read, &spans, lens, ends).await
    }

    async fn transfer(
        &mut self,
        direction: Direction,
        spans: &[Segment<'_>],
        lens: &[usize],
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<u32>, Error> {
        let fabric = self.active()?;
        let mut sums = Checksums::new(lens);
        let mut unsummed = Cursor::new(spans);
        let mut unsummed_bytes = 0;
        let mut left: usize = spans.iter().map(|span| span.len()).sum();
        while left > 0 {
            let offer = next_offer(ends).await?;
            let mut unmoved = unsummed.clone();
            unmoved.advance(unsummed_bytes);
            let moves =
                moves((&fabric, &self.held), &offer, &mut unmoved, (direction, self.paths.len()))?;
            let bytes: usize = moves.iter().map(|it| it.local.len()).sum();
            // The last offer's bytes are summed while the devices move this one's.
            let sum = async { sums.advance(unsummed.clone(), unsummed_bytes) };
            let moving = self.move_all(&fabric, direction, moves, ends);
            let work_requests = tokio::join!(biased; moving, sum).0?;
            unsummed.advance(std::mem::replace(&mut unsummed_bytes, bytes));
            left -= bytes;
            fabric.stats().bytes += bytes as u64;
            ends.send(&Reply::Transferred { paths: mask(&self.paths), work_requests }).await?;
        }
        sums.advance(unsummed, unsummed_bytes);
        Ok(sums.done)
    }

    /// What a failed path had is moved again by the others.
    async fn move_all(
        &mut self,
        fabric: &Fabric,
        direction: Direction,
        mut moves: Vec<Move<'_>>,
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<u32, Error> {
        let on_gpu = moves.iter().any(|it| it.local.device().is_some());
        let mut work_requests = 0;
        while !moves.is_empty() {
            let paths = self.paths.iter().flatten().count();
            if paths == 0 {
                return Err(give_up(fabric, on_gpu, ends).await);
            }
            let stripes = stripe(std::mem::take(&mut moves), paths);
            let outcomes = self.run(fabric, direction, &stripes, Duration::MAX, ends).await?;
            for (stripe, outcome) in stripes.into_iter().zip(outcomes) {
                match outcome {
                    Some(count) => work_requests += count as u32,
                    None => moves.extend(stripe),
                }
            }
        }
        if on_gpu {
            fabric.gpu_worked();
        }
        Ok(work_requests)
    }

    /// Gives each stripe a path, and returns its work requests, or `None` if the path has failed.
    async fn run(
        &mut self,
        fabric: &Fabric,
        direction: Direction,
        stripes: &[Vec<Move<'_>>],
        limit: Duration,
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<usize>>, Error> {
        let mut runs = Vec::new();
        let activity = ends.activity;
        let paths = self.paths.iter_mut().enumerate().filter(|(_, path)| path.is_some());
        for (stripe, (index, slot)) in stripes.iter().zip(paths) {
            let Path { queue_pair, device } = slot.take().expect("filtered");
            let mut segments = Vec::with_capacity(stripe.len());
            for Move { local, pinned, address, keys } in stripe {
                let region = &fabric.regions(pinned)?[device];
                segments.push(Work { local: *local, region, address: *address, key: keys[index] });
            }
            runs.push(async move {
                let run =
                    queue_pair.run(direction, &segments, fabric.settings.poll, || activity.note());
                let silent = |_| Err(io::Error::other(format!("no answer in {limit:?}")));
                let outcome = tokio::time::timeout(limit, run).await.unwrap_or_else(silent);
                let (queue_pair, count) = outcome
                    .map_err(|error| {
                        tracing::warn!("an RDMA path has failed: {error}");
                        fabric.stats().failed_paths += 1;
                    })
                    .ok()?;
                fabric.stats().work_requests += count as u64;
                *slot = Some(Path { queue_pair, device });
                Some(count)
            });
        }
        // A peer that has given up closes the stream long before the device's retries end.
        tokio::select! {
            biased;
            error = ends.receiver.read_ahead() => Err(error),
            outcomes = join_all(runs) => Ok(outcomes),
        }
    }

    /// Ends the set-up: drops the paths that carry no probe within `limit`, and tells the peer. Some
    /// devices retry for seconds, whatever they are told.
    pub(super) async fn try_paths(
        &mut self,
        limit: Duration,
        ends: &mut StreamHalves<'_, '_>,
    ) -> Result<(), Error> {
        next_offer(ends).await?;
        let nothing = vec![Vec::new(); self.paths.len()];
        self.run(&*self.active()?, Direction::Write, &nothing, limit, ends).await?;
        ends.send(&Reply::Transferred { paths: mask(&self.paths), work_requests: 0 }).await
    }
}
