//! Keeping the mirror current: one snapshot of etcd, and then a watch.
//!
//! The snapshot is read again whenever the watch breaks, falls behind, or delivers a change that
//! does not follow from the mirror. Each snapshot is checked for a rollback of etcd.

use super::cluster_node::ClusterNode;
use super::error::ExitReason;
use super::io::{Event, MetadataStore, Snapshot, Summary, World};
use super::registration::is_waiting;
use super::settings::RETRY;
use super::state::State;
use crate::map::{Change, Map, StoredMap};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::WireError;
use tokio::time::{sleep, timeout};

/// How far a working watch may be behind etcd.
const WATCH_LAG: Duration = Duration::from_millis(300);

/// An event cannot be applied to the mirror, so etcd has to be read again.
struct NeedsSnapshot;

/// The checkpoint with the later changes applied, or `None` if etcd has no map.
fn read_map(snapshot: &Snapshot) -> Result<Option<StoredMap>, WireError> {
    let Some(checkpoint) = &snapshot.checkpoint else { return Ok(None) };
    let StoredMap { map, is_format_1 } = Map::from_stored(checkpoint)?;
    let changes = snapshot.changes.iter().map(|bytes| Change::from_stored(bytes));
    let changes = changes.collect::<Result<Vec<_>, _>>()?;
    // A partial restore can leave a gap. The map then ends before the gap, and the check for a
    // rollback refuses it as outdated.
    let consecutive = changes
        .into_iter()
        .zip(map.epoch + 1..)
        .take_while(|(change, epoch)| change.epoch == *epoch);
    let map = map.after(consecutive.map(|(change, _)| change))?;
    Ok(Some(StoredMap { map, is_format_1 }))
}

impl<W: World> ClusterNode<W> {
    /// Keeps the mirror current. Returns only if etcd holds something that this node cannot
    /// continue with.
    pub(super) async fn mirror_etcd(&self) -> ExitReason {
        loop {
            let revision = match self.load().await {
                Ok(revision) => revision,
                Err(reason) => return reason,
            };
            tokio::select! {
                biased;
                () = self.follow_watch(revision) => sleep(self.jitter(2 * RETRY)).await,
                () = self.until_watch_fails() => {}
            }
        }
    }

    /// Replaces the mirror with a snapshot of etcd, and returns the snapshot's revision.
    async fn load(&self) -> Result<i64, ExitReason> {
        // These are read before the snapshot. This node may change the map while the snapshot is in
        // flight, and that must not look like a rollback.
        let (known_epoch, known_revision, marker) = {
            let state = self.state();
            let acted_on = state.map().map_or(0, |map| map.epoch);
            (acted_on, state.mirror.map_revision, state.marker.clone())
        };
        let snapshot = loop {
            match self.metadata.snapshot().await {
                Ok(snapshot) => break snapshot,
                Err(_) => sleep(RETRY + self.jitter(RETRY)).await,
            }
        };
        let name = || self.settings.name.clone();
        let stored = read_map(&snapshot)
            .map_err(|source| ExitReason::UnreadableMap { name: name(), source })?;
        let map = stored.as_ref().map(|stored| &stored.map);
        if let Some((own, map)) = marker.cluster.zip(map).filter(|(own, map)| *own != map.cluster) {
            return Err(ExitReason::AnotherCluster { name: name(), own, found: map.cluster });
        }
        let rollback =
            match self.detect_rollback(map, &snapshot.registrations, &marker, known_epoch) {
                // A running node with disks writes its values out and exits. One without disks would
                // risk them, so it keeps running.
                Some(rollback) if self.store.has_disks() && known_epoch > 0 => {
                    return Err(ExitReason::RolledBack(rollback));
                }
                rollback => rollback,
            };

        let mut state = self.state.write();
        let epoch = map.map_or(0, |map| map.epoch);
        // Keep the mirror's map only if this node has just written one that is newer than the
        // snapshot.
        if state.mirror.map_revision == known_revision
            || snapshot.map_revision >= state.mirror.map_revision
            || rollback.is_some()
        {
            state.mirror.map_revision = snapshot.map_revision;
            state.mirror.is_format_1 = stored.as_ref().is_some_and(|stored| stored.is_format_1);
            state.mirror.map = stored.map(|stored| Arc::new(stored.map));
        }
        state.mirror.registrations = snapshot.registrations;
        state.mirror.registrations_epoch = epoch;
        state.mirror.is_loaded = true;
        if let Some(rollback) = rollback.as_ref().filter(|_| state.rollback.is_none()) {
            tracing::error!("{rollback}");
            state.joined = None;
        }
        if state.rollback.is_some() && rollback.is_none() {
            tracing::warn!(epoch, "the cluster's map has been recovered, so this node joins it");
        }
        state.rollback = rollback;
        self.adopt(&mut state, "");
        self.changed.notify_waiters();
        Ok(snapshot.revision)
    }

