//! Changing the map, by compare-and-swap.

use super::messages::{Answer, Message};
use super::ports::{Commit, MetadataStore, World};
use super::{DEFAULT_REPLICAS, RETRY, Replica};
use crate::map::{Change, Edit, EditKind, Map};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::cluster::NodeNumber;
use tensortier_common::limits::MAX_MAP_BYTES;
use tokio::time::{sleep, timeout};

/// The map is written whole this often, and with any change that is larger. So a start reads little
/// besides it.
const CHECKPOINT_EPOCHS: u64 = 64;
const CHECKPOINT_BYTES: usize = 4 << 10;
/// The longest pause after a conflict doubles from the first of these to the second.
const BACKOFF: [Duration; 2] = [Duration::from_millis(2), Duration::from_secs(2)];

/// Why a change was not made.
#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("the cluster has no node {0:?}")]
    UnknownNode(String),
    #[error("{0}")]
    Conflict(String),
    #[error("etcd does not answer, so it is unknown whether the change was made")]
    NoAnswer,
    #[error("etcd does not answer, so nothing was changed")]
    EtcdDown,
}

impl<W: World> Replica<W> {
    /// Applies `change` to the latest map, until that is known to have been written or to change
    /// nothing. If dropped, it may still take effect.
    pub(super) async fn update<T>(
        &self,
        author: &str,
        change: impl FnMut(&mut Map) -> Result<T, Rejection>,
    ) -> Result<T, Rejection> {
        let _alone = self.changing.lock().await;
        self.rewrite(author, None, change).await
    }

    /// [`Replica::update`], for a caller that holds `changing`. With a `registration`, the map is
    /// founded if need be, and written only while this node's id has that value.
    pub(super) async fn rewrite<T>(
        &self,
        author: &str,
        registration: Option<&[u8]>,
        mut change: impl FnMut(&mut Map) -> Result<T, Rejection>,
    ) -> Result<T, Rejection> {
        let mut backoff = BACKOFF[0];
        loop {
            let (old, head, is_first) = self.base(registration.is_some())?;
            let before = Map { epoch: old.epoch + 1, ..(*old).clone() };
            let mut new = before.clone();
            let result = change(&mut new)?;
            if new == before {
                return Ok(result);
            }
            new.settle(&old);
            check_growth(&old, &new)?;
            let change = Change::between(&old, &new, author.into()).to_stored();
            let whole = is_first
                || change.len() > CHECKPOINT_BYTES
                || new.epoch.is_multiple_of(CHECKPOINT_EPOCHS);
            let holder = registration.map(|value| (self.settings.member.id.clone(), value.into()));
            let checkpoint = whole.then(|| new.to_stored());
            match self
                .metadata
                .commit(Commit {
                    head,
                    checks_epoch: !is_first,
                    holder,
                    epoch: new.epoch,
                    change,
                    checkpoint,
                })
                .await
            {
                Ok(Some(head)) => {
                    self.advance_mirror(new, head, author);
                    return Ok(result);
                }
                Ok(None) => sleep(self.jitter(backoff)).await,
                Err(_) => sleep(RETRY).await,
            }
            backoff = (2 * backoff).min(BACKOFF[1]);
            if self.state().mirror.head == head {
                let _ = self.catch_up().await;
            }
        }
    }

    /// The map that a change starts from, its head, and whether it is the first in this format.
    fn base(&self, may_found: bool) -> Result<(Arc<Map>, i64, bool), Rejection> {
        let state = self.state();
        let mirror = &state.mirror;
        match (&state.refusal, &mirror.map) {
            (Some(why), _) => Err(Rejection::Conflict(why.clone())),
            (None, Some(map)) if may_found || state.map.is_some() => {
                Ok((map.clone(), mirror.head, mirror.migrated))
            }
            (None, None) if may_found => {
                let settings = &self.settings;
                let replicas = settings.replicas.unwrap_or(DEFAULT_REPLICAS);
                let cluster = settings.member.incarnation;
                let map = Map::new(cluster, settings.name.clone(), settings.slots, replicas);
                Ok((Arc::new(map), mirror.head, true))
            }
            _ => Err(Rejection::Conflict("this node has not joined its cluster yet".into())),
        }
    }

