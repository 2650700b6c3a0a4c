//! The scrub: a background task that reads every retained value over and over, so that damage is
//! found while a good copy still exists.

use super::state::Node;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tensortier_cluster::node::Name;
use tokio::time::{Instant, sleep, sleep_until};

/// The pause before each pass, so that a small store is not read all the time.
const PAUSE: Duration = Duration::from_secs(10);
/// A smaller value counts as this much against the rate, which bounds the reads in a second.
const MIN_COST_BYTES: u64 = 16 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

impl Node {
    /// Scrubs at `rate` bytes a second. It does nothing if that is 0, or if no value outlives the
    /// process.
    pub async fn scrub_forever(&self, rate: u64) -> ! {
        if rate == 0 || !self.storage.is_persistent() {
            std::future::pending::<()>().await;
        }
        loop {
            sleep(PAUSE).await;
            let (count, first) = self.scrub_pass(rate).await;
            let previous_count = self.damaged_values.swap(count, Ordering::Relaxed);
            if let Some(first) = first.filter(|_| count != previous_count) {
                tracing::error!(
                    count,
                    namespace = first.namespace,
                    first_key = crate::text::printable(&first.key),
                    "the scrub has found damaged values, and no good copy of them; remove them or put them again"
                );
            }
        }
    }

    /// Reads each value once. Returns how many are damaged and could not be repaired, and the first
    /// of them.
    async fn scrub_pass(&self, rate: u64) -> (u64, Option<Name>) {
        let mut count = 0;
        let mut first = None;
        let mut cursor = Some(0);
        while let Some(start) = cursor {
            let mut values = Vec::new();
            cursor = self.storage.with_store(|store| {
                store.scan_retained(start, |it| values.push((Name::of(it), it.size)))
            });
            for (name, size) in values {
                let time = Duration::from_secs_f64(size.max(MIN_COST_BYTES) as f64 / rate as f64);
                let next = Instant::now() + time;
                let is_good = match &self.cluster {
                    Some(cluster) => cluster.scrub(&name).await,
                    None => self.storage.scrub(name.retained(), &name.key, READ_TIMEOUT).await,
                };
                if !is_good {
                    count += 1;
                    first.get_or_insert(name);
                }
                self.storage.with_store(|store| store.counters().scrubbed_bytes += size);
                sleep_until(next).await;
            }
            tokio::task::yield_now().await;
        }
        (count, first)
    }
}
