//! Bounds the connections that have not authenticated yet.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::{oneshot, watch};

/// How many evicted connections may still hold their file descriptors.
const MAX_CLOSING: usize = 8;

/// Limits the handshakes in progress. When it is full, a new connection evicts the oldest one, so
/// connections that stall cannot keep others out. Clones share the limit.
#[derive(Debug, Clone)]
pub struct HandshakeLimiter(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    capacity: usize,
    next_number: u64,
    /// The permits in use, oldest first. Dropping a sender evicts its permit.
    taken: BTreeMap<u64, oneshot::Sender<()>>,
    /// Counts the permits that have been evicted and not yet dropped.
    closing: watch::Sender<usize>,
}

/// One connection's place in a [`HandshakeLimiter`]. Dropping it frees the place.
#[derive(Debug)]
pub struct HandshakePermit {
    limiter: HandshakeLimiter,
    number: u64,
    evicted: oneshot::Receiver<()>,
}

impl HandshakeLimiter {
    pub fn new(capacity: usize) -> Self {
        let taken = BTreeMap::new();
        let closing = watch::Sender::new(0);
        Self(Arc::new(Mutex::new(State { capacity, next_number: 0, taken, closing })))
    }

    /// Runs `accept` once enough evicted connections have closed their file descriptors.
    pub async fn throttle<T>(&self, accept: impl Future<Output = T>) -> T {
        let mut closing = self.0.lock().closing.subscribe();
        drop(closing.wait_for(|&count| count < MAX_CLOSING).await);
        accept.await
    }

    /// Never waits: if the limiter is full, it evicts the oldest permit.
    pub fn acquire(&self) -> HandshakePermit {
        let mut state = self.0.lock();
        let (held, evicted) = oneshot::channel();
        if state.taken.len() >= state.capacity && state.taken.pop_first().is_some() {
            state.closing.send_modify(|count| *count += 1);
        }
        let number = state.next_number;
        state.next_number += 1;
        state.taken.insert(number, held);
        HandshakePermit { limiter: self.clone(), number, evicted }
    }
}

impl HandshakePermit {
    /// Runs `work`. If the permit is evicted first, drops it and returns `None`.
    pub async fn run<T>(mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            _ = &mut self.evicted => None,
        }
    }
}

impl Drop for HandshakePermit {
    fn drop(&mut self) {
        let mut state = self.limiter.0.lock();
        if state.taken.remove(&self.number).is_none() {
            state.closing.send_modify(|count| *count -= 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[test]
    fn only_the_oldest_that_still_waits_is_evicted() {
        let limiter = HandshakeLimiter::new(2);
        let first = limiter.acquire();
        let second = limiter.acquire();
        drop(limiter.acquire());
        let last = limiter.acquire();
        let is_evicted = |permit: HandshakePermit| {
            permit.run(std::future::pending::<()>()).now_or_never().is_some()
        };
        assert_eq!([first, second, last].map(is_evicted), [true, false, false]);
    }

    #[test]
    fn nobody_is_accepted_while_too_many_are_closing() {
        let limiter = HandshakeLimiter::new(1);
        let mut permits: Vec<_> = (0..=MAX_CLOSING).map(|_| limiter.acquire()).collect();
        assert_eq!(limiter.throttle(async {}).now_or_never(), None);
        permits.remove(0);
        assert_eq!(limiter.throttle(async {}).now_or_never(), Some(()));
    }
}
