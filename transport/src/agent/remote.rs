//! The dialling side: a loaded agent, its streams, and the notifications on their way to it.

use super::ranges::{self, Held, Range, claim_local};
use super::wire::{Answer, Ask, Direction, Hello, Info};
use super::{Error, MAX_NOTIFICATION_BYTES, Shared};
use crate::{ConnectOptions, Pool, Stage, Stream, StreamHalves, Transport, background, trailer};
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use tensortier_common::limits::check_range;
use tensortier_common::wire::{Refusal, Request, Route};
use tensortier_platform::Claim;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

pub const CHUNK_BYTES: NonZeroUsize = NonZeroUsize::new(512 << 10).unwrap();
/// Transfers that move at once. Further ones wait their turn.
const MOVING_TRANSFERS: usize = 8;
pub const MAX_UNSENT_NOTIFICATIONS: usize = 65_536;
/// Streams that may break under one notification. The receiver drops repeats.
const ATTEMPTS: usize = 3;

pub struct Remote {
    pub info: Info,
    dial: ConnectOptions,
    hello: Hello,
    pool: Mutex<Arc<Pool<Hello>>>,
    turns: Semaphore,
    outbox: Mutex<mpsc::Sender<Letter>>,
    invalidated: watch::Sender<bool>,
}

/// The local side of a transfer.
struct Payload<'a> {
    agent: &'a Shared,
    direction: Direction,
    held: &'a Held,
    claim: Claim,
}

struct Letter {
    ask: Ask,
    /// It is dropped unsent if this closes.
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
    /// It goes whether or not the future is awaited.
    pub fn send(self) -> impl Future<Output = Result<(), Error>> {
        let _ = self.due.send(());
        async { self.outcome.await.unwrap_or(Err(self.ended)) }
    }
}

