//! One S3 bucket, which may be reached through several endpoints.
//!
//! A *request* is one operation on an object, and consists of *steps*, each of which has a timeout
//! of its own. [`Bucket::request`] tries it at each endpoint in order, and skips for a while any
//! endpoint that has not answered. Dropping a request's future abandons it, but the service may
//! still carry it out.

use super::failure::{Backoff, Failure, is_missing_object};
use super::settings::ObjectSettings;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use object_store::{ClientOptions, Error, RetryConfig};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::OnceCell;
use tokio::time::Instant;

/// How long requests skip an endpoint that has not answered.
pub const ENDPOINT_BACKOFF: Duration = Duration::from_secs(2);
/// An upload that is slower than this counts as stalled.
const MIN_BYTES_PER_SECOND: u64 = 1 << 20;
/// Error answers are logged at most this often. [`Bucket::errors`] counts all of them.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("{0} may hold only visible ASCII characters")]
    Credential(&'static str),
    #[error("object.endpoints: {url}")]
    Endpoint { url: String, source: Box<Error> },
}

pub struct Endpoint {
    url: String,
    pub s3: AmazonS3,
    /// This and the next two fields serve to build a client with other headers that shares the
    /// connections. See `Endpoint::complete`.
    pub builder: AmazonS3Builder,
    pub options: ClientOptions,
    pub connections: HttpClient,
    /// Requests skip the endpoint until this time. It is `None` while the endpoint answers.
    backoff_until: Mutex<Option<Instant>>,
}

pub struct Bucket {
    endpoints: Vec<Endpoint>,
    timeout: Duration,
    /// How many errors there have been, for the node's statistics.
    pub errors: AtomicU64,
    /// Whether the service honours conditional writes, once that has been tested.
    pub has_conditions: OnceCell<bool>,
    last_logged: Mutex<Option<Instant>>,
}

/// A builder with the credentials of the environment. Only with `from_instance` may it ask the
/// cloud instance for some.
fn with_credentials(from_instance: bool) -> Result<AmazonS3Builder, OpenError> {
    // A variable whose value came from a file often ends in a newline.
    let variable = |name| {
        std::env::var(name)
            .ok()
            .map(|value| value.trim().to_owned())
            .filter(|value| !value.is_empty())
    };
    let mut builder =
        if from_instance { AmazonS3Builder::from_env() } else { AmazonS3Builder::new() };
    let names = [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_DEFAULT_REGION",
        "AWS_REGION",
    ];
    for (name, value) in names.into_iter().filter_map(|name| Some((name, variable(name)?))) {
        if !value.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(OpenError::Credential(name));
        }
        builder =
            builder.with_config(name.to_lowercase().parse().expect("object_store knows it"), value);
    }
    // Without credentials, requests go unsigned. Otherwise object_store would ask the instance's
    // metadata service for some.
    Ok(builder.with_skip_signature(!from_instance && variable(names[0]).is_none()))
}