    /// Changes the map on this node's own account, if that still has this incarnation up.
    pub(super) async fn update_own(&self, mut change: impl FnMut(&mut Map, NodeNumber)) {
        let own = &self.settings.member;
        let author = format!("node {}", own.id);
        let updated = self.update(&author, |map| {
            let is_me =
                |me: &NodeNumber| map.is_up(*me) && map.nodes[me].incarnation == own.incarnation;
            map.number_of(&own.id).filter(is_me).into_iter().for_each(|me| change(map, me));
            Ok(())
        });
        if updated.await.is_err() {
            // The node waits for a recovery, and its loops must not spin meanwhile.
            sleep(RETRY).await;
        }
    }

    /// Writes edits to the map, together with all others that wait. It gives up after a while, so the
    /// caller must look at the map for what has become of them.
    pub(super) async fn submit(&self, edits: Vec<Edit>, window: Duration) {
        self.state.write().edits.extend(edits);
        if !window.is_zero() {
            sleep(window).await;
        }
        let write = async {
            let _alone = self.changing.lock().await;
            let mut batch = Vec::new();
            let apply = |map: &mut Map| {
                batch.append(&mut self.state.write().edits);
                batch.iter().for_each(|edit| map.apply(*edit));
                Ok(())
            };
            if self.rewrite("", None, apply).await.is_err() {
                sleep(RETRY).await;
            }
        };
        if timeout(self.settings.patience(), write).await.is_err() {
            // Without etcd, they would pile up.
            self.state.write().edits.clear();
        }
    }

    /// [`Replica::submit`], through the first healthy node. When one node leaves or returns, many
    /// primaries have edits at once, and that makes them one change.
    pub(super) async fn propose(&self, map: &Map, edits: Vec<Edit>) {
        if edits.is_empty() {
            return;
        }
        let collector = {
            let state = self.state();
            let first = map.nodes.keys().copied().find(|&node| state.can_reach(map, node));
            first.filter(|&node| Some(node) != state.me && !state.unreachable)
        };
        if let Some(node) = collector
            && let Some(Answer::Epoch(epoch)) =
                self.call(map, node, Message::Propose(edits.clone())).await
            && epoch > map.epoch
            && self.sync_to(epoch).await
        {
            return;
        }
        let window = batch_window(map, &edits);
        self.submit(edits, window).await;
    }

    pub(super) async fn collect(&self, edits: Vec<Edit>) -> Answer {
        let latest_term = edits.iter().map(|edit| edit.term).max().unwrap_or(0);
        if !self.sync_to(latest_term).await {
            return Answer::Behind;
        }
        let window = self.map().map_or(Duration::ZERO, |map| batch_window(&map, &edits));
        self.submit(edits, window).await;
        Answer::Epoch(self.map().map_or(0, |map| map.epoch))
    }

    /// How long this node waits before a change that any node could make, so that not all write it.
    pub(super) fn turn_delay(&self, map: &Map, me: NodeNumber) -> Duration {
        const STEP: Duration = Duration::from_millis(200);
        const TURNS: usize = 10;
        let earlier = map.nodes.range(..me).filter(|(_, member)| member.is_healthy());
        STEP * earlier.take(TURNS).count() as u32
    }
}

/// How long edits wait for those of other primaries. The more nodes watch the map, the more each change
/// costs.
pub(super) fn collection_time(map: &Map) -> Duration {
    (Duration::from_millis(20) * map.nodes.len() as u32).min(Duration::from_secs(1))
}

/// A hand-over waits less, since its slots are not served meanwhile.
fn batch_window(map: &Map, edits: &[Edit]) -> Duration {
    let has_paused = edits.iter().any(|edit| edit.kind == EditKind::HandOver);
    collection_time(map) / if has_paused { 4 } else { 1 }
}

/// Only new nodes, namespaces and replicas are refused, so that a full map can still fail over.
fn check_growth(old: &Map, new: &Map) -> Result<(), Rejection> {
    let grows = new.nodes.len() > old.nodes.len()
        || new.namespaces.len() > old.namespaces.len()
        || new.replicas > old.replicas;
    match grows && new.to_bytes().len() > MAX_MAP_BYTES {
        true => Err(Rejection::Conflict(format!(
            "the cluster's map may have up to {MAX_MAP_BYTES} bytes"
        ))),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_common::NamespaceKind;

    #[test]
    fn a_full_map_refuses_to_grow_and_can_still_change() {
        let old = Map::new(1, "n".repeat(MAX_MAP_BYTES), 1, 2);
        let mut new = Map { drops: 1, ..old.clone() };
        assert!(check_growth(&old, &new).is_ok());
        new.namespaces.insert("more".into(), (NamespaceKind::Cache, 0));
        assert!(check_growth(&old, &new).is_err());
    }
}
