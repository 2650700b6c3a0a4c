//! What a node records about its cluster on each of its disks.

use super::Replica;
use super::dedup::DedupTable;
use super::ports::{MarkerStore, World};
use super::state::State;
use crate::Map;
use anyhow::{Context, Result, bail};
use bincode::{Decode, Encode};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire;
use tensortier_storage::Storage;

/// The first byte of a note. In format 1, that is the 0 or 1 of an `Option`.
const FORMAT: u8 = 2;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, Encode, Decode)]
pub struct ClusterMarker {
    /// The identity of the cluster that the node's data belongs to.
    pub(super) cluster: Option<u128>,
    /// How often the node has started in a cluster. The map has it too, which shows an old backup.
    pub(super) starts: u64,
    /// The newest map in which the node was up. It refuses an older one, and a recovery starts from it.
    pub(super) map: Option<Arc<Map>>,
    /// The id that it had in that map.
    pub(super) id: String,
    /// The node has run outside its cluster since it last joined.
    pub(super) detached: bool,
    /// Until the node has joined in this format: how the first release left it.
    pub(super) format_1: Option<Format1>,
    pub(super) clean_shutdown: Option<CleanShutdown>,
}

#[derive(Debug, Clone, Copy, Encode, Decode)]
pub(super) struct Format1 {
    /// The incarnation that stopped cleanly, if the last one did.
    pub stopped: Option<u128>,
}

/// What a stop saves, and a crash loses.
#[derive(Debug, Clone, Encode, Decode)]
pub(super) struct CleanShutdown {
    pub dedup: DedupTable,
}

impl ClusterMarker {
    fn from_note(note: &[u8]) -> Result<Self> {
        match note {
            [0 | 1, ..] => {
                let (cluster, stopped) = wire::decode_large(note)?;
                Ok(Self { cluster, format_1: Some(Format1 { stopped }), ..Self::default() })
            }
            [FORMAT, body @ ..] => Ok(wire::decode_large(body)?),
            _ => bail!("it is in a later format; upgrade this node"),
        }
    }

    fn to_note(&self) -> Vec<u8> {
        [&[FORMAT][..], &wire::to_bytes(self)].concat()
    }

    /// The newest marker on the node's disks, or an empty one.
    pub fn read(storage: &Storage) -> Result<Self> {
        let notes = storage.read_notes();
        let markers: Result<Vec<_>> = notes.iter().map(|note| Self::from_note(note)).collect();
        let markers = markers.context("cannot read tensortier.cluster in file.paths")?;
        let age = |it: &Self| (it.starts, it.epoch(), it.clean_shutdown.is_some());
        Ok(markers.into_iter().max_by_key(age).unwrap_or_default())
    }

    /// Records that a member's files are about to be used outside its cluster, which cannot rely on
    /// them afterwards.
    pub fn detach(mut self, storage: &Storage) -> Result<()> {
        if self.cluster.is_none() || std::mem::replace(&mut self.detached, true) {
            return Ok(());
        }
        storage.write_note(&self.to_note()).context("cannot write tensortier.cluster in file.paths")
    }

    pub(super) fn epoch(&self) -> u64 {
        self.map.as_ref().map_or(0, |map| map.epoch)
    }
}

impl<W: World> Replica<W> {
    pub(super) async fn save_marker(&self) -> Result<()> {
        if !self.store.storage.has_files() {
            return Ok(());
        }
        let marker = self.state().marker.clone();
        let saved = self.marker_store.save(marker.to_note()).await;
        saved.context("cannot write tensortier.cluster in file.paths")
    }

    /// Records each new map. Writes are not acknowledged before that.
    pub(super) async fn record_maps_forever(&self) -> Infallible {
        loop {
            let epoch =
                self.until(|it| Some(it.marker.epoch()).filter(|&e| e > it.recorded_epoch)).await;
            let saved = self.save_marker().await;
            {
                let mut state = self.state.write();
                match &saved {
                    Ok(()) => state.recorded_epoch = epoch,
                    Err(error) if !state.cannot_record => tracing::error!("{error:#}"),
                    Err(_) => {}
                }
                state.cannot_record = saved.is_err();
            }
            self.changed.notify_waiters();
            if saved.is_err() {
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }

    /// Waits until the disks have the map of `epoch` or a later one. Returns false if they fail.
    pub(super) async fn until_recorded(&self, epoch: u64) -> bool {
        let epoch = epoch.min(self.state().marker.epoch());
        let outcome = |state: &State| match state.recorded_epoch >= epoch {
            true => Some(true),
            false => state.cannot_record.then_some(false),
        };
        tokio::time::timeout(self.store.patience, self.until(outcome)).await == Ok(true)
    }
}
