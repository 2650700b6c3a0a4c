//! Limits the bytes of values that transfers keep allocated, so that stalled clients cannot starve
//! the others.
//!
//! Each session has a [`ByteBudget`], and all of them share one [`NodeBudget`]. A request takes a
//! [`BytePermit`] for each window of a put or reservation of a get, and spends it value by value.
//! Dropping the permit returns the bytes.

use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tensortier_storage::{PAGE_BYTES, is_fair_share};
use tokio::sync::Notify;

/// All transfers together may hold the DRAM's size divided by this. The fair share of a client that
/// is alone is then an eighth of the DRAM.
const DRAM_DIVISOR: u64 = 6;
/// The most that a permit takes before it needs it.
const MAX_AHEAD_BYTES: u64 = 128 << 10;

/// The bytes that the transfers of all clients hold, and their limit.
pub struct NodeBudget {
    limit_bytes: u64,
    held_bytes: AtomicU64,
}

impl NodeBudget {
    pub fn new(dram_bytes: u64) -> Arc<Self> {
        let limit_bytes = dram_bytes.div_ceil(DRAM_DIVISOR);
        Arc::new(Self { limit_bytes, held_bytes: AtomicU64::new(0) })
    }
}

/// One client's share of the [`NodeBudget`]. No other lock is taken under that of `held_bytes`.
pub struct ByteBudget {
    node: Arc<NodeBudget>,
    held_bytes: Mutex<u64>,
    /// The number of streams that wait in [`ByteBudget::acquire`]. While there are any, no permit
    /// may grow, since small values could otherwise keep a large one waiting for ever.
    waiters: AtomicU64,
    /// Serves the waiters in the order of their arrival.
    queue: tokio::sync::Mutex<()>,
    /// Wakes the first waiter when a permit is dropped.
    released: Notify,
}

/// Counts a waiter until it is dropped.
struct Waiter<'a>(&'a AtomicU64);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl ByteBudget {
    pub fn new(node: Arc<NodeBudget>) -> Self {
        Self {
            node,
            held_bytes: Mutex::new(0),
            waiters: AtomicU64::new(0),
            queue: tokio::sync::Mutex::new(()),
            released: Notify::new(),
        }
    }

    /// What a value of this length counts for: whole pages, at least one, and about the node's limit
    /// at most.
    fn cost(&self, bytes: u64) -> u64 {
        bytes.clamp(1, self.node.limit_bytes).next_multiple_of(PAGE_BYTES)
    }

    /// Takes `cost` if the client stays within its fair share. A client that holds nothing may
    /// always take one value, so it never waits for another client.
    fn try_take(&self, cost: u64) -> bool {
        let mut own = self.held_bytes.lock();
        let all = self.node.held_bytes.load(Ordering::Relaxed);
        let allowed = *own == 0 || is_fair_share(*own + cost, all + cost, self.node.limit_bytes);
        if allowed {
            *own += cost;
            self.node.held_bytes.fetch_add(cost, Ordering::Relaxed);
        }
        allowed
    }

    fn has_waiters(&self) -> bool {
        self.waiters.load(Ordering::SeqCst) > 0
    }

    /// A permit that has taken nothing yet.
    pub fn empty_permit(&self) -> BytePermit<'_> {
        BytePermit { budget: self, taken: 0, spent: 0 }
    }

    /// Waits for a permit that has enough for one value of `bytes`. The caller must hold no other
    /// permit, or it could wait for itself. Dropping the future takes nothing.
    pub async fn acquire(&self, bytes: u64) -> BytePermit<'_> {
        self.waiters.fetch_add(1, Ordering::SeqCst);
        let _waiter = Waiter(&self.waiters);
        let _first_in_queue = self.queue.lock().await;
        let taken = self.cost(bytes);
        while !self.try_take(taken) {
            self.released.notified().await;
        }
        BytePermit { budget: self, taken, spent: 0 }
    }
}

/// The bytes that a put's window or a get's reservation has taken from its client's budget.
pub struct BytePermit<'a> {
    budget: &'a ByteBudget,
    taken: u64,
    /// The part of `taken` that its values use.
    spent: u64,
}

impl BytePermit<'_> {
    /// Adds a value of `bytes` to the permit, and takes more from the budget if that is needed.
    /// Returns false if the budget has no more.
    pub fn try_spend(&mut self, bytes: u64) -> bool {
        let spent = self.spent + self.budget.cost(bytes);
        if spent > self.taken {
            // Taking ahead spares a batch of small values a lock for each.
            let ahead = spent + self.taken.min(MAX_AHEAD_BYTES);
            let can_take = |total: &u64| {
                !self.budget.has_waiters() && self.budget.try_take(total - self.taken)
            };
            let Some(taken) = [ahead, spent].into_iter().find(can_take) else { return false };
            self.taken = taken;
        }
        self.spent = spent;
        true
    }

    /// Undoes a successful `try_spend`. The bytes stay with the permit, for later values.
    pub fn refund(&mut self, bytes: u64) {
        let left = self.spent.checked_sub(self.budget.cost(bytes));
        self.spent = left.expect("only what has been spent is refunded");
    }
}

impl Drop for BytePermit<'_> {
    fn drop(&mut self) {
        let budget = self.budget;
        budget.node.held_bytes.fetch_sub(self.taken, Ordering::Relaxed);
        *budget.held_bytes.lock() -= self.taken;
        if budget.has_waiters() {
            budget.released.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[test]
    fn only_a_client_that_holds_nothing_may_exceed_its_share() {
        let budget = ByteBudget::new(NodeBudget::new(32 * PAGE_BYTES));
        let mut first = budget.empty_permit();
        let mut second = budget.empty_permit();
        assert!(first.try_spend(3 * PAGE_BYTES) && first.try_spend(1) && !first.try_spend(1));
        assert!(!second.try_spend(u64::MAX));
        drop(first);
        assert!(second.try_spend(u64::MAX) && !second.try_spend(1));
    }

    #[test]
    fn a_stream_that_waits_goes_before_later_ones() {
        let budget = ByteBudget::new(NodeBudget::new(32 * PAGE_BYTES));
        let mut first = budget.empty_permit();
        assert!(first.try_spend(1));
        let mut large = Box::pin(budget.acquire(u64::MAX));
        assert!(large.as_mut().now_or_never().is_none());
        assert!(!first.try_spend(1));
        drop(first);
        assert!(large.now_or_never().is_some());
        assert!(budget.empty_permit().try_spend(1));
    }
}
