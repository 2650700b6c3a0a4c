//! Measures how long requests take and how many bytes of values they carry.
//!
//! A node has one [`Requests`], and each stream has a [`Meter`] that records into it.

use super::scrape::Scrape;
use super::slow::SlowLog;
use prometheus::{Histogram, HistogramOpts, HistogramVec, IntCounter, exponential_buckets};
use std::time::{Duration, Instant};
use tensortier_common::wire::{Edit, Purpose, Request, Route};
use tensortier_transport::Transport;

const DURATION_BUCKETS_SECONDS: [f64; 21] = [
    2.5e-6, 5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05,
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
];
const TRANSPORTS: [Transport; 5] =
    [Transport::Shm, Transport::Tcp, Transport::Tls, Transport::Quic, Transport::Rdma];

#[derive(Clone, Copy)]
enum Operation {
    Put,
    Get,
    Replicate,
    Lookup,
    Remove,
    Pin,
    Other,
}

impl Operation {
    const ALL: [Self; 7] =
        [Self::Put, Self::Get, Self::Replicate, Self::Lookup, Self::Remove, Self::Pin, Self::Other];

    fn name(self) -> &'static str {
        match self {
            Self::Put => "put",
            Self::Get => "get",
            Self::Replicate => "replicate",
            Self::Lookup => "lookup",
            Self::Remove => "remove",
            Self::Pin => "pin",
            Self::Other => "other",
        }
    }

    fn has_payload(self) -> bool {
        matches!(self, Self::Put | Self::Get | Self::Replicate)
    }

    /// Returns the request's operation and its number of keys. Returns `None` for the requests that
    /// the client library sends by itself, such as renewals, which are not measured.
    fn of(request: &Request<'_>) -> Option<(Self, usize)> {
        Some(match request {
            Request::Put { items, .. } => (Self::Put, items.len()),
            Request::Get { items, .. } => (Self::Get, items.len()),
            Request::Peer { .. } => (Self::Replicate, 0),
            Request::Locate { purpose: Purpose::Put | Purpose::Get, .. } => return None,
            Request::Exists { keys, .. }
            | Request::Stat { keys }
            | Request::Locate { keys, .. } => (Self::Lookup, keys.len()),
            Request::Edit { edit: Edit::Remove, keys, .. } => (Self::Remove, keys.len()),
            Request::Edit { keys, .. } => (Self::Pin, keys.len()),
            Request::Scrub { keys } => (Self::Other, keys.len()),
            Request::Clear { .. } | Request::List { .. } | Request::Operate(_) => (Self::Other, 0),
            _ => return None,
        })
    }
}

/// One histogram for each pair of an operation and a transport. The histograms are looked up in
/// advance, so that recording needs only atomic additions.
struct Histograms {
    family: HistogramVec,
    cells: [[Option<Histogram>; TRANSPORTS.len()]; Operation::ALL.len()],
}

impl Histograms {
    fn new(options: HistogramOpts, is_possible: impl Fn(Operation, Transport) -> bool) -> Self {
        let family = HistogramVec::new(options, &["operation", "transport"]).expect("valid names");
        let cell = |operation: Operation, transport: Transport| {
            is_possible(operation, transport)
                .then(|| family.with_label_values(&[operation.name(), transport.name()]))
        };
        let cells =
            Operation::ALL.map(|operation| TRANSPORTS.map(|transport| cell(operation, transport)));
        Self { family, cells }
    }

    fn observe(&self, operation: Operation, transport: Transport, value: f64) {
        let column = TRANSPORTS.iter().position(|&known| known == transport);
        if let Some(cell) = column.and_then(|at| self.cells[operation as usize][at].as_ref()) {
            cell.observe(value);
        }
    }
}

pub struct Requests {
    seconds: Histograms,
    bytes: Histograms,
    aborted: IntCounter,
    slow: IntCounter,
    slow_after: Duration,
    slow_log: SlowLog,
}

impl Requests {
    pub fn new(slow_after: Duration) -> Self {
        let seconds = HistogramOpts::new(
            "request_duration_seconds",
            "Time from reading a request until its reply and its values have been sent.",
        );
        let bytes =
            HistogramOpts::new("request_payload_bytes", "Bytes of the values in a request.");
        let sizes = exponential_buckets(256.0, 4.0, 12).expect("the bounds increase");
        let counter = |name, help| IntCounter::new(name, help).expect("a valid name");
        Self {
            seconds: Histograms::new(
                seconds.buckets(DURATION_BUCKETS_SECONDS.into()),
                |operation, transport| operation.has_payload() || transport != Transport::Rdma,
            ),
            bytes: Histograms::new(bytes.buckets(sizes), |operation, _| operation.has_payload()),
            aborted: counter(
                "aborted_requests_total",
                "Requests whose connection ended before the reply.",
            ),
            slow: counter("slow_requests_total", "Requests that took over log.slow_request."),
            slow_after,
            slow_log: SlowLog::default(),
        }
    }

    pub fn meter<'a>(&'a self, transport: Transport, namespace: &'a str) -> Meter<'a> {
        Meter { requests: self, transport, namespace, running: None }
    }

    pub(super) fn report(&self, scrape: &Scrape) {
        scrape.add(&self.seconds.family);
        scrape.add(&self.bytes.family);
        scrape.add(&self.aborted);
        scrape.add(&self.slow);
    }
}

/// Measures the requests of one stream, one at a time.
///
/// For each request, call [`Meter::begin`], then [`Meter::carry`] for each transfer of values, and
/// then [`Meter::end`]. A request that is never ended is not recorded.
pub struct Meter<'a> {
    requests: &'a Requests,
    transport: Transport,
    namespace: &'a str,
    running: Option<Running>,
}

struct Running {
    operation: Operation,
    transport: Transport,
    keys: usize,
    bytes: u64,
    began: Instant,
}

impl Meter<'_> {
    pub fn begin(&mut self, request: &Request<'_>) {
        self.running = Operation::of(request).map(|(operation, keys)| Running {
            operation,
            transport: self.transport,
            keys,
            bytes: 0,
            began: Instant::now(),
        });
    }

    /// Adds `bytes` to the request's payload. An RDMA client sends its requests over TCP, so only
    /// the payload's route shows that it uses RDMA.
    pub fn carry(&mut self, route: Route, bytes: u64) {
        let Some(running) = &mut self.running else { return };
        running.bytes += bytes;
        if route == Route::Rdma {
            running.transport = Transport::Rdma;
        }
    }

    /// Records the request. `answered` is false if the stream ended before the reply was sent.
    pub fn end(&mut self, answered: bool) {
        let Some(Running { operation, transport, keys, bytes, began }) = self.running.take() else {
            return;
        };
        let requests = self.requests;
        let took = began.elapsed();
        requests.seconds.observe(operation, transport, took.as_secs_f64());
        if answered {
            requests.bytes.observe(operation, transport, bytes as f64);
        } else {
            requests.aborted.inc();
        }
        if took <= requests.slow_after {
            return;
        }
        requests.slow.inc();
        if let Some(unlogged) = requests.slow_log.admit(began + took) {
            tracing::warn!(
                operation = operation.name(),
                transport = transport.name(),
                namespace = self.namespace,
                keys,
                bytes,
                milliseconds = took.as_millis() as u64,
                answered,
                unlogged,
                "slow request"
            );
        }
    }
}
