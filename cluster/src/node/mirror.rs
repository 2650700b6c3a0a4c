//! A node's copy of what etcd holds. `watch` keeps it current.

use crate::map::Map;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A node's copy of what etcd holds for its cluster.
#[derive(Debug, Default)]
pub(super) struct Mirror {
    /// Whether the first snapshot has been read.
    pub is_loaded: bool,
    pub map: Option<Arc<Map>>,
    /// Whether etcd holds the map in format 1.
    pub is_format_1: bool,
    /// The revision at which etcd got `map`.
    pub map_revision: i64,
    /// The registration of each node that holds a membership lease, by node id.
    pub registrations: BTreeMap<String, Vec<u8>>,
    /// `registrations` is at least as new as the map of this epoch. `map` can be newer, because
    /// this node applies its own changes before the watch delivers them.
    pub registrations_epoch: u64,
}

impl Mirror {
    pub fn epoch(&self) -> u64 {
        self.map.as_ref().map_or(0, |map| map.epoch)
    }
}
