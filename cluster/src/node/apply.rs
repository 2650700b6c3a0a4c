//! Applying writes to the local store, and waiting until a crash cannot undo them. Primaries and
//! followers both use this.

use super::cluster_node::ClusterNode;
use super::dedup::{Caller, DedupTable};
use super::io::World;
use super::state::State;
use super::store::{Name, Write};
use tensortier_common::Status;

impl<W: World> ClusterNode<W> {
    /// Applies prepared writes to the store. Records their results in the deduplication table, and
    /// holds back reads of the keys whose write a crash could still undo.
    pub(super) fn apply(
        &self,
        state: &mut State,
        caller: Option<&Caller>,
        writes: &[Write],
    ) -> Vec<Status> {
        assert!(state.map.is_some(), "a write is applied before the node has joined");
        // The writes and their results are one change of the store, so a kill cannot part them.
        let applied = self.storage().with_store(|store| {
            let applied = self.store.apply(store, writes);
            if let Some(caller) = caller {
                let results = writes.iter().zip(&applied).filter_map(|(write, &(status, _))| {
                    Some((write.index?, write.name.hash(), status))
                });
                state.dedup.record(caller, results);
            }
            state.dedup.save(store);
            applied
        });
        for (write, _) in writes.iter().zip(&applied).filter(|(_, (_, synced))| !synced) {
            let names = state.unsynced.entry(write.name.position()).or_default();
            if !names.contains(&write.name) {
                names.push(write.name.clone());
            }
        }
        applied.into_iter().map(|(status, _)| status).collect()
    }

    /// Changes the deduplication table, apart from any write.
    pub(super) fn change_dedup(&self, change: impl FnOnce(&mut DedupTable)) {
        let dedup = &mut self.state.write().dedup;
        change(dedup);
        self.storage().with_store(|store| dedup.save(store));
    }

    /// Waits until the disks have what the keys' writes promise, and a marker with the map of
    /// `epoch` or a later one. Returns for each key whether that happened in time.
    pub(super) async fn wait_synced(&self, names: &[&Name], epoch: u64) -> Vec<bool> {
        if !self.store.keeps_values() {
            return vec![true; names.len()];
        }
        let recorded = self.until_recorded(epoch).await;
        let synced = self.store.wait_synced(names).await;
        self.release_synced(names.iter().map(|name| name.position()));
        synced.into_iter().map(|is_synced| is_synced && recorded).collect()
    }

    /// Lets reads through again for those keys at `positions` whose writes a crash can no longer
    /// undo.
    pub(super) fn release_synced(&self, positions: impl Iterator<Item = u64>) {
        let mut state = self.state.write();
        if state.unsynced.is_empty() {
            return;
        }
        for position in positions {
            let Some(names) = state.unsynced.get_mut(&position) else { continue };
            names.retain(|name| !self.store.is_synced(name));
            if names.is_empty() {
                state.unsynced.remove(&position);
            }
        }
        self.released.notify_waiters();
    }

    /// Updates the crash flag on disk that says whether this node has unconfirmed writes.
    pub(super) fn update_unconfirmed_flag(&self, state: &State) {
        self.store.set_unconfirmed_flag(!state.unconfirmed.is_empty());
    }
}
