//! `tensortier cluster recover`: rebuilding the map from the nodes' markers, after etcd has been
//! lost or restored from a backup. A node that has merely crashed needs none of this.
//!
//! Each node records a map before it acknowledges a write under it. So the newest map that any
//! member has recorded is right about which copies are complete.

use super::cluster_node::ClusterNode;
use super::error::{Conflict, Rejection};
use super::io::{Commit, MetadataStore, Network, World};
use super::messages::{Answer, Message};
use super::registration::{WaitingNode, is_waiting, waiting_nodes_in};
use super::rollback::{EPOCH_GAP, is_rolled_back};
use super::settings::RETRY;
use super::state::State;
use crate::map::{Change, Map, Member};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

impl State {
    fn waiting_nodes(&self) -> Vec<WaitingNode> {
        waiting_nodes_in(&self.mirror.registrations)
    }

    /// The ids of the members of `map` that have not registered as waiting for `cluster recover`.
    fn missing_from(&self, map: &Map) -> Vec<String> {
        // An ordinary registration proves nothing: a restored etcd has those of the time of the
        // backup, until their leases end.
        let is_running = |member: &Member| {
            self.mirror.registrations.get(&member.id).is_some_and(|it| is_waiting(it))
        };
        map.nodes.values().filter(|it| !is_running(it)).map(|member| member.id.clone()).collect()
    }
}

impl<W: World> ClusterNode<W> {
    pub(super) fn recorded_map(&self) -> Answer {
        self.state().marker.map.as_ref().map_or(Answer::Failed, |map| Answer::Map(map.to_bytes()))
    }

    /// Fetches the newest map that a waiting node has recorded.
    async fn newest_map(&self) -> Result<Map, Conflict> {
        let waiting = self.state().waiting_nodes();
        let found = self.state().mirror.map.clone();
        // A node that joined the restored map may have recorded a higher epoch, but of the wrong
        // history. So nodes whose record contradicts etcd come first.
        let contradicts_etcd = |it: &WaitingNode| {
            found.as_ref().is_none_or(|map| is_rolled_back(map, &it.recorded_id, it.epoch))
        };
        let Some(newest) = waiting.iter().max_by_key(|node| (contradicts_etcd(node), node.epoch))
        else {
            return Err(Conflict::NoNodeIsWaiting);
        };
        let id = &newest.member.id;
        if let Some(other) = waiting.iter().find(|node| node.cluster != newest.cluster) {
            return Err(Conflict::DifferentClusters {
                first: id.clone(),
                second: other.member.id.clone(),
            });
        }
        if newest.epoch == 0 {
            return Err(Conflict::NoRecordedMap);
        }
        let answer = if newest.member.incarnation == self.settings.member.incarnation {
            Some(self.recorded_map())
        } else {
            self.network.call(newest.cluster, &newest.member, Message::RecordedMap).await
        };
        let map =
            if let Some(Answer::Map(bytes)) = answer { Map::from_bytes(&bytes).ok() } else { None };
        map.ok_or_else(|| Conflict::NewestMapUnreachable { id: id.clone() })
    }

    /// Returns the newest recorded map once all its members are waiting. After `limit`, it fails,
    /// or with `force` goes on without the missing members.
    async fn gather(&self, force: bool, limit: Duration) -> Result<Map, Conflict> {
        let complete = async {
            loop {
                match self.newest_map().await {
                    Ok(map) if self.state().missing_from(&map).is_empty() => return map,
                    _ => sleep(RETRY).await,
                }
            }
        };
        if let Ok(map) = timeout(limit, complete).await {
            return Ok(map);
        }
        let map = self.newest_map().await?;
        let missing = self.state().missing_from(&map);
        if missing.is_empty() || force {
            return Ok(map);
        }
        Err(Conflict::MembersNotRunning { ids: missing })
    }

    /// Writes the newest recorded map to etcd with every member down, and waits a while for the
    /// nodes to join it. Returns the number of members.
    pub(super) async fn recover(
        &self,
        force: bool,
        author: &str,
        limit: Duration,
    ) -> Result<u64, Rejection> {
        self.until_caught_up().await;
        let is_needed = {
            let state = self.state();
            state.rollback.is_some() || !state.waiting_nodes().is_empty()
        };
        // Nodes that have just started can register only when the membership leases of their
        // previous processes have ended, so even a forced recovery waits for that long.
        let wait = if force { limit.min(self.settings.lease * 5 / 4) } else { limit };
        let recorded = self.gather(force, if is_needed { wait } else { Duration::ZERO }).await?;
        let absent = self.state().missing_from(&recorded);
        let (found, map_revision) = {
            let state = self.state();
            (state.mirror.map.clone(), state.mirror.map_revision)
        };
        let mut map = recorded.clone();
        map.epoch = recorded.epoch.max(found.map_or(0, |found: Arc<Map>| found.epoch)) + EPOCH_GAP;
        map.clears.clear();
        for &node in recorded.nodes.keys() {
            map.mark_down(node);
        }
        map.reconcile(&recorded);
        // The change is empty. Its epoch does not follow that of any node's mirror, which makes
        // each node read the checkpoint.
        let change = Change::between(&map, &map, author.into()).to_stored();
        let commit = Commit {
            map_revision,
            checks_epoch: false,
            registration: None,
            epoch: map.epoch,
            change,
            checkpoint: Some(map.to_stored()),
        };
        match self.metadata.commit(commit).await {
            Ok(Some(_)) => {}
            Ok(None) => return Err(Conflict::MapHasChanged.into()),
            Err(_) => return Err(Rejection::NoAnswer),
        }
        tracing::warn!(
            from_epoch = recorded.epoch,
            ?absent,
            by = author,
            "cluster recover has rebuilt the map"
        );
        let running = map.nodes.len() - absent.len();
        let are_back = |latest: &Arc<Map>| {
            latest.epoch > map.epoch && latest.nodes.values().filter(|it| it.up).count() >= running
        };
        let back = self.until(|state| state.map().is_some_and(are_back).then_some(()));
        let _ = timeout(limit / 5, back).await;
        Ok(map.nodes.len() as u64)
    }
}
