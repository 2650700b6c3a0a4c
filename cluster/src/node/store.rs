//! The store, as replication sees it.

use super::messages::{KeyVersion, Write};
use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tensortier_common::cluster::{key_hash, key_position};
use tensortier_common::wire::WriteOptions;
use tensortier_common::{Layout, NamespaceKind, Status};
use tensortier_storage::{Block, Claim, Namespace, RetainedKey, Storage, StoreGuard, Value};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

/// A key, in one generation of its namespace.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Name {
    pub namespace: String,
    pub generation: u64,
    pub key: Vec<u8>,
}

impl Name {
    pub fn of(found: RetainedKey<'_>) -> Self {
        Self {
            namespace: found.namespace.into(),
            generation: found.generation,
            key: found.key.into(),
        }
    }

    pub fn hash(&self) -> u64 {
        key_hash(&self.namespace, &self.key)
    }

    pub fn position(&self) -> u64 {
        key_position(self.hash())
    }

    pub fn retained(&self) -> Namespace<'_> {
        Namespace { name: &self.namespace, kind: NamespaceKind::Retained }
    }
}

/// A value between nodes. Its bytes follow its message.
#[derive(Debug, Clone)]
pub struct Payload {
    pub info: PayloadInfo,
    /// Or why the receiver has none for it.
    pub pages: Result<Block, Status>,
    /// Only the primary has one. If a quota could refuse a copy, the slot would be left short of them.
    claim: Option<Claim>,
}

#[derive(Debug, Clone, Encode, Decode)]
pub struct PayloadInfo {
    pub len: u64,
    layout: Layout,
    pub checksum: u32,
    pub(super) terms: WriteOptions,
    pub(super) version: u64,
}

impl Payload {
    /// Its primary gives it a version.
    pub fn new(Value { block, layout, checksum }: Value, terms: WriteOptions) -> Self {
        let info = PayloadInfo { len: block.size(), layout, checksum, terms, version: 0 };
        Self { info, pages: Ok(block), claim: Some(Claim::default()) }
    }

    fn value(&self) -> Result<Value, Status> {
        let layout = self.info.layout.clone();
        Ok(Value { block: self.pages.clone()?, layout, checksum: self.info.checksum })
    }
}

impl Encode for Payload {
    fn encode<E: bincode::enc::Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        self.info.encode(encoder)
    }
}

impl<C> Decode<C> for Payload {
    fn decode<D: bincode::de::Decoder<Context = C>>(decoder: &mut D) -> Result<Self, DecodeError> {
        let info = PayloadInfo::decode(decoder)?;
        Ok(Self { info, pages: Err(Status::Unavailable), claim: None })
    }
}

bincode::impl_borrow_decode!(Payload);

pub struct ReplicaStore {
    pub storage: Arc<Storage>,
    /// How long a step waits for room or a disk.
    pub(super) patience: Duration,
}

fn is_same_generation(a: &Name, b: &Name) -> bool {
    (a.generation, &a.namespace) == (b.generation, &b.namespace)
}

fn by_generation(writes: &[Write]) -> Vec<&[Write]> {
    writes.chunk_by(|a, b| is_same_generation(&a.name, &b.name)).collect()
}

impl ReplicaStore {
    /// `None` if the key's generation has been cleared.
    fn with_key<R>(&self, name: &Name, work: impl FnOnce(&mut StoreGuard<'_>) -> R) -> Option<R> {
        let current = |turn: &mut StoreGuard<'_>| {
            (turn.generation() == Some(name.generation)).then(|| work(turn))
        };
        self.storage.with_turn(name.retained(), current).ok().flatten()
    }

