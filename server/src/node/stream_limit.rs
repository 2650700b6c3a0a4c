//! Keeps the number of streams within `node.max_connections`. At that limit the node disconnects
//! idle clients, which lose nothing and connect again at their next call.

use super::session::{Session, Sessions};
use super::state::Node;
use foldhash::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tensortier_common::wire::{Hello, Refusal};
use tensortier_transport::Error;
use tokio::sync::SemaphorePermit;

/// A client counts as idle only after this long without a request, so that busy clients do not keep
/// displacing each other.
const IDLE_AFTER: Duration = Duration::from_secs(1);
const MAX_WAIT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

impl Node {
    /// Waits for a stream permit, and then adds the stream to its client's session. The caller must
    /// pair a success with [`Sessions::leave`]. Dropping the future leaves nothing behind.
    pub(super) async fn join_session(
        &self,
        hello: &Hello,
    ) -> Result<(SemaphorePermit<'_>, Arc<Session>), Error> {
        let deadline = Instant::now() + MAX_WAIT.min(hello.timeout / 2);
        // A stream that names a session is closed if that session has ended.
        let named_session = |sessions: &Sessions| {
            hello.session.map(|id| sessions.find(hello.client, id).ok_or(Error::Closed)).transpose()
        };
        let existing = named_session(&self.sessions.lock())?;
        // A client that waits for a permit is not idle.
        let _active = existing.as_ref().map(|it| it.idle_tracker.begin_request()).transpose()?;
        loop {
            match self.stream_permits.try_acquire() {
                Ok(permit) => {
                    let mut sessions = self.sessions.lock();
                    named_session(&sessions)?;
                    if let Some(session) = sessions.join(hello.client) {
                        return Ok((permit, session));
                    }
                }
                Err(_) => self.disconnect_idle_client(hello.client),
            }
            if Instant::now() >= deadline {
                let reason =
                    format!("node.max_connections is {}, and no client is idle", self.max_streams);
                return Err(Refusal::Busy(reason).into());
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Disconnects the client that has been idle longest, among those without pins and views. It
    /// spares the other nodes of the cluster, and the client that is waiting.
    fn disconnect_idle_client(&self, waiting_client: u128) {
        // A search reads every session, so one that has failed is not repeated for each waiting
        // stream.
        let Some(mut next_search) = self.next_idle_search.try_lock() else { return };
        if Instant::now() < *next_search {
            return;
        }
        let map = self.cluster.as_ref().and_then(|cluster| cluster.map());
        // A node uses its incarnation, the random id of its process, as its client id.
        let peers = map.iter().flat_map(|map| map.nodes.values()).map(|peer| peer.incarnation);
        let spared: HashSet<u128> = peers.chain([waiting_client]).collect();
        let sessions = self.sessions.lock().all();
        let mut idle: Vec<_> = sessions
            .iter()
            .filter_map(|session| Some((session.idle_tracker.idle_since()?, session)))
            .filter(|(since, session)| {
                since.elapsed() >= IDLE_AFTER && !spared.contains(&session.client)
            })
            .collect();
        idle.sort_unstable_by_key(|(since, _)| *since);
        let has_disconnected = idle.iter().any(|(_, session)| {
            let has_pins = || self.storage.with_store(|store| store.has_pins(session.owner));
            session.idle_tracker.disconnect_if_idle(|| !session.has_views() && !has_pins())
        });
        if !has_disconnected {
            *next_search = Instant::now() + RETRY_INTERVAL;
        }
    }
}
