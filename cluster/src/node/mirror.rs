//! A node's copy of what etcd holds, read once and then kept current from a watch.

use super::ports::{Event, MetadataStore, Snapshot, Summary, World};
use super::recovery::is_waiting;
use super::{RETRY, Replica};
use crate::map::{Change, Map, StoredMap};
use anyhow::{Context, Error, Result, bail};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How far a watch that works may be behind.
const WATCH_LAG: Duration = Duration::from_millis(300);

#[derive(Debug, Default)]
pub(super) struct Mirror {
    pub is_loaded: bool,
    pub map: Option<Arc<Map>>,
    /// etcd holds the map in format 1.
    pub migrated: bool,
    /// The revision of the change that made the map.
    pub head: i64,
    pub live: BTreeMap<String, Vec<u8>>,
    /// `live` is no older than this epoch. The map is newer after a change by this node.
    pub live_epoch: u64,
}

impl Mirror {
    fn epoch(&self) -> u64 {
        self.map.as_ref().map_or(0, |map| map.epoch)
    }
}

fn read_map(snapshot: &Snapshot) -> Result<Option<StoredMap>> {
    let Some(checkpoint) = &snapshot.checkpoint else { return Ok(None) };
    let StoredMap { map, migrated } = Map::from_stored(checkpoint)?;
    let changes: Result<Vec<_>, _> =
        snapshot.changes.iter().map(|it| Change::from_stored(it)).collect();
    // Past a gap, as after a partial restore, the map is an old one and is refused as such.
    let in_order =
        changes?.into_iter().zip(map.epoch + 1..).take_while(|(it, epoch)| it.epoch == *epoch);
    Ok(Some(StoredMap { map: map.after(in_order.map(|(change, _)| change))?, migrated }))
}

impl<W: World> Replica<W> {
    /// Runs until etcd holds something that this node cannot go on with.
    pub(super) async fn mirror_etcd(&self) -> Error {
        loop {
            let revision = match self.load().await {
                Ok(revision) => revision,
                Err(error) => return error,
            };
            tokio::select! {
                biased;
                _ = self.follow_watch(revision) => sleep(self.jitter(2 * RETRY)).await,
                () = self.until_watch_fails() => {}
            }
        }
    }

    /// A random time of up to `limit`, so that nodes do not all act at once.
    pub(super) fn jitter(&self, limit: Duration) -> Duration {
        limit.mul_f64(self.rng.lock().f64())
    }

    /// Replaces the mirror, and returns the revision that it then has.
    async fn load(&self) -> Result<i64> {
        // Read first, since this node may change the map while the answer is on its way.
        let (known_epoch, known_head, marker) = {
            let state = self.state();
            let acted_on = state.map().map_or(0, |map| map.epoch);
            (acted_on, state.mirror.head, state.marker.clone())
        };
        let snapshot = loop {
            match self.metadata.snapshot().await {
                Ok(snapshot) => break snapshot,
                Err(_) => sleep(RETRY + self.jitter(RETRY)).await,
            }
        };
        let name = &self.settings.name;
        let stored = read_map(&snapshot)
            .with_context(|| format!("cannot read the map of {name:?} in etcd"))?;
        let map = stored.as_ref().map(|stored| &stored.map);
        if let Some((ours, map)) =
            marker.cluster.zip(map).filter(|(ours, map)| *ours != map.cluster)
        {
            bail!(
                "this node belongs to cluster {ours:032x}, but {name:?} in etcd has the identity {:032x}; \
                 check cluster.etcd and cluster.name; if etcd was lost and a new node has founded that cluster, \
                 stop it, delete the cluster's keys in etcd, and run `tensortier cluster recover`",
                map.cluster
            );
        }
        let refusal = self.judge(map, &snapshot.live, &marker, known_epoch)?;

        let mut state = self.state.write();
        let epoch = map.map_or(0, |map| map.epoch);
        if state.mirror.head == known_head
            || snapshot.head >= state.mirror.head
            || refusal.is_some()
        {
            state.mirror.head = snapshot.head;
            state.mirror.migrated = stored.as_ref().is_some_and(|stored| stored.migrated);
            state.mirror.map = stored.map(|stored| Arc::new(stored.map));
        }
        state.mirror.live = snapshot.live;
        state.mirror.live_epoch = epoch;
        state.mirror.is_loaded = true;
        if let Some(why) = refusal.as_ref().filter(|_| state.refusal.is_none()) {
            tracing::error!("{why}");
            state.joined = None;
        }
        if state.refusal.is_some() && refusal.is_none() {
            tracing::warn!(epoch, "the cluster's map has been recovered, so this node joins it");
        }
        state.refusal = refusal;
        self.adopt(&mut state, "");
        self.changed.notify_waiters();
        Ok(snapshot.revision)
    }

