//! The real store on a [`FakeDisk`], with a task in place of the disk's threads, so that it runs under
//! virtual time and a seed decides all that happens.

use super::{OpenError, Storage};
use crate::FileSettings;
use crate::file::fake::FakeDisk;
use crate::file::{Volume, transfer};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tensortier_platform::Arena;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

impl Storage {
    /// Returns the store, and the work of its disk, which the caller must run. `latency` gives the
    /// time of each read and each round.
    pub fn simulated<L: Fn() -> Duration>(
        arena: Arena,
        disk: Option<(&FileSettings, Arc<FakeDisk>)>,
        since_epoch: Duration,
        latency: L,
    ) -> Result<(Arc<Self>, impl Future<Output = Infallible> + use<L>), OpenError> {
        let media = disk.map(|(settings, disk)| (settings, vec![Ok(disk as _)]));
        let (storage, mut volumes) =
            Self::recover(arena, (1000, u64::MAX), None, media, since_epoch)?;
        let storage = Arc::new(Self { disk_tasks: Some(Notify::new()), ..storage });
        let own = storage.clone();
        let work = async move {
            match volumes.pop() {
                Some(volume) => own.run_disk(volume, latency).await,
                None => std::future::pending().await,
            }
        };
        Ok((storage, work))
    }

    async fn run_disk(&self, mut volume: Volume, latency: impl Fn() -> Duration) -> Infallible {
        loop {
            let woken = self.disk_tasks.as_ref().expect("it is simulated").notified();
            let mut reads = self.store.lock().take_reads(0);
            if !reads.is_empty() {
                sleep(latency()).await;
                let results = transfer::read(&*volume.medium, &mut reads, || {});
                self.store.lock().finish_reads(reads, results, self.now());
                continue;
            }
            let planned = self.store.lock().plan_round(0, self.now());
            match planned {
                Ok(mut plan) => {
                    sleep(latency()).await;
                    let succeeded = volume.run(&mut plan).is_ok();
                    self.store.lock().finish_round(0, plan, succeeded, self.now());
                }
                Err(until) => {
                    self.pool.announce_change();
                    let _ = timeout(until.since(self.now()), woken).await;
                }
            }
        }
    }
}
