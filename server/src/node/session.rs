//! Sessions: the state that all streams of one client share.
//!
//! A session starts with its client's first stream, and ends with the last one. Only its
//! deduplication entry is kept for longer, since the client may connect again and resend a write.

use super::byte_budget::{ByteBudget, NodeBudget};
use super::dma::ClientProcess;
use super::holds::SessionHolds;
use super::idle_tracker::IdleTracker;
use foldhash::HashMap;
use lru::LruCache;
use parking_lot::Mutex;
use std::sync::{Arc, Once};
use std::time::Duration;
use tensortier_cluster::node::{LocalDedupEntry, resend_period};
use tensortier_common::{NamespaceKind, wire};
use tensortier_storage::dram::{Hold, Holds};
use tensortier_storage::{Block, NoteKind, Owner, Storage, StoreGuard, Timestamp, Topic, View};
use tensortier_transport::random_id;

/// Beyond either limit, the deduplication entries of the sessions that ended first are dropped early.
const MAX_ENDED_SESSIONS: usize = 4096;
const MAX_ENDED_BYTES: usize = 16 << 20;

pub struct Session {
    /// The random id that the client has chosen. It stays the same when the client reconnects.
    pub client: u128,
    /// The session's id, which is never used again. The store records pins under it.
    pub owner: Owner,
    /// The results of the client's writes that are not replicated.
    pub dedup: Mutex<LocalDedupEntry>,
    pub byte_budget: ByteBudget,
    pub idle_tracker: IdleTracker,
    pub process: ClientProcess,
    pub holds: SessionHolds,
    /// Limits the warning about refused pins to one for each session.
    pub refused_pin_warning: Once,
    views: Mutex<Views>,
}

/// The values that the client reads in place, in shared memory. Their pages stay allocated until it
/// releases them.
#[derive(Default)]
struct Views {
    by_id: HashMap<u64, (View, Hold)>,
    bytes: u64,
    created: u64,
}

impl Session {
    /// Makes a view of the block, and returns its id. Returns `None` if the block is not contiguous,
    /// or if views have reached their share of the memory.
    pub fn create_view(
        &self,
        storage: &Storage,
        block: &Block,
        kind: NamespaceKind,
    ) -> Option<u64> {
        let mut views = self.views.lock();
        let view = storage.with_store(|store| store.view(block, kind, views.bytes))?;
        views.created += 1;
        // The id includes the session's, so that the late release of an earlier session's view does
        // not release this one.
        let id = self.holds.view_id(views.created);
        let hold = self.holds.add_view(id, block)?;
        views.bytes += view.bytes();
        views.by_id.insert(id, (view, hold));
        Some(id)
    }

    pub fn has_views(&self) -> bool {
        !self.views.lock().by_id.is_empty()
    }

    /// Unknown ids are ignored.
    pub fn release_views(&self, ids: &[u64]) {
        let Views { by_id, bytes, .. } = &mut *self.views.lock();
        for (view, hold) in ids.iter().filter_map(|id| by_id.remove(id)) {
            *bytes -= view.bytes();
            self.holds.end(hold);
        }
    }

    /// Call it once the session has ended.
    pub fn release_all_views(&self) {
        let ids: Vec<_> = self.views.lock().by_id.keys().copied().collect();
        self.release_views(&ids);
    }

    /// Has the node's next process know the results of the client's writes, which `guard` has just applied.
    pub fn save_dedup(
        &self,
        guard: &mut StoreGuard<'_>,
        dedup: &LocalDedupEntry,
        timeout: Duration,
    ) {
        guard.set_note(dedup_topic(self.client), || wire::to_bytes(&(timeout, dedup)));
    }
}

fn dedup_topic(client: u128) -> Topic {
    Topic(NoteKind::LocalWrites, client)
}

struct LiveSession {
    session: Arc<Session>,
    streams: usize,
}

