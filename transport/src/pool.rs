//! Reusable streams to one peer. Clients, nodes and agents all use this pool.

use crate::link::Introduction;
use crate::{ConnectOptions, Error, Link, Stream, background, within};
use parking_lot::Mutex;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::INLINE_BYTES;
use tensortier_common::wire::{Hello, Route};
use tokio::runtime::{self, Handle};
use tokio::time::Instant;

/// How many idle streams a pool from [`Pool::connect`] keeps indefinitely.
const KEPT_STREAMS: usize = 16;
/// A burst of calls opens many streams. The surplus closes after going unused for this long.
const SURPLUS_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A payload may fail over RDMA in a GPU's memory, and then again in the staging ring, before it
/// goes inline.
const RDMA_ATTEMPTS: usize = 3;

/// The streams to one incarnation (one run) of a node or an agent.
///
/// A caller takes a stream, has it to itself, and puts it back once every request on it has been
/// answered. After an error or a cancellation the caller just drops the stream, which closes it and
/// makes the peer release what the request held. The pool never reconnects to a peer that has
/// restarted: its owner replaces it. Its one lock is never held across an `await`.
#[derive(Debug)]
pub struct Pool<I: Introduction = Hello> {
    pub link: Link<I>,
    /// Opens each new stream.
    hello: I,
    idle: Arc<Mutex<IdleStreams>>,
}

#[derive(Debug)]
struct IdleStreams {
    /// Ordered by [`IdleStream::since`], oldest first.
    streams: Vec<IdleStream>,
    /// How many streams never time out.
    kept: usize,
    /// Whether a background task is closing the surplus.
    is_trimming: bool,
}

#[derive(Debug)]
struct IdleStream {
    stream: Stream,
    /// The runtime that used the stream last.
    runtime: runtime::Id,
    since: Instant,
}

impl IdleStreams {
    /// Closes the surplus streams that have timed out. Returns whether any surplus remains.
    fn trim(&mut self) -> bool {
        let surplus = self.streams.len().saturating_sub(self.kept);
        let timed_out =
            self.streams.partition_point(|idle| idle.since.elapsed() >= SURPLUS_IDLE_TIMEOUT);
        self.streams.drain(..timed_out.min(surplus));
        self.is_trimming = timed_out < surplus;
        self.is_trimming
    }
}

/// One request and its answer, for [`Pool::round_trip`].
pub trait RoundTrip {
    type Answer;

    /// The size of the payload, which decides its route.
    fn payload_bytes(&self) -> u64;

    /// Sends the request, moves its payload by `route`, and reads the answer. After an error, it may
    /// be called again with another stream.
    fn run(
        &mut self,
        stream: &mut Stream,
        route: Route,
    ) -> impl Future<Output = Result<Self::Answer, Error>> + Send;
}

impl<I: Introduction> Pool<I> {
    /// An empty pool, which keeps up to `kept_streams` idle streams indefinitely.
    pub fn new(link: Link<I>, hello: I, kept_streams: usize) -> Self {
        let idle = IdleStreams { streams: Vec::new(), kept: kept_streams, is_trimming: false };
        Self { link, hello, idle: Arc::new(Mutex::new(idle)) }
    }

    /// Connects within the timeout of `hello`, and starts the pool with the link's first stream.
    pub async fn connect(options: &ConnectOptions, hello: I) -> Result<Arc<Self>, Error> {
        let (link, stream) = within(hello.timeout(), Link::connect(options, &hello)).await?;
        let pool = Self::new(link, hello, KEPT_STREAMS);
        pool.put_back(stream);
        Ok(Arc::new(pool))
    }

    /// Takes an idle stream, or opens one within the timeout. It skips the streams that the peer has
    /// already closed, which costs a system call. If dropped, it leaves the pool usable.
    pub async fn take(&self) -> Result<Stream, Error> {
        match std::iter::from_fn(|| self.take_idle()).find(|stream| !stream.is_closed()) {
            Some(stream) => Ok(stream),
            None => self.open().await,
        }
    }

    /// [`Pool::take`] without the system call, for a request that is harmless to send twice.
    pub async fn take_unchecked(&self) -> Result<Stream, Error> {
        match self.take_idle() {
            Some(stream) => Ok(stream),
            None => self.open().await,
        }
    }

    async fn open(&self) -> Result<Stream, Error> {
        within(self.hello.timeout(), self.link.open_stream(&self.hello)).await
    }

    /// Prefers a stream that this runtime used last, since moving one costs two system calls.
    fn take_idle(&self) -> Option<Stream> {
        let here = Handle::current().id();
        let streams = &mut self.idle.lock().streams;
        let newest = streams.len().checked_sub(1)?;
        let index = streams.iter().rposition(|idle| idle.runtime == here).unwrap_or(newest);
        Some(streams.remove(index).stream)
    }

    /// Takes back a stream whose requests have all been answered.
    pub fn put_back(&self, stream: Stream) {
        let runtime = Handle::current().id();
        let mut idle = self.idle.lock();
        idle.streams.push(IdleStream { stream, runtime, since: Instant::now() });
        if idle.streams.len() > idle.kept && !idle.is_trimming {
            idle.is_trimming = true;
            let weak = Arc::downgrade(&self.idle);
            background().spawn(async move {
                while weak.upgrade().is_some_and(|idle| idle.lock().trim()) {
                    tokio::time::sleep(SURPLUS_IDLE_TIMEOUT).await;
                }
            });
        }
    }

    /// Changes how many idle streams are kept indefinitely.
    pub fn keep_streams(&self, count: usize) {
        self.idle.lock().kept = count;
    }

    pub fn close_idle_streams(&self) {
        self.idle.lock().streams.clear();
    }

    /// Runs `request` on `stream`, which came from this pool, and puts the stream back.
    ///
    /// It fails if the stream stays silent for the timeout. If an RDMA transfer fails in a way that
    /// the next attempt will avoid, it sends the request again on another stream. If dropped, it
    /// closes the stream, and the request may still take effect.
    pub async fn round_trip<R: RoundTrip>(
        &self,
        mut stream: Stream,
        request: &mut R,
    ) -> Result<R::Answer, Error> {
        let mut attempts = 1;
        loop {
            let route = match request.payload_bytes() {
                ..=INLINE_BYTES => Route::Inline,
                _ => self.link.route(&mut stream).await?,
            };
            let activity = stream.activity.clone();
            let outcome =
                activity.watch(self.hello.timeout(), pin!(request.run(&mut stream, route))).await;
            match outcome {
                Ok(answer) => {
                    self.put_back(stream);
                    return Ok(answer);
                }
                Err(_) if stream.rdma.may_resend() && attempts < RDMA_ATTEMPTS => attempts += 1,
                Err(error) => return Err(error),
            }
            // Closing the stream first makes the peer release what the failed attempt holds.
            drop(stream);
            stream = self.take().await?;
        }
    }
}
