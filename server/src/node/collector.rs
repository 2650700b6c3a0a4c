//! Frees the fragments that nothing refers to any more. `tensortier_common::binding` has the rules.

use super::state::Node;
use foldhash::HashMap;
use futures_util::future::{OptionFuture, join};
use std::time::Duration;
use tensortier_common::binding::MAX_REVIEWED_LEASES;
use tensortier_common::{LeaseId, NamespaceKind};
use tensortier_storage::{DepartedHead, UnrenewedLease, Verdict};
use tokio::time::{Instant, sleep_until};

/// A lease that a reader holds is reviewed again after this long.
const UNDECIDED_PAUSE: Duration = Duration::from_secs(1);
/// A node is told when an owner lets go of a lease. In case it misses that, it looks again this often.
const NAMED_PAUSE: Duration = Duration::from_secs(60);

impl Node {
    /// Reviews the bound leases that nobody renews, and follows up on the heads that leave this node.
    pub async fn collect_forever(&self) -> ! {
        let wanted = self.storage.with_store(|store| store.review_wanted());
        // When each lease is next due, by its ticket. One with a new ticket is due at once.
        let mut due = HashMap::<u64, Instant>::default();
        loop {
            let heads = self.storage.with_store(|store| store.take_departed_heads());
            self.release_heads(heads).await;
            let leases = self.storage.with_store(|store| store.unrenewed_leases());
            let now = Instant::now();
            let due_at = |it: &UnrenewedLease| (it.ticket, *due.get(&it.ticket).unwrap_or(&now));
            due = leases.iter().map(due_at).collect();
            let leases: Vec<_> = leases.into_iter().filter(|it| due[&it.ticket] <= now).collect();
            for (lease, verdict) in leases.iter().zip(self.review(&leases).await) {
                let pause = if verdict == Verdict::Named { NAMED_PAUSE } else { UNDECIDED_PAUSE };
                due.insert(lease.ticket, Instant::now() + pause);
            }
            let next = due.values().min().copied();
            tokio::select! {
                () = wanted.notified() => {}
                () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
            }
        }
    }

    async fn review(&self, leases: &[UnrenewedLease]) -> Vec<Verdict> {
        match &self.cluster {
            Some(cluster) => self.storage.review(leases, &**cluster).await,
            None => self.storage.review(leases, &*self.storage).await,
        }
    }

    /// Has every node review the leases now, and returns once those that answer have freed the unused.
    pub(super) async fn review_everywhere(&self, leases: &[LeaseId]) {
        for leases in leases.chunks(MAX_REVIEWED_LEASES) {
            match &self.cluster {
                Some(cluster) => {
                    let here = self.storage.review_now(leases, &**cluster);
                    join(here, cluster.review_elsewhere(leases)).await;
                }
                None => self.storage.review_now(leases, &*self.storage).await,
            }
        }
    }

    async fn release_heads(&self, heads: Vec<DepartedHead>) {
        let mut leases = Vec::new();
        for DepartedHead { namespace, kind, split } in heads {
            if kind == NamespaceKind::Retained {
                leases.extend(split.lease());
                continue;
            }
            let elsewhere =
                self.cluster.as_ref().map(|it| it.drop_fragments_elsewhere(&namespace, split));
            join(self.storage.drop_fragments(&namespace, split), OptionFuture::from(elsewhere))
                .await;
        }
        self.review_everywhere(&leases).await;
    }
}
