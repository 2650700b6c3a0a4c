//! Classifies the errors of S3 requests: the service is down, is busy, or has refused one request.

use object_store::Error;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Why no endpoint has served a request. The bucket has already counted and logged it. If endpoints
/// fail in different ways, the latest of these variants is reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// The service could not be reached, or did not answer in time.
    Unreachable,
    /// The service answered this request with an error.
    Refused,
    /// The service asked for fewer requests. S3 throttles reads and writes separately.
    Throttled,
}

/// The HTTP status behind an error, or `None` if there was no answer. It has to be parsed, since
/// object_store gives it only in the message.
pub fn status(error: &Error) -> Option<u16> {
    let message = error.to_string();
    match message.split_once("non-2xx status code: ") {
        Some((_, rest)) => rest.get(..3)?.parse().ok(),
        // S3 may report that the completion of an upload has failed in the body of a 200 answer.
        None => message.contains("returned error response").then_some(200),
    }
}

impl Failure {
    pub fn of(error: &Error) -> Self {
        match status(error) {
            None => Self::Unreachable,
            Some(429 | 503) => Self::Throttled,
            Some(200) if error.to_string().contains("SlowDown") => Self::Throttled,
            Some(_) => Self::Refused,
        }
    }
}

/// Whether the error means that the object does not exist. A missing bucket is a failure instead.
pub fn is_missing_object(error: &Error) -> bool {
    matches!(error, Error::NotFound { source, .. } if !source.to_string().contains("NoSuchBucket"))
}

/// Pauses that double in length. They have jitter, so that requests which were throttled together
/// are not retried together.
pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(FIRST_PAUSE)
    }
}

impl Backoff {
    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        self.0 = LONGEST_PAUSE.min(2 * self.0);
    }
}
