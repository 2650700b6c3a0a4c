//! The review of bound leases in a cluster, and the removal of a cache's fragments from every node.
//! `tensortier_common::binding` describes the review.

use super::cluster_node::ClusterNode;
use super::io::World;
use super::messages::{Answer, Message};
use futures_util::future::join_all;
use tensortier_common::LeaseId;
use tensortier_common::binding::{self, Question};
use tensortier_common::cluster::{key_hash, key_position};
use tensortier_common::split::Split;
use tensortier_storage::Asker;
use tokio::time::Instant;

impl<W: World> Asker for ClusterNode<W> {
    async fn ask(&self, namespace: &str, question: Question) -> binding::Answer {
        let Some((map, me)) = self.state().map_and_me() else { return binding::Answer::Unknown };
        match map.primary(map.slot_of(key_hash(namespace, &question.key()))) {
            Some(primary) if primary == me => self.answer_review(namespace, &question).await,
            Some(primary) if map.is_up(primary) => {
                let message = Message::Binding { namespace: namespace.into(), question };
                match self.call(&map, primary, message).await {
                    Some(Answer::Binding(answer)) => answer,
                    _ => binding::Answer::Unknown,
                }
            }
            _ => binding::Answer::Unknown,
        }
    }
}

impl<W: World> ClusterNode<W> {
    /// Answers only as the key's primary, and only while no write of the key is in progress or may be on
    /// a follower alone. Such a write might yet name the leases.
    pub(super) async fn answer_review(
        &self,
        namespace: &str,
        question: &Question,
    ) -> binding::Answer {
        let hash = key_hash(namespace, &question.key());
        let settled_in = || {
            let state = self.state();
            let map = state.map().filter(|map| map.namespaces.contains_key(namespace))?;
            let slot = map.slot_of(hash);
            let is_settled = state.serves(namespace, hash, Instant::now()).is_ok()
                && !state.locked.contains(&key_position(hash))
                && !state.unverified.keys().any(|&(unverified, _)| unverified == slot);
            is_settled.then(|| map.slot(slot).term)
        };
        let Some(term) = settled_in() else { return binding::Answer::Unknown };
        let answer = self.storage().answer_review(namespace, question).await;
        if settled_in() == Some(term) { answer } else { binding::Answer::Unknown }
    }

    /// Has every other node review the leases now.
    pub async fn review_elsewhere(&self, leases: &[LeaseId]) {
        self.tell_others(Message::Review(leases.into())).await;
    }

    /// Has every other node drop what it has of a cache's split value.
    pub async fn drop_fragments_elsewhere(&self, namespace: &str, split: Split) {
        self.tell_others(Message::DropFragments { namespace: namespace.into(), split }).await;
    }

    async fn tell_others(&self, message: Message) {
        let Some((map, me)) = self.state().map_and_me() else { return };
        let others = map.nodes.keys().filter(|&&node| node != me && map.is_up(node));
        let calls: Vec<_> = others.map(|&node| self.call(&map, node, message.clone())).collect();
        join_all(calls).await;
    }
}
