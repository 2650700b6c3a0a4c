//! The requests that wait for a key to change.

use foldhash::HashMap;
use std::sync::Arc;
use tokio::sync::Notify;

/// Keys are known by a hash, so a watcher may be woken for another key, and has to look for itself.
#[derive(Debug, Default)]
pub struct Watchers(HashMap<u64, Vec<Arc<Notify>>>);

impl Watchers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, hash: u64, watcher: &Arc<Notify>) {
        self.0.entry(hash).or_default().push(watcher.clone());
    }

    pub fn remove(&mut self, hash: u64, watcher: &Arc<Notify>) {
        let Some(watchers) = self.0.get_mut(&hash) else { return };
        watchers.retain(|other| !Arc::ptr_eq(other, watcher));
        if watchers.is_empty() {
            self.0.remove(&hash);
        }
    }

    pub fn wake(&self, hash: u64) {
        self.0.get(&hash).into_iter().flatten().for_each(|watcher| watcher.notify_one());
    }
}
