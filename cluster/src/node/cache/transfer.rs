//! Sending cache entries to another node, and taking them.

use crate::directory::{Pointer, View};
use crate::node::cache_messages::{Cache, Keys, Question, Reason, Response, Transfer};
use crate::node::cluster_node::ClusterNode;
use crate::node::io::World;
use crate::node::store::{Name, Payload, Write};
use futures_util::future::join_all;
use tensortier_common::Status;
use tensortier_common::cache::{Loss, Usage};
use tensortier_common::cluster::NodeNumber;
use tensortier_common::limits::MAX_REQUEST_KEYS;
use tensortier_common::wire::WriteOptions;
use tensortier_storage::StoreGuard;
use tokio::time::Instant;

/// One message has values of up to this many bytes, or one value.
const MAX_MESSAGE_BYTES: u64 = 64 << 20;
/// It also takes no more than this part of either node's DRAM.
const DRAM_SHARE: u64 = 16;

impl<W: World> ClusterNode<W> {
    /// Sends entries to a node, and returns how many it has newly stored. `Err` has that number if some
    /// failed for a reason that may pass.
    pub(super) async fn send_entries(
        &self,
        view: &View,
        to: NodeNumber,
        Keys { cache, keys }: &Keys,
        transfer: Transfer,
    ) -> Result<usize, usize> {
        let dram_bytes = self.storage().pool().capacity_bytes();
        let their_dram_bytes = view.map.nodes.get(&to).ok_or(0_usize)?.max_value_bytes;
        let max_bytes = (dram_bytes.min(their_dram_bytes) / DRAM_SHARE).min(MAX_MESSAGE_BYTES);
        let mut left = &keys[..];
        let mut stored = 0;
        let mut has_failed = false;
        while !left.is_empty() {
            let next = self.with_served(cache, |guard| {
                let mut bytes = 0;
                let mut count = 0;
                for key in left.iter().take(MAX_REQUEST_KEYS) {
                    bytes += guard.stat(key).map_or(0, |stat| stat.size);
                    if bytes > max_bytes && count > 0 {
                        break;
                    }
                    count += 1;
                }
                // The stamp is older than the reads, so the owner notices a key that is put again.
                (count, guard.next_stamp())
            });
            let (count, stamp) = next.ok_or(stored)?;
            let batch = left.split_off(..count).expect("it is no longer than the rest");
            let entries = join_all(batch.iter().map(|key| self.read_entry(cache, key))).await;
            let (writes, usages): (Vec<_>, Vec<_>) = entries.into_iter().flatten().unzip();
            if writes.is_empty() {
                continue;
            }
            let sent: Vec<_> = writes.iter().map(|write| write.name.key.clone()).collect();
            let take = Question::Take { stamp, transfer, writes, usages };
            let Some(Response::Statuses(statuses)) = self.ask(view, to, take).await else {
                return Err(stored);
            };
            stored += statuses.iter().filter(|&&status| status == Status::Ok).count();
            has_failed |= statuses.iter().any(|status| {
                matches!(status, Status::Moved | Status::Unavailable | Status::Timeout)
            });
            let taken = sent
                .iter()
                .zip(statuses)
                .filter(|(_, it)| matches!(it, Status::Ok | Status::Exists));
            self.with_cache(cache, |guard| {
                for (key, _) in taken {
                    match transfer {
                        Transfer::Move if !guard.is_pinned(key) => guard.let_go(key, Loss::Moved),
                        Transfer::Move | Transfer::Prefetch => guard.set_surplus(key, true),
                        Transfer::Copy => {}
                    }
                }
            });
        }
        if has_failed { Err(stored) } else { Ok(stored) }
    }

    async fn read_entry(&self, cache: &Cache, key: &[u8]) -> Option<(Write, Usage)> {
        let usage = self.with_cache(cache, |guard| guard.usage(key))??;
        let read =
            self.storage().read_for_copy(cache.namespace(), key, self.settings.call_timeout());
        let (value, options) = read.await.ok()??;
        // After a clear, the value may be another generation's.
        self.with_cache(cache, |_| ())?;
        let name =
            Name { namespace: cache.name.clone(), generation: cache.generation, key: key.into() };
        Some((Write { name, value: Some(Payload::new(value, options)), index: None }, usage))
    }

    /// Handles [`Question::Take`].
    pub(super) async fn take_entries(
        &self,
        view: &View,
        source: Pointer,
        transfer: Transfer,
        entries: Vec<(Write, Usage)>,
    ) -> Response {
        let Some((Write { name, .. }, _)) = entries.first() else { return Response::NotNow };
        let cache = Cache { name: name.namespace.clone(), generation: name.generation };
        let keys: Vec<_> = entries.iter().map(|(write, _)| &write.name.key[..]).collect();
        let limit = self.settings.call_timeout();
        let Ok(claim) = self.claim(view, cache.clone(), &keys, Reason::Copy(source), limit).await
        else {
            return Response::NotNow;
        };
        let has_disks = self.store.has_disks();
        let mut statuses = Vec::with_capacity(keys.len());
        let commit = |guard: &mut StoreGuard<'_>| {
            let is_valid = claim.is_valid(guard);
            if transfer == Transfer::Copy {
                guard.take_surplus();
            }
            for ((write, usage), &status) in
                entries.iter().zip(&claim.statuses).skip(statuses.len())
            {
                let key = &write.name.key;
                let payload = write.value.as_ref().ok_or(Status::NotFound);
                let status =
                    match (status, payload.and_then(|it| Ok((it.value()?, it.info.options)))) {
                        _ if !is_valid => Status::NotFound,
                        (Status::Ok, Ok((value, options))) => {
                            let options =
                                WriteOptions { durable: options.durable && has_disks, ..options };
                            guard.commit_with_usage(key, value, options, *usage)?
                        }
                        // This node had the key when the message arrived, and has lost it since.
                        (Status::Ok, Err(Status::Exists)) => Status::Moved,
                        (Status::Ok, Err(status)) | (status, _) => status,
                    };
                if status == Status::Ok || (status == Status::Exists && transfer != Transfer::Copy)
                {
                    guard.set_surplus(key, transfer == Transfer::Copy);
                }
                statuses.push(status);
            }
            Ok(())
        };
        if self.state().serves_caches(Instant::now()).is_ok() {
            let _ = self.storage().retry(cache.namespace(), limit, commit).await;
        }
        statuses.resize(keys.len(), Status::Timeout);
        drop(claim);
        // A durable value must be on this node's disks before the sender drops it.
        let synced = self.storage().wait_synced(cache.namespace(), &keys, limit).await;
        let unsynced = statuses.iter_mut().zip(synced).filter(|(_, is_synced)| !is_synced);
        unsynced.for_each(|(status, _)| *status = Status::Timeout);
        Response::Statuses(statuses)
    }
}
