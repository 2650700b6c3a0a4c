//! The object tier: cache entries in an S3 bucket that several nodes may share.
//!
//! The store knows nothing of it. Values are uploaded behind their put, and a key that the node
//! lacks is put back before it is looked up.

mod bucket;
mod conditional;
mod download;
mod failure;
mod presence;
mod removal;
mod upload;

use crate::envelope::Magic;
use crate::store::Listed;
use crate::{Namespace, OpenError, Storage, Timestamp};
use bincode::{Decode, Encode};
use bucket::{Bucket, Endpoint};
use failure::Failure;
use foldhash::HashMap;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use presence::{ObjectId, Presence};
use ring::digest::{SHA256, digest};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tensortier_common::cluster::first_generation;
use tensortier_common::limits::MAX_NAMESPACES;
use tensortier_common::{Layout, NamespaceKind, Stat, Tier, TierStats};

const OBJECT: &Magic = b"TTOBJECT";
/// Requests that one call has at the object store at once.
const CONCURRENCY: usize = 32;
const DOWNLOAD_SHARES: u64 = 4096;

/// `docs/configuration.md` describes each field.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectSettings {
    pub endpoints: Vec<String>,
    pub bucket: String,
    pub prefix: String,
    pub region: Option<String>,
    pub virtual_hosted: bool,
    pub instance_credentials: bool,
    pub timeout: Duration,
    pub presence: PresenceSettings,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PresenceSettings {
    pub cache: bool,
    pub cache_only: bool,
    pub max_keys: u32,
    pub ttl: Duration,
}

impl Default for ObjectSettings {
    fn default() -> Self {
        Self {
            endpoints: Vec::new(),
            bucket: String::new(),
            prefix: "tensortier".into(),
            region: None,
            virtual_hosted: false,
            instance_credentials: false,
            timeout: Duration::from_secs(2),
            presence: PresenceSettings::default(),
        }
    }
}

impl Default for PresenceSettings {
    fn default() -> Self {
        Self { cache: true, cache_only: false, max_keys: 1_000_000, ttl: Duration::from_secs(300) }
    }
}

/// What an object begins with, sealed. Fields may never be reordered. On a service without
/// conditional writes, the time of the put follows it in the envelope.
#[derive(Debug, Encode, Decode)]
struct Description {
    namespace: String,
    key: Vec<u8>,
    len: u64,
    layout: Layout,
    checksum: u32,
    expiry: Option<u64>,
}

/// What this node knows of a namespace's generation, which the bucket holds.
#[derive(Debug, Clone, Copy)]
enum Generation {
    Known {
        number: u64,
        until: Timestamp,
    },
    /// A clear has begun and has not reached the bucket, so nothing there may be used.
    Clearing,
}

/// One key's object.
struct Target<'a> {
    namespace: Namespace<'a>,
    key: &'a [u8],
    id: ObjectId,
    path: Path,
}

pub struct ObjectTier {
    settings: ObjectSettings,
    bucket: Bucket,
    presence: Mutex<Presence>,
    generations: Mutex<lru::LruCache<String, Generation>>,
    /// In a cluster, the map has the generations, and the bucket needs no markers.
    listed: Mutex<Option<(Listed, u64)>>,
    /// One download, upload or removal of an object at a time.
    busy: Mutex<HashMap<ObjectId, Arc<tokio::sync::Mutex<()>>>>,
    uploads: upload::Queue,
    /// The size of the latest download.
    typical_bytes: AtomicU64,
    /// Downloads share these as they do a quarter of DRAM, so that a slow service leaves the rest.
    download_shares: tokio::sync::Semaphore,
}

