//! The cap on the bytes that one client holds, so that a stalled one cannot starve the rest.

use tensortier_storage::PAGE_BYTES;
use tokio::sync::Semaphore;

pub struct Allowance {
    free_pages: Semaphore,
    pages: u32,
}

impl Allowance {
    pub fn new(bytes: u64) -> Self {
        let pages = (bytes / PAGE_BYTES).clamp(1, u32::MAX.into()) as u32;
        Self { free_pages: Semaphore::new(pages as usize), pages }
    }

    /// A value over the cap costs all of it, so a client that holds nothing else can move it.
    fn cost(&self, bytes: u64) -> u32 {
        bytes.div_ceil(PAGE_BYTES).clamp(1, self.pages.into()) as u32
    }

    pub fn try_take(&self, bytes: u64) -> bool {
        self.free_pages.try_acquire_many(self.cost(bytes)).map(|pages| pages.forget()).is_ok()
    }

    pub fn give_back(&self, bytes: u64) {
        self.free_pages.add_permits(self.cost(bytes) as usize);
    }

    pub fn hold(&self) -> Hold<'_> {
        Hold { allowance: self, taken: 0, spent: 0 }
    }

    /// Waits its turn for a hold that can spend `bytes`.
    pub async fn hold_for(&self, bytes: u64) -> Hold<'_> {
        let taken = self.cost(bytes);
        self.free_pages.acquire_many(taken).await.expect("never closed").forget();
        Hold { allowance: self, taken, spent: 0 }
    }
}

/// One window's part of an allowance, in pages.
pub struct Hold<'a> {
    allowance: &'a Allowance,
    taken: u32,
    spent: u32,
}

impl Hold<'_> {
    pub fn try_spend(&mut self, bytes: u64) -> bool {
        let Some(spent) = self.spent.checked_add(self.allowance.cost(bytes)) else { return false };
        if spent > self.taken {
            let Ok(pages) = self.allowance.free_pages.try_acquire_many(spent - self.taken) else {
                return false;
            };
            pages.forget();
            self.taken = spent;
        }
        self.spent = spent;
        true
    }

    pub fn refund(&mut self, bytes: u64) {
        self.spent -= self.allowance.cost(bytes);
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.allowance.free_pages.add_permits(self.taken as usize);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_that_holds_nothing_may_exceed_its_cap() {
        let allowance = Allowance::new(4 * PAGE_BYTES);
        let (mut first, mut second) = (allowance.hold(), allowance.hold());
        assert!(first.try_spend(3 * PAGE_BYTES) && first.try_spend(1) && !first.try_spend(1));
        assert!(!second.try_spend(u64::MAX));
        drop(first);
        assert!(second.try_spend(u64::MAX) && !second.try_spend(1));
    }
}
