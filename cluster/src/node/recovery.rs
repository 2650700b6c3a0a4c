//! Noticing that etcd has been lost or set back, and rebuilding the map from the nodes' markers.
//!
//! An old map is wrong about which copies are complete, so a node that has seen a newer one waits. Each
//! records a map before it acknowledges a write under it. So the newest map that any of them has is right.

use super::marker::ClusterMarker;
use super::messages::{Answer, Message};
use super::ports::{Commit, MetadataStore, Network, World};
use super::state::State;
use super::update::Rejection;
use super::{RETRY, Replica};
use crate::map::{Change, Map, Member};
use anyhow::{Result, bail};
use bincode::{Decode, Encode};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire;
use tokio::time::{sleep, timeout};

/// A recovered map skips this many epochs, past those that clients and absent nodes may have seen.
pub(super) const EPOCH_GAP: u64 = 1 << 16;

/// What a waiting node registers after its incarnation.
#[derive(Encode, Decode)]
struct Waiting {
    member: Member,
    cluster: u128,
    /// Of its recorded map, or 0.
    epoch: u64,
    /// The id that it had in that.
    recorded_id: String,
}

fn waiting_in(live: &BTreeMap<String, Vec<u8>>) -> Vec<Waiting> {
    let offers = live.values().filter_map(|value| value.get(size_of::<u128>()..));
    offers.filter_map(|offer| wire::decode(offer).ok()).collect()
}

/// Whether a registration is that of a node which waits for a recovery.
pub(super) fn is_waiting(registration: &[u8]) -> bool {
    registration.len() > size_of::<u128>()
}

/// Whether `map` cannot descend from the one of epoch `seen`, in which the node `id` was up.
fn has_gone_back(map: &Map, id: &str, seen: u64) -> bool {
    // Other nodes may have carried a restored map past that epoch, without this node.
    map.epoch < seen || map.nodes.values().any(|it| it.id == id && !it.up && it.since <= seen)
}

impl State {
    fn waiting_nodes(&self) -> Vec<Waiting> {
        waiting_in(&self.mirror.live)
    }

    /// The members of `map` that are not running.
    fn missing_from(&self, map: &Map) -> Vec<String> {
        // After a restore, etcd still has the leases of that time, until they end.
        let is_running =
            |member: &Member| self.mirror.live.get(&member.id).is_some_and(|it| is_waiting(it));
        map.nodes.values().filter(|it| !is_running(it)).map(|member| member.id.clone()).collect()
    }
}

impl<W: World> Replica<W> {
    /// Says why the node must wait for a recovery, if it must. `acted_on` is the epoch of the map that it
    /// has been running with.
    pub(super) fn judge(
        &self,
        found: Option<&Map>,
        live: &BTreeMap<String, Vec<u8>>,
        marker: &ClusterMarker,
        acted_on: u64,
    ) -> Result<Option<String>> {
        let name = &self.settings.name;
        let seen = marker.epoch();
        let problem = match found {
            None if marker.cluster.is_none() => return Ok(None),
            None => format!("etcd has no cluster {name:?}, which this node belongs to"),
            Some(map) => {
                let own = (map.epoch < acted_on || has_gone_back(map, &marker.id, seen))
                    .then(|| seen.max(acted_on));
                // A node that was down at the time of the backup cannot tell by itself.
                let knows_better = |it: &Waiting| {
                    it.cluster == map.cluster && has_gone_back(map, &it.recorded_id, it.epoch)
                };
                let others = || waiting_in(live).into_iter().find(knows_better).map(|it| it.epoch);
                let Some(epoch) = own.or_else(others) else { return Ok(None) };
                format!(
                    "etcd has gone back from epoch {epoch} of cluster {name:?}, as after a restore"
                )
            }
        };
        let why = format!(
            "{problem}; check cluster.etcd and cluster.name, or start all nodes and run `tensortier cluster recover`"
        );
        // A node with disks can write its values out and stop. One without would lose them.
        if self.storage().has_files() && acted_on > 0 {
            bail!(why);
        }
        Ok(Some(why))
    }