struct Exclusive<'a> {
    tier: &'a ObjectTier,
    id: ObjectId,
    guard: Option<tokio::sync::OwnedMutexGuard<()>>,
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        let mut busy = self.tier.busy.lock();
        self.guard = None;
        if busy.get(&self.id).is_some_and(|lock| Arc::strong_count(lock) == 1) {
            busy.remove(&self.id);
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn folder(namespace: &str) -> String {
    hex(&digest(&SHA256, namespace.as_bytes()).as_ref()[..16])
}

impl ObjectTier {
    /// The presence cache and the queue of uploads may each take `heap_bytes`.
    pub fn new(settings: &ObjectSettings, heap_bytes: u64) -> Result<Self, OpenError> {
        let capacity = MAX_NAMESPACES.try_into().expect("it is not zero");
        Ok(Self {
            bucket: Bucket::new(settings)?,
            presence: Mutex::new(Presence::new(&settings.presence, heap_bytes)),
            generations: Mutex::new(lru::LruCache::sparse(capacity)),
            listed: Mutex::default(),
            busy: Mutex::default(),
            uploads: upload::Queue::new(heap_bytes),
            typical_bytes: u64::MAX.into(),
            download_shares: tokio::sync::Semaphore::new(DOWNLOAD_SHARES as usize),
            settings: settings.clone(),
        })
    }

    /// Its objects are those that the presence cache knows of.
    pub fn stats(&self) -> (Tier, TierStats) {
        let mut stats = TierStats::default();
        stats.objects = self.presence.lock().count() as u64;
        stats.pending_objects = self.uploads.pending();
        (Tier::Object, stats)
    }

    pub fn errors(&self) -> u64 {
        self.bucket.errors.load(Ordering::Relaxed)
    }

    async fn exclusive(&self, id: ObjectId) -> Exclusive<'_> {
        let mut exclusive = Exclusive { tier: self, id, guard: None };
        let lock = self.busy.lock().entry(id).or_default().clone();
        exclusive.guard = Some(lock.lock_owned().await);
        exclusive
    }

    fn path(&self, namespace: &str, rest: &str) -> Path {
        format!("{}/{}/{rest}", self.settings.prefix, folder(namespace)).into()
    }

    /// Beside the prefix, so that a rule which expires values does not expire it.
    fn marker(&self, namespace: &str) -> Path {
        format!("{}.generations/{}", self.settings.prefix, folder(namespace)).into()
    }

    fn target<'a>(&self, namespace: Namespace<'a>, generation: u64, key: &'a [u8]) -> Target<'a> {
        let named = [&[namespace.name.len() as u8], namespace.name.as_bytes(), key].concat();
        let hash: [u8; 32] =
            digest(&SHA256, &named).as_ref().try_into().expect("SHA-256 has 32 bytes");
        let path = self.path(namespace.name, &format!("{generation:016x}/{}", hex(&hash)));
        Target { namespace, key, id: (generation, hash), path }
    }

    pub fn follow(&self, listed: &Listed, salt: u64) {
        *self.listed.lock() = Some((listed.clone(), salt));
    }

    fn listed_generation(&self, namespace: &str) -> Option<u64> {
        let listed = self.listed.lock();
        let (listed, salt) = listed.as_ref()?;
        Some(
            listed
                .get(namespace)
                .map_or_else(|| first_generation(*salt, namespace), |&(_, number)| number),
        )
    }

    /// The generation as last seen, however long ago.
    fn known_generation(&self, namespace: &str) -> Option<u64> {
        if let Some(number) = self.listed_generation(namespace) {
            return Some(number);
        }
        match self.generations.lock().get(namespace)? {
            Generation::Known { number, .. } => Some(*number),
            Generation::Clearing => None,
        }
    }

    async fn generation(&self, namespace: &str, now: Timestamp) -> Result<u64, Failure> {
        if let Some(number) = self.listed_generation(namespace) {
            return Ok(number);
        }
        let before = self.generations.lock().get(namespace).copied();
        match before {
            Some(Generation::Known { number, until }) if now < until => return Ok(number),
            Some(Generation::Clearing) => return self.start_generation(namespace, now).await,
            _ => {}
        }
        let number = self.read_generation(namespace).await?;
        let mut generations = self.generations.lock();
        match generations.peek(namespace).copied() {
            // A clear has come in between, so what was read is out of date.
            Some(Generation::Clearing) => Err(Failure::Unreachable),
            Some(Generation::Known { number, until }) if now < until => Ok(number),
            _ => {
                generations.put(
                    namespace.into(),
                    Generation::Known { number, until: now.after(self.settings.presence.ttl) },
                );
                Ok(number)
            }
        }
    }

    /// A namespace that has never been cleared has no marker, and is in generation 0.
    async fn read_generation(&self, namespace: &str) -> Result<u64, Failure> {
        let path = self.marker(namespace);
        let marker =
            self.bucket.request(|it| self.bucket.step(0, it.s3.get_range(&path, 0..16))).await?;
        let parse = |digits: &[u8]| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        marker.map_or(Some(0), |digits| parse(&digits)).ok_or_else(|| {
            if self.bucket.errors.fetch_add(1, Ordering::Relaxed).is_multiple_of(1024) {
                tracing::error!(%path, namespace, "a generation's marker is damaged; clear the namespace");
            }
            Failure::Refused
        })
    }

    async fn start_generation(&self, namespace: &str, now: Timestamp) -> Result<u64, Failure> {
        let path = self.marker(namespace);
        let number = fastrand::u64(1..);
        let _alone = self
            .exclusive(
                self.target(Namespace { name: namespace, kind: NamespaceKind::Cache }, 0, b"").id,
            )
            .await;
        if let Some(started) = self.known_generation(namespace) {
            return Ok(started);
        }
        self.bucket.overwrite(&path, format!("{number:016x}").as_bytes()).await?;
        self.generations.lock().put(
            namespace.into(),
            Generation::Known { number, until: now.after(self.settings.presence.ttl) },
        );
        Ok(number)
    }

    fn note(&self, id: ObjectId, found: &Description, now: Timestamp) -> Stat {
        let stat = Stat::new(found.len, found.layout.clone(), Tier::Object);
        self.presence.lock().note(id, stat.clone(), Timestamp::from_stored(found.expiry), now);
        stat
    }

    async fn has_conditions(&self) -> Result<bool, Failure> {
        let probe = format!("{}.generations/probe", self.settings.prefix).into();
        self.bucket.has_conditions(&probe).await
    }
}

