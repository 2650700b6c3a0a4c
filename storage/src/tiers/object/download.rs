//! Fetching values from the bucket into DRAM.

use super::bucket::Endpoint;
use super::format::{Header, MAX_HEADER_BYTES, removed_at, wall_clock};
use super::state::{CONCURRENCY, DOWNLOAD_PERMITS, ObjectTier, Target};
use crate::core::{Namespace, Value};
use crate::tiers::envelope::Unreadable;
use crate::time::Expiry;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use object_store::{Error, ObjectStoreExt};
use std::sync::atomic::Ordering;
use tensortier_platform::{CursorMut, Piece, checksum, copy};

enum Download {
    Verified(Header, Value),
    Unreadable(Unreadable),
    /// The value has expired or been removed, or DRAM has no room for it.
    Skipped,
}

impl ObjectTier {
    /// Fetches the keys that the node lacks. So that the first are still in DRAM when they are read, it
    /// stops after a quarter of what the namespace can hold there. Returns how many keys it has dealt with.
    pub(super) async fn fetch_leading(&self, namespace: Namespace<'_>, keys: &[&[u8]]) -> usize {
        let missing = self.port.missing(namespace, keys);
        if missing.is_empty() {
            return keys.len();
        }
        let Ok(generation) = self.generation(namespace.name).await else { return keys.len() };
        let mut room = self.port.capacity_bytes(namespace).div_ceil(4).max(1);
        let mut missing = &missing[..];
        // Sizes are not known beforehand, so each batch has as many as would fit of the last one's largest.
        let mut count = room / self.typical_bytes.load(Ordering::Relaxed).max(1);
        while room > 0 && !missing.is_empty() {
            let len = missing.len().min(count.clamp(1, CONCURRENCY as u64) as usize);
            let batch = missing.split_off(..len).expect("it is no longer than the rest");
            let fetches = batch
                .iter()
                .map(|&at| self.fetch_one(self.target(namespace, generation, keys[at])));
            let sizes: Vec<u64> = join_all(fetches).await.into_iter().flatten().collect();
            room = room.saturating_sub(sizes.iter().sum());
            count = sizes.iter().max().map_or(CONCURRENCY as u64, |&largest| room / largest.max(1));
        }
        missing.first().copied().unwrap_or(keys.len())
    }

    /// Returns the size of the value that it has committed.
    async fn fetch_one(&self, target: Target<'_>) -> Option<u64> {
        let Target { namespace, key, id, .. } = target;
        let _locked = self.lock_object(id).await;
        if !self.port.lacks(namespace, key) {
            return None;
        }
        let (found, value) = match self.bucket.request(|it| self.download(it, &target)).await {
            Ok(Some(Download::Verified(header, value)))
                if self.later_removal(&target, header.put_at).await == Ok(None) =>
            {
                (header.description, value)
            }
            Ok(Some(Download::Unreadable(Unreadable::Damaged))) => {
                tracing::error!(path = %target.path, "an object is damaged, and is being removed");
                self.port.count(|counters| counters.checksum_failures += 1);
                let _ = self.write_tombstone(&target, wall_clock()).await;
                return None;
            }
            _ => {
                self.presence.lock().forget(&id);
                return None;
            }
        };
        self.note_present(id, &found);
        self.typical_bytes.store(found.len, Ordering::Relaxed);
        self.port.count(|counters| counters.object_reads += 1);
        let ttl = Expiry::from_stored(found.expiry).time().map(|time| time.since(self.port.now()));
        let is_current = || self.known_generation(namespace.name) == Some(id.0);
        let commit =
            self.port.commit(namespace, key, (value, ttl), self.settings.timeout, is_current);
        commit.await.then_some(found.len)
    }

    async fn download(&self, endpoint: &Endpoint, target: &Target<'_>) -> Result<Download, Error> {
        let response = self.bucket.step(0, endpoint.s3.get(&target.path)).await?;
        let size = response.meta.size;
        let mut body = response.into_stream();
        let mut start = Vec::new();
        while start.len() < MAX_HEADER_BYTES {
            let Some(chunk) = self.bucket.step(0, body.try_next()).await? else { break };
            start.extend_from_slice(&chunk);
        }
        let header = match Header::parse(&start, target.namespace.name, target.key) {
            Err(_) if removed_at(&start).is_some() => return Ok(Download::Skipped),
            Ok(header) if self.has_expired(&header.description) => return Ok(Download::Skipped),
            Ok(header) if header.description.len.checked_add(header.len as u64) == Some(size) => {
                header
            }
            other => return Ok(Download::Unreadable(other.err().unwrap_or(Unreadable::Damaged))),
        };
        let found = &header.description;
        let timeout = self.settings.timeout;
        let permits =
            found.len.saturating_mul(4 * DOWNLOAD_PERMITS).div_ceil(self.port.dram_bytes());
        let permits = self.download_permits.acquire_many(permits.min(DOWNLOAD_PERMITS) as u32);
        let Ok(_permits) = tokio::time::timeout(timeout, permits).await else {
            return Ok(Download::Skipped);
        };
        let Some(mut block) =
            self.port.reserve(target.namespace, target.key, found.len, timeout).await
        else {
            return Ok(Download::Skipped);
        };
        let mut unfilled = CursorMut::new(block.spans_mut());
        let mut sum = 0;
        let mut received = 0;
        let mut fill = |mut bytes: &[u8]| {
            sum = checksum::append(sum, bytes.into());
            received += bytes.len() as u64;
            for span in unfilled.pieces(bytes.len()) {
                let piece =
                    bytes.split_off(..span.len()).expect("the spans are no longer than the bytes");
                copy::copy(piece.into(), span);
            }
        };
        fill(&start[header.len..]);
        while let Some(chunk) = self.bucket.step(0, body.try_next()).await? {
            fill(&chunk);
        }
        if sum != found.checksum || received != found.len {
            return Ok(Download::Unreadable(Unreadable::Damaged));
        }
        let value = Value { block: block.freeze(), layout: found.layout.clone(), checksum: sum };
        Ok(Download::Verified(header, value))
    }
}
