//! The cap on the bytes that transfers hold, so that stalled clients cannot starve the rest.

use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tensortier_storage::{PAGE_BYTES, is_fair_share};
use tokio::sync::Notify;

/// The part of DRAM that all transfers may hold. It leaves a client that is alone an eighth.
const TRANSFER_SHARE: u64 = 6;

/// What the transfers of all clients hold.
pub struct Transfers {
    limit: u64,
    bytes: AtomicU64,
}

impl Transfers {
    pub fn new(dram_bytes: u64) -> Arc<Self> {
        Arc::new(Self { limit: dram_bytes.div_ceil(TRANSFER_SHARE), bytes: AtomicU64::new(0) })
    }
}

/// One client's part of them.
pub struct ByteBudget {
    all: Arc<Transfers>,
    bytes: Mutex<u64>,
    /// The streams that wait. While there are any, no other may take more, or a large value might starve.
    waiting: AtomicU64,
    /// Serves them in order.
    queue: tokio::sync::Mutex<()>,
    released: Notify,
}

struct Waiting<'a>(&'a AtomicU64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl ByteBudget {
    pub fn new(all: Arc<Transfers>) -> Self {
        Self {
            all,
            bytes: Mutex::new(0),
            waiting: AtomicU64::new(0),
            queue: tokio::sync::Mutex::new(()),
            released: Notify::new(),
        }
    }

    fn cost(&self, bytes: u64) -> u64 {
        bytes.clamp(1, self.all.limit).next_multiple_of(PAGE_BYTES)
    }

    /// A client that holds nothing may always move one value, so it never waits for another client.
    fn try_take(&self, cost: u64) -> bool {
        let mut own = self.bytes.lock();
        let all = self.all.bytes.load(Ordering::Relaxed);
        let allowed = *own == 0 || is_fair_share(*own + cost, all + cost, self.all.limit);
        if allowed {
            *own += cost;
            self.all.bytes.fetch_add(cost, Ordering::Relaxed);
        }
        allowed
    }

    fn has_waiters(&self) -> bool {
        self.waiting.load(Ordering::SeqCst) > 0
    }

    pub fn hold(&self) -> BytePermit<'_> {
        BytePermit { allowance: self, taken: 0, spent: 0 }
    }

    /// Waits its turn for a hold that can spend `bytes`.
    pub async fn hold_for(&self, bytes: u64) -> BytePermit<'_> {
        self.waiting.fetch_add(1, Ordering::SeqCst);
        let _waiting = Waiting(&self.waiting);
        let _first = self.queue.lock().await;
        let taken = self.cost(bytes);
        while !self.try_take(taken) {
            self.released.notified().await;
        }
        BytePermit { allowance: self, taken, spent: 0 }
    }
}

/// One window's part of an allowance.
pub struct BytePermit<'a> {
    allowance: &'a ByteBudget,
    taken: u64,
    spent: u64,
}

impl BytePermit<'_> {
    pub fn try_spend(&mut self, bytes: u64) -> bool {
        let spent = self.spent + self.allowance.cost(bytes);
        if spent > self.taken {
            if self.allowance.has_waiters() || !self.allowance.try_take(spent - self.taken) {
                return false;
            }
            self.taken = spent;
        }
        self.spent = spent;
        true
    }

    pub fn refund(&mut self, bytes: u64) {
        self.spent -= self.allowance.cost(bytes);
    }
}

impl Drop for BytePermit<'_> {
    fn drop(&mut self) {
        let allowance = self.allowance;
        allowance.all.bytes.fetch_sub(self.taken, Ordering::Relaxed);
        *allowance.bytes.lock() -= self.taken;
        if allowance.has_waiters() {
            allowance.released.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[test]
    fn only_a_client_that_holds_nothing_may_exceed_its_cap() {
        let allowance = ByteBudget::new(Transfers::new(32 * PAGE_BYTES));
        let mut first = allowance.hold();
        let mut second = allowance.hold();
        assert!(first.try_spend(3 * PAGE_BYTES) && first.try_spend(1) && !first.try_spend(1));
        assert!(!second.try_spend(u64::MAX));
        drop(first);
        assert!(second.try_spend(u64::MAX) && !second.try_spend(1));
    }

    #[test]
    fn a_stream_that_waits_goes_before_later_ones() {
        let allowance = ByteBudget::new(Transfers::new(32 * PAGE_BYTES));
        let mut first = allowance.hold();
        assert!(first.try_spend(1));
        let mut large = Box::pin(allowance.hold_for(u64::MAX));
        assert!(large.as_mut().now_or_never().is_none());
        assert!(!first.try_spend(1));
        drop(first);
        assert!(large.now_or_never().is_some());
        assert!(allowance.hold().try_spend(1));
    }
}
