//! What the streams of one client share. It ends with the client's last stream.

use super::allowance::{ByteBudget, Transfers};
use super::dma::ClientProcess;
use super::presence::Presence;
use foldhash::HashMap;
use lru::LruCache;
use parking_lot::Mutex;
use std::sync::{Arc, Once};
use std::time::Duration;
use tensortier_cluster::node::{LocalDedupEntry, resend_period};
use tensortier_common::NamespaceKind;
use tensortier_storage::{Block, Owner, Storage, Timestamp, View};

const REMEMBERED_CLIENTS: usize = 4096;
const REMEMBERED_BYTES: usize = 16 << 20;

pub struct Session {
    pub client: u128,
    pub owner: Owner,
    pub ledger: Mutex<LocalDedupEntry>,
    pub transfers: ByteBudget,
    pub presence: Presence,
    pub process: ClientProcess,
    /// Guards the one log line about pins that were refused.
    pub first_refused_pin: Once,
    loans: Mutex<Loans>,
}

#[derive(Default)]
struct Loans {
    views: HashMap<u64, View>,
    bytes: u64,
    next_id: u64,
}

impl Session {
    /// Keeps a block for a view, unless it is in pieces or views are at their cap.
    pub fn lend(&self, storage: &Storage, block: &Block, kind: NamespaceKind) -> Option<u64> {
        let mut loans = self.loans.lock();
        let view = storage.with_store(|store| store.view(block, kind, loans.bytes))?;
        loans.next_id += 1;
        // With the owner in it, a loan of an earlier session cannot be taken for this one.
        let id = (self.owner.0 << 40).wrapping_add(loans.next_id);
        loans.bytes += view.bytes();
        loans.views.insert(id, view);
        Some(id)
    }

    pub fn has_loans(&self) -> bool {
        !self.loans.lock().views.is_empty()
    }

    pub fn release(&self, ids: &[u64]) {
        let Loans { views, bytes, .. } = &mut *self.loans.lock();
        *bytes -= ids.iter().filter_map(|id| views.remove(id)).map(|it| it.bytes()).sum::<u64>();
    }
}

pub struct Sessions {
    transfers: Arc<Transfers>,
    /// Each with its number of streams.
    live: HashMap<u128, (Arc<Session>, usize)>,
    /// The ledgers of clients that may reconnect and resend, each until it expires.
    departed: LruCache<u128, (LocalDedupEntry, Timestamp)>,
    departed_bytes: usize,
    next_owner: u64,
}

impl Sessions {
    pub fn new(capacity_bytes: u64) -> Self {
        Self {
            transfers: Transfers::new(capacity_bytes),
            live: HashMap::default(),
            departed: LruCache::unbounded(),
            departed_bytes: 0,
            next_owner: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    pub fn find(&self, client: u128, id: u64) -> Option<Arc<Session>> {
        self.live.get(&client).map(|(session, _)| session.clone()).filter(|it| it.owner.0 == id)
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.live.values().map(|(session, _)| session.clone()).collect()
    }

    /// Counts a stream, until [`Sessions::leave`]. `None` while a dismissed session's streams close.
    pub fn join(&mut self, client: u128) -> Option<Arc<Session>> {
        let (session, streams) = self.live.entry(client).or_insert_with(|| {
            self.next_owner += 1;
            let (ledger, _) = self.departed.pop(&client).unwrap_or_default();
            self.departed_bytes -= ledger.bytes();
            let session = Session {
                client,
                owner: Owner(self.next_owner),
                ledger: Mutex::new(ledger),
                transfers: ByteBudget::new(self.transfers.clone()),
                first_refused_pin: Once::new(),
                presence: Presence::default(),
                process: ClientProcess::default(),
                loans: Mutex::default(),
            };
            (Arc::new(session), 0)
        });
        session.presence.begin().ok()?;
        *streams += 1;
        Some(session.clone())
    }

    /// Returns whether that was the client's last stream. `timeout` is the client's.
    pub fn leave(&mut self, session: &Session, now: Timestamp, timeout: Duration) -> bool {
        let (_, streams) = self.live.get_mut(&session.client).expect("joined before");
        *streams -= 1;
        if *streams > 0 {
            return false;
        }
        self.live.remove(&session.client);
        let ledger = std::mem::take(&mut *session.ledger.lock());
        self.departed_bytes += ledger.bytes();
        self.departed.put(session.client, (ledger, now.after(resend_period(timeout))));
        while let Some((_, (oldest, expiry))) = self.departed.peek_lru()
            && (*expiry <= now
                || self.departed.len() > REMEMBERED_CLIENTS
                || self.departed_bytes > REMEMBERED_BYTES)
        {
            self.departed_bytes -= oldest.bytes();
            self.departed.pop_lru();
        }
        true
    }
}
