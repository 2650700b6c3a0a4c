//! Sends a part's requests on one stream, and reads their answers at the same time.
//!
//! Sending and receiving are two futures in the caller's task, and nothing is spawned. Dropping
//! [`Pipeline::run`] therefore ends both, and leaves the answers so far in the [`Progress`]. The
//! stream is then in the middle of a message, and must be closed.

use crate::ops::{Exchange, Fault, Operation, Outgoing};
use crate::options::Options;
use crate::peer::Connection;
use crate::progress::{Part, PlannedRequest, Progress};
use std::num::NonZeroUsize;
use std::pin::pin;
use tensortier_common::gpu::Locality;
use tensortier_common::limits::{INLINE_BYTES, MAX_PIPELINED_REQUESTS};
use tensortier_common::wire::{Origin, Request, RequestId, Route};
use tensortier_platform::cuda::OpenedTier;
use tensortier_transport::rdma::Fabric;
use tensortier_transport::staging::StagingQuota;
use tensortier_transport::{self as transport, Payload, PayloadHint, Stage, Stream, StreamHalves};
use tokio::sync::Semaphore;

/// [`Options::in_flight_bytes`] is divided into this many permits. A request holds its share of
/// them from when it is sent until its last window has been answered.
const IN_FLIGHT_PERMITS: u32 = 1024;

/// What one stream needs in order to carry a part.
pub struct Pipeline<'a, O> {
    pub operation: &'a O,
    pub part: Part<'a>,
    /// The call's id at this node, if it writes.
    pub request_id: Option<&'a RequestId>,
    pub options: &'a Options,
    pub connection: &'a Connection,
    /// The node's GPU tier, if the call's GPU can copy to and from it directly.
    pub gpu_tier: Option<&'a OpenedTier>,
    /// The owner of the client's staging buffers, which are host memory that a GPU can copy to.
    pub fabric: &'a Fabric,
    /// Limits how many staging buffers the calls to this node hold.
    pub staging_quota: &'a StagingQuota,
}

