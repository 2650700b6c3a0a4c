//! Removing a key from the bucket for good.
//!
//! A removal leaves a tombstone in the object's place. An upload that was under way then fails its
//! condition, and a later one replaces the tombstone only if its put came after the removal.
//!
//! A service without conditional writes lets a late upload overwrite the tombstone. There, a removal leaves
//! a second tombstone beside the object, and each object carries the time of its put for readers to compare.

use super::failure::Failure;
use super::format::{MAX_TOMBSTONE_BYTES, removed_at, tombstone, wall_clock};
use super::state::{CONCURRENCY, ObjectTier, Target};
use crate::core::Namespace;
use futures_util::{StreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use tensortier_common::Status;

fn second_tombstone(path: &Path) -> Path {
    format!("{path}.removed").into()
}

impl ObjectTier {
    pub(super) async fn write_tombstone(
        &self,
        target: &Target<'_>,
        at: u64,
    ) -> Result<(), Failure> {
        self.presence.lock().forget(&target.id);
        let bytes = tombstone(at);
        let second = (!self.has_conditions().await?).then(|| second_tombstone(&target.path));
        for path in second.into_iter().chain([target.path.clone()]) {
            self.bucket.overwrite(&path, &bytes).await?;
        }
        Ok(())
    }

    /// The time of a removal that came after an object's put, if there was one. `put_at` is the time that
    /// the object carries.
    pub(super) async fn later_removal(
        &self,
        target: &Target<'_>,
        put_at: Option<u64>,
    ) -> Result<Option<u64>, Failure> {
        let Some(put_at) = put_at else { return Ok(None) };
        let path = second_tombstone(&target.path);
        let bucket = &self.bucket;
        let found =
            bucket.request(|it| bucket.step(0, it.s3.get_range(&path, 0..MAX_TOMBSTONE_BYTES)));
        // A tombstone that is damaged may have been of any time.
        let time = found.await?.map(|bytes| removed_at(&bytes).unwrap_or(u64::MAX));
        Ok(time.filter(|&time| time >= put_at))
    }

    pub(super) async fn remove_all(
        &self,
        namespace: Namespace<'_>,
        keys: &[&[u8]],
        statuses: &mut [Status],
    ) {
        let generation = self.generation(namespace.name).await;
        let remove = async |key: &[u8], status: Status| {
            let target = self.target(namespace, generation?, key);
            let _locked = self.lock_object(target.id).await;
            // The time is read first, so that a put which the next line does not undo counts as later.
            let now = wall_clock();
            self.port.remove(namespace, key);
            let existed = status == Status::Ok || self.look_up(&target).await?.is_some();
            // Even if the bucket lacks the key, another node may be about to upload it.
            self.write_tombstone(&target, now).await?;
            Ok(if existed { Status::Ok } else { status })
        };
        let removals: Vec<_> =
            keys.iter().zip(&*statuses).map(|(key, status)| remove(key, *status)).collect();
        let outcomes: Vec<Result<_, Failure>> =
            stream::iter(removals).buffered(CONCURRENCY).collect().await;
        for (status, outcome) in statuses.iter_mut().zip(outcomes) {
            *status = outcome.unwrap_or(Status::Timeout);
        }
    }
}
