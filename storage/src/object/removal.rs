//! Removing a key from the bucket for good.
//!
//! A removal leaves a tombstone in the object's place. An upload that was under way then fails its
//! condition, and a later one replaces the tombstone only if its put came after the removal.
//!
//! A service without conditions lets a late upload overwrite the tombstone. There a removal leaves a
//! second one beside the object, and an object carries the time of its put, for readers to compare.

use super::failure::Failure;
use super::{CONCURRENCY, ObjectTier, Target};
use crate::envelope::{self, Magic};
use crate::{Namespace, Storage};
use futures_util::StreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use std::time::SystemTime;
use tensortier_common::Status;

const TOMBSTONE: &Magic = b"TTREMOVE";
/// Every tombstone is shorter.
const TOMBSTONE_BYTES: u64 = 64;

/// Nanoseconds since the Unix epoch. It orders puts and removals on nodes that share only the bucket.
pub fn wall_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// The time of the removal, if `bytes` are a tombstone.
pub fn removed_at(bytes: &[u8]) -> Option<u64> {
    envelope::unseal(TOMBSTONE, 0, bytes).ok()
}

fn beside(path: &Path) -> Path {
    format!("{path}.removed").into()
}

impl ObjectTier {
    pub(super) async fn write_tombstone(
        &self,
        target: &Target<'_>,
        at: u64,
    ) -> Result<(), Failure> {
        self.presence.lock().forget(&target.id);
        // The random number gives each tombstone an ETag of its own.
        let bytes = envelope::seal(TOMBSTONE, 0, &(at, fastrand::u64(..)));
        let second = (!self.has_conditions().await?).then(|| beside(&target.path));
        for path in second.into_iter().chain([target.path.clone()]) {
            self.bucket.overwrite(&path, &bytes).await?;
        }
        Ok(())
    }

    /// The time of a removal that an object has outlived. `put_at` is the time that the object carries.
    pub(super) async fn later_removal(
        &self,
        target: &Target<'_>,
        put_at: Option<u64>,
    ) -> Result<Option<u64>, Failure> {
        let Some(put_at) = put_at else { return Ok(None) };
        let path = beside(&target.path);
        let bucket = &self.bucket;
        let found = bucket.request(|it| bucket.step(0, it.s3.get_range(&path, 0..TOMBSTONE_BYTES)));
        // A tombstone that is damaged may have been of any time.
        let time = found.await?.map(|bytes| removed_at(&bytes).unwrap_or(u64::MAX));
        Ok(time.filter(|&time| time >= put_at))
    }
}

impl Storage {
    /// Removes keys that have just been removed here from the bucket too. `statuses` are the
    /// node's own, and become those of both.
    pub async fn remove_objects(
        &self,
        namespace: Namespace<'_>,
        keys: &[&[u8]],
        statuses: &mut [Status],
    ) {
        let Some(tier) = self.object_tier(namespace) else { return };
        let generation = tier.generation(namespace.name, self.now()).await;
        let remove = async |key: &[u8], status: Status| {
            let target = tier.target(namespace, generation?, key);
            let _alone = tier.exclusive(target.id).await;
            // A put that the next line does not undo must count as later.
            let now = wall_clock();
            // A download that was under way may have brought it back.
            let _ = self.with_turn(namespace, |turn| turn.remove(key));
            let existed = status == Status::Ok || self.look_up(tier, &target).await?.is_some();
            // Even if the bucket lacks the key, another node may be about to upload it.
            tier.write_tombstone(&target, now).await?;
            Ok(if existed { Status::Ok } else { status })
        };
        let removals: Vec<_> =
            keys.iter().zip(&*statuses).map(|(key, status)| remove(key, *status)).collect();
        let outcomes: Vec<Result<_, Failure>> =
            futures_util::stream::iter(removals).buffered(CONCURRENCY).collect().await;
        for (status, outcome) in statuses.iter_mut().zip(outcomes) {
            *status = outcome.unwrap_or(Status::Timeout);
        }
    }
}