    /// Applies events until the watch breaks, or brings one that does not follow from the mirror.
    async fn follow_watch(&self, revision: i64) -> Result<()> {
        let mut watch = self.metadata.watch(revision).await?;
        loop {
            for event in self.metadata.events(&mut watch).await? {
                self.apply_event(event)?;
            }
            self.changed.notify_waiters();
        }
    }

    fn apply_event(&self, event: Event) -> Result<()> {
        match event {
            Event::Live { value: Some(value), .. }
                if is_waiting(&value) && self.state().refusal.is_none() =>
            {
                bail!("another node has found that etcd has gone back")
            }
            Event::Live { id, value: Some(value) } => {
                drop(self.state.write().mirror.live.insert(id, value))
            }
            Event::Live { id, value: None } => drop(self.state.write().mirror.live.remove(&id)),
            Event::Change { revision, change } => {
                let mut change = Change::from_stored(&change)?;
                let epoch = change.epoch;
                let old =
                    self.state().mirror.map.clone().context("the cluster has been founded")?;
                // Otherwise this node made the change, and has applied it.
                if epoch > old.epoch {
                    let author = std::mem::take(&mut change.author);
                    self.advance_mirror(old.after([change])?, revision, &author);
                }
                self.state.write().mirror.live_epoch = epoch;
            }
        }
        Ok(())
    }

    pub(super) fn advance_mirror(&self, map: Map, head: i64, author: &str) {
        let mut state = self.state.write();
        if map.epoch > state.mirror.epoch() {
            state.mirror.map = Some(Arc::new(map));
            state.mirror.head = head;
            state.mirror.migrated = false;
            self.adopt(&mut state, author);
            self.changed.notify_waiters();
        }
    }

    /// A watch on a connection that hangs would never say so, and none reports a restore.
    async fn until_watch_fails(&self) {
        let mut mismatches = 0;
        while mismatches < 2 {
            if mismatches == 0 {
                let _ = timeout(self.settings.lease, self.check_mirror.notified()).await;
            }
            let head_before = self.state().mirror.head;
            let had_map = self.state().mirror.map.is_some();
            let Ok(Summary { head, has_checkpoint, live }) = self.metadata.summary().await else {
                continue;
            };
            if head < head_before || (had_map && !has_checkpoint) {
                return;
            }
            let matches = self.until(|state| {
                let mirror = &state.mirror;
                let same = mirror.live.len() == live && mirror.map.is_some() == has_checkpoint;
                (mirror.head > head || (mirror.head == head && same)).then_some(())
            });
            mismatches = if timeout(WATCH_LAG, matches).await.is_ok() { 0 } else { mismatches + 1 };
        }
    }

    /// Waits until `check` holds, and has the mirror compared with etcd if the watch is slow to bring that.
    async fn until_mirrored(&self, check: impl Fn(&super::State) -> bool) {
        while timeout(WATCH_LAG, self.until(|state| check(state).then_some(()))).await.is_err() {
            self.check_mirror.notify_one();
        }
    }

    /// Returns once the mirror is no older than etcd was at the call.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let head = self.metadata.summary().await?.head;
        self.until_mirrored(|state| state.mirror.is_loaded && state.mirror.head >= head).await;
        Ok(())
    }

    pub(super) async fn until_caught_up(&self) {
        while self.catch_up().await.is_err() {
            sleep(RETRY).await;
        }
    }

    /// Waits a while for a map that another node has spoken of. Returns whether it has come.
    pub(super) async fn sync_to(&self, epoch: u64) -> bool {
        let has_it = |state: &super::State| state.map().is_some_and(|map| map.epoch >= epoch);
        has_it(&self.state())
            || timeout(self.settings.patience(), self.until_mirrored(has_it)).await.is_ok()
    }
}
