//! Connections that have proved nothing yet. Their number is bounded by turning the oldest away,
//! so that those who stall cannot keep a newcomer out.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::{oneshot, watch};

/// How many connections that were turned away may still have their descriptors.
const MAX_LEAVING: usize = 8;

#[derive(Debug, Clone)]
pub struct HandshakeLimiter(Arc<Mutex<Seats>>);

#[derive(Debug)]
struct Seats {
    capacity: usize,
    next_number: u64,
    /// Dropping a sender tells its seat.
    taken: BTreeMap<u64, oneshot::Sender<()>>,
    /// Counts the seats that are lost, and not dropped yet.
    leaving: watch::Sender<usize>,
}

/// Dropping it leaves the lobby.
#[derive(Debug)]
pub struct HandshakePermit {
    limiter: HandshakeLimiter,
    number: u64,
    lost: oneshot::Receiver<()>,
}

impl HandshakeLimiter {
    pub fn new(capacity: usize) -> Self {
        let taken = BTreeMap::new();
        let leaving = watch::Sender::new(0);
        Self(Arc::new(Mutex::new(Seats { capacity, next_number: 0, taken, leaving })))
    }

    /// Runs `accept` once those who were turned away have given their descriptors back.
    pub async fn throttle<T>(&self, accept: impl Future<Output = T>) -> T {
        let mut leaving = self.0.lock().leaving.subscribe();
        drop(leaving.wait_for(|&count| count < MAX_LEAVING).await);
        accept.await
    }

    pub fn acquire(&self) -> HandshakePermit {
        let mut seats = self.0.lock();
        let (held, lost) = oneshot::channel();
        if seats.taken.len() >= seats.capacity && seats.taken.pop_first().is_some() {
            seats.leaving.send_modify(|count| *count += 1);
        }
        let number = seats.next_number;
        seats.next_number += 1;
        seats.taken.insert(number, held);
        HandshakePermit { limiter: self.clone(), number, lost }
    }
}

impl HandshakePermit {
    /// Runs `work`, unless a newcomer needs the seat first.
    pub async fn run<T>(mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            _ = &mut self.lost => None,
        }
    }
}

impl Drop for HandshakePermit {
    fn drop(&mut self) {
        let mut seats = self.limiter.0.lock();
        if seats.taken.remove(&self.number).is_none() {
            seats.leaving.send_modify(|count| *count -= 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[test]
    fn only_the_oldest_that_still_waits_is_turned_away() {
        let limiter = HandshakeLimiter::new(2);
        let first = limiter.acquire();
        let second = limiter.acquire();
        drop(limiter.acquire());
        let last = limiter.acquire();
        let is_lost = |permit: HandshakePermit| {
            permit.run(std::future::pending::<()>()).now_or_never().is_some()
        };
        assert_eq!([first, second, last].map(is_lost), [true, false, false]);
    }

    #[test]
    fn nobody_is_accepted_while_too_many_are_leaving() {
        let limiter = HandshakeLimiter::new(1);
        let mut seats: Vec<_> = (0..=MAX_LEAVING).map(|_| limiter.acquire()).collect();
        assert_eq!(limiter.throttle(async {}).now_or_never(), None);
        seats.remove(0);
        assert_eq!(limiter.throttle(async {}).now_or_never(), Some(()));
    }
}
