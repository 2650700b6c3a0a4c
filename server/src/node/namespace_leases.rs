//! The table of namespace leases. A node drops a leased namespace once no client renews its lease.
//!
//! Any number of clients may renew one lease, and each renews at every node. The table is kept only
//! in memory, so after a restart the next renewal restores the lease.

use foldhash::HashMap;
use parking_lot::Mutex;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::wire::Reply;
use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct NamespaceLeases {
    time_left: Mutex<HashMap<String, Duration>>,
    /// Wakes the expiry task, which does not tick while there is no lease.
    renewed: Notify,
}

impl NamespaceLeases {
    /// Starts the namespace's lease, or starts its `ttl` again.
    pub fn renew(&self, namespace: &str, ttl: Duration) -> Reply {
        self.time_left.lock().insert(namespace.to_owned(), ttl);
        self.renewed.notify_one();
        Reply::Statuses(vec![Status::Ok])
    }

    /// Keeps only the leases of the namespaces that exist, which bounds the table's size. `exists`
    /// runs under the table's lock.
    pub fn retain(&self, exists: impl Fn(&str) -> bool) {
        self.time_left.lock().retain(|name, _| exists(name));
    }

    pub fn is_empty(&self) -> bool {
        self.time_left.lock().is_empty()
    }

    /// Waits for a renewal. It returns at once if there has been one since the previous call.
    pub async fn until_renewed(&self) {
        self.renewed.notified().await;
    }

    /// Counts one tick, and returns a namespace whose lease had already run out. A tick may come
    /// just after a renewal, so the tick that uses up a lease does not end it yet.
    pub fn tick(&self, elapsed: Duration) -> Option<String> {
        let mut expired = None;
        for (name, left) in self.time_left.lock().iter_mut() {
            if left.is_zero() {
                expired.get_or_insert_with(|| name.clone());
            }
            *left = left.saturating_sub(elapsed);
        }
        expired
    }
}
