//! The active side of a transfer, which moves a payload between its registered memory and the
//! ranges that the peer offers.
//!
//! Each offer is cut into *stripes* of equal size, one for each path. If a path fails, the
//! remaining paths move its stripe again.

use super::local::LocalBytes;
use crate::checksums::Checksums;
use crate::rdma::{Channel, Fabric, Path, Pinned, Side, mask};
use crate::{Activity, Error, StreamHalves};
use futures_util::future::join_all;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::{Offer, RemoteError, Reply, Request};
use tensortier_platform::rdma::{Local, QueuePair, Work};
use tensortier_platform::{CursorMut, InFlight, Piece, Segment, SegmentMut};

/// A smaller stripe costs more in work requests than another device gains.
const MIN_STRIPE_BYTES: usize = 256 << 10;

/// Contiguous local bytes, and their address at the peer.
struct Move<'a, 'o> {
    local: LocalBytes<'a>,
    /// How many of the offer's bytes come before these.
    position: usize,
    pinned: Arc<Pinned>,
    address: u64,
    /// The remote key for each path.
    keys: &'o [u32],
}

impl Move<'_, '_> {
    /// Removes the first `len` bytes and returns them.
    fn take_front(&mut self, len: usize) -> Self {
        let front =
            Self { local: self.local.take_front(len), pinned: self.pinned.clone(), ..*self };
        self.position += len;
        self.address = self.address.wrapping_add(len as u64);
        front
    }
}

/// Pairs the offer's ranges with the next local bytes.
fn moves<'a, 'o>(
    (fabric, held): (&Fabric, &[Arc<Pinned>]),
    offer: &'o Offer,
    unmoved: &mut CursorMut<LocalBytes<'a>>,
    paths: usize,
) -> Result<Vec<Move<'a, 'o>>, Error> {
    let mut moves = Vec::<Move>::new();
    let mut position = 0;
    for range in &offer.ranges {
        let keys = offer.keys.get(usize::from(range.region)).filter(|keys| keys.len() == paths);
        let keys = keys.ok_or_else(|| Error::unexpected("a key for each path"))?;
        let mut done = 0;
        for local in unmoved.pieces(range.len as usize) {
            let start = local.address();
            let len = local.len() as u64;
            let writable = local.is_target();
            let mut known = moves.last().map(|last| &last.pinned).into_iter().chain(held);
            let near = known.find(|pinned| pinned.holds(start, len, writable));
            let pinned = fabric.find_near(near, start, len, writable);
            let pinned = pinned.ok_or_else(|| io::Error::other("the memory is not registered"))?;
            let address = range.address.wrapping_add(done);
            moves.push(Move { local, position, pinned, address, keys });
            position += len as usize;
            done += len;
        }
        if done != u64::from(range.len) {
            return Err(Error::unexpected("ranges that add up to the payload"));
        }
    }
    if moves.is_empty() { Err(Error::unexpected("some ranges")) } else { Ok(moves) }
}

/// How many of `paths` carry a stripe of an offer of this size. The first paths are the ones used.
pub(super) fn stripe_count(bytes: usize, paths: usize) -> usize {
    paths.clamp(1, (bytes / MIN_STRIPE_BYTES).max(1))
}

/// Cuts the moves into up to `paths` stripes of equal size.
fn stripe<'a, 'o>(moves: Vec<Move<'a, 'o>>, paths: usize) -> Vec<Vec<Move<'a, 'o>>> {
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
            let len = rest.local.len().min(room);
            stripes.last_mut().expect("there is one").push(rest.take_front(len));
            room -= len;
        }
    }
    stripes
}

