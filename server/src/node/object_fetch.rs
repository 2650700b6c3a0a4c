//! Fetching values from the object tier, which makes this node their holder.

use crate::cluster::Cluster;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_storage::{Namespace, Storage};

/// [`Storage::prepare_reads`]. In a cluster it fetches only the keys that no other node holds, and
/// under a claim, so that a removal finds them.
pub async fn prepare_reads(
    storage: &Storage,
    cluster: Option<&Cluster>,
    namespace: Namespace<'_>,
    keys: &[&[u8]],
    limit: Duration,
) -> usize {
    let Some(cluster) = cluster.filter(|_| storage.has_remote_tier(namespace)) else {
        return storage.prepare_reads(namespace, keys.iter().copied()).await;
    };
    let Ok(claim) = cluster.claim_first(namespace.name, keys, None, limit).await else {
        return keys.len();
    };
    let granted: Vec<_> = (0..keys.len()).filter(|&at| claim.statuses[at] == Status::Ok).collect();
    let fetched = storage.prepare_reads(namespace, granted.iter().map(|&at| keys[at])).await;
    granted.get(fetched).copied().unwrap_or(keys.len())
}
