//! A stream's queue pairs, and how the two ends set them up.

use super::backoff::PathBackoff;
use super::choice::pair;
use super::fabric::{Fabric, Pinned};
use super::settings::MAX_DEVICES;
use crate::staging::StagingQuota;
use crate::{Error, Stream, StreamHalves, background, random_id};
use bincode::{Decode, Encode};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::check_range;
use tensortier_common::wire::{self, Offer, RemoteError, Reply, Request};
use tensortier_platform::rdma::{Endpoint, QueuePair, Role, Tuning, lock_limit};
use tokio::time::Instant;

/// A path is given up within this part of the timeout, which leaves time to use another.
const TIMEOUTS_PER_PATH: u32 = 3;

/// One end of the path between two devices.
#[derive(Debug)]
pub(super) struct Path {
    pub queue_pair: QueuePair,
    /// Of this side's fabric.
    pub device: usize,
}

/// By the passive side's device.
pub(super) type Paths = Vec<Option<Path>>;

pub(super) fn mask<T>(paths: &[Option<T>]) -> u8 {
    paths.iter().rev().fold(0, |mask, path| mask << 1 | u8::from(path.is_some()))
}

/// It is empty until the stream first moves a large payload.
#[derive(Debug, Default)]
pub struct Channel {
    pub(super) paths: Paths,
    pub(super) side: Option<Side>,
    /// On the active side, memory that stays in use even if it is deregistered.
    pub(super) held: Vec<Arc<Pinned>>,
    pub(super) may_resend: bool,
}

#[derive(Debug, Clone)]
pub(super) enum Side {
    Passive(Arc<RdmaPeer>),
    Active(Arc<Fabric>),
}

#[derive(Encode, Decode)]
struct Agreement {
    /// For each endpoint that was proposed: none, if no device is of its kind.
    endpoints: Vec<Option<Result<Endpoint, RemoteError>>>,
    traffic_class: u8,
}

/// Connecting a queue pair waits for the neighbour's address, up to a second. It starts at once.
fn off_thread(
    connect: impl FnOnce() -> io::Result<Path> + Send + 'static,
) -> impl Future<Output = io::Result<Path>> {
    let task = background().spawn_blocking(connect);
    async { task.await? }
}

/// What the passive side's streams to one peer share.
#[derive(Debug)]
pub(crate) struct RdmaPeer {
    pub(super) fabric: Arc<Fabric>,
    pub(super) share: StagingQuota,
    pub(super) timeout: Duration,
    /// Never fall back to the stream itself.
    pub(super) required: bool,
    pub(super) rests: Mutex<PathBackoff>,
}

impl RdmaPeer {
    /// Tries RDMA on `stream`. The inner error says why it never will work, or if it is `required`,
    /// why it does not now.
    pub async fn open(
        fabric: &Arc<Fabric>,
        stream: &mut Stream,
        timeout: Duration,
        required: bool,
    ) -> Result<io::Result<Arc<Self>>, Error> {
        if let Err(why) = fabric.open(stream.local_address()?.ip()) {
            return Ok(Err(why));
        }
        let fabric = fabric.clone();
        let share = StagingQuota::default();
        let rests = Mutex::default();
        let crossing = Arc::new(Self { fabric, share, timeout, required, rests });
        if let Err(why) = crossing.set_up(stream, crossing.paths(|_, _| true)).await? {
            if required || crossing.paths(PathBackoff::is_paired) == 0 {
                return Ok(Err(why));
            }
            crossing.fabric.note_fallback(why);
        }
        // Under a limit, the time to learn that the ring does not fit is before any call.
        Ok(lock_limit().map_or(Ok(()), |_| crossing.fabric.staging().map(drop)).map(|()| crossing))
    }