impl Bucket {
    pub fn new(settings: &ObjectSettings) -> Result<Self, OpenError> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let endpoint = |url: &String| {
            let plain = url.starts_with("http:");
            // Plain HTTP must work on a host that has no certificates.
            let options = ClientOptions::new()
                .with_allow_http(plain)
                .with_no_system_certificates(plain && !settings.instance_credentials)
                .with_timeout_disabled();
            let mut builder = with_credentials(settings.instance_credentials)?
                // Unlike `with_endpoint`, this overrides AWS_ENDPOINT_URL_S3.
                .with_config(AmazonS3ConfigKey::S3Endpoint, url)
                .with_virtual_hosted_style_request(settings.virtual_hosted)
                // Some services cannot delete in bulk.
                .with_disable_bulk_delete(true)
                .with_bucket_name(&settings.bucket)
                .with_client_options(options.clone())
                .with_retry(RetryConfig { max_retries: 1, ..RetryConfig::default() });
            if let Some(region) = &settings.region {
                builder = builder.with_region(region);
            }
            let invalid =
                |source| OpenError::Endpoint { url: url.clone(), source: Box::new(source) };
            Ok(Endpoint {
                url: url.clone(),
                s3: builder.clone().build().map_err(invalid)?,
                connections: ReqwestConnector::default().connect(&options).map_err(invalid)?,
                builder,
                options,
                backoff_until: Mutex::default(),
            })
        };
        let endpoints = settings.endpoints.iter().map(endpoint).collect::<Result<_, _>>()?;
        Ok(Self {
            endpoints,
            timeout: settings.timeout,
            errors: 0.into(),
            has_conditions: OnceCell::new(),
            last_logged: Mutex::default(),
        })
    }

    /// Runs one step with the timeout, which is extended by the time allowed for sending `bytes`.
    pub async fn step<T>(
        &self,
        bytes: usize,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let limit = self.timeout + Duration::from_secs(bytes as u64 / MIN_BYTES_PER_SECOND);
        let timed_out =
            |_| Error::Generic { store: "S3", source: format!("no answer in {limit:?}").into() };
        tokio::time::timeout(limit, work).await.map_err(timed_out)?
    }

    /// Like [`Bucket::step`], but repeats a write that is throttled, until the timeout has passed.
    pub async fn write_step<T, F: Future<Output = Result<T, Error>>>(
        &self,
        bytes: usize,
        work: impl Fn() -> F,
    ) -> Result<T, Error> {
        let until = Instant::now() + self.timeout;
        let mut backoff = Backoff::default();
        loop {
            match self.step(bytes, work()).await {
                Err(error)
                    if Failure::of(&error) == Failure::Throttled && Instant::now() < until => {}
                outcome => return outcome,
            }
            backoff.pause().await;
        }
    }

    /// Calls `attempt` with each endpoint in order, until one succeeds. `Ok(None)` means that there
    /// is no such object. If all fail, the error is the greatest of their failures.
    pub async fn request<'a, T, F>(
        &'a self,
        mut attempt: impl FnMut(&'a Endpoint) -> F,
    ) -> Result<Option<T>, Failure>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut failure = Failure::Unreachable;
        for endpoint in &self.endpoints {
            if let Some(until) = endpoint.backoff_until.lock().as_mut() {
                if Instant::now() < *until {
                    continue;
                }
                // This request tests whether the endpoint is back, and the others go on skipping it
                // meanwhile.
                *until = Instant::now() + self.timeout;
            }
            match attempt(endpoint).await {
                Err(error) if !is_missing_object(&error) => {
                    failure = failure.max(self.note_error(endpoint, &error));
                }
                answer => {
                    endpoint.note_answer();
                    return Ok(answer.ok());
                }
            }
        }
        Err(failure)
    }

    /// Counts, logs and classifies an error. It starts a backoff only if the endpoint gave no
    /// answer, since any other error may concern just this request.
    fn note_error(&self, endpoint: &Endpoint, error: &Error) -> Failure {
        self.errors.fetch_add(1, Ordering::Relaxed);
        let failure = Failure::of(error);
        let error = error.to_string();
        if failure == Failure::Unreachable {
            if endpoint.backoff_until.lock().replace(Instant::now() + ENDPOINT_BACKOFF).is_none() {
                tracing::error!(endpoint = endpoint.url, ?error, "the object store has failed");
            }
            return failure;
        }
        endpoint.note_answer();
        let mut last_logged = self.last_logged.lock();
        if last_logged.is_none_or(|last_logged| last_logged.elapsed() >= LOG_INTERVAL) {
            *last_logged = Some(Instant::now());
            tracing::error!(
                endpoint = endpoint.url,
                ?error,
                "the object store has refused a request"
            );
        }
        failure
    }
}

impl Endpoint {
    /// Ends the endpoint's backoff, if it has one.
    fn note_answer(&self) {
        if self.backoff_until.lock().take().is_some() {
            tracing::info!(endpoint = self.url, "the object store answers again");
        }
    }
}
