//! Namespace leases: a node drops a namespace whose holder has stopped renewing its lease.
//!
//! The holder renews at every node, but only one node of a cluster counts the time: the first one
//! that is up. A node that is cut off therefore drops nothing, and when the counting node fails, the
//! next one takes over. The leases are kept only in memory. After a restart, the next renewal
//! restores them.
//!
//! The table's lock is taken before the store's, and is never held across an `await`.

use super::Node;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::cluster::NodeState;
use tensortier_common::wire::Reply;
use tensortier_storage::Namespace;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

const TICK: Duration = Duration::from_secs(1);
/// How long a drop waits for each of etcd and the disks.
const DROP_TIMEOUT: Duration = Duration::from_secs(10);

/// The leased namespaces. A lease ends with its namespace, so there are no more leases than
/// namespaces after a tick.
#[derive(Default)]
pub(super) struct NamespaceLeases {
    time_left: Mutex<HashMap<String, Duration>>,
    /// Wakes the clock, which does not tick while there is no lease.
    renewed: Notify,
}

impl NamespaceLeases {
    /// Starts the namespace's lease, or starts its `ttl` again.
    pub fn renew(&self, namespace: &str, ttl: Duration) -> Reply {
        self.time_left.lock().insert(namespace.to_owned(), ttl);
        self.renewed.notify_one();
        Reply::Statuses(vec![Status::Ok])
    }

    /// Counts one tick, and returns a namespace whose lease had already run out. A tick may come
    /// just after a renewal, so the tick that uses up a lease does not end it yet.
    fn tick(&self) -> Option<String> {
        let mut expired = None;
        for (name, left) in self.time_left.lock().iter_mut() {
            if left.is_zero() {
                expired.get_or_insert_with(|| name.clone());
            }
            *left = left.saturating_sub(TICK);
        }
        expired
    }
}

impl Node {
    /// Drops the namespaces whose leases run out, one in each tick. It counts ticks and not time,
    /// so a stall of this node costs a lease only one tick.
    pub async fn expire_namespaces(&self) -> ! {
        let leases = &self.namespace_leases;
        loop {
            sleep(TICK).await;
            leases.time_left.lock().retain(|name, _| self.namespace_kind(name).is_some());
            if leases.time_left.lock().is_empty() {
                leases.renewed.notified().await;
            } else if self.counts_namespace_leases().await
                && let Some(name) = leases.tick()
                && let Some(kind) = self.namespace_kind(&name)
            {
                // If the drop fails, the lease stays in the table, and a later tick tries again.
                let namespace = Namespace { name: &name, kind };
                self.clear_now(namespace, true, "the end of its lease", DROP_TIMEOUT).await;
            }
        }
    }

    async fn counts_namespace_leases(&self) -> bool {
        let Some(cluster) = &self.cluster else { return true };
        let Some(report) = self.cluster_report().await else { return false };
        let first_up = report.nodes.iter().find(|node| node.state == NodeState::Up);
        first_up.is_some_and(|node| node.id == self.id) && cluster.state().has_lease(Instant::now())
    }
}
