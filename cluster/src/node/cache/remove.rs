//! A client's removal of cache keys, at the node that the client has asked.

use super::calls::by_owner;
use crate::directory::View;
use crate::map::Map;
use crate::node::cache_messages::{CacheCall, Keys, Question, Response};
use crate::node::cluster_node::ClusterNode;
use crate::node::io::World;
use std::time::Duration;
use tensortier_common::Status;
use tokio::time::{Instant, timeout_at};

impl<W: World> ClusterNode<W> {
    /// Removes the keys from every node, for good. If a node that may have one does not answer, this
    /// waits for up to `limit` until that node is marked down.
    pub async fn remove_cached(
        &self,
        name: &str,
        keys: &[&[u8]],
        call: &CacheCall,
        limit: Duration,
    ) -> Vec<Status> {
        let deadline = Instant::now() + limit;
        let (view, cache) = match self.serving(name) {
            Ok((view, _)) if call.epoch < view.epoch() => return vec![Status::Moved; keys.len()],
            Ok(serving) => serving,
            Err(status) => return vec![status; keys.len()],
        };
        let ids: Vec<_> = keys.iter().map(|key| cache.id(key)).collect();
        let short_ids: Vec<_> = ids.iter().map(|id| id.short()).collect();
        let epoch = match timeout_at(deadline, self.record_removals(&view, &short_ids)).await {
            Ok(Ok(epoch)) => epoch,
            Ok(Err(status)) => return vec![status; keys.len()],
            Err(_) => return vec![Status::Unavailable; keys.len()],
        };
        let remove = |positions: &[usize]| Question::Remove {
            call: call.clone(),
            epoch,
            keys: Keys::pick(&cache, keys, positions),
        };
        let mut statuses = vec![Status::Moved; keys.len()];
        for attempt in 0.. {
            let open = (0..keys.len()).filter(|&at| statuses[at] == Status::Moved);
            for (_, positions, response) in
                self.ask_each(&view, by_owner(&view, &ids, open), None, remove).await
            {
                if let Some(Response::Statuses(answers)) = response {
                    positions
                        .into_iter()
                        .zip(answers)
                        .for_each(|(at, status)| statuses[at] = status);
                }
            }
            // In a new view, the client sends the keys that are left again.
            if !statuses.contains(&Status::Moved) || !self.cache.lock().is_in(&view) {
                return statuses;
            }
            let has_waited =
                self.cache.lock().silent.values().any(|since| since.elapsed() >= limit);
            if has_waited || Instant::now() >= deadline {
                break;
            }
            self.pause(attempt).await;
        }
        let unfinished = statuses.iter_mut().filter(|status| **status == Status::Moved);
        unfinished.for_each(|status| *status = Status::Timeout);
        statuses
    }

    /// Writes the keys to the map if a node is away. Returns the epoch of a map that has them.
    async fn record_removals(&self, view: &View, keys: &[u64]) -> Result<u64, Status> {
        let map = self.map().ok_or(Status::Unavailable)?;
        if map.owners_epoch != view.epoch() {
            return Err(Status::Moved);
        }
        if map.has_lost_majority() {
            return Err(Status::Unavailable);
        }
        if map.earliest_absence().is_none() {
            return Ok(map.epoch);
        }
        if !self.state().has_lease(Instant::now()) {
            return Err(Status::Unavailable);
        }
        let record = |map: &mut Map| {
            map.record_removals(keys);
            Ok(())
        };
        self.update("", record).await.map_err(|_| Status::Unavailable)?;
        let epoch = self.map().map_or(0, |map| map.epoch);
        // `cluster recover` starts from a map on the disks, which must not lack the removal.
        self.until_recorded(epoch).await;
        Ok(epoch)
    }
}
