//! A place for each stream, under `node.max_connections`. At the limit, idle clients make room: they
//! lose nothing, and connect again at their next call.

use super::Node;
use super::session::{Session, Sessions};
use foldhash::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tensortier_common::wire::{Hello, Refusal};
use tensortier_transport::Error;
use tokio::sync::SemaphorePermit;

/// Clients that are all at work must not keep dismissing each other.
const IDLE_AFTER: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(20);

impl Node {
    pub(super) async fn find_place(
        &self,
        hello: &Hello,
    ) -> Result<(SemaphorePermit<'_>, Arc<Session>), Error> {
        let deadline = Instant::now() + LONGEST_WAIT.min(hello.timeout / 2);
        let named = |sessions: &Sessions| {
            hello.session.map(|id| sessions.find(hello.client, id).ok_or(Error::Closed)).transpose()
        };
        let own = named(&self.sessions.lock())?;
        // A client that waits for a place is not idle.
        let _busy = own.as_ref().map(|session| session.presence.begin()).transpose()?;
        loop {
            match self.free_streams.try_acquire() {
                Ok(place) => {
                    let mut sessions = self.sessions.lock();
                    named(&sessions)?;
                    if let Some(session) = sessions.join(hello.client) {
                        return Ok((place, session));
                    }
                }
                Err(_) => self.make_room(hello.client),
            }
            if Instant::now() >= deadline {
                let why =
                    format!("node.max_connections is {}, and no client is idle", self.max_streams);
                return Err(Refusal::Busy(why).into());
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Dismisses the client that has been idle longest, of those without pins and views.
    fn make_room(&self, newcomer: u128) {
        // A search that found nobody is not repeated for each newcomer that waits.
        let Some(mut resting) = self.no_idle_client_until.try_lock() else { return };
        if Instant::now() < *resting {
            return;
        }
        let map = self.cluster.as_ref().and_then(|cluster| cluster.map());
        let peers = map.iter().flat_map(|map| map.nodes.values()).map(|peer| peer.incarnation);
        let spared: HashSet<u128> = peers.chain([newcomer]).collect();
        let sessions = self.sessions.lock().all();
        let mut idle: Vec<_> = sessions
            .iter()
            .filter_map(|session| Some((session.presence.idle_since()?, session)))
            .filter(|(since, session)| {
                since.elapsed() >= IDLE_AFTER && !spared.contains(&session.client)
            })
            .collect();
        idle.sort_unstable_by_key(|(since, _)| *since);
        let dismissed = idle.iter().any(|(_, session)| {
            let has_pins = || self.storage.with_store(|store| store.has_pins(session.owner));
            session.presence.dismiss(|| !session.has_loans() && !has_pins())
        });
        if !dismissed {
            *resting = Instant::now() + PAUSE;
        }
    }
}
