//! Asking the bucket about keys, and bringing their values back.

use super::bucket::Endpoint;
use super::failure::Failure;
use super::removal::{removed_at, wall_clock};
use super::{CONCURRENCY, DOWNLOAD_SHARES, Description, OBJECT, ObjectTier, Target};
use crate::envelope::{self, Unreadable};
use crate::{Namespace, PAGE_BYTES, Storage, Timestamp, Value};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{Error, GetOptions, ObjectStore, ObjectStoreExt};
use std::sync::atomic::Ordering;
use tensortier_common::{Stat, Status};
use tensortier_platform::{CursorMut, Piece, checksum, copy};

/// Every description is shorter.
const DESCRIPTION_BYTES: usize = PAGE_BYTES as usize / 2;

/// What an object begins with.
struct Start {
    found: Description,
    /// Only an object that was written without a condition has it.
    put_at: Option<u64>,
    len: usize,
}

/// The start of the object that `bytes` begin, if that is this key's.
fn describe(target: &Target<'_>, bytes: &[u8]) -> Result<Start, Unreadable> {
    let (found, put_at) = match envelope::unseal::<(Description, u64)>(OBJECT, 0, bytes) {
        Ok((found, put_at)) => (found, Some(put_at)),
        Err(_) => (envelope::unseal(OBJECT, 0, bytes)?, None),
    };
    let own = found.namespace == target.namespace.name && found.key == target.key;
    let len = envelope::sealed_len(OBJECT, bytes).filter(|_| own).ok_or(Unreadable::Damaged)?;
    Ok(Start { found, put_at, len })
}

/// The first bytes of an object, and its ETag.
async fn read_start(
    endpoint: &Endpoint,
    target: &Target<'_>,
) -> Result<(Vec<u8>, Option<String>), Error> {
    let options = GetOptions::new().with_range(Some(0..DESCRIPTION_BYTES as u64));
    let response = endpoint.s3.get_opts(&target.path, options).await?;
    let e_tag = response.meta.e_tag.clone();
    Ok((response.bytes().await?.into(), e_tag))
}

/// What the bucket has in a key's place.
pub(super) enum Occupant {
    Nothing,
    Value(Description),
    /// A tombstone, or a value that has expired or is damaged. A put from after `since` may replace it.
    Void {
        since: u64,
        e_tag: Option<String>,
    },
    NewerFormat,
}

enum Download {
    Whole(Start, Value),
    Unreadable(Unreadable),
    /// It has expired or been removed, or DRAM has no room for it.
    Unwanted,
}

impl Storage {
    fn is_expired(&self, found: &Description) -> bool {
        Timestamp::from_stored(found.expiry) <= self.now()
    }

    pub(super) async fn occupant(
        &self,
        tier: &ObjectTier,
        target: &Target<'_>,
    ) -> Result<Occupant, Failure> {
        let get = |endpoint| tier.bucket.step(0, read_start(endpoint, target));
        let Some((bytes, e_tag)) = tier.bucket.request(get).await? else {
            return Ok(Occupant::Nothing);
        };
        let since = match describe(target, &bytes) {
            Ok(Start { found, .. }) if self.is_expired(&found) => found.expiry,
            Ok(Start { found, put_at, .. }) => match tier.later_removal(target, put_at).await? {
                None => return Ok(Occupant::Value(found)),
                removal => removal,
            },
            Err(Unreadable::Newer { .. }) => return Ok(Occupant::NewerFormat),
            Err(Unreadable::Damaged) => removed_at(&bytes),
        };
        Ok(Occupant::Void { since: since.unwrap_or(0), e_tag })
    }

    /// From memory, or else by a request.
    pub(super) async fn look_up(
        &self,
        tier: &ObjectTier,
        target: &Target<'_>,
    ) -> Result<Option<Stat>, Failure> {
        if let Some(stat) = tier.presence.lock().get(&target.id, self.now()) {
            return Ok(Some(stat));
        }
        Ok(match self.occupant(tier, target).await? {
            Occupant::Value(found) => Some(tier.note(target.id, &found, self.now())),
            _ => None,
        })
    }

    /// Fills in the gaps of `stats` from the object tier. With `leading`, only up to the first key
    /// that is in no tier.
    pub async fn stat_objects(
        &self,
        namespace: Namespace<'_>,
        keys: &[&[u8]],
        stats: &mut [Option<Stat>],
        leading: bool,
    ) {
        let Some(tier) = self.object_tier(namespace).filter(|_| stats.contains(&None)) else {
            return;
        };
        let from_memory = tier.settings.presence.cache_only;
        let generation = match from_memory {
            true => tier.known_generation(namespace.name),
            false => tier.generation(namespace.name, self.now()).await.ok(),
        };
        let Some(generation) = generation else { return };
        let ask = async |key: &[u8], stat: &mut Option<Stat>| {
            let target = tier.target(namespace, generation, key);
            *stat = match from_memory {
                true => tier.presence.lock().get(&target.id, self.now()),
                false => {
                    let _alone = tier.exclusive(target.id).await;
                    self.look_up(tier, &target).await.ok().flatten()
                }
            };
            stat.is_some()
        };
        let gaps = keys.iter().zip(stats).filter(|(_, stat)| stat.is_none());
        let mut answers = stream::iter(gaps.map(|(key, stat)| ask(key, stat)).collect::<Vec<_>>())
            .buffered(CONCURRENCY);
        while answers.next().await.is_some_and(|found| found || !leading) {}
    }