/// All of a node's sessions, by client id.
pub struct Sessions {
    storage: Arc<Storage>,
    holds: Option<Arc<Holds>>,
    budget: Arc<NodeBudget>,
    live: HashMap<u128, LiveSession>,
    /// The deduplication entries of ended sessions, each with the time at which it expires.
    ended: LruCache<u128, (LocalDedupEntry, Timestamp)>,
    ended_bytes: usize,
    last_owner: u64,
}

impl Sessions {
    /// The clients of the previous process count as those of ended sessions, if its DRAM has been adopted.
    pub fn new(storage: Arc<Storage>, holds: Option<Arc<Holds>>) -> Self {
        let notes = storage.with_store(|store| store.notes(NoteKind::LocalWrites));
        let mut sessions = Self {
            budget: NodeBudget::new(storage.pool().capacity_bytes()),
            storage,
            holds,
            live: HashMap::default(),
            ended: LruCache::unbounded(),
            ended_bytes: 0,
            // A hold's id is made of its session's, and should differ from those of earlier processes.
            last_owner: (random_id() as u32).into(),
        };
        for (client, bytes) in notes {
            let (timeout, dedup) = wire::decode_large(&bytes).unwrap_or_default();
            sessions.ended_bytes += LocalDedupEntry::bytes(&dedup);
            let expiry = sessions.storage.now().after(resend_period(timeout));
            sessions.ended.put(client, (dedup, expiry));
        }
        sessions
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    /// The client's session, if that has this id.
    pub fn find(&self, client: u128, id: u64) -> Option<Arc<Session>> {
        let LiveSession { session, .. } = self.live.get(&client)?;
        (session.owner.0 == id).then(|| session.clone())
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.live.values().map(|live| live.session.clone()).collect()
    }

    /// Adds a stream to the client's session, which it starts if there is none. Returns `None` while
    /// the streams of a session that was disconnected as idle are still closing.
    pub fn join(&mut self, client: u128) -> Option<Arc<Session>> {
        let live = self.live.entry(client).or_insert_with(|| {
            self.last_owner += 1;
            let (dedup, _) = self.ended.pop(&client).unwrap_or_default();
            self.ended_bytes -= dedup.bytes();
            let session = Session {
                client,
                owner: Owner(self.last_owner),
                dedup: Mutex::new(dedup),
                byte_budget: ByteBudget::new(self.budget.clone()),
                idle_tracker: IdleTracker::default(),
                process: ClientProcess::default(),
                holds: SessionHolds::new(self.holds.clone(), self.last_owner),
                refused_pin_warning: Once::new(),
                views: Mutex::default(),
            };
            LiveSession { session: Arc::new(session), streams: 0 }
        });
        live.session.idle_tracker.begin_request().ok()?;
        live.streams += 1;
        Some(live.session.clone())
    }

    /// Removes a stream from its session, and returns whether that has ended the session.
    pub fn leave(&mut self, session: &Session, now: Timestamp, client_timeout: Duration) -> bool {
        let live = self.live.get_mut(&session.client).expect("a stream joins before it leaves");
        assert_eq!(live.session.owner.0, session.owner.0, "a client has one session at a time");
        live.streams -= 1;
        if live.streams > 0 {
            return false;
        }
        self.live.remove(&session.client);
        let dedup = std::mem::take(&mut *session.dedup.lock());
        self.ended_bytes += dedup.bytes();
        self.ended.put(session.client, (dedup, now.after(resend_period(client_timeout))));
        while let Some((&client, (oldest, expiry))) = self.ended.peek_lru()
            && (*expiry <= now
                || self.ended.len() > MAX_ENDED_SESSIONS
                || self.ended_bytes > MAX_ENDED_BYTES)
        {
            self.ended_bytes -= oldest.bytes();
            self.ended.pop_lru();
            if self.holds.is_some() {
                self.storage.with_store(|store| store.remove_notes(dedup_topic(client)));
            }
        }
        true
    }
}
