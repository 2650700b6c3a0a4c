//! Bounds the calls in progress, and numbers those that write.

use crate::ops::Operation;
use parking_lot::Mutex;
use tensortier_common::limits::{MAX_CONCURRENT_CALLS, MAX_CONCURRENT_TRANSFERS};
use tensortier_common::wire::RequestId;
use tokio::sync::{Semaphore, SemaphorePermit};

pub struct Turns {
    transfers: Semaphore,
    /// Apart, so that lookups do not queue behind transfers.
    others: Semaphore,
    next_stamp: Mutex<RequestId>,
}

impl Default for Turns {
    fn default() -> Self {
        let others = Semaphore::new(MAX_CONCURRENT_CALLS - MAX_CONCURRENT_TRANSFERS);
        Self {
            transfers: Semaphore::new(MAX_CONCURRENT_TRANSFERS),
            others,
            next_stamp: Mutex::default(),
        }
    }
}

/// A call that is in progress.
pub struct Turn<'a> {
    pub request_id: Option<RequestId>,
    turns: &'a Turns,
    _permit: SemaphorePermit<'a>,
}

impl Turns {
    pub async fn take<O: Operation>(&self, writes: bool) -> Turn<'_> {
        let permits = if O::MOVES_PAYLOAD { &self.transfers } else { &self.others };
        let permit = permits.acquire().await.expect("never closed");
        let request_id = writes.then(|| {
            let mut next = self.next_stamp.lock();
            let request_id = next.clone();
            next.sequence.running.push(request_id.sequence.call);
            next.sequence.call += 1;
            request_id
        });
        Turn { request_id, turns: self, _permit: permit }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Some(request_id) = &self.request_id {
            let mut next = self.turns.next_stamp.lock();
            next.sequence.running.retain(|&call| call != request_id.sequence.call);
        }
    }
}