fn failure(info: &Info, error: crate::Error) -> Error {
    let Info { name, address, .. } = info;
    match error {
        crate::Error::Device(why) => Error::Device(why.to_string()),
        crate::Error::Unusable(why) => Error::Refused(format!("cannot use agent {name:?}: {why}")),
        crate::Error::Refused(Refusal::Token) => Error::Refused(format!(
            "agent {name:?} and this one must have the same token, or both none"
        )),
        crate::Error::Refused(Refusal::NotMember(_)) => Error::Unreachable(format!(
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
    local: Option<Payload<'a>>,
    /// The length of each local range.
    lens: Vec<usize>,
    timeout: std::time::Duration,
}

impl<F: Fn(Route) -> Vec<u8> + Send> crate::RoundTrip for Exchange<'_, F> {
    type Answer = Answer;

    fn payload_bytes(&self) -> u64 {
        self.lens.iter().sum::<usize>() as u64
    }

    async fn run(&mut self, stream: &mut Stream, route: Route) -> Result<Answer, crate::Error> {
        stream.sender.queue(&Request::Agent((self.request)(route)));
        let trailer = trailer(self.list);
        stream.sender.send_payload(&[self.list.into(), trailer[..].into()], CHUNK_BYTES).await?;
        let answer = Answer::read(stream.receiver.reply().await?)?;
        let (&Answer::Moving(route), Some(local)) = (&answer, &mut self.local) else {
            return Ok(answer);
        };
        let Payload { agent, direction, held, claim } = local;
        let mut ring = None;
        let quota = (&agent.own_share, self.timeout);
        let buffer = agent.fabric.staging_buffer_for(held.staged_device(route), quota, &mut ring);
        let mut buffer = stream.activity.exempt(buffer).await?;
        let mut halves = StreamHalves {
            receiver: &mut stream.receiver,
            sender: &tokio::sync::Mutex::new(&mut stream.sender),
            activity: &stream.activity,
            chunk_bytes: CHUNK_BYTES,
            stage: Stage::on(&mut buffer),
        };
        let lens = &self.lens;
        match (*direction, route) {
            (Direction::Write, Route::Rdma) => {
                drop(stream.rdma.offer_source(claim.segments(), lens, false, &mut halves).await?)
            }
            (Direction::Write, _) => ranges::send(claim, &mut halves).await?,
            (Direction::Read, Route::Rdma) => {
                let mut targets = claim.segments_mut();
                drop(stream.rdma.offer_target(&mut targets, lens, false, &mut halves).await?)
            }
            (Direction::Read, _) => ranges::receive(claim, &mut halves).await?,
        }
        Answer::read(halves.receiver.reply().await?)
    }
}

impl Remote {
    pub async fn connect(
        info: Info,
        dial: ConnectOptions,
        hello: Hello,
    ) -> Result<Arc<Self>, Error> {
        let pool = Pool::connect(&dial, hello.clone()).await;
        let pool = Mutex::new(pool.map_err(|error| failure(&info, error))?);
        let (outbox, letters) = mpsc::channel(MAX_UNSENT_NOTIFICATIONS);
        let turns = Semaphore::new(MOVING_TRANSFERS);
        let invalidated = watch::Sender::new(false);
        let remote =
            Arc::new(Self { info, dial, hello, pool, turns, outbox: outbox.into(), invalidated });
        background().spawn(post(Arc::downgrade(&remote), letters));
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
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut invalidated = self.invalidated.subscribe();
        tokio::select! {
            biased;
            _ = invalidated.wait_for(|invalidated| *invalidated) => Err(self.ended()),
            outcome = work => outcome,
        }
    }

    async fn reconnect(&self) -> Result<Arc<Pool<Hello>>, crate::Error> {
        let pool = Pool::connect(&self.dial, self.hello.clone()).await?;
        *self.pool.lock() = pool.clone();
        Ok(pool)
    }

    async fn stream(&self) -> Result<(Arc<Pool<Hello>>, Stream), crate::Error> {
        let pool = self.pool.lock().clone();
        let pool = match pool.take().await {
            // A QUIC connection ends when either process has been paused for long.
            Err(crate::Error::Closed | crate::Error::Io(_)) => self.reconnect().await?,
            taken => return Ok((pool, taken?)),
        };
        pool.take().await.map(|stream| (pool, stream))
    }

    /// Sends a request and its list of ranges. The bytes of `local` move if the answer calls for that.
    async fn exchange<'a>(
        &self,
        request: impl Fn(Route) -> Vec<u8> + Send,
        list: &'a [u8],
        local: Option<Payload<'a>>,
    ) -> Result<Answer, crate::Error> {
        let lens = local.as_ref().map(|local| local.held.lens()).unwrap_or_default();
        let mut exchange = Exchange { request, list, local, lens, timeout: self.hello.timeout };
        let (pool, stream) = self.stream().await?;
        pool.round_trip(stream, &mut exchange).await
    }

    fn conclude(&self, answer: Result<Answer, crate::Error>) -> Result<(), Error> {
        let name = &self.info.name;
        match answer.map_err(|error| failure(&self.info, error))? {
            Answer::Done => Ok(()),
            Answer::Invalid(why) => Err(Error::Invalid(format!("at agent {name:?}, {why}"))),
            Answer::Full(why) => {
                Err(Error::Refused(format!("agent {name:?} is at a limit: {why}")))
            }
            Answer::Moving(_) => Err(failure(&self.info, crate::Error::unexpected("no payload"))),
        }
    }

    pub async fn check(&self, ranges: &[Range]) -> Result<bool, Error> {
        let list = ranges::encode(ranges);
        let ask = |_| Ask::Check { list_bytes: list.len() as u32 }.to_bytes();
        let checking = async {
            match self.exchange(ask, &list, None).await {
                Ok(Answer::Invalid(_)) => Ok(false),
                answer => self.conclude(answer).map(|()| true),
            }
        };
        self.while_valid(checking).await
    }

    pub async fn transfer(
        &self,
        agent: &Shared,
        direction: Direction,
        local: &Held,
        remote: &[Range],
    ) -> Result<(), Error> {
        let moving = async {
            let _turn = self.turns.acquire().await;
            let claim = claim_local(local, direction).await?;
            let payload = Payload { agent, direction, held: local, claim };
            let list = ranges::encode(remote);
            let ask = |route| {
                Ask::Transfer { direction, route, list_bytes: list.len() as u32 }.to_bytes()
            };
            self.conclude(self.exchange(ask, &list, Some(payload)).await)
        };
        self.while_valid(moving).await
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
            .try_send(Letter { ask: Ask::Notify { number, message }, due, outcome: report })
            .map_err(|_| {
                Error::Refused(format!(
                    "{MAX_UNSENT_NOTIFICATIONS} notifications are waiting to go to {:?}",
                    self.info.name
                ))
            })?;
        Ok(Reservation { due: make_due, outcome, ended: self.ended() })
    }

    async fn deliver(&self, ask: &Ask) -> Result<(), Error> {
        let mut attempts = 1..ATTEMPTS;
        loop {
            match self.exchange(|_| ask.to_bytes(), &[], None).await {
                Err(crate::Error::Closed | crate::Error::Io(_)) if attempts.next().is_some() => {}
                answer => return self.conclude(answer),
            }
        }
    }
}

/// Sends notifications one at a time, each once it is due.
async fn post(remote: Weak<Remote>, mut letters: mpsc::Receiver<Letter>) {
    while let Some(Letter { ask, due, outcome }) = letters.recv().await {
        if due.await.is_ok() {
            let Some(remote) = remote.upgrade() else { return };
            let _ = outcome.send(remote.while_valid(remote.deliver(&ask)).await);
        }
    }
}