    /// Makes room for the writes. Any status but `Ok` refuses one.
    pub(super) async fn prepare(&self, writes: &[Write]) -> Vec<Status> {
        let mut statuses = Vec::with_capacity(writes.len());
        for run in by_generation(writes) {
            let first = statuses.len();
            let mut added = 0;
            let prepare = |turn: &mut StoreGuard<'_>| {
                for Write { name, value, .. } in &run[statuses.len() - first..] {
                    statuses.push(match value.as_ref().map(|payload| (payload, payload.value())) {
                        None => turn.prepare_removal(&name.key),
                        Some((Payload { info, claim, .. }, Ok(value))) => {
                            turn.prepare(&name.key, &value, info.terms, claim.as_ref(), &mut added)?
                        }
                        Some((_, Err(status))) => status,
                    });
                }
                Ok(())
            };
            let outcome =
                self.storage.persist(run[0].name.retained(), self.patience, prepare).await;
            // If the namespace has become a cache, the writes are void, which is no refusal.
            let rest = run[statuses.len() - first..].iter().map(|write| match outcome {
                Ok(_) => Status::Full,
                Err(_) => {
                    write.value.as_ref().and_then(|it| it.value().err()).unwrap_or(Status::Ok)
                }
            });
            statuses.extend(rest);
        }
        statuses
    }

    /// Carries out prepared writes. One to a generation that has been cleared does nothing. Returns each
    /// one's status, and whether a crash would already keep it.
    pub(super) fn apply(&self, writes: &[Write]) -> Vec<(Status, bool)> {
        let has_files = self.storage.has_files();
        let apply_one = |turn: &mut StoreGuard<'_>, Write { name, value, .. }: &Write| {
            let status = match value {
                None => turn.apply_removal(&name.key),
                Some(payload @ Payload { info, claim, .. }) => {
                    let value = payload.value().expect("it was prepared");
                    turn.apply(&name.key, value, info.terms, info.version, claim.as_ref())
                }
            };
            (status, !has_files || turn.durability(&name.key) == Poll::Ready(true))
        };
        let apply_run = |run: &[Write]| {
            self.with_key(&run[0].name, |turn| run.iter().map(|it| apply_one(turn, it)).collect())
                .unwrap_or_else(|| vec![(Status::Ok, true); run.len()])
        };
        by_generation(writes).into_iter().flat_map(apply_run).collect()
    }

    /// Whether a crash would leave the key as its writes have promised.
    pub(super) fn is_settled(&self, name: &Name) -> bool {
        self.with_key(name, |turn| turn.durability(&name.key) == Poll::Ready(true)).unwrap_or(true)
    }

    /// Waits until [`ReplicaStore::is_settled`], and says for which keys that came true in time.
    pub(super) async fn wait_durable(&self, names: &[&Name]) -> Vec<bool> {
        let mut settled = Vec::with_capacity(names.len());
        for run in names.chunk_by(|a, b| is_same_generation(a, b)).collect::<Vec<_>>() {
            let keys: Vec<&[u8]> = run.iter().map(|name| &name.key[..]).collect();
            settled
                .extend(self.storage.wait_durable(run[0].retained(), &keys, self.patience).await);
        }
        settled
    }

    /// The version of the key's value, and whether that is durable.
    pub(super) fn describe(&self, name: &Name) -> Option<(u64, bool)> {
        self.with_key(name, |turn| Some((turn.version(&name.key)?, turn.is_durable(&name.key))))?
    }

    /// A write that gives another node the key as it is here.
    pub(super) async fn export(&self, name: &Name) -> Result<Write, Status> {
        let before = self.describe(name);
        let found = self.storage.borrow(name.retained(), &name.key, self.patience).await?;
        let value = match (found, self.describe(name)) {
            (_, None) => None,
            (Some((value, terms)), Some((version, _)))
                if before.map(|it| it.0) == Some(version) =>
            {
                let mut payload = Payload::new(value, terms);
                payload.info.version = version;
                Some(payload)
            }
            // The key has been written meanwhile, so the bytes may not be this version's.
            _ => return Err(Status::Timeout),
        };
        Ok(Write { name: name.clone(), value, index: None })
    }

    /// Replaces the bytes of the key's value, if that has the same version.
    pub(super) fn mend(&self, name: &Name, good: &Payload) -> bool {
        let Ok(value) = good.value() else { return false };
        self.with_key(name, |turn| turn.mend(&name.key, good.info.version, value)) == Some(true)
    }

    /// Visits as many of the range's keys as one step takes, and returns the last position covered.
    fn scan(&self, range: RangeInclusive<u64>, visit: impl FnMut(RetainedKey<'_>)) -> u64 {
        let last = *range.end();
        let next = self.storage.with_store(|store| store.scan_positions(range, visit));
        next.map_or(last, |next| next - 1)
    }

    /// The first keys of the range in order, and the last position that they cover.
    pub(super) fn list(&self, range: RangeInclusive<u64>) -> (Vec<KeyVersion>, u64) {
        let mut keys = Vec::new();
        let last = self.scan(range, |found| {
            let RetainedKey { version, checksum, size, .. } = found;
            keys.push(KeyVersion { name: Name::of(found), version, checksum, size });
        });
        (keys, last)
    }

    /// The digest of the range's first keys, their number, and the last position that they cover. The
    /// digests of adjacent ranges add up.
    pub(super) fn digest(&self, range: RangeInclusive<u64>) -> (u128, usize, u64) {
        let mut digest = 0u128;
        let mut count = 0;
        let last = self.scan(range, |found| {
            let fields = [found.generation, found.version, found.checksum.into()];
            let seed = xxh3_64(fields.map(u64::to_le_bytes).as_flattened());
            digest = digest.wrapping_add(xxh3_128_with_seed(found.key, seed));
            count += 1;
        });
        (digest, count, last)
    }
}
