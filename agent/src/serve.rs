//! The accepting side, which serves the requests of the agents that have loaded this one.

use crate::limits::{MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES};
use crate::ranges::{self, PinnedRanges, RangeError};
use crate::shared::Shared;
use crate::wire::{AgentRequest, Answer, CHUNK_BYTES, Direction, Hello};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::{MAX_TIMEOUT, MIN_TIMEOUT, check_range};
use tensortier_common::wire::{self, Greeting, Request, Route};
use tensortier_platform::Access;
use tensortier_transport::rdma::Channel;
use tensortier_transport::{
    Accepted, Error, HandshakePermit, Listener, PAUSE_AFTER_ACCEPT_ERROR, Payload, RouteContext,
    Stage, Stream, StreamHalves, Token, greet, heartbeat,
};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub const MAX_STREAMS: usize = 8192;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A peer may stall in a request for this many of this agent's timeouts.
const STALL_TIMEOUTS: u32 = 3;

/// Accepts streams and serves each in its own task, until the agent is closed.
pub async fn accept(agent: Arc<Shared>, mut listener: Listener) {
    let mut streams = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = streams.join_next() => continue,
            () = agent.until_closed() => break,
        };
        match accepted {
            Ok(accepted) if streams.len() < MAX_STREAMS => {
                let agent = agent.clone();
                let greeting = listener.greeting().clone();
                streams.spawn(async move {
                    let Accepted { mut stream, permit, connection: _in_use, .. } = accepted;
                    let Err(error) = serve_stream(&agent, greeting, &mut stream, permit).await;
                    stream.send_refusal(&error).await;
                    match (&agent.info.name, error) {
                        (name, Error::Device(error)) => {
                            tracing::error!("agent {name:?} cannot serve a transfer: {error}")
                        }
                        (name, error) => {
                            tracing::debug!("a stream to agent {name:?} has ended: {error}")
                        }
                    }
                });
            }
            Ok(_) => tracing::warn!("an agent has {MAX_STREAMS} connections, and refuses another"),
            Err(_) => sleep(PAUSE_AFTER_ACCEPT_ERROR).await,
        }
    }
    streams.shutdown().await;
    listener.close().await;
}

async fn handshake(
    agent: &Shared,
    greeting: Greeting,
    stream: &mut Stream,
) -> Result<Hello, Error> {
    let token = Token::combine(agent.info.secret, agent.token.as_ref());
    let (hello, _) = greet::<Hello>(stream, &greeting, Some(&token)).await?;
    check_range("a name's length in bytes", hello.name.len(), 1, MAX_NAME_BYTES)?;
    check_range("timeout", hello.timeout, MIN_TIMEOUT, MAX_TIMEOUT)?;
    stream.sender.send(&Answer::Done.frame()).await.map(|()| hello)
}

async fn serve_stream(
    agent: &Shared,
    greeting: Greeting,
    stream: &mut Stream,
    permit: HandshakePermit,
) -> Result<Infallible, Error> {
    let hello = timeout(HANDSHAKE_TIMEOUT, handshake(agent, greeting, stream));
    let hello = permit.run(hello).await.ok_or(Error::Closed)?;
    let hello = hello.unwrap_or(Err(Error::Silent(HANDSHAKE_TIMEOUT)))?;
    let sender = &Mutex::new(&mut stream.sender);
    let activity = &stream.activity;
    let halves = StreamHalves {
        receiver: &mut stream.receiver,
        sender,
        activity,
        chunk_bytes: CHUNK_BYTES,
        stage: Stage::default(),
    };
    let mut handler = RequestHandler { agent, hello: &hello, halves, rdma: &mut stream.rdma };
    loop {
        handler.halves.receiver.readable().await?;
        let serving = pin!(handler.serve_next());
        tokio::select! {
            biased;
            served = activity.watch(STALL_TIMEOUTS * agent.options.timeout, serving) => served?,
            error = heartbeat(sender, hello.timeout) => return Err(error),
        }
    }
}

/// Serves the requests of one stream, one at a time.
struct RequestHandler<'a, 'stream> {
    agent: &'a Shared,
    hello: &'a Hello,
    halves: StreamHalves<'a, 'stream>,
    rdma: &'a mut Channel,
}

