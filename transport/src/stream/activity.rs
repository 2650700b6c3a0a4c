//! Timeouts that measure silence. They count from a stream's last progress, so a slow transfer is
//! not taken for a dead one.

use crate::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tensortier_common::limits::MIN_TIMEOUT;
use tokio::time::Instant;

/// When a stream last made progress. Clones share that time.
#[derive(Debug, Clone)]
pub struct Activity {
    origin: Instant,
    last_nanos: Arc<AtomicU64>,
}

impl Default for Activity {
    fn default() -> Self {
        Self { origin: Instant::now(), last_nanos: Arc::default() }
    }
}

impl Activity {
    /// Records that the stream has just made progress.
    pub fn note(&self) {
        self.last_nanos.store(self.origin.elapsed().as_nanos() as u64, Ordering::Relaxed);
    }

    fn last(&self) -> Instant {
        self.origin + Duration::from_nanos(self.last_nanos.load(Ordering::Relaxed))
    }

    /// Runs a wait for something local, such as a staging buffer. That time does not count as the
    /// peer's silence.
    pub async fn exempt<T>(&self, wait: impl Future<Output = T>) -> T {
        let noting = async {
            loop {
                tokio::time::sleep(MIN_TIMEOUT / 2).await;
                self.note();
            }
        };
        tokio::select! { biased; outcome = wait => outcome, never = noting => never }
    }

    /// Runs `work`. If the stream makes no progress for `limit`, it fails with [`Error::Silent`].
    ///
    /// The caller pins `work`, because a future that is passed by value is stored and copied once more.
    /// That of a call takes several kilobytes.
    pub async fn watch<T, E: From<Error>>(
        &self,
        limit: Duration,
        work: Pin<&mut impl Future<Output = Result<T, E>>>,
    ) -> Result<T, E> {
        let silence = async {
            let mut due = Instant::now() + limit;
            loop {
                tokio::time::sleep_until(due).await;
                // If this process was paused, `work` must be polled once more to see what arrived
                // meanwhile.
                tokio::task::yield_now().await;
                due = self.last() + limit;
                if due <= Instant::now() {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome,
            () = silence => Err(Error::Silent(limit).into()),
        }
    }
}

/// After this much, a transfer lets the other tasks of its thread run.
const BYTES_BETWEEN_YIELDS: usize = 1 << 20;

/// Records the progress of one half of a stream.
#[derive(Debug)]
pub(super) struct Progress {
    pub activity: Activity,
    bytes_since_yield: usize,
}

impl Progress {
    pub fn new(activity: &Activity) -> Self {
        Self { activity: activity.clone(), bytes_since_yield: 0 }
    }

    /// Records that payload bytes have moved, and yields now and then.
    pub async fn moved(&mut self, bytes: usize) {
        self.activity.note();
        self.bytes_since_yield += bytes;
        if self.bytes_since_yield >= BYTES_BETWEEN_YIELDS {
            self.bytes_since_yield = 0;
            tokio::task::yield_now().await;
        }
    }
}

/// Runs a handshake, and fails with [`Error::Silent`] if it takes longer than `timeout` in all.
///
/// The future is boxed at once, so that a rare handshake does not enlarge the future of every call.
pub fn within<T>(
    timeout: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> impl Future<Output = Result<T, Error>> {
    let work = Box::pin(tokio::time::timeout(timeout, work));
    async move { work.await.unwrap_or(Err(Error::Silent(timeout))) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::pin::pin;

    #[tokio::test(start_paused = true)]
    async fn a_local_wait_does_not_count_as_silence() {
        let activity = Activity::default();
        let wait = async {
            tokio::time::sleep(100 * MIN_TIMEOUT).await;
            Ok::<_, Error>(())
        };
        assert!(activity.watch(MIN_TIMEOUT, pin!(activity.exempt(wait))).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn only_silence_counts() {
        let activity = Activity::default();
        let second = Duration::from_secs(1);
        let start = Instant::now();
        let moves_then_stalls = async {
            for _ in 0..100 {
                tokio::time::sleep(second).await;
                activity.note();
            }
            std::future::pending::<Result<(), Error>>().await
        };
        assert!(matches!(
            activity.watch(2 * second, pin!(moves_then_stalls)).await,
            Err(Error::Silent(_))
        ));
        assert_eq!(start.elapsed(), 102 * second);
    }
}
