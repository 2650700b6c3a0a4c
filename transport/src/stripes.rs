//! How a stream gets its [`Stripes`].
//!
//! The connecting side asks on the stream, and is given a ticket. It then opens further streams in the
//! usual way, so that they pass the same checks, and names the ticket on each. Their connections then
//! become the first stream's stripes.

pub use crate::stream::stripes::Stripes;

use crate::link::Introduction;
use crate::stream::stripes::{Joining, Permits, Stripe};
use crate::stream::take_connection;
use crate::stream::tcp::is_within_host;
use crate::{Error, Link, Stream, StreamHalves, Transport, within};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::limits::MAX_STRIPES;
use tensortier_common::wire::{Reply, Request};
use tensortier_platform::fork::PerProcess;
use tensortier_platform::parallel;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

/// Concurrent calls have several flows anyway, so only a few streams get stripes.
const STRIPED_STREAMS_PER_LINK: usize = 2;
const STRIPED_STREAMS_PER_PROCESS: usize = 16;
/// A call waits for its stripes for at most this long, and otherwise goes on without them.
const OPENING_TIMEOUT: Duration = Duration::from_secs(1);
/// After an attempt that has failed or was cancelled, the link makes none for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

static PROCESS_PERMITS: PerProcess<Arc<Semaphore>> =
    PerProcess::new(|| Arc::new(Semaphore::new(STRIPED_STREAMS_PER_PROCESS)));
/// Opens the stripes of one link's streams.
#[derive(Debug)]
pub(crate) struct StripeOpener {
    permits: Arc<Semaphore>,
    paused_until: Mutex<Option<Instant>>,
}

impl Default for StripeOpener {
    fn default() -> Self {
        let permits = Arc::new(Semaphore::new(STRIPED_STREAMS_PER_LINK));
        Self { permits, paused_until: Mutex::default() }
    }
}

impl StripeOpener {
    fn begin(&self) -> Option<Permits> {
        let mut paused_until = self.paused_until.lock();
        if paused_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        let take = |permits: &Arc<Semaphore>| permits.clone().try_acquire_owned().ok();
        let permits = [take(&self.permits)?, take(PROCESS_PERMITS.get())?];
        *paused_until = Some(Instant::now() + PAUSE_AFTER_FAILURE);
        Some(permits)
    }

    /// Gives a stream that has no stripes some, if it can. An error is that of the stream itself. If
    /// dropped, the stream is unusable.
    pub async fn open<I: Introduction>(
        &self,
        (link, hello): (&Link<I>, &I),
        stream: &mut Stream,
    ) -> Result<(), Error> {
        let Some(permits) = self.begin() else { return Ok(()) };
        let wanted = match stream.socket().is_some_and(|socket| is_within_host(socket)) {
            // Nothing caps a flow there, so a stripe without a thread of its own would only fill caches.
            true => parallel::max_threads().clamp(2, MAX_STRIPES.into()) as u8,
            false => MAX_STRIPES,
        };
        let (ticket, count @ 1..) = ask(stream, wanted, hello.timeout()).await? else {
            return Ok(());
        };
        let open_one = |index| async move {
            let mut stream = link.open_stream(hello).await?;
            stream.sender.send(&Request::JoinStripes { ticket, index }).await?;
            stream.receiver.reply().await?;
            Ok(Stripe::new(take_connection(&mut stream.sender, &mut stream.receiver)?, None))
        };
        let limit = OPENING_TIMEOUT.min(hello.timeout());
        match within(limit, try_join_all((0..count).map(open_one))).await {
            Ok(all) => {
                stream.stripes = Stripes::opened(all, permits);
                *self.paused_until.lock() = None;
            }
            Err(error) => {
                tracing::debug!("large payloads go over one connection: {error}");
                ask(stream, 0, hello.timeout()).await?;
            }
        }
        Ok(())
    }
}

/// Returns the ticket, and how many stripes the peer allows.
async fn ask(stream: &mut Stream, wanted: u8, timeout: Duration) -> Result<(u128, u8), Error> {
    let asking = async {
        stream.sender.send(&Request::OpenStripes(wanted)).await?;
        match stream.receiver.reply().await? {
            Reply::Stripes { ticket, count } if count <= wanted => Ok((ticket, count)),
            _ => Err(Error::unexpected("a ticket for stripes")),
        }
    };
    stream.activity.watch(timeout, pin!(asking)).await
}

/// A connection that has become a stripe. Its task should go on counting it until this resolves.
pub type Joined = oneshot::Receiver<()>;

/// On the accepting side: serves a [`Request::JoinStripes`]. The stream has no connection afterwards.
pub async fn join(
    halves: &mut StreamHalves<'_, '_>,
    transport: Transport,
    (ticket, index): (u128, u8),
) -> Result<Joined, Error> {
    // The stream may have been cancelled since it asked, which is no fault of the peer.
    let joining = Joining::with_ticket(ticket).ok_or(Error::Closed)?;
    let mut sender = halves.sender.lock().await;
    // The peer may use the stripe as soon as it has the answer, so the stripe is in its place first.
    let joined = joining.admit(index, transport, halves.receiver.connection()?)?;
    let answered = sender.send(&Reply::Statuses(Vec::new())).await;
    take_connection(&mut sender, halves.receiver)?.socket().leave_runtime();
    answered.map(|()| joined)
}
