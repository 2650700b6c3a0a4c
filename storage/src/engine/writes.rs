//! The steps of the requests that write: puts, removals and clears.
//!
//! The step that changes a key is a method of [`StoreGuard`], since the node has to combine it with its
//! own checks under one lock. These are the steps before and after it.

use super::stall_timeout::StallTimeout;
use super::storage::Storage;
use crate::core::{Admission, Namespace, StoreGuard, WouldBlock};
use std::task::Poll;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::gpu::Locality;
use tensortier_common::wire::PutItem;
use tensortier_platform::pages::BlockMut;
use tokio::time::Instant;

/// Transfers that hold space and do not end within this time are taken to be waiting for each other.
const DEADLOCK_SUSPICION: Duration = Duration::from_millis(250);

/// What [`Storage::begin_clear`] leaves for [`Storage::finish_clear`].
#[derive(Debug, Default)]
pub struct BegunClear(Vec<Option<u64>>);

impl Storage {
    /// Pages in DRAM for a value, or the status of a put that gets none. It ignores the quota.
    pub async fn reserve(
        &self,
        namespace: Namespace<'_>,
        key: &[u8],
        len: u64,
        limit: Duration,
    ) -> Result<BlockMut, Status> {
        match self.retry(namespace, limit, |guard| guard.reserve(key, len)).await {
            Ok(Some(Admission::Reserved(block))) => Ok(block),
            Ok(Some(Admission::Decided(status))) => Err(status),
            Ok(None) => Err(Status::Timeout),
            // Callers retry a `Timeout`, and would spin on this error, which comes without a wait.
            Err(_) => Err(Status::Unavailable),
        }
    }

    /// [`Storage::reserve`], for a copy of another node's write. Two full nodes may each hold a write for
    /// the other, so this returns `Full` once the space is held by transfers that make no progress.
    pub async fn reserve_for_copy(
        &self,
        namespace: Namespace<'_>,
        key: &[u8],
        len: u64,
        limit: Duration,
    ) -> Result<BlockMut, Status> {
        let start = Instant::now();
        loop {
            let used_bytes = self.pool().used_bytes();
            match self.reserve(namespace, key, len, DEADLOCK_SUSPICION.min(limit)).await {
                Err(Status::Timeout) => {}
                outcome => return outcome,
            }
            let has_progress = self.pool().used_bytes() != used_bytes
                || self.with_store(|store| store.is_writing());
            if !has_progress || start.elapsed() >= limit {
                return Err(Status::Full);
            }
        }
    }

    /// Follows the commit of puts, which had these statuses. The stored values are passed on to the
    /// remote tiers, and those that came from CUDA memory are copied to the device tier.
    pub fn finish_puts<'a>(
        &'a self,
        (namespace, locality): (Namespace<'a>, Locality),
        items: &'a [PutItem<'a>],
        statuses: &'a [Status],
    ) -> impl Future<Output = ()> {
        let stored = items.iter().zip(statuses).filter(|&(_, &status)| status == Status::Ok);
        for tier in self.remote_tiers(namespace) {
            tier.write_behind(
                namespace,
                &stored.clone().map(|(item, _)| item.key).collect::<Vec<_>>(),
            );
        }
        self.promote((namespace, locality), stored.map(|(item, _)| (item.key, item.placement)))
    }

    /// Follows the removal of keys from the store, which had these statuses, and removes them from the
    /// remote tiers. The statuses become those of all tiers together.
    pub async fn finish_removals(
        &self,
        namespace: Namespace<'_>,
        keys: &[&[u8]],
        statuses: &mut [Status],
    ) {
        for tier in self.remote_tiers(namespace) {
            let before = statuses.to_vec();
            tier.remove(namespace, keys, statuses).await;
            // A removal that one tier has not confirmed stays uncertain, whatever the next one had.
            let uncertain =
                statuses.iter_mut().zip(before).filter(|(_, it)| *it == Status::Timeout);
            uncertain.for_each(|(status, _)| *status = Status::Timeout);
        }
    }

    /// Precedes [`StoreGuard::clear`], or the cluster's clear. It may be called under the store's lock.
    pub fn begin_clear(&self, namespace: Namespace<'_>) -> BegunClear {
        BegunClear(self.remote_tiers(namespace).map(|tier| tier.begin_clear(namespace)).collect())
    }

    /// Follows a clear that had this status. It frees the space, and returns `Timeout` unless the clear
    /// is final in every tier.
    pub async fn finish_clear(
        &self,
        namespace: Namespace<'_>,
        begun: BegunClear,
        status: Status,
        limit: Duration,
    ) -> Status {
        self.clean_up().await;
        // No key is empty, so this waits only for the manifest.
        let mut is_final =
            self.wait_synced(namespace, &[&[]], limit).await[0] || status.is_failure();
        let mut begun = begun.0.into_iter();
        for tier in self.remote_tiers(namespace) {
            is_final &= tier.clone().finish_clear(namespace, begun.next().flatten()).await;
        }
        if is_final { status } else { Status::Timeout }
    }

    /// Waits until each key is *synced*, which means that a crash would leave it as its writes have
    /// promised, and says for which keys that is so. That applies to values that are not durable too. It
    /// gives up once no disk has finished a flush for `limit`. Without a disk tier, nothing has been
    /// promised.
    pub async fn wait_synced(
        &self,
        namespace: Namespace<'_>,
        keys: &[&[u8]],
        limit: Duration,
    ) -> Vec<bool> {
        if !self.is_persistent() {
            return vec![true; keys.len()];
        }
        let mut answers = Vec::with_capacity(keys.len());
        let mut timeout = StallTimeout::new(limit);
        let mut flushes = 0;
        loop {
            let change = self.pool().change();
            let has_elapsed = timeout.has_elapsed();
            let decide = |guard: &mut StoreGuard<'_>, key| match guard.poll_synced(key) {
                Poll::Ready(is_synced) => Some(is_synced),
                Poll::Pending => has_elapsed.then_some(false),
            };
            let rest = &keys[answers.len()..];
            let decided = self.with_guard(namespace, |guard| {
                answers.extend(rest.iter().map_while(|key| decide(guard, key)));
            });
            if decided.is_err() {
                answers.resize(keys.len(), false);
            }
            if answers.len() == keys.len() {
                return answers;
            }
            let latest = self.with_store(|store| store.flushes());
            if std::mem::replace(&mut flushes, latest) != latest {
                timeout.reset();
            }
            timeout.wait(WouldBlock::Transfers, change).await;
        }
    }
}
