//! Waiting for keys. The node answers a request as soon as its key changes, so nothing polls.

use super::arguments::{Key, check_keys};
use crate::client::Client;
use crate::error::Error;
use crate::homes::Need;
use crate::ops::Watch;
use crate::routing::Destination;
use futures_util::FutureExt;
use std::time::Duration;
use tensortier_common::NamespaceKind;
use tensortier_common::cache::KeyId;
use tensortier_common::limits::MAX_WATCH;
use tensortier_common::wire::Until;
use tokio::time::{Instant, sleep};

/// The pause of a wait after a node has failed to answer it.
pub(crate) const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

impl Client {
    /// Waits until all the keys exist, and returns false if `limit` passes first. It waits through
    /// failures of nodes too, and returns the failure if there is one at the end.
    pub async fn wait(&self, keys: &[impl Key], limit: Duration) -> Result<bool, Error> {
        let keys = check_keys(keys)?;
        let start = Instant::now();
        let limit = limit.min(self.deadline.unwrap_or(Duration::MAX));
        let client = self.without_deadline();
        let mut announced = None;
        let mut pause = Duration::from_millis(1);
        loop {
            let exist = client.batch_exists(&keys).boxed().await?;
            // Keys tend to be put in their order, so the last missing one is the one to wait for.
            let Some(missing) = exist.results().iter().rposition(|it| *it != Ok(true)) else {
                return Ok(true);
            };
            let Some(time_left) = limit.checked_sub(start.elapsed()) else {
                return exist.failure().map_or(Ok(false), Err);
            };
            // A cluster lists a cache's key just before its commit, and for a moment after its loss.
            if announced == Some(missing) {
                sleep(pause.min(time_left)).await;
                pause = PAUSE_AFTER_FAILURE.min(2 * pause);
            }
            let until = match self.kind() {
                NamespaceKind::Cache if self.is_pooled() => Until::Listed,
                _ => Until::Here,
            };
            announced = client.watch(keys[missing], until, time_left).await?.then_some(missing);
        }
    }

    /// Waits for up to `limit`, and returns whether the condition holds. It may return false early, as
    /// when a node fails, so the caller looks for itself and calls it again.
    pub(crate) async fn watch(
        &self,
        key: &[u8],
        until: Until,
        limit: Duration,
    ) -> Result<bool, Error> {
        let watch = Watch { key: [key], until, wait: limit.min(MAX_WATCH) };
        let owner = self.router().routes().filter(|_| until == Until::Listed).and_then(|routes| {
            let id = KeyId::new(routes.map.generation(self.namespace()), key);
            Some([(0, routes.owner_of(id.short())?)])
        });
        let destination = match &owner {
            Some(owner) => Destination::Each(owner),
            None => Destination::Home(Need::default()),
        };
        let start = Instant::now();
        // The deadline also ends a wait for a permit, and one for a node that has gone silent.
        let client = self.with_deadline(watch.wait + PAUSE_AFTER_FAILURE);
        let answer = client.run_at(&watch, destination).await?;
        if answer.results[0].is_ok() {
            return Ok(true);
        }
        if start.elapsed() < watch.wait {
            self.router().refresh_map(None, &[]).await;
        }
        if answer.has_failures() {
            sleep(PAUSE_AFTER_FAILURE.min(limit.saturating_sub(start.elapsed()))).await;
        }
        Ok(false)
    }
}
