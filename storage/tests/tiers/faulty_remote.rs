//! A remote tier in memory whose requests fail at random. It uses only the crate's public interface, and
//! shows all that a new remote tier has to do. It serves a single namespace.

use crate::faults::{Faults, bytes_of, fill};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::{Layout, NodeStats, Stat, Status, Tier};
use tensortier_platform::checksum;
use tensortier_storage::ports::RemotePort;
use tensortier_storage::tier::RemoteTier;
use tensortier_storage::{ClusterNamespaces, Namespace, Storage, Value};

const TIMEOUT: Duration = Duration::from_secs(1);

/// A value's bytes and its checksum.
type Object = (Vec<u8>, u32);

pub struct FaultyRemote {
    port: RemotePort,
    faults: Arc<Faults>,
    objects: Mutex<HashMap<Vec<u8>, Object>>,
    queued: Mutex<HashSet<Vec<u8>>>,
}

impl FaultyRemote {
    pub fn register(storage: &Arc<Storage>, faults: Arc<Faults>) -> Arc<Self> {
        storage.add_remote_tier(|port| Self {
            port,
            faults,
            objects: Mutex::default(),
            queued: Mutex::default(),
        })
    }

    /// Does what a real tier does in the background.
    pub async fn upload_queued(&self, namespace: Namespace<'_>) {
        let mut keys: Vec<_> = self.queued.lock().drain().collect();
        keys.sort();
        for key in keys.into_iter().filter(|_| !self.faults.strikes()) {
            if let Some((value, _)) = self.port.read(namespace, &key, TIMEOUT).await {
                self.objects.lock().entry(key).or_insert((bytes_of(&value.block), value.checksum));
            }
        }
    }

    fn request(&self, key: &[u8]) -> Option<Object> {
        self.objects.lock().get(key).filter(|_| !self.faults.strikes()).cloned()
    }

    async fn fetch_one(&self, namespace: Namespace<'_>, key: &[u8]) -> Option<()> {
        let (bytes, checksum) = self.request(key)?;
        let mut block = self.port.reserve(namespace, key, bytes.len() as u64, TIMEOUT).await?;
        fill(&mut block, &self.faults.may_damage(&bytes));
        let is_intact = checksum::of(block.spans()) == checksum;
        let value = is_intact.then(|| Value {
            block: block.freeze(),
            layout: Layout::default(),
            checksum,
        })?;
        let is_current = || self.objects.lock().contains_key(key);
        self.port.commit(namespace, key, (value, None), TIMEOUT, is_current).await.then_some(())
    }
}

impl RemoteTier for FaultyRemote {
    fn stat<'a>(
        &'a self,
        _: Namespace<'a>,
        keys: &'a [&'a [u8]],
        _: bool,
    ) -> BoxFuture<'a, Vec<Option<Stat>>> {
        let describe = |(bytes, _): (Vec<u8>, _)| {
            Stat::new(bytes.len() as u64, Layout::default(), Tier::Object)
        };
        Box::pin(std::future::ready(
            keys.iter().map(|key| self.request(key).map(describe)).collect(),
        ))
    }

    /// It fetches one value at a time, so that none evicts another.
    fn fetch<'a>(&'a self, namespace: Namespace<'a>, keys: &'a [&'a [u8]]) -> BoxFuture<'a, usize> {
        Box::pin(async move {
            let Some(&first) = self.port.missing(namespace, keys).first() else {
                return keys.len();
            };
            self.fetch_one(namespace, keys[first]).await;
            first + 1
        })
    }

    fn write_behind(&self, _: Namespace<'_>, keys: &[&[u8]]) {
        self.queued.lock().extend(keys.iter().map(|key| key.to_vec()));
    }

    fn remove<'a>(
        &'a self,
        _: Namespace<'a>,
        keys: &'a [&'a [u8]],
        statuses: &'a mut [Status],
    ) -> BoxFuture<'a, ()> {
        for (&key, status) in keys.iter().zip(statuses) {
            if self.faults.strikes() {
                *status = Status::Timeout;
            } else if self.objects.lock().remove(key).is_some() {
                *status = Status::Ok;
            }
        }
        Box::pin(std::future::ready(()))
    }

    fn begin_clear(&self, _: Namespace<'_>) -> Option<u64> {
        self.objects.lock().clear();
        None
    }

    fn finish_clear(self: Arc<Self>, _: Namespace<'_>, _: Option<u64>) -> BoxFuture<'_, bool> {
        Box::pin(std::future::ready(true))
    }

    fn follow(&self, _: &ClusterNamespaces, _: u64) {}

    fn add_stats(&self, stats: &mut NodeStats) {
        stats.tiers.entry(Tier::Object).or_default().objects += self.objects.lock().len() as u64;
    }
}
