//! The connecting side: a loaded agent, its streams, and the notifications that are queued for it.

use crate::ranges::{self, PinnedRanges, Range, claim_local};
use crate::shared::{Shared, unless_set};
use crate::wire::{self, AgentRequest, Answer, CHUNK_BYTES, Hello, Info};
use crate::{Direction, Error, MAX_NOTIFICATION_BYTES};
use parking_lot::Mutex;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tensortier_common::limits::check_range;
use tensortier_common::wire::{Refusal, Request, Route};
use tensortier_platform::{Claim, Piece};
use tensortier_transport::{
    self as transport, ConnectOptions, Payload, PayloadHint, Pool, RoundTrip, RouteContext, Stage,
    Stream, StreamHalves, Transport, background, trailer,
};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

/// How many transfers to one agent move at once. Further ones wait.
const MOVING_TRANSFERS: usize = 8;
pub const MAX_UNSENT_NOTIFICATIONS: usize = 65_536;
/// How many streams one notification is tried on. The receiver drops repeats.
const ATTEMPTS: usize = 3;

/// Another agent that this one has loaded.
///
/// A transfer takes a permit, then claims its local memory, and then takes a stream from the pool.
/// Dropping it closes that stream. Notifications go through a queue that one background task sends
/// in order.
pub struct Remote {
    pub info: Info,
    options: ConnectOptions,
    hello: Hello,
    pool: Mutex<Arc<Pool<Hello>>>,
    permits: Semaphore,
    outbox: Mutex<mpsc::Sender<Notification>>,
    invalidated: watch::Sender<bool>,
}

/// The local side of a transfer.
struct LocalSide<'a> {
    agent: &'a Shared,
    direction: Direction,
    held: &'a PinnedRanges,
    claim: Claim,
}

struct Notification {
    request: AgentRequest,
    /// Resolves when the notification may be sent. If it closes instead, the notification is
    /// dropped.
    due: oneshot::Receiver<()>,
    outcome: oneshot::Sender<Result<(), Error>>,
}

/// A notification's place in the order. Dropping it gives the place up.
pub struct Reservation {
    due: oneshot::Sender<()>,
    outcome: oneshot::Receiver<Result<(), Error>>,
    ended: Error,
}

impl Reservation {
    /// Lets the notification be sent, whether or not the future is awaited.
    pub fn send(self) -> impl Future<Output = Result<(), Error>> {
        let _ = self.due.send(());
        async { self.outcome.await.unwrap_or(Err(self.ended)) }
    }
}

fn failure(info: &Info, error: transport::Error) -> Error {
    let Info { name, address, .. } = info;
    match error {
        transport::Error::Device(why) => Error::Device(why.to_string()),
        error if error.is_local() => Error::Refused(error.to_string()),
        transport::Error::Unusable(why) => {
            Error::Refused(format!("cannot use agent {name:?}: {why}"))
        }
        transport::Error::Refused(Refusal::Token) => Error::Refused(format!(
            "agent {name:?} and this one must have the same token, or both none"
        )),
        transport::Error::Refused(Refusal::NotMember(_)) => Error::Unreachable(format!(
            "agent {name:?} has gone, and another has its address {address}; load its new connection info"
        )),
        error => Error::Unreachable(format!("cannot reach agent {name:?} at {address}: {error}")),
    }
}

/// A request to another agent.
struct Exchange<'a, F> {
    /// Encodes the request, once the payload's route is known.
    request: F,
    /// The encoded list of remote ranges.
    list: &'a [u8],
    local: Option<LocalSide<'a>>,
    /// The length of each local range.
    lens: Vec<usize>,
    timeout: Duration,
}

