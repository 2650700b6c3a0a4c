//! The keys that wait to be uploaded. A queued key holds no pages, so its value may be evicted meanwhile.

use super::format::wall_clock;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::Instant;

const MAX_KEYS: usize = 65_536;
/// What a queued key takes of the heap beside its own bytes.
const QUEUED_BYTES: u64 = 160;

pub struct Queued {
    pub namespace: Arc<str>,
    pub key: Vec<u8>,
    pub since: Instant,
    /// The time of the put, by the wall clock.
    pub put_at: u64,
}

#[derive(Default)]
struct Waiting {
    keys: VecDeque<Queued>,
    bytes: u64,
}

pub struct UploadQueue {
    waiting: Mutex<Waiting>,
    max_bytes: u64,
    /// It has a permit for each waiting key.
    available: Semaphore,
    /// The keys that are waiting or being uploaded.
    pending: AtomicU64,
    /// When the first upload failed after the latest that succeeded.
    failing_since: Mutex<Option<Instant>>,
}

impl UploadQueue {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            waiting: Mutex::default(),
            max_bytes,
            available: Semaphore::new(0),
            pending: AtomicU64::new(0),
            failing_since: Mutex::default(),
        }
    }

    /// Queues keys that have just been put. Returns for how many of them there was no room.
    pub fn push_all(&self, namespace: &str, keys: &[&[u8]]) -> u64 {
        let namespace = Arc::<str>::from(namespace);
        let since = Instant::now();
        let put_at = wall_clock();
        let queued =
            |key: &[u8]| Queued { namespace: namespace.clone(), key: key.into(), since, put_at };
        keys.iter().filter(|key| !self.push(queued(key))).count() as u64
    }

    fn push(&self, queued: Queued) -> bool {
        let mut waiting = self.waiting.lock();
        let bytes = waiting.bytes + QUEUED_BYTES + queued.key.len() as u64;
        if waiting.keys.len() == MAX_KEYS || bytes > self.max_bytes {
            return false;
        }
        waiting.bytes = bytes;
        waiting.keys.push_back(queued);
        self.pending.fetch_add(1, Ordering::Relaxed);
        self.available.add_permits(1);
        true
    }

    /// The key counts as pending until [`UploadQueue::finish_one`].
    pub async fn pop(&self) -> Queued {
        self.available.acquire().await.expect("it is never closed").forget();
        let mut waiting = self.waiting.lock();
        let queued = waiting.keys.pop_front().expect("there is a key for each permit");
        waiting.bytes -= QUEUED_BYTES + queued.key.len() as u64;
        queued
    }

    pub fn finish_one(&self) {
        self.pending.fetch_sub(1, Ordering::Relaxed);
    }

    pub fn pending(&self) -> u64 {
        self.pending.load(Ordering::Relaxed)
    }

    /// Notes a failure, and returns for how long uploads have failed since a key was queued. The time that
    /// it spent behind uploads that worked does not count, or one failure would drop a long queue whole.
    pub fn time_failing(&self, queued: Instant) -> Duration {
        queued.max(*self.failing_since.lock().get_or_insert_with(Instant::now)).elapsed()
    }

    pub fn note_success(&self) {
        *self.failing_since.lock() = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_key_is_charged_only_for_failures_since_it_was_queued() {
        let queue = UploadQueue::new(0);
        let old = Instant::now();
        let minute = Duration::from_secs(60);
        tokio::time::advance(minute).await;
        assert_eq!(queue.time_failing(old), Duration::ZERO);
        tokio::time::advance(minute).await;
        assert_eq!(queue.time_failing(old), minute);
        assert_eq!(queue.time_failing(Instant::now()), Duration::ZERO);
        queue.note_success();
        assert_eq!(queue.time_failing(old), Duration::ZERO);
    }
}
