//! Bounds a request's waits for space or for a disk.

use crate::core::WouldBlock;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// A timeout that measures a lack of progress. It starts at the first wait, and again after
/// [`StallTimeout::reset`].
#[derive(Debug)]
pub struct StallTimeout {
    limit: Duration,
    until: Option<Instant>,
}

impl StallTimeout {
    pub fn new(limit: Duration) -> Self {
        Self { limit, until: None }
    }

    pub fn has_elapsed(&self) -> bool {
        self.until.is_some_and(|until| Instant::now() >= until)
    }

    /// Notes progress.
    pub fn reset(&mut self) {
        self.until = None;
    }

    /// Waits until a store call that would have blocked is worth repeating, or until the timeout
    /// elapses. `change` must have been created before that call, so that no change is missed.
    pub async fn wait(&mut self, reason: WouldBlock, change: impl Future<Output = ()>) {
        let longest = match reason {
            WouldBlock::Yield => return tokio::task::yield_now().await,
            WouldBlock::Transfers => self.limit,
            WouldBlock::Disk(longest) => longest,
        };
        let until = *self.until.get_or_insert_with(|| Instant::now() + self.limit);
        let _ = timeout_at(until.min(Instant::now() + longest), change).await;
    }
}
