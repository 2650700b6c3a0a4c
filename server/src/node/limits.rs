//! The quotas and reserves that this node enforces: its `quotas` setting, and its share of what
//! `namespace set` has set. A node in no cluster has those limits to itself.

use super::account::Account;
use parking_lot::RwLock;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tensortier_cluster::Map;
use tensortier_cluster::node::{LimitsChange, LimitsError, NamespaceUsage, Shares, Terms};
use tensortier_common::cache::NamespaceLimits;
use tensortier_common::wire::Request;
use tensortier_storage::Storage;
use tokio::sync::{Mutex, Notify, mpsc, oneshot};
use tokio::time::Instant;

/// A `namespace set` for a node in no cluster. Whoever saves the node's live changes carries it out.
pub struct LimitsRequest {
    pub change: LimitsChange,
    pub author: String,
    /// Takes whether the change is kept across a restart.
    pub answer: oneshot::Sender<Result<bool, LimitsError>>,
}

/// Every change of the store's quotas and reserves goes through this, which may take the store's lock.
pub struct Limits {
    storage: Arc<Storage>,
    state: RwLock<State>,
    /// Spares requests the lock while no namespace has limits in a cluster.
    has_accounts: AtomicBool,
    /// Wakes the puts that wait for credit.
    pub(super) shares_changed: Notify,
    /// Has the next usage report sent at once.
    pub(super) report_now: Notify,
    request_sender: mpsc::Sender<LimitsRequest>,
    requests: Mutex<mpsc::Receiver<LimitsRequest>>,
}

#[derive(Default)]
struct State {
    /// The `quotas` setting.
    configured: BTreeMap<String, u64>,
    /// The limits of a node in no cluster.
    standalone: BTreeMap<String, NamespaceLimits>,
    /// One for each namespace that has limits in the map of this `epoch`.
    accounts: BTreeMap<String, Account>,
    epoch: u64,
}

impl Limits {
    /// The store must have the `configured` quotas already.
    pub fn new(storage: Arc<Storage>, configured: BTreeMap<String, u64>) -> Self {
        let (request_sender, requests) = mpsc::channel(1);
        Self {
            request_sender,
            requests: Mutex::new(requests),
            storage,
            state: RwLock::new(State { configured, ..State::default() }),
            has_accounts: AtomicBool::new(false),
            shares_changed: Notify::new(),
            report_now: Notify::new(),
        }
    }

    /// Replaces the `quotas` setting.
    pub fn configure(&self, quotas: &BTreeMap<String, u64>) {
        let mut state = self.state.write();
        state.configured.clone_from(quotas);
        self.enforce(&state);
    }

    pub(super) fn configured_quota(&self, namespace: &str) -> Option<u64> {
        self.state.read().configured.get(namespace).copied()
    }

    /// Changes the limits of a node in no cluster. Returns whether they are kept across a restart, or
    /// `None` if the node is stopping.
    pub async fn request(
        &self,
        change: LimitsChange,
        author: String,
    ) -> Option<Result<bool, LimitsError>> {
        let (answer, answered) = oneshot::channel();
        self.request_sender.send(LimitsRequest { change, author, answer }).await.ok()?;
        answered.await.ok()
    }

    pub async fn next_request(&self) -> LimitsRequest {
        self.requests.lock().await.recv().await.expect("this has the sender too")
    }

    pub fn set_standalone(&self, limits: &BTreeMap<String, NamespaceLimits>) {
        let mut state = self.state.write();
        state.standalone.clone_from(limits);
        self.enforce(&state);
    }

    /// What `namespace set` has set, for all nodes together.
    pub fn all(&self) -> BTreeMap<String, NamespaceLimits> {
        let state = self.state.read();
        let mut all = state.standalone.clone();
        all.extend(state.accounts.iter().map(|(name, it)| (name.clone(), it.terms.limits)));
        all
    }

    /// Takes on the limits in the map, unless a later map has been followed.
    pub(super) fn follow(&self, map: &Map) {
        if self.state.read().epoch >= map.epoch {
            return;
        }
        let terms = Terms::all_in(map);
        let state = &mut *self.state.write();
        if state.epoch >= map.epoch {
            return;
        }
        state.epoch = map.epoch;
        if state.accounts.iter().map(|(name, it)| (name, &it.terms)).eq(&terms) {
            return;
        }
        state.accounts.retain(|name, _| terms.contains_key(name));
        for (name, terms) in terms {
            state.accounts.entry(name).or_insert_with(|| Account::new(terms)).set_terms(terms);
        }
        self.has_accounts.store(!state.accounts.is_empty(), Ordering::Relaxed);
        self.enforce(state);
        self.shares_changed.notify_waiters();
        self.report_now.notify_one();
    }

    /// Notes that a client reads or writes the namespace here, which gives this node's part of it
    /// precedence over the parts on idle nodes.
    pub(super) fn note_use(&self, request: &Request<'_>, namespace: &str) {
        if self.has_accounts.load(Ordering::Relaxed)
            && matches!(
                request,
                Request::Put { .. }
                    | Request::Get { .. }
                    | Request::Exists { .. }
                    | Request::Locate { .. }
                    | Request::Edit { .. }
            )
            && let Some(account) = self.state.read().accounts.get(namespace)
        {
            account.note_use();
        }
    }

    /// Runs `work` on the namespace's account, if it has limits in a cluster.
    pub(super) fn with_account<R>(
        &self,
        namespace: &str,
        work: impl FnOnce(&mut Account) -> R,
    ) -> Option<R> {
        self.state.write().accounts.get_mut(namespace).map(work)
    }

    /// The usage of each namespace that has limits, and the epoch of the map that has those.
    pub(super) fn usage(&self) -> (u64, BTreeMap<String, NamespaceUsage>) {
        // The time is read first, so that what has settled by then is among the bytes.
        let now = Instant::now();
        let held = self.storage.namespaces();
        let state = &mut *self.state.write();
        let usage = |(name, account): (&String, &mut Account)| {
            let found = held.binary_search_by(|it| it.name.cmp(name));
            (name.clone(), account.usage(found.map_or(0, |at| held[at].bytes), now))
        };
        (state.epoch, state.accounts.iter_mut().map(usage).collect())
    }

    /// Takes on the answer to the latest [`Self::usage`].
    pub(super) fn set_shares(&self, shares: &Shares) {
        let state = &mut *self.state.write();
        let mut has_changed = false;
        for (name, account) in &mut state.accounts {
            let before = account.store_limits();
            shares.get(name).into_iter().for_each(|&share| account.set_share(share));
            has_changed |= account.store_limits() != before;
        }
        if has_changed {
            self.enforce(state);
        }
        self.shares_changed.notify_waiters();
    }

    fn enforce(&self, state: &State) {
        let mut quotas = state.configured.clone();
        let mut reserves = BTreeMap::new();
        let standalone = state.standalone.iter().map(|(name, &limits)| (name, limits));
        let shared = state.accounts.iter().map(|(name, account)| (name, account.store_limits()));
        for (name, NamespaceLimits { quota_bytes, reserve_bytes }) in standalone.chain(shared) {
            if let Some(quota) = quota_bytes {
                let lowest = quotas.entry(name.clone()).or_insert(quota);
                *lowest = quota.min(*lowest);
            }
            reserves.extend(reserve_bytes.map(|reserve| (name.clone(), reserve)));
        }
        self.storage.with_store(|store| {
            store.set_quotas(&quotas);
            store.set_reserves(&reserves);
        });
        // A cache may be over a lowered quota, and the eviction runs in the background.
        let storage = self.storage.clone();
        tokio::spawn(async move { storage.clean_up().await });
    }
}
