//! When a stream last moved a byte. Deadlines count from there, so a slow transfer is not a dead one.

use crate::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tensortier_common::limits::MIN_TIMEOUT;
use tokio::time::Instant;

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
    pub fn note(&self) {
        self.last_nanos.store(self.origin.elapsed().as_nanos() as u64, Ordering::Relaxed);
    }

    fn last(&self) -> Instant {
        self.origin + Duration::from_nanos(self.last_nanos.load(Ordering::Relaxed))
    }

    /// Runs a wait of this side's own, which is no silence of the peer's.
    pub async fn exempt<T>(&self, wait: impl Future<Output = T>) -> T {
        let noting = async {
            loop {
                tokio::time::sleep(MIN_TIMEOUT / 2).await;
                self.note();
            }
        };
        tokio::select! { biased; outcome = wait => outcome, never = noting => never }
    }

    /// Runs `work` until it ends or nothing has moved for `limit`.
    pub async fn watch<T, E: From<Error>>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let silence = async {
            let mut due = Instant::now() + limit;
            loop {
                tokio::time::sleep_until(due).await;
                // If this process was paused, what arrived meanwhile shows only after a turn.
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

    #[tokio::test(start_paused = true)]
    async fn a_wait_of_its_own_is_no_silence() {
        let activity = Activity::default();
        let wait = async {
            tokio::time::sleep(100 * MIN_TIMEOUT).await;
            Ok::<_, Error>(())
        };
        assert!(activity.watch(MIN_TIMEOUT, activity.exempt(wait)).await.is_ok());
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
            activity.watch(2 * second, moves_then_stalls).await,
            Err(Error::Silent(_))
        ));
        assert_eq!(start.elapsed(), 102 * second);
    }
}