/// Moves a stripe on one queue pair. The stripe has its bytes back afterwards, also after a failure.
async fn run_stripe(
    queue_pair: QueuePair,
    stripe: &mut [Move<'_, '_>],
    work: &[Work<'_>],
    (poll, limit): (Duration, Duration),
    activity: &Activity,
) -> io::Result<(QueuePair, usize)> {
    let mut sources = Vec::new();
    let mut targets = Vec::new();
    for next in stripe.iter_mut() {
        match &mut next.local {
            LocalBytes::Source(source) => sources.push(*source),
            LocalBytes::Target(target) => targets.push(std::mem::take(target)),
        }
    }
    let local =
        if targets.is_empty() { Local::Sources(&sources) } else { Local::Targets(&mut targets) };
    let run = queue_pair.run(local, work, poll, || activity.note());
    let outcome = tokio::time::timeout(limit, run).await;
    for (next, target) in stripe.iter_mut().zip(targets) {
        next.local = LocalBytes::Target(target);
    }
    outcome.unwrap_or_else(|_| Err(io::Error::other(format!("no answer in {limit:?}"))))
}

async fn next_offer(halves: &mut StreamHalves<'_, '_>) -> Result<Offer, Error> {
    let pick = |request: Request<'_>| match request {
        Request::Offer(offer) => Some(offer),
        _ => None,
    };
    halves.receiver.next_matching(pick).await
}

