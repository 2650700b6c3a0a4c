//! The clock of clients' leases, and their renewals.

use super::Node;
use std::time::Duration;
use tensortier_common::wire::Reply;
use tensortier_common::{LeaseId, Status};
use tokio::time::{Instant, sleep};

const TICK: Duration = Duration::from_millis(100);

impl Node {
    /// It counts ticks and not time, so a stall of this node costs a lease one tick. Neither do
    /// ticks count while the node is out of its cluster, when renewals may not reach it.
    pub async fn age_leases(&self) -> ! {
        let first_lease = self.storage.with_store(|store| store.first_lease());
        loop {
            sleep(TICK).await;
            let serving = (self.cluster.as_ref())
                .is_none_or(|cluster| cluster.state().has_lease(Instant::now()));
            let elapsed = if serving { TICK } else { Duration::ZERO };
            if self.storage.with_store(|store| store.age_leases(elapsed)) {
                self.storage.clean_up().await;
            } else {
                first_lease.notified().await;
            }
        }
    }

    pub(super) async fn renew(&self, lease: LeaseId, end: bool) -> Reply {
        if !end {
            return Reply::Statuses(vec![
                self.storage.with_store(|store| store.renew_lease(lease)),
            ]);
        }
        self.storage.with_store(|store| store.end_lease(lease));
        self.storage.clean_up().await;
        Reply::Statuses(vec![Status::Ok])
    }
}
