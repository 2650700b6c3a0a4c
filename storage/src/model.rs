//! A cache without values, threads or a network, which gives the hits of a trace at any capacity.
//!
//! It runs real stores. Several of them pool their memory as a cluster's nodes do, but their directory
//! is never late and they lose no message. The same requests always get the same hits.

use crate::core::{
    Admission, ClusterNamespaces, Namespace, Policy, Run, Store, StoreGuard, Value, Victim,
};
use crate::time::Timestamp;
use foldhash::HashMap;
use tensortier_common::cache::{HitEstimate, KeyId, Room, Usage};
use tensortier_common::limits::MAX_REQUEST_KEYS;
use tensortier_common::wire::{GetItem, WriteOptions};
use tensortier_common::{Layout, NamespaceKind};
use tensortier_platform::pages::Pool;

const CACHE: Namespace = Namespace { name: "model", kind: NamespaceKind::Cache };
const FITS_ONE_CALL: &str = "one store call has the steps for a request's keys";
/// A full node compares its coldest entries with those of so many others.
const PEERS: usize = 3;
/// It does so for at most this share of its capacity at a time.
const HAND_OVER_SHARE: usize = 16;

#[derive(Debug)]
pub struct CacheModel {
    nodes: Vec<Store>,
    /// The node that last got each key, by the key's hash. A lone node needs none.
    directory: HashMap<u64, usize>,
    generation: u64,
    /// How many keys are put at a time.
    window: usize,
    /// Picks the peers of the next hand-over.
    hand_overs: usize,
}

fn guard(store: &mut Store) -> StoreGuard<'_> {
    store.guard(CACHE, Timestamp::EPOCH).expect("it is open and has no other namespace")
}

/// Puts an empty value. One with a `usage` comes from another node.
fn put(guard: &mut StoreGuard<'_>, key: &[u8], usage: Option<Usage>) {
    let options = WriteOptions::default();
    let value = match guard.admit(key, 0).expect(FITS_ONE_CALL) {
        Admission::Reserved(block) => {
            Value { block: block.freeze(), layout: Layout::default(), checksum: 0 }
        }
        Admission::Decided(status) => {
            guard.finish_without_payload(key, status, options);
            return;
        }
    };
    match usage {
        Some(usage) => guard.commit_with_usage(key, value, options, usage),
        None => guard.commit(key, value, options),
    }
    .expect(FITS_ONE_CALL);
}

impl CacheModel {
    /// A cache of `capacity` blocks in all, which must be at least one for each of its `nodes`.
    pub fn new(policy: Policy, capacity: u32, nodes: u32) -> Self {
        let start = |node| {
            let mut store =
                Store::new(Pool::new(0), capacity / nodes + u32::from(node < capacity % nodes));
            store.set_policy(policy);
            // The namespace would otherwise get a random uid, and its keys random hashes.
            store.follow(&ClusterNamespaces::new(), 0);
            guard(&mut store).create_namespace().expect("it is the first");
            if nodes > 1 {
                store.share_history();
            }
            store
        };
        let mut stores: Vec<_> = (0..nodes).map(start).collect();
        Self {
            generation: guard(&mut stores[0]).generation().expect("it has been created"),
            nodes: stores,
            directory: HashMap::default(),
            window: ((capacity / nodes) as usize / HAND_OVER_SHARE).clamp(1, MAX_REQUEST_KEYS),
            hand_overs: 0,
        }
    }

    /// Does what an engine at the node `home` does: it matches the keys, gets the leading ones that
    /// are stored, and puts the rest. Returns how many it has got.
    pub fn serve(&mut self, keys: &[&[u8]], home: usize) -> usize {
        let home = home % self.nodes.len();
        let holders: Vec<_> = keys.iter().map(|key| self.holder(key)).collect();
        let hits = holders.iter().take_while(|holder| holder.is_some()).count();
        self.match_prefix(keys, &holders, home);
        for (key, &holder) in keys.iter().zip(holders[..hits].iter().flatten()) {
            guard(&mut self.nodes[holder]).get(&GetItem::any(key), |_| true).expect(FITS_ONE_CALL);
        }
        let mut run = Run::default();
        for window in keys[hits..].chunks(self.window) {
            self.put_window(window, home, &mut run);
        }
        self.send_uses(home);
        self.share_ranks();
        hits
    }

    /// The sum of the nodes' live estimates.
    pub fn hit_estimate(&self) -> HitEstimate {
        let mut sum = HitEstimate::default();
        for part in self.nodes.iter().filter_map(|node| node.hit_estimate(CACHE.name)) {
            sum += &part;
        }
        sum
    }