/// Tells the peer that no path is left, so that it sends its request again in another way.
async fn give_up(fabric: &Fabric, on_gpu: bool, halves: &mut StreamHalves<'_, '_>) -> Error {
    let reply = if on_gpu {
        fabric.gpu_failed();
        Reply::Rdma(Err(RemoteError::new("its devices cannot reach its GPU memory")))
    } else {
        Reply::Transferred { paths: 0, work_requests: 0 }
    };
    // Closing with unread input would reset the connection, and lose the reply.
    if halves.send(&reply).await.is_ok() {
        halves.receiver.closed().await;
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

    /// On the active side: keeps this memory registered for the next transfers, in place of what it
    /// kept before. Returns whether the devices can reach all of it.
    pub fn hold<'p>(&mut self, memory: impl Iterator<Item = &'p Arc<Pinned>>) -> bool {
        let mut seen = std::collections::HashSet::new();
        self.held = memory.filter(|&pinned| seen.insert(Arc::as_ptr(pinned))).cloned().collect();
        self.active().is_ok_and(|fabric| self.held.iter().all(|pinned| fabric.reaches(pinned)))
    }

    /// Writes the spans, which must be registered, to the peer. If dropped, nothing touches them
    /// any more.
    pub(crate) async fn push(
        &mut self,
        spans: &[Segment<'_>],
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<(), Error> {
        self.transfer(LocalBytes::sources(spans), &[], halves).await.map(drop)
    }

    /// Fills the spans, which must allow RDMA writes, from the peer. Returns the checksums of the
    /// values whose lengths are `lens`. If dropped, nothing touches the spans any more.
    pub(crate) async fn pull(
        &mut self,
        spans: &mut [SegmentMut<'_>],
        lens: &[usize],
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<u32>, Error> {
        let mut targets = InFlight::new(spans);
        self.transfer(LocalBytes::targets(targets.segments_mut()), lens, halves).await
    }

    async fn transfer(
        &mut self,
        local: Vec<LocalBytes<'_>>,
        lens: &[usize],
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<u32>, Error> {
        let fabric = self.active()?;
        let mut sums = Checksums::new(lens);
        let mut left: usize = local.iter().map(Piece::len).sum();
        let mut unmoved = CursorMut::new(local);
        let mut unsummed = Vec::new();
        while left > 0 {
            let offer = next_offer(halves).await?;
            let moves = moves((&fabric, &self.held), &offer, &mut unmoved, self.paths.len())?;
            let bytes: usize = moves.iter().map(|it| it.local.len()).sum();
            // The last offer's bytes are summed while the devices move this one's.
            let sum = async { sums.add(unsummed.iter().map(LocalBytes::as_segment)) };
            let moving = self.move_all(&fabric, moves, halves);
            let (moved, work_requests) = tokio::join!(biased; moving, sum).0?;
            unsummed = moved;
            left -= bytes;
            fabric.stats().bytes += bytes as u64;
            halves.send(&Reply::Transferred { paths: mask(&self.paths), work_requests }).await?;
        }
        sums.add(unsummed.iter().map(LocalBytes::as_segment));
        Ok(sums.into_sums())
    }

    /// Returns the local bytes in their order, and the work requests that moving them took. What a
    /// failed path had is moved again by the others.
    async fn move_all<'a>(
        &mut self,
        fabric: &Fabric,
        mut moves: Vec<Move<'a, '_>>,
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<(Vec<LocalBytes<'a>>, u32), Error> {
        let on_gpu = moves.iter().any(|it| it.local.device().is_some());
        let mut moved = Vec::with_capacity(moves.len());
        let mut work_requests = 0;
        while !moves.is_empty() {
            let paths = self.paths.iter().flatten().count();
            if paths == 0 {
                return Err(give_up(fabric, on_gpu, halves).await);
            }
            let mut stripes = stripe(std::mem::take(&mut moves), paths);
            let outcomes = self.run(fabric, &mut stripes, Duration::MAX, halves).await?;
            for (stripe, outcome) in stripes.into_iter().zip(outcomes) {
                work_requests += outcome.unwrap_or(0) as u32;
                if outcome.is_some() { &mut moved } else { &mut moves }.extend(stripe);
            }
        }
        if on_gpu {
            fabric.gpu_worked();
        }
        moved.sort_unstable_by_key(|it| it.position);
        Ok((moved.into_iter().map(|it| it.local).collect(), work_requests))
    }

    /// Runs each stripe on its own path. Returns for each the number of work requests, or `None` if
    /// its path has failed.
    async fn run(
        &mut self,
        fabric: &Fabric,
        stripes: &mut [Vec<Move<'_, '_>>],
        limit: Duration,
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<Vec<Option<usize>>, Error> {
        // The work borrows its regions from here, since the stripes are borrowed exclusively.
        let memory: Vec<_> = stripes.iter().flatten().map(|it| it.pinned.clone()).collect();
        let mut memory = memory.iter();
        let mut runs = Vec::new();
        let activity = halves.activity;
        let paths = self.paths.iter_mut().enumerate().filter(|(_, path)| path.is_some());
        for (stripe, (index, entry)) in stripes.iter_mut().zip(paths) {
            let Path { queue_pair, device } = entry.take().expect("filtered");
            let mut work = Vec::with_capacity(stripe.len());
            for (Move { address, keys, .. }, pinned) in stripe.iter().zip(&mut memory) {
                let region = &fabric.regions(pinned)?[device];
                work.push(Work { region, address: *address, key: keys[index] });
            }
            runs.push(async move {
                let times = (fabric.settings.poll, limit);
                let (queue_pair, count) = run_stripe(queue_pair, stripe, &work, times, activity)
                    .await
                    .map_err(|error| {
                        tracing::warn!("an RDMA path has failed: {error}");
                        fabric.stats().failed_paths += 1;
                    })
                    .ok()?;
                fabric.stats().work_requests += count as u64;
                *entry = Some(Path { queue_pair, device });
                Some(count)
            });
        }
        // A peer that has given up closes the stream long before the device's retries end.
        tokio::select! {
            biased;
            error = halves.receiver.read_ahead() => Err(error),
            outcomes = join_all(runs) => Ok(outcomes),
        }
    }

    /// Ends the set-up: drops the paths that carry no probe within `limit`, and tells the peer. Some
    /// devices retry for seconds, whatever they are told.
    pub(super) async fn try_paths(
        &mut self,
        limit: Duration,
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<(), Error> {
        next_offer(halves).await?;
        let mut nothing: Vec<_> = self.paths.iter().map(|_| Vec::new()).collect();
        self.run(&*self.active()?, &mut nothing, limit, halves).await?;
        halves.send(&Reply::Transferred { paths: mask(&self.paths), work_requests: 0 }).await
    }
}
