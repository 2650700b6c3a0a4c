//! Telling a service that is down from one that is busy, and from an error about one object.

use object_store::Error;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Why no endpoint has served a request. That has been counted, and logged if it is news.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// The service could not be reached, or was silent.
    Unreachable,
    /// It answered this request with an error.
    Refused,
    /// It asked for fewer requests. S3 does so for reads and for writes apart.
    Throttled,
}

/// The HTTP status of the answer that an error stands for. object_store has it only in the message.
pub fn status(error: &Error) -> Option<u16> {
    let message = error.to_string();
    match message.split_once("non-2xx status code: ") {
        Some((_, rest)) => rest.get(..3)?.parse().ok(),
        // S3 may find an error after it has begun to answer the completion of an upload.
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

pub fn is_missing_object(error: &Error) -> bool {
    matches!(error, Error::NotFound { source, .. } if !source.to_string().contains("NoSuchBucket"))
}

/// Pauses that double, with jitter so that those who were throttled together do not return together.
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
