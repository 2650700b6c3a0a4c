//! The background tasks that end value leases and namespace leases.
//!
//! Both count ticks and not elapsed time. A stall of this node therefore costs a lease only one
//! tick, although no renewal could be received during it.

use super::state::Node;
use std::time::Duration;
use tensortier_common::cluster::NodeState;
use tensortier_common::wire::Reply;
use tensortier_common::{LeaseId, Status};
use tensortier_storage::Namespace;
use tokio::time::sleep;

const VALUE_LEASE_TICK: Duration = Duration::from_millis(100);
const NAMESPACE_LEASE_TICK: Duration = Duration::from_secs(1);
/// How long the drop of a namespace waits for etcd, and how long again for the storage.
const DROP_TIMEOUT: Duration = Duration::from_secs(10);

impl Node {
    /// Removes the values whose leases run out. No time is counted while this node lacks its
    /// membership lease, since renewals may not reach it then.
    pub async fn expire_value_leases(&self) -> ! {
        let first_lease = self.storage.with_store(|store| store.first_lease());
        loop {
            sleep(VALUE_LEASE_TICK).await;
            let is_serving = self.has_membership_lease() != Some(false);
            let elapsed = if is_serving { VALUE_LEASE_TICK } else { Duration::ZERO };
            let has_leases = self.storage.with_store(|store| store.age_leases(elapsed));
            if has_leases {
                self.storage.clean_up().await;
            } else {
                first_lease.notified().await;
            }
        }
    }

    /// Renews a value lease. With `end`, it ends the lease and removes its values instead.
    pub(super) async fn renew_value_lease(&self, lease: LeaseId, end: bool) -> Reply {
        let status = if end {
            self.storage.with_store(|store| store.end_lease(lease));
            self.storage.clean_up().await;
            Status::Ok
        } else {
            self.storage.with_store(|store| store.renew_lease(lease))
        };
        Reply::Statuses(vec![status])
    }

    /// Drops the namespaces whose leases run out, one in each tick.
    pub async fn expire_namespaces(&self) -> ! {
        let leases = &self.namespace_leases;
        loop {
            sleep(NAMESPACE_LEASE_TICK).await;
            leases.retain(|name| self.namespace_kind(name).is_some());
            if leases.is_empty() {
                leases.until_renewed().await;
            } else if self.counts_namespace_leases().await
                && let Some(name) = leases.tick(NAMESPACE_LEASE_TICK)
                && let Some(kind) = self.namespace_kind(&name)
            {
                // If the drop fails, the lease stays in the table, and a later tick tries again.
                let namespace = Namespace { name: &name, kind };
                self.clear_now(namespace, true, "the end of its lease", DROP_TIMEOUT).await;
            }
        }
    }

    /// Only one node of a cluster counts the time of namespace leases: the first one that is up. A
    /// node that is cut off therefore drops nothing, and when the counting node fails, the next one
    /// takes over.
    async fn counts_namespace_leases(&self) -> bool {
        if self.cluster.is_none() {
            return true;
        }
        let Some(report) = self.cluster_report().await else { return false };
        let first_up = report.nodes.iter().find(|node| node.state == NodeState::Up);
        first_up.is_some_and(|node| node.id == self.id) && self.has_membership_lease() == Some(true)
    }
}