    fn is_cluster(&self) -> bool {
        self.nodes.len() > 1
    }

    fn hash(&self, key: &[u8]) -> u64 {
        KeyId::new(self.generation, key).short()
    }

    fn owner(&mut self, hash: u64) -> &mut Store {
        let count = self.nodes.len() as u64;
        &mut self.nodes[(hash % count) as usize]
    }

    fn holder(&mut self, key: &[u8]) -> Option<usize> {
        let node = if self.is_cluster() { *self.directory.get(&self.hash(key))? } else { 0 };
        guard(&mut self.nodes[node]).contains(key).then_some(node)
    }

    fn match_prefix(&mut self, keys: &[&[u8]], holders: &[Option<usize>], home: usize) {
        let mut run = Run::default();
        for (keys, holders) in keys.chunks(MAX_REQUEST_KEYS).zip(holders.chunks(MAX_REQUEST_KEYS)) {
            let asked = if self.is_cluster() { keys } else { &[] };
            let recall = |key: &&[u8]| {
                let hash = self.hash(key);
                self.owner(hash).recall(hash).map(|(usage, _)| usage)
            };
            let elsewhere: Vec<_> = asked.iter().map(recall).collect();
            let usages = guard(&mut self.nodes[home]).use_prefix_in(&mut run, keys, &elsewhere);
            for ((key, holder), usage) in keys.iter().zip(holders).zip(usages) {
                if let Some(node) = holder.filter(|&node| node != home) {
                    guard(&mut self.nodes[node]).use_as(key, usage);
                }
            }
            self.send_uses(home);
        }
    }

    fn send_uses(&mut self, home: usize) {
        let clock = self.nodes[home].clock();
        self.nodes.iter_mut().for_each(|node| node.advance_clock(clock));
        for used in self.nodes[home].take_uses() {
            self.owner(used.hash).learn(&[used]);
        }
    }

    fn share_ranks(&mut self) {
        let count = self.nodes.len();
        for node in (0..count).filter(|_| count > 1) {
            if self.nodes[node].needs_ranks(count) {
                let own = self.nodes[node].reuse_counts();
                let average = self.nodes[0].merge_ranks(&own);
                self.nodes[node].adopt_ranks(&average);
            }
        }
    }

    fn put_window(&mut self, window: &[&[u8]], home: usize, run: &mut Run) {
        let mut keys = window.to_vec();
        if self.is_cluster() {
            keys.retain(|key| self.holder(key).is_none());
            self.hand_over(home, keys.len() as u64);
            for key in &keys {
                let hash = self.hash(key);
                self.directory.insert(hash, home);
                self.owner(hash).note_stored(hash);
            }
        }
        let mut guard = guard(&mut self.nodes[home]);
        guard.continue_run(run.clone());
        keys.iter().for_each(|key| put(&mut guard, key, None));
        *run = guard.run();
    }

    /// Moves the entries that `home` would evict for so many new ones to nodes with room, or else to
    /// nodes with entries that are worth less.
    fn hand_over(&mut self, home: usize, objects: u64) {
        let objects = objects.saturating_sub(self.nodes[home].room().objects);
        let mut victims = self.nodes[home].coldest(Room { bytes: 0, objects });
        let count = self.nodes.len();
        self.hand_overs += PEERS;
        let first = self.hand_overs;
        let others = (0..count - 1).map(|step| (home + 1 + (first + step) % (count - 1)) % count);
        for node in others.clone() {
            let kept = victims.len().saturating_sub(self.nodes[node].room().objects as usize);
            victims.drain(kept..).for_each(|victim| self.transfer(&victim, home, node));
        }
        let wanted = Room { bytes: 0, objects: victims.len() as u64 };
        let mut rivals = Vec::new();
        for node in others.take(PEERS) {
            rivals.extend(self.nodes[node].coldest(wanted).iter().map(|rival| (rival.usage, node)));
        }
        rivals.sort_by_key(|&(usage, _)| self.nodes[home].worth(usage));
        for (victim, (rival, node)) in victims.iter().rev().zip(rivals) {
            if self.nodes[home].is_clearly_worth_more(victim.usage, rival) {
                self.transfer(victim, home, node);
            }
        }
    }

    fn transfer(&mut self, victim: &Victim, from: usize, to: usize) {
        guard(&mut self.nodes[from]).remove(&victim.key);
        put(&mut guard(&mut self.nodes[to]), &victim.key, Some(victim.usage));
        self.directory.insert(self.hash(&victim.key), to);
    }
}