impl<F: Fn(Route) -> Vec<u8> + Send> RoundTrip for Exchange<'_, F> {
    type Answer = Answer;

    fn payload(&self) -> PayloadHint {
        let gpu = self.local.as_ref().and_then(|local| local.held.devices().next());
        let first = self.local.as_ref().and_then(|local| local.claim.segments().first());
        let bytes = Some(self.lens.iter().sum::<usize>() as u64);
        PayloadHint { bytes, gpu, address: first.map(Piece::address) }
    }

    async fn run(&mut self, stream: &mut Stream, route: Route) -> Result<Answer, transport::Error> {
        stream.sender.queue(&Request::Agent((self.request)(route)));
        let trailer = trailer(self.list);
        stream.sender.send_payload(&[self.list.into(), trailer[..].into()], CHUNK_BYTES).await?;
        let answer = Answer::read(stream.receiver.reply().await?)?;
        let (&Answer::Moving(route), Some(local)) = (&answer, &mut self.local) else {
            return Ok(answer);
        };
        let LocalSide { agent, direction, held, claim } = local;
        let mut ring = None;
        let quota = (&agent.own_quota, self.timeout);
        let buffer = agent.fabric.staging_buffer_for(held.staged_device(route), quota, &mut ring);
        let mut buffer = stream.activity.exempt(buffer).await?;
        let halves = StreamHalves {
            receiver: &mut stream.receiver,
            sender: &tokio::sync::Mutex::new(&mut stream.sender),
            activity: &stream.activity,
            chunk_bytes: CHUNK_BYTES,
            stage: Stage::on(&mut buffer),
        };
        let mut context = RouteContext::new(halves, &mut stream.rdma, &mut stream.stripes);
        match direction {
            Direction::Write => {
                route.send_direct(&mut context, claim.segments(), &self.lens).await?
            }
            Direction::Read => {
                route.receive_direct(&mut context, claim.segments_mut(), &self.lens).await?
            }
        }
        Answer::read(context.halves.receiver.reply().await?)
    }
}

