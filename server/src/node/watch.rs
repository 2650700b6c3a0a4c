//! Answers a client that waits for a key, as soon as the key changes.

use super::handler::RequestHandler;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::wire::Until;
use tensortier_transport::Error;
use tokio::time::{Instant, sleep_until};

impl RequestHandler<'_, '_> {
    /// Returns `Ok` once the condition holds. `NotFound` means that `wait` has passed, or that the map has
    /// changed so that another node may have to be asked.
    pub async fn watch(
        &mut self,
        key: &[u8],
        until: Until,
        wait: Duration,
    ) -> Result<Status, Error> {
        let deadline = Instant::now() + wait;
        let (storage, cluster, name) = (self.storage, self.cluster, self.namespace.name);
        let epoch = cluster.and_then(|cluster| cluster.map()).map(|map| map.epoch);
        let directory = self.pooling().filter(|_| until == Until::Listed);
        let listed = match directory.map(|it| it.directory_id(name, key)).transpose() {
            Ok(id) => directory.zip(id),
            Err(status) => return Ok(status),
        };
        let watch = match listed {
            Some((_, id)) => storage.watch_directory(id),
            None => storage.watch(name, key),
        };
        loop {
            self.until_readable([key].into_iter()).await;
            let holds = match listed {
                Some((cluster, id)) => cluster.is_listed(id),
                None => self.with_keys(|guard, serves| {
                    serves(key).map(|()| match until {
                        Until::VersionIsNot(version) => guard.version(key).unwrap_or(0) != version,
                        Until::Here | Until::Listed => guard.contains(key),
                    })
                })?,
            };
            match holds {
                Ok(true) => return Ok(Status::Ok),
                Ok(false) => {}
                Err(status) => return Ok(status),
            }
            tokio::select! {
                biased;
                () = watch.changed() => continue,
                () = sleep_until(deadline) => {}
                () = Self::until_other_epoch(cluster, epoch.unwrap_or(0)) => {}
                next_request = self.until_next_request() => next_request?,
            }
            return Ok(Status::NotFound);
        }
    }
}