    /// A bit for each device that `is_so`.
    fn paths(&self, is_so: impl Fn(&PathBackoff, usize) -> bool) -> u8 {
        let rests = self.rests.lock();
        let devices = 0..self.fabric.devices().len();
        devices.filter(|&device| is_so(&rests, device)).map(|device| 1 << device).sum()
    }

    pub fn is_working(&self) -> bool {
        self.required || self.paths(PathBackoff::is_working) != 0
    }

    pub(super) fn rest(&self, device: usize) {
        self.rests.lock().failed(device, Instant::now());
    }

    /// Has calls go on the stream itself for a while, unless RDMA is required.
    pub(super) fn rest_all(&self, why: impl std::fmt::Display) {
        (0..self.fabric.devices().len()).for_each(|device| self.rest(device));
        if !self.required {
            self.fabric.note_fallback(format_args!("it has failed on a payload ({why})"));
        }
    }

    /// Gives the stream every path that is worth trying, and returns whether it has one.
    pub async fn prepare(self: &Arc<Self>, stream: &mut Stream) -> Result<bool, Error> {
        let had = mask(&stream.rdma.paths);
        let now = Instant::now();
        if !self.required && self.rests.lock().are_silent(now, self.timeout) {
            self.rest_all("calls keep ending before a path answers");
        }
        let mut wanted = self.paths(|rests, device| rests.is_worth_trying(device, now));
        if wanted == 0 && !self.required {
            return Ok(false);
        }
        if wanted == 0 && had == 0 {
            wanted = self.paths(|_, _| true);
        }
        if wanted & !had == 0 {
            return Ok(had != 0);
        }
        let activity = stream.activity.clone();
        self.rests.lock().began(now);
        let outcome =
            activity.watch(self.timeout, Box::pin(self.set_up(stream, wanted | had))).await;
        self.rests.lock().ended();
        match outcome? {
            Ok(()) => Ok(true),
            Err(why) if self.required => Err(why.into()),
            Err(why) => {
                self.fabric.note_fallback(why);
                Ok(false)
            }
        }
    }

    async fn set_up(
        self: &Arc<Self>,
        stream: &mut Stream,
        wanted: u8,
    ) -> Result<io::Result<()>, Error> {
        stream.rdma = Channel { side: Some(Side::Passive(self.clone())), ..Channel::default() };
        let mut why = io::Error::other(format!(
            "no RDMA packet gets through from {:?}; check the fabric and its MTU, or name other devices",
            self.fabric.devices()
        ));
        let mtu = self.fabric.settings.mtu;
        let create = |(device, opened)| {
            let made = (wanted >> device & 1 == 1)
                .then(|| QueuePair::new(opened, Role::Passive, random_id() as u32, mtu))?;
            Some(Path { queue_pair: made.map_err(|error| why = error).ok()?, device })
        };
        let mut paths: Paths = self.fabric.devices().iter().enumerate().map(create).collect();
        let proposal: Vec<_> =
            paths.iter().map(|path| Some(path.as_ref()?.queue_pair.endpoint())).collect();
        stream.sender.send(&Request::Rdma(wire::to_bytes(&proposal))).await?;
        let Reply::Rdma(answer) = stream.receiver.reply().await? else {
            return Err(Error::unexpected("queue pairs"));
        };
        let unpaired;
        let mut alive = 0;
        match answer {
            Err(refusal) => {
                why = io::Error::other(format!("the peer has no RDMA: {refusal}"));
                unpaired = mask(&paths);
            }
            Ok(agreement) => {
                let Agreement { endpoints, traffic_class } = wire::decode(&agreement)?;
                let tuning = Tuning { traffic_class, timeout: self.timeout };
                unpaired = mask(&paths) & !mask(&endpoints);
                let connect =
                    |(slot, theirs): (&mut Option<Path>, Option<Result<_, RemoteError>>)| {
                        let (mut path, theirs) = slot.take().zip(theirs)?;
                        Some(off_thread(move || {
                            path.queue_pair
                                .connect(&theirs.map_err(io::Error::other)?, tuning)
                                .map(|()| path)
                        }))
                    };
                let connecting: Vec<_> = paths.iter_mut().zip(endpoints).map(connect).collect();
                for (slot, task) in paths.iter_mut().zip(connecting) {
                    *slot = OptionFuture::from(task)
                        .await
                        .and_then(|path| path.map_err(|error| why = error).ok());
                }
                // An empty offer has the peer try each path.
                stream.sender.send(&Request::Offer(Offer::default())).await?;
                let Reply::Transferred { paths, .. } = stream.receiver.reply().await? else {
                    return Err(Error::unexpected("the paths that work"));
                };
                alive = paths;
            }
        }
        for device in (0..paths.len()).filter(|device| wanted >> device & 1 == 1) {
            paths[device].take_if(|_| alive >> device & 1 == 0);
            if unpaired >> device & 1 == 1 {
                self.rests.lock().unpaired(device);
            } else if paths[device].is_none() {
                self.rest(device);
                self.fabric.stats().failed_paths += 1;
            }
        }
        stream.rdma.paths = paths;
        Ok(if mask(&stream.rdma.paths) == 0 { Err(why) } else { Ok(()) })
    }
}