    /// What the node registers its id with.
    pub(super) fn registration(&self) -> Vec<u8> {
        let state = self.state();
        let member = &self.settings.member;
        let mut value = member.incarnation.to_le_bytes().to_vec();
        if let Some(cluster) = state.cluster().filter(|_| state.refusal.is_some()) {
            value.extend(wire::to_bytes(&Waiting {
                member: member.clone(),
                cluster,
                epoch: state.marker.epoch(),
                recorded_id: state.marker.id.clone(),
            }));
        }
        value
    }

    pub(super) fn recorded_map(&self) -> Answer {
        self.state().marker.map.as_ref().map_or(Answer::Failed, |map| Answer::Map(map.to_bytes()))
    }

    /// The newest map that a waiting node has recorded, or else why there is none to be had.
    async fn newest_map(&self) -> Result<Map, Rejection> {
        let waiting = self.state().waiting_nodes();
        let found = self.state().mirror.map.clone();
        // A node that has joined the restored map has recorded a later epoch of the wrong history.
        let is_witness = |it: &Waiting| {
            found.as_ref().is_none_or(|map| has_gone_back(map, &it.recorded_id, it.epoch))
        };
        let Some(newest) = waiting.iter().max_by_key(|node| (is_witness(node), node.epoch)) else {
            return Err(Rejection::Conflict(
                "no node is waiting for a recovery, so nothing was changed".into(),
            ));
        };
        let id = &newest.member.id;
        if let Some(other) = waiting.iter().find(|node| node.cluster != newest.cluster) {
            let problem = format!(
                "nodes {id:?} and {:?} belong to different clusters; stop one",
                other.member.id
            );
            return Err(Rejection::Conflict(problem));
        }
        if newest.epoch == 0 {
            return Err(Rejection::Conflict(
                "these nodes have not joined since their upgrade, so they have recorded no map; check cluster.etcd".into(),
            ));
        }
        let answer = match newest.member.incarnation == self.settings.member.incarnation {
            true => Some(self.recorded_map()),
            false => self.network.call(newest.cluster, &newest.member, Message::RecordedMap).await,
        };
        let map =
            if let Some(Answer::Map(bytes)) = answer { Map::from_bytes(&bytes).ok() } else { None };
        map.ok_or_else(|| {
            Rejection::Conflict(format!("node {id:?} has the newest map, and does not answer"))
        })
    }

    /// Waits for up to `limit` until all members of the newest map are running.
    async fn gather(&self, force: bool, limit: Duration) -> Result<Map, Rejection> {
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
        Err(Rejection::Conflict(format!(
            "these nodes are not running: {}; start them, since they may have newer values than the others; a forced \
             recovery gives those up, so keys may go back to older values and removed keys may return",
            missing.join(", ")
        )))
    }

    /// Returns how many members the recovered map has.
    pub(super) async fn recover(
        &self,
        force: bool,
        author: &str,
        limit: Duration,
    ) -> Result<u64, Rejection> {
        self.until_caught_up().await;
        let is_needed = {
            let state = self.state();
            state.refusal.is_some() || !state.waiting_nodes().is_empty()
        };
        // Nodes that have just started register once the leases of their previous runs have ended.
        let wait = if force { limit.min(self.settings.lease * 5 / 4) } else { limit };
        let recorded = self.gather(force, if is_needed { wait } else { Duration::ZERO }).await?;
        let absent = self.state().missing_from(&recorded);
        let (found, head) = {
            let state = self.state();
            (state.mirror.map.clone(), state.mirror.head)
        };
        let mut map = recorded.clone();
        map.epoch = recorded.epoch.max(found.map_or(0, |found: Arc<Map>| found.epoch)) + EPOCH_GAP;
        map.clears.clear();
        recorded.nodes.keys().for_each(|&node| map.mark_down(node));
        map.settle(&recorded);
        // Every node finds that it does not follow from its mirror, and reads the whole map.
        let change = Change::between(&map, &map, author.into()).to_stored();
        let commit = Commit {
            head,
            checks_epoch: false,
            holder: None,
            epoch: map.epoch,
            change,
            checkpoint: Some(map.to_stored()),
        };
        match self.metadata.commit(commit).await {
            Ok(Some(_)) => {}
            Ok(None) => {
                return Err(Rejection::Conflict(
                    "the map in etcd has just changed; try again".into(),
                ));
            }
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