    /// Puts keys that only the bucket has back into DRAM. So that they are still there when they
    /// are used, it stops after a quarter of that or of the quota.
    /// Returns how many leading keys it has dealt with.
    pub async fn bring_back(&self, namespace: Namespace<'_>, keys: &[&[u8]]) -> usize {
        let Some(tier) = self.object_tier(namespace) else { return keys.len() };
        let gaps = self.with_turn(namespace, |turn| {
            (0..keys.len()).filter(|&at| !turn.touch(keys[at])).collect()
        });
        let gaps: Vec<usize> = gaps.unwrap_or_default();
        if gaps.is_empty() {
            return keys.len();
        }
        let Ok(generation) = tier.generation(namespace.name, self.now()).await else {
            return keys.len();
        };
        let quota = self.with_turn(namespace, |turn| turn.quota()).ok().flatten();
        let bytes = self.pool().capacity_bytes().min(quota.unwrap_or(u64::MAX));
        let mut room = bytes.div_ceil(4).max(1);
        let mut gaps = &gaps[..];
        let mut width = room / tier.typical_bytes.load(Ordering::Relaxed).max(1);
        while room > 0 && !gaps.is_empty() {
            let wave = gaps
                .split_off(..gaps.len().min(width.clamp(1, CONCURRENCY as u64) as usize))
                .expect("within");
            let fetches = wave
                .iter()
                .map(|&at| self.fetch(tier, tier.target(namespace, generation, keys[at])));
            let sizes = futures_util::future::join_all(fetches).await;
            room = room.saturating_sub(sizes.iter().flatten().sum());
            width = sizes
                .iter()
                .flatten()
                .max()
                .map_or(CONCURRENCY as u64, |&largest| room / largest.max(1));
        }
        gaps.first().copied().unwrap_or(keys.len())
    }

    /// Returns the size of what it has put back.
    async fn fetch(&self, tier: &ObjectTier, target: Target<'_>) -> Option<u64> {
        let namespace = target.namespace;
        let _alone = tier.exclusive(target.id).await;
        if self.with_turn(namespace, |turn| turn.exists(target.key)) != Ok(Status::NotFound) {
            return None;
        }
        let (found, value) = match tier.bucket.request(|it| self.download(tier, it, &target)).await
        {
            Ok(Some(Download::Whole(Start { found, put_at, .. }, value)))
                if tier.later_removal(&target, put_at).await == Ok(None) =>
            {
                (found, value)
            }
            Ok(Some(Download::Unreadable(Unreadable::Damaged))) => {
                tracing::error!(path = %target.path, "an object is damaged, and is being removed");
                self.with_store(|store| store.counters().checksum_failures += 1);
                return tier.write_tombstone(&target, wall_clock()).await.ok().and(None);
            }
            _ => {
                tier.presence.lock().forget(&target.id);
                return None;
            }
        };
        tier.note(target.id, &found, self.now());
        tier.typical_bytes.store(found.len, Ordering::Relaxed);
        self.with_store(|store| store.counters().object_reads += 1);
        let ttl = found.expiry.map(|expiry| Timestamp(expiry).since(self.now()));
        let commit = self.persist(namespace, tier.settings.timeout, |turn| {
            // Under the store's lock, so that a clear comes wholly before this or after it.
            match tier.known_generation(namespace.name) == Some(target.id.0) {
                true => turn.commit_download(target.key, value.clone(), ttl),
                false => Ok(Status::NotFound),
            }
        });
        (commit.await == Ok(Some(Status::Ok))).then_some(found.len)
    }

    async fn download(
        &self,
        tier: &ObjectTier,
        endpoint: &Endpoint,
        target: &Target<'_>,
    ) -> Result<Download, Error> {
        let response = tier.bucket.step(0, endpoint.s3.get(&target.path)).await?;
        let size = response.meta.size;
        let mut body = response.into_stream();
        let mut start = Vec::new();
        while start.len() < DESCRIPTION_BYTES {
            let Some(chunk) = tier.bucket.step(0, body.try_next()).await? else { break };
            start.extend_from_slice(&chunk);
        }
        let described = match describe(target, &start) {
            Err(_) if removed_at(&start).is_some() => return Ok(Download::Unwanted),
            Ok(it) if self.is_expired(&it.found) => return Ok(Download::Unwanted),
            Ok(it) if it.found.len.checked_add(it.len as u64) == Some(size) => it,
            other => return Ok(Download::Unreadable(other.err().unwrap_or(Unreadable::Damaged))),
        };
        let found = &described.found;
        let shares = found
            .len
            .saturating_mul(4 * DOWNLOAD_SHARES)
            .div_ceil(self.pool().capacity_bytes())
            .min(DOWNLOAD_SHARES);
        let Ok(_shares) = tokio::time::timeout(
            tier.settings.timeout,
            tier.download_shares.acquire_many(shares as u32),
        )
        .await
        else {
            return Ok(Download::Unwanted);
        };
        let Ok(mut block) =
            self.reserve(target.namespace, target.key, found.len, tier.settings.timeout).await
        else {
            return Ok(Download::Unwanted);
        };
        let mut unfilled = CursorMut::new(block.spans_mut());
        let mut sum = 0;
        let mut received = 0;
        let mut fill = |mut bytes: &[u8]| {
            sum = checksum::append(sum, bytes.into());
            received += bytes.len() as u64;
            for span in unfilled.pieces(bytes.len()) {
                copy::copy(
                    bytes.split_off(..span.len()).expect("as long as the pieces").into(),
                    span,
                );
            }
        };
        fill(&start[described.len..]);
        while let Some(chunk) = tier.bucket.step(0, body.try_next()).await? {
            fill(&chunk);
        }
        if (sum, received) != (found.checksum, found.len) {
            return Ok(Download::Unreadable(Unreadable::Damaged));
        }
        let value = Value { block: block.freeze(), layout: found.layout.clone(), checksum: sum };
        Ok(Download::Whole(described, value))
    }
}