impl Channel {
    /// Whether an offer has failed in a way that its next attempt, on another stream, will avoid.
    pub fn may_resend(&self) -> bool {
        self.may_resend
    }

    /// Answers a [`Request::Rdma`]. `fabric` is open, or says why there is none.
    pub async fn accept(
        &mut self,
        fabric: Result<&Arc<Fabric>, RemoteError>,
        proposal: &[u8],
        timeout: Duration,
        halves: &mut StreamHalves<'_, '_>,
    ) -> Result<(), Error> {
        *self = Self::default();
        let proposal: Vec<Option<Endpoint>> = wire::decode(proposal)?;
        check_range("the number of RDMA devices", proposal.len(), 1, MAX_DEVICES)?;
        let fabric = match fabric {
            Ok(fabric) => fabric,
            Err(why) => return halves.send(&Reply::Rdma(Err(why))).await,
        };
        let own: Vec<_> = fabric.devices().iter().map(|device| device.port()).collect();
        let theirs: Vec<_> = proposal.iter().map(|it| it.map(|it| (it.network, it.gid))).collect();
        let pairs = pair(&own, &theirs);
        if mask(&pairs) == 0 {
            let why = format!("none of {:?} is of the same kind; name devices", fabric.devices());
            return halves.send(&Reply::Rdma(Err(RemoteError(why)))).await;
        }
        let traffic_class = fabric.settings.traffic_class;
        let tuning = Tuning { traffic_class, timeout: timeout / TIMEOUTS_PER_PATH };
        let mtu = fabric.settings.mtu;
        let connect = |device: usize, theirs: Endpoint| {
            let opened = fabric.devices()[device].clone();
            off_thread(move || {
                let mut queue_pair =
                    QueuePair::new(&opened, Role::Active, random_id() as u32, mtu)?;
                queue_pair.connect(&theirs, tuning).map(|()| Path { queue_pair, device })
            })
        };
        let connecting: Vec<_> = pairs
            .into_iter()
            .zip(proposal)
            .map(|(device, theirs)| Some(connect(device?, theirs?)))
            .collect();
        let mut endpoints = Vec::new();
        for task in connecting {
            let path = OptionFuture::from(task).await;
            endpoints.push(path.as_ref().map(|path| {
                path.as_ref().map(|path| path.queue_pair.endpoint()).map_err(RemoteError::new)
            }));
            self.paths.push(path.and_then(Result::ok));
        }
        self.side = Some(Side::Active(fabric.clone()));
        halves
            .send(&Reply::Rdma(Ok(wire::to_bytes(&Agreement { endpoints, traffic_class }))))
            .await?;
        self.try_paths(tuning.timeout, halves).await
    }
}