impl RequestHandler<'_, '_> {
    async fn serve_next(&mut self) -> Result<(), Error> {
        let request = match wire::decode(&self.halves.receiver.frame().await?)? {
            Request::Agent(request) => wire::decode(&request)?,
            Request::Rdma(proposal) => {
                let fabric = self.agent.no_rdma.clone().map_or(Ok(&self.agent.fabric), Err);
                return self
                    .rdma
                    .accept(fabric, &proposal, self.hello.timeout, &mut self.halves)
                    .await;
            }
            _ => return Err(Error::unexpected("an agent's request")),
        };
        let answer = match request {
            AgentRequest::Check { list_bytes } => self
                .hold(list_bytes, false)
                .await?
                .map_or_else(|error| Answer::Invalid(error.to_string()), |_| Answer::Done),
            AgentRequest::Notify { number, message } => {
                check_range("a notification in bytes", message.len(), 0, MAX_NOTIFICATION_BYTES)?;
                let sender = (self.hello.sender, &*self.hello.name);
                self.agent
                    .inbox
                    .deliver(sender, number, message)
                    .map_or_else(|error| Answer::Full(error.to_string()), |()| Answer::Done)
            }
            AgentRequest::Transfer { direction, route, list_bytes } => {
                match self.hold(list_bytes, direction == Direction::Write).await? {
                    Ok(held) => self.transfer(direction, route, &held).await?,
                    Err(error) => Answer::Invalid(error.to_string()),
                }
            }
        };
        self.halves.send(&answer.frame()).await
    }

    /// Receives a request's list of ranges, and keeps their memory registered.
    async fn hold(
        &mut self,
        list_bytes: u32,
        writable: bool,
    ) -> Result<Result<PinnedRanges, RangeError>, Error> {
        let list = self.halves.receive_bytes(ranges::check_list_bytes(list_bytes)?).await?;
        Ok(PinnedRanges::new(&self.agent.fabric, &ranges::decode(&list), writable))
    }

    async fn transfer(
        &mut self,
        direction: Direction,
        route: Route,
        held: &PinnedRanges,
    ) -> Result<Answer, Error> {
        // The wait has a limit, since two transfers may each have claimed the other's target.
        let access = if direction == Direction::Write { Access::Write } else { Access::Read };
        let limit = STALL_TIMEOUTS * self.agent.options.timeout;
        let mut claim = match self.halves.activity.exempt(timeout(limit, held.claim(access))).await
        {
            Ok(Ok(claim)) => claim,
            Ok(Err(error)) => return Ok(Answer::Invalid(error.to_string())),
            Err(_) => {
                return Ok(Answer::Full(format!("the ranges have been in use for {limit:?}")));
            }
        };
        let by_rdma = route == Route::Rdma && self.rdma.hold(held.pinned());
        let route = if by_rdma { Route::Rdma } else { Route::Inline };
        let Shared { fabric, served_quota, .. } = self.agent;
        let mut ring = None;
        let buffer = fabric.staging_buffer_for(
            held.staged_device(route),
            (served_quota, self.hello.timeout),
            &mut ring,
        );
        let mut buffer = self.halves.activity.exempt(buffer).await?;
        let mut halves = self.halves.with_stage(Stage::on(&mut buffer));
        halves.send(&Answer::Moving(route).frame()).await?;
        let observer =
            self.agent.options.on_write.clone().filter(|_| direction == Direction::Write);
        let observing = observer.map(|observer| {
            let ranges = held.ranges();
            tokio::task::spawn_blocking(move || observer(&ranges))
        });
        let mut context = RouteContext::new(halves, self.rdma);
        let moved = match direction {
            Direction::Read => route.send_direct(&mut context, claim.segments(), &[]).await,
            Direction::Write => route.receive_direct(&mut context, claim.segments_mut(), &[]).await,
        };
        drop(claim);
        self.rdma.hold([].iter());
        if let Some(observing) = observing.filter(|_| moved.is_ok()) {
            drop(self.halves.activity.exempt(observing).await);
        }
        moved.map(|()| Answer::Done)
    }
}