/// A request that is all in its frame.
struct FrameOnly(Request<'static>);

impl RoundTrip for FrameOnly {
    type Answer = Answer;

    fn payload(&self) -> PayloadHint {
        PayloadHint::SMALL
    }

    async fn run(&mut self, stream: &mut Stream, _: Route) -> Result<Answer, transport::Error> {
        stream.sender.send(&self.0).await?;
        Answer::read(stream.receiver.reply().await?)
    }
}

impl Remote {
    pub async fn connect(
        info: Info,
        options: ConnectOptions,
        hello: Hello,
    ) -> Result<Arc<Self>, Error> {
        let pool = Pool::connect(&options, hello.clone()).await;
        let pool = Mutex::new(pool.map_err(|error| failure(&info, error))?);
        let (outbox, queued) = mpsc::channel(MAX_UNSENT_NOTIFICATIONS);
        let permits = Semaphore::new(MOVING_TRANSFERS);
        let invalidated = watch::Sender::new(false);
        let remote = Arc::new(Self {
            info,
            options,
            hello,
            pool,
            permits,
            outbox: outbox.into(),
            invalidated,
        });
        background().spawn(send_notifications(Arc::downgrade(&remote), queued));
        Ok(remote)
    }

    pub fn transport(&self) -> Transport {
        self.pool.lock().link.transport()
    }

    pub fn invalidate(&self) {
        self.invalidated.send_replace(true);
    }

    fn ended(&self) -> Error {
        Error::Unreachable(format!("agent {:?} has been invalidated", self.info.name))
    }

    async fn while_valid<T>(
        &self,
        work: Pin<&mut impl Future<Output = Result<T, Error>>>,
    ) -> Result<T, Error> {
        unless_set(&self.invalidated, work).await.unwrap_or_else(|| Err(self.ended()))
    }

    async fn reconnect(&self) -> Result<Arc<Pool<Hello>>, transport::Error> {
        let pool = Pool::connect(&self.options, self.hello.clone()).await?;
        *self.pool.lock() = pool.clone();
        Ok(pool)
    }

    async fn stream(&self) -> Result<(Arc<Pool<Hello>>, Stream), transport::Error> {
        let pool = self.pool.lock().clone();
        let pool = match pool.take().await {
            // A QUIC connection ends when either process has been paused for long.
            Err(transport::Error::Closed | transport::Error::Io(_)) => {
                Box::pin(self.reconnect()).await?
            }
            taken => return Ok((pool, taken?)),
        };
        pool.take().await.map(|stream| (pool, stream))
    }

    /// Sends a request and its list of ranges. The bytes of `local` move if the answer calls for that.
    async fn exchange<'a>(
        &self,
        request: impl Fn(Route) -> Vec<u8> + Send,
        list: &'a [u8],
        local: Option<LocalSide<'a>>,
    ) -> Result<Answer, transport::Error> {
        let lens = local.as_ref().map(|local| local.held.lens()).unwrap_or_default();
        let mut exchange = Exchange { request, list, local, lens, timeout: self.hello.timeout };
        let (pool, stream) = self.stream().await?;
        pool.round_trip(stream, &mut exchange).await
    }

    async fn ask(&self, request: &AgentRequest) -> Result<Answer, transport::Error> {
        let (pool, stream) = self.stream().await?;
        pool.round_trip(stream, &mut FrameOnly(Request::Agent(request.to_bytes()))).await
    }

    /// A transfer of `len` bytes, for which [`wire::small_bytes`] holds.
    async fn small_transfer(
        &self,
        direction: Direction,
        mut claim: Claim,
        (ranges, len): (Vec<Range>, usize),
    ) -> Result<Answer, transport::Error> {
        let request = match direction {
            Direction::Read => AgentRequest::SmallRead { ranges },
            Direction::Write => {
                AgentRequest::SmallWrite { ranges, bytes: ranges::gather(&claim, len)? }
            }
        };
        match (self.ask(&request).await?, direction) {
            (Answer::Bytes(bytes), Direction::Read) => {
                ranges::scatter(&bytes, &mut claim, len).map(|()| Answer::Done)
            }
            (Answer::Done, Direction::Read) => Err(transport::Error::unexpected("bytes")),
            (answer, _) => Ok(answer),
        }
    }

    fn conclude(&self, answer: Result<Answer, transport::Error>) -> Result<(), Error> {
        let name = &self.info.name;
        match answer.map_err(|error| failure(&self.info, error))? {
            Answer::Done => Ok(()),
            Answer::Invalid(why) => Err(Error::Invalid(format!("at agent {name:?}, {why}"))),
            Answer::Full(why) => {
                Err(Error::Refused(format!("agent {name:?} is at a limit: {why}")))
            }
            Answer::Moving(_) | Answer::Bytes(_) => {
                Err(failure(&self.info, transport::Error::unexpected("no payload")))
            }
        }
    }

    pub async fn check(&self, ranges: &[Range]) -> Result<bool, Error> {
        let list = ranges::encode(ranges);
        let request = |_| AgentRequest::Check { list_bytes: list.len() as u32 }.to_bytes();
        let checking = async {
            match self.exchange(request, &list, None).await {
                Ok(Answer::Invalid(_)) => Ok(false),
                answer => self.conclude(answer).map(|()| true),
            }
        };
        self.while_valid(pin!(checking)).await
    }

    pub async fn transfer(
        &self,
        agent: &Shared,
        direction: Direction,
        local: &PinnedRanges,
        remote: Vec<Range>,
    ) -> Result<(), Error> {
        let moving = async {
            let _permit = self.permits.acquire().await;
            let claim = claim_local(local, direction).await?;
            if let Some(len) = wire::small_bytes(&remote) {
                return self.conclude(self.small_transfer(direction, claim, (remote, len)).await);
            }
            let payload = LocalSide { agent, direction, held: local, claim };
            let list = ranges::encode(&remote);
            let request = |route| {
                AgentRequest::Transfer { direction, route, list_bytes: list.len() as u32 }
                    .to_bytes()
            };
            self.conclude(Box::pin(self.exchange(request, &list, Some(payload))).await)
        };
        self.while_valid(pin!(moving)).await
    }

    pub fn reserve_notification(
        &self,
        agent: &Shared,
        message: Vec<u8>,
    ) -> Result<Reservation, Error> {
        check_range("a notification in bytes", message.len(), 0, MAX_NOTIFICATION_BYTES)?;
        let (make_due, due) = oneshot::channel();
        let (report, outcome) = oneshot::channel();
        // Under the lock, the numbers are in the order of the queue.
        let outbox = self.outbox.lock();
        let number = agent.next_notification.fetch_add(1, Ordering::Relaxed);
        outbox
            .try_send(Notification {
                request: AgentRequest::Notify { number, message },
                due,
                outcome: report,
            })
            .map_err(|_| {
                Error::Refused(format!(
                    "{MAX_UNSENT_NOTIFICATIONS} notifications are waiting to go to {:?}",
                    self.info.name
                ))
            })?;
        Ok(Reservation { due: make_due, outcome, ended: self.ended() })
    }

    async fn deliver(&self, request: &AgentRequest) -> Result<(), Error> {
        let mut attempts = 1..ATTEMPTS;
        loop {
            match self.ask(request).await {
                Err(transport::Error::Closed | transport::Error::Io(_))
                    if attempts.next().is_some() => {}
                answer => return self.conclude(answer),
            }
        }
    }
}

/// Sends notifications one at a time, each once it is due.
async fn send_notifications(remote: Weak<Remote>, mut queued: mpsc::Receiver<Notification>) {
    while let Some(Notification { request, due, outcome }) = queued.recv().await {
        if due.await.is_ok() {
            let Some(remote) = remote.upgrade() else { return };
            let _ = outcome.send(remote.while_valid(pin!(remote.deliver(&request))).await);
        }
    }
}