impl<O: Operation> Pipeline<'_, O> {
    /// Sends every unanswered key, and returns once all have answers. It fails if the stream
    /// breaks, or if nothing moves for the client's timeout.
    pub async fn run(
        &self,
        progress: &mut Progress<O::Output>,
        stream: &mut Stream,
    ) -> Result<(), Fault> {
        let Self { operation, connection, gpu_tier: tier, options, .. } = *self;
        let Progress { order, requests, answers, sent, .. } = progress;
        let is_small = self.is_small(requests);
        let route = self.choose_route(if is_small { &[] } else { requests }, stream).await?;
        if self.part.epoch > 0 {
            // This tells the node which map the client has routed by.
            stream.sender.queue(&Request::Epoch(self.part.epoch));
        }

        // A GPU's bytes pass through a staging buffer on their way to or from a socket. It is taken
        // before the first request, so that the node holds no pages while the call waits for it.
        let staged_gpu = operation.device().filter(|_| route.is_sent_by_cpu() && !is_small);
        let mut ring = None;
        let quota = (self.staging_quota, options.timeout);
        let mut staging = self.fabric.staging_buffer_for(staged_gpu, quota, &mut ring).await?;
        let mut send_stage = Stage::default();
        let mut receive_stage = Stage::default();
        // A put whose bytes wait for a grant sends them from the side that receives.
        if operation.writes() && !route.needs_grant() {
            send_stage = Stage::on(&mut staging);
        } else {
            receive_stage = Stage::on(&mut staging);
        }

        let resume_at = answers.len();
        let finished = requests.partition_point(|request| request.positions.end <= resume_at);
        let requests = &requests[finished..];
        let chunk_bytes = NonZeroUsize::new(options.chunk_bytes).expect("checked on connecting");
        // The receiving side sends too: it tells the node when it has finished with a window.
        let sender = tokio::sync::Mutex::new(&mut stream.sender);
        let in_flight = Semaphore::new(IN_FLIGHT_PERMITS as usize);

        let send = pin!(async {
            for request in requests {
                let permits = in_flight.acquire_many(self.permits_for(request)).await;
                permits.expect("the semaphore is never closed").forget();
                let first = request.positions.start.max(resume_at);
                let indices = &order[first..request.positions.end];
                let request_id = self.request_id_for(first, indices);
                let stage = send_stage.reborrow();
                let outgoing = Outgoing { indices, request_id, route, chunk_bytes, stage, tier };
                *sent = request.positions.end.max(*sent);
                let mut sender = sender.lock().await;
                if first > resume_at {
                    sender.queue(&Request::Continue);
                }
                match operation.send(outgoing, *sender).await {
                    Ok(()) => {}
                    Err(error @ transport::Error::Device(_)) => return Err(error.into()),
                    // The stream broke. The receiving side may still find answers on it, and then
                    // reports the failure.
                    Err(_) => break,
                }
            }
            std::future::pending().await
        });

        let receiver = &mut stream.receiver;
        let activity = &stream.activity;
        let rdma = &mut stream.rdma;
        let stripes = &mut stream.stripes;
        let last_payload_bytes = &mut stream.last_payload_bytes;
        let receive = pin!(async {
            let stage = receive_stage;
            let halves = StreamHalves { receiver, sender: &sender, activity, chunk_bytes, stage };
            let mut exchange = Exchange {
                halves,
                rdma,
                stripes,
                last_payload_bytes,
                connection,
                route,
                tier,
                granted_keys: 0,
            };
            for request in requests {
                // Each pass receives one window. The node decides how many keys that has.
                while answers.len() < request.positions.end {
                    let waiting = &order[answers.len()..request.positions.end];
                    answers.extend(operation.receive(waiting, &mut exchange).await?);
                }
                in_flight.add_permits(self.permits_for(request) as usize);
            }
            Ok(())
        });

        let both = async {
            tokio::select! {
                biased;
                failed = send => failed,
                received = receive => received,
            }
        };
        activity.watch(options.timeout, pin!(both)).await
    }

    /// Whether the payload is known to be so small that the stream carries it faster than another
    /// route, which would cost a further exchange of messages.
    fn is_small(&self, requests: &[PlannedRequest]) -> bool {
        matches!(requests, [only] if only.bytes <= INLINE_BYTES)
            && self.operation.size(0).is_some()
            && self.gpu_tier.is_none()
    }

    /// Picks the route for the payload of these requests, and prepares the stream for it.
    async fn choose_route(
        &self,
        requests: &[PlannedRequest],
        stream: &mut Stream,
    ) -> Result<Route, transport::Error> {
        let route = if O::MOVES_PAYLOAD && !requests.is_empty() {
            let largest = requests.iter().map(|request| request.bytes).max();
            let bytes = self.operation.size(0).and(largest);
            let (gpu, address) = (self.operation.device(), self.operation.first_address());
            let payload = PayloadHint { bytes, gpu, address };
            let route = self.connection.route(stream, payload).await?;
            if route.shares_pages() {
                let in_dram =
                    || Locality { numa_node: payload.place().numa_node, ..Locality::default() };
                stream.set_locality(self.gpu_tier.map_or_else(in_dram, OpenedTier::locality));
            }
            route
        } else {
            Route::Inline
        };
        match self.operation.device() {
            Some(_) => stream.route_for_gpu(route, self.options.timeout).await,
            None => Ok(route),
        }
    }

    /// The id of the request whose keys start at position `first`. Only a write sends it.
    fn request_id_for(&self, first: usize, indices: &[u32]) -> RequestId {
        let origin = self.part.origin.map(|whole_call| Origin {
            epoch: self.part.first_epoch,
            sequence: whole_call.sequence.clone(),
            indices: indices.into(),
        });
        RequestId { first: first as u32, origin, ..self.request_id.cloned().unwrap_or_default() }
    }

    /// A request's share of the permits. The minimum keeps the number of unanswered requests within
    /// the protocol's limit, and the maximum lets a request of any size go out alone.
    fn permits_for(&self, request: &PlannedRequest) -> u32 {
        let share = (u128::from(request.bytes) * u128::from(IN_FLIGHT_PERMITS))
            .div_ceil(self.options.in_flight_bytes.into());
        let minimum = IN_FLIGHT_PERMITS / MAX_PIPELINED_REQUESTS as u32;
        share.clamp(minimum.into(), IN_FLIGHT_PERMITS.into()) as u32
    }
}