    /// Applies events until the watch breaks, or delivers one that calls for a new snapshot.
    async fn follow_watch(&self, revision: i64) {
        let Ok(mut watch) = self.metadata.watch(revision).await else { return };
        while let Ok(events) = self.metadata.events(&mut watch).await {
            for event in events {
                if self.apply_event(event).is_err() {
                    return;
                }
            }
            self.changed.notify_waiters();
        }
    }

    fn apply_event(&self, event: Event) -> Result<(), NeedsSnapshot> {
        match event {
            // Another node has detected a rollback, which this one checks for on each snapshot.
            Event::Registration { value: Some(value), .. }
                if is_waiting(&value) && self.state().rollback.is_none() =>
            {
                return Err(NeedsSnapshot);
            }
            Event::Registration { id, value: Some(value) } => {
                self.state.write().mirror.registrations.insert(id, value);
            }
            Event::Registration { id, value: None } => {
                self.state.write().mirror.registrations.remove(&id);
            }
            Event::Change { revision, change } => {
                let mut change = Change::from_stored(&change).map_err(|_| NeedsSnapshot)?;
                let epoch = change.epoch;
                let old = self.state().mirror.map.clone().ok_or(NeedsSnapshot)?;
                // A change that this node made itself is in the mirror already.
                if epoch > old.epoch {
                    let author = std::mem::take(&mut change.author);
                    let new = old.after([change]).map_err(|_| NeedsSnapshot)?;
                    self.advance_mirror(new, revision, &author);
                }
                self.state.write().mirror.registrations_epoch = epoch;
            }
        }
        Ok(())
    }

    /// Moves the mirror and the node to `map`, unless the mirror is that far already.
    pub(super) fn advance_mirror(&self, map: Map, map_revision: i64, author: &str) {
        let mut state = self.state.write();
        if map.epoch > state.mirror.epoch() {
            state.mirror.map = Some(Arc::new(map));
            state.mirror.map_revision = map_revision;
            state.mirror.is_format_1 = false;
            self.adopt(&mut state, author);
            self.changed.notify_waiters();
        }
    }

    /// Compares the mirror with a summary of etcd, once in a lease and on request. Returns when
    /// etcd has gone back, or the two differ twice in a row. The watch itself reports neither a
    /// connection that hangs nor a restore.
    async fn until_watch_fails(&self) {
        let mut mismatches = 0;
        while mismatches < 2 {
            if mismatches == 0 {
                let _ = timeout(self.settings.lease, self.check_mirror.notified()).await;
            }
            let revision_before = self.state().mirror.map_revision;
            let had_map = self.state().mirror.map.is_some();
            let Ok(Summary { map_revision, has_checkpoint, registrations }) =
                self.metadata.summary().await
            else {
                continue;
            };
            if map_revision < revision_before || (had_map && !has_checkpoint) {
                return;
            }
            let matches = self.until(|state| {
                let mirror = &state.mirror;
                let same = mirror.registrations.len() == registrations
                    && mirror.map.is_some() == has_checkpoint;
                (mirror.map_revision > map_revision
                    || (mirror.map_revision == map_revision && same))
                    .then_some(())
            });
            mismatches = if timeout(WATCH_LAG, matches).await.is_ok() { 0 } else { mismatches + 1 };
        }
    }

    /// Waits until `check` holds. If the watch is slow to bring that about, has the mirror compared
    /// with etcd.
    async fn until_mirrored(&self, check: impl Fn(&State) -> bool) {
        while timeout(WATCH_LAG, self.until(|state| check(state).then_some(()))).await.is_err() {
            self.check_mirror.notify_one();
        }
    }

    /// Waits until the mirror is at least as new as etcd was at the time of the call. Returns false
    /// at once if etcd does not answer.
    pub(super) async fn catch_up(&self) -> bool {
        let Ok(Summary { map_revision, .. }) = self.metadata.summary().await else { return false };
        self.until_mirrored(|state| {
            state.mirror.is_loaded && state.mirror.map_revision >= map_revision
        })
        .await;
        true
    }

    pub(super) async fn until_caught_up(&self) {
        while !self.catch_up().await {
            sleep(RETRY).await;
        }
    }

    /// Waits for up to a timeout until this node's map reaches an epoch that another node has
    /// named. Returns whether it has.
    pub(super) async fn wait_for_epoch(&self, epoch: u64) -> bool {
        let has_it = |state: &State| state.map().is_some_and(|map| map.epoch >= epoch);
        has_it(&self.state())
            || timeout(self.settings.call_timeout(), self.until_mirrored(has_it)).await.is_ok()
    }
}
