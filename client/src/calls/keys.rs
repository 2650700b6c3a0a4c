//! The calls on keys that move no values.

use super::arguments::{Key, check_keys};
use crate::batch::Batch;
use crate::client::Client;
use crate::error::Error;
use crate::ops::{KeyRequest, StatKeys};
use std::time::Duration;
use tensortier_common::wire::Edit;
use tensortier_common::{Stat, Status, limits};
use tokio::time::Instant;

impl Client {
    /// Whether each key exists. Does not affect eviction order.
    pub async fn batch_exists(&self, keys: &[impl Key]) -> Result<Batch<bool>, Error> {
        let batch = self.run_lookup(&KeyRequest::Exists(&check_keys(keys)?)).await?;
        Ok(batch.answers_as_statuses().map(|status| Ok(status? == Status::Ok)))
    }

    /// Each value's size, layout and tier, or `None` for a miss. Does not affect eviction order.
    pub async fn batch_stat(&self, keys: &[impl Key]) -> Result<Batch<Option<Stat>>, Error> {
        Ok(self.run_lookup(&StatKeys(&check_keys(keys)?)).await?.misses_as_none(|stat| stat))
    }

    async fn edit(&self, keys: &[impl Key], edit: Edit) -> Result<Batch<Status>, Error> {
        Ok(self.run(&KeyRequest::Edit(&check_keys(keys)?, edit)).await?.answers_as_statuses())
    }

    /// Removes the keys, pinned or not. `Ok` or `NotFound` for each.
    pub async fn batch_remove(&self, keys: &[impl Key]) -> Result<Batch<Status>, Error> {
        self.edit(keys, Edit::Remove).await
    }

    /// [`Client::batch_remove`] for one key.
    pub async fn remove(&self, key: impl Key) -> Result<Status, Error> {
        self.batch_remove(&[key]).await?.into_single()
    }

    /// Protects values from eviction. Pins are counted, and each ends with an unpin, after `ttl`,
    /// or with the client.
    pub async fn batch_pin(
        &self,
        keys: &[impl Key],
        ttl: Duration,
    ) -> Result<Batch<Status>, Error> {
        limits::check_ttl(ttl)?;
        self.edit(keys, Edit::Pin { ttl }).await
    }

    /// Ends one of this client's pins on each key. `NotFound` where it has none.
    pub async fn batch_unpin(&self, keys: &[impl Key]) -> Result<Batch<Status>, Error> {
        self.edit(keys, Edit::Unpin).await
    }

    /// How many keys exist before the first miss. With `pin_ttl`, exactly those are pinned. If the
    /// call is cancelled, other keys may stay pinned until `pin_ttl` has passed.
    pub async fn match_prefix(
        &self,
        keys: &[impl Key],
        pin_ttl: Option<Duration>,
    ) -> Result<usize, Error> {
        let keys = check_keys(keys)?;
        let start = Instant::now();
        pin_ttl.map_or(Ok(()), limits::check_ttl)?;
        let request = match pin_ttl {
            Some(ttl) => KeyRequest::Edit(&keys, Edit::PinPrefix { ttl }),
            None => KeyRequest::Prefix(&keys),
        };
        let batch = self.run_lookup(&request).await?;
        let leading = batch.results.iter().take_while(|result| result.is_ok()).count();
        let failed = matches!(batch.results.get(leading), Some(Err(status)) if status.is_failure());
        if let Some(ttl) = pin_ttl {
            // Each request pins up to its own first miss, and knows nothing of the misses in the
            // others. So the pins past the batch's first miss are taken back, or all after a
            // failure.
            let kept = if failed { 0 } else { leading };
            let others = keys.iter().zip(&batch.results).skip(kept);
            let excess: Vec<&[u8]> =
                others.filter(|(_, result)| result.is_ok()).map(|(key, _)| *key).collect();
            let retract = KeyRequest::Edit(&excess, Edit::Retract { ttl });
            // If this fails, the pins still expire.
            let _ = self.with_time_left(start).run(&retract).await;
        }
        match batch.answers_as_statuses().failure() {
            Some(error) if failed => Err(error),
            _ => Ok(leading),
        }
    }
}
