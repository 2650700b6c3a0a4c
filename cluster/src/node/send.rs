//! Sending a primary's messages to a follower. `receive` is the other end.

use super::cluster_node::ClusterNode;
use super::guards::CleanupGuard;
use super::io::World;
use super::messages::{Answer, Content, Header, Message};
use super::state::State;
use crate::map::Map;
use tensortier_common::cluster::NodeNumber;

impl<W: World> ClusterNode<W> {
    /// Sends one message as a primary. Once this call has ended, this node's later messages say so,
    /// and the receiver then refuses the message if it arrives late.
    ///
    /// `Answer::Epoch` is returned only when this node has got that newer map, so the caller can
    /// retry at once.
    pub(super) async fn send(&self, map: &Map, to: NodeNumber, content: Content) -> Option<Answer> {
        let (from, sequence) = {
            let mut state = self.state.write();
            let from = state.me?;
            state.sending.call += 1;
            let sequence = state.sending.clone();
            state.sending.running.push(sequence.call);
            (from, sequence)
        };
        let call = sequence.call;
        let end_call = |state: &mut State| state.sending.running.retain(|&it| it != call);
        let running = CleanupGuard { node: self, cleanup: end_call };
        let incarnation = self.settings.member.incarnation;
        let header = Header { from, incarnation, epoch: map.epoch, sequence };
        let answer = self.call(map, to, Message::FromPrimary(header, content)).await;
        drop(running);
        match answer {
            Some(Answer::Epoch(epoch))
                if epoch <= map.epoch || !self.wait_for_epoch(epoch).await =>
            {
                Some(Answer::Behind)
            }
            answer => answer,
        }
    }

    /// Stops sending writes to a node that does not answer, unless it has rejoined or gone down
    /// since `map`. The probe loop pings it until it answers again.
    pub(super) fn mark_unresponsive(&self, map: &Map, node: NodeNumber) {
        let mut state = self.state.write();
        let since = |map: &Map| map.nodes.get(&node).map(|member| member.since);
        if state.map().is_some_and(|latest| since(latest) == since(map))
            && state.unresponsive.insert(node)
        {
            tracing::warn!(
                node = map.nodes[&node].id,
                "going on without a follower that does not answer"
            );
        }
    }
}