impl Storage {
    fn object_tier(&self, namespace: Namespace<'_>) -> Option<&ObjectTier> {
        self.object.as_ref().filter(|_| namespace.kind == NamespaceKind::Cache)
    }

    pub fn has_objects(&self, namespace: Namespace<'_>) -> bool {
        self.object_tier(namespace).is_some()
    }

    /// Hides the namespace's objects, before it is cleared here. Returns their generation.
    pub fn begin_clearing_objects(&self, namespace: Namespace<'_>) -> Option<u64> {
        let tier = self.object_tier(namespace)?;
        let old = tier.known_generation(namespace.name);
        tier.generations.lock().put(namespace.name.into(), Generation::Clearing);
        old
    }

    /// Makes the clear final, and deletes the `old` generation's objects in the background.
    pub async fn finish_clearing_objects(
        self: &Arc<Self>,
        namespace: Namespace<'_>,
        old: Option<u64>,
    ) -> bool {
        let Some(tier) = self.object_tier(namespace) else { return true };
        let old = match old {
            Some(old) => Some(old),
            None => tier.read_generation(namespace.name).await.ok(),
        };
        let Ok(new) = tier.generation(namespace.name, self.now()).await else { return false };
        if let Some(old) = old.filter(|&old| old != new) {
            let storage = self.clone();
            let folder = tier.path(namespace.name, &format!("{old:016x}"));
            tokio::spawn(async move {
                let sweep = |Endpoint { s3, .. }: &Endpoint| {
                    let paths = s3.list(Some(&folder)).map_ok(|object| object.location).boxed();
                    s3.delete_stream(paths).try_for_each(|_| std::future::ready(Ok(())))
                };
                storage.object.as_ref()?.bucket.request(sweep).await.ok()
            });
        }
        true
    }
}
