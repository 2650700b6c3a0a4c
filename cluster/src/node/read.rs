//! What precedes a client's read of retained keys. The read itself checks [`State::serves`], and
//! then uses the primary's store alone.

use super::cluster_node::ClusterNode;
use super::io::World;
use super::state::State;
use tensortier_common::cluster::{key_hash, key_position};
use tokio::time::timeout;

impl<W: World> ClusterNode<W> {
    /// Prepares a read of retained keys: waits briefly for their latest writes to reach the disk.
    /// If the namespace is not in the map, it catches up with etcd instead, and returns false if
    /// that fails, because the namespace may then exist all the same.
    pub async fn until_readable(&self, namespace: &str, keys: &[&[u8]]) -> bool {
        let limit = self.settings.call_timeout();
        let (is_known, has_unsynced) = {
            let state = self.state();
            let is_known = state.map().is_some_and(|map| map.namespaces.contains_key(namespace));
            (is_known, !state.unsynced.is_empty())
        };
        if !is_known {
            // While no retained namespace exists, slots move without their primary's consent. So
            // this node's map may be outdated even though it holds its membership lease.
            return timeout(limit, self.catch_up()).await == Ok(true);
        }
        if has_unsynced {
            let positions: Vec<_> =
                keys.iter().map(|key| key_position(key_hash(namespace, key))).collect();
            let is_synced =
                |state: &State| !positions.iter().any(|it| state.unsynced.contains_key(it));
            let synced =
                self.until_notified(&self.released, |state| is_synced(state).then_some(()));
            let _ = timeout(limit / 10, synced).await;
        }
        true
    }
}
