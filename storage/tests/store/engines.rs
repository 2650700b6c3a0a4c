//! Stores under the traffic of inference engines: a match, gets of what it has found, and puts of the
//! rest.

use super::workloads::Request;
use super::*;
use tensortier_common::cache::{KeyId, MissCause, Usage};
use tensortier_common::limits::MAX_REQUEST_KEYS;

pub type Key = [u8; 8];

pub fn keys_of(numbers: impl IntoIterator<Item = u64>) -> Vec<Key> {
    numbers.into_iter().map(u64::to_le_bytes).collect()
}

fn slices(keys: &[Key]) -> Vec<&[u8]> {
    keys.iter().map(|key| &key[..]).collect()
}

fn value(block: BlockMut) -> Value {
    Value { block: block.freeze(), layout: Layout::default(), checksum: 0 }
}

impl Fixture {
    /// A cache of so many entries, whose history hashes its keys alike in every run.
    pub fn with_policy(policy: Policy, capacity: u64, max_objects: u32) -> Self {
        let mut fixture = Self::new(capacity, max_objects);
        fixture.store.set_policy(policy);
        fixture.store.follow(&ClusterNamespaces::new(), 1);
        fixture.guard().create_namespace().unwrap();
        fixture
    }

    /// How many leading keys are stored. It is no use of them.
    pub fn leading(&mut self, keys: &[Key]) -> usize {
        let mut guard = self.guard();
        keys.iter().take_while(|key| guard.contains(&key[..])).count()
    }

    pub fn match_prefix(&mut self, keys: &[Key]) -> usize {
        let mut run = Run::default();
        for request in keys.chunks(MAX_REQUEST_KEYS) {
            let mut guard = self.guard();
            guard.continue_run(run);
            guard.use_prefix(&slices(request), &[]);
            run = guard.run();
        }
        self.leading(keys)
    }

    pub fn get_batch(&mut self, keys: &[Key]) {
        let mut guard = self.guard();
        for key in keys {
            let item = GetItem::any(key);
            assert!(matches!(guard.get(&item, |_| true), Ok(Some(Lookup::Ready(Ok(_))))));
        }
    }

    /// As a node does: the keys of a window are admitted in one call, and committed in the next.
    pub fn put_batch(&mut self, keys: &[Key], len: impl Fn(&Key) -> u64) {
        let options = WriteOptions::default();
        let mut run = Run::default();
        for window in keys.chunks(64) {
            let mut guard = self.guard();
            guard.continue_run(run);
            let admissions = Vec::from_iter(window.iter().map(|key| guard.admit(key, len(key))));
            run = guard.run();
            let mut guard = self.guard();
            guard.continue_run(run);
            for (key, admission) in window.iter().zip(admissions) {
                let status = match admission.unwrap() {
                    Admission::Decided(status) => {
                        guard.finish_without_payload(key, status, options)
                    }
                    Admission::Reserved(block) => guard.commit(key, value(block), options).unwrap(),
                };
                assert!(!status.is_failure());
            }
            run = guard.run();
        }
    }

    /// Returns the hits. Without `matches`, the engine finds its prefix by checks of existence.
    pub fn serve(&mut self, requests: &[Request], matches: bool, len: fn(&Key) -> u64) -> usize {
        let serve = |request: &Request| {
            let keys = keys_of(request.iter().copied());
            let found = if matches { self.match_prefix(&keys) } else { self.leading(&keys) };
            self.get_batch(&keys[..found]);
            self.put_batch(&keys[found..], len);
            found
        };
        requests.iter().map(serve).sum()
    }
}

/// Stores that pool their memory, with a directory that is never late.
pub struct Cluster {
    pub nodes: Vec<Fixture>,
    generation: u64,
}

impl Cluster {
    pub fn new(policy: Policy, nodes: u32, entries: u32) -> Self {
        let mut nodes =
            Vec::from_iter((0..nodes).map(|_| Fixture::with_policy(policy, 0, entries / nodes)));
        nodes.iter_mut().for_each(|node| node.store.share_history());
        Self { generation: nodes[0].guard().generation().unwrap(), nodes }
    }

    fn owner(&mut self, key: &[u8]) -> (&mut Store, u64) {
        let hash = KeyId::new(self.generation, key).short();
        let count = self.nodes.len();
        (&mut self.nodes[hash as usize % count].store, hash)
    }

    fn holder(&mut self, key: &[u8]) -> Option<usize> {
        self.nodes.iter_mut().position(|node| node.guard().contains(key))
    }

    /// Returns the hits. Engines at the first `homes` nodes take turns.
    pub fn serve(&mut self, requests: &[Request], homes: usize) -> usize {
        let mut hits = 0;
        for (number, request) in requests.iter().enumerate() {
            let home = number % homes;
            let keys = keys_of(request.iter().copied());
            let holders = Vec::from_iter(keys.iter().map(|key| self.holder(key)));
            hits += holders.iter().take_while(|holder| holder.is_some()).count();
            let recall = |key: &Key| {
                let (owner, hash) = self.owner(key);
                owner.recall(hash).map(|(usage, _)| usage)
            };
            let elsewhere = Vec::from_iter(keys.iter().map(recall));
            let usages = self.nodes[home].guard().use_prefix(&slices(&keys), &elsewhere);
            let mut missing = Vec::new();
            for ((key, holder), usage) in keys.iter().zip(holders).zip(usages) {
                match holder {
                    Some(holder) => assert!(self.nodes[holder].guard().use_as(key, usage)),
                    None => missing.push(*key),
                }
            }
            self.send_uses(home);
            for window in missing.chunks(16) {
                self.make_room(home, window.len() as u64);
                self.nodes[home].put_batch(window, |_| 0);
                for key in window {
                    let (owner, hash) = self.owner(key);
                    owner.note_stored(hash);
                }
            }
        }
        hits
    }

    fn send_uses(&mut self, home: usize) {
        let clock = self.nodes[home].store.clock();
        self.nodes.iter_mut().for_each(|node| node.store.advance_clock(clock));
        for used in self.nodes[home].store.take_uses() {
            let owner = used.hash as usize % self.nodes.len();
            self.nodes[owner].store.learn(&[used]);
        }
    }

    /// Hands the coldest entries to a node with room, or else to the one with the coldest entry.
    fn make_room(&mut self, home: usize, objects: u64) {
        let objects = objects.saturating_sub(self.nodes[home].store.room().objects);
        for Victim { key, usage, .. } in self.nodes[home].store.coldest(Room { bytes: 0, objects })
        {
            assert_eq!(self.nodes[home].guard().remove(&key), Status::Ok);
            let mut lost = Some(key.clone());
            if let Some((target, replaced)) = self.target_for(usage, home) {
                let mut guard = self.nodes[target].guard();
                let Ok(Admission::Reserved(block)) = guard.admit(&key, 0) else { panic!() };
                let status = guard.commit_with_usage(&key, value(block), Default::default(), usage);
                assert_eq!((status, guard.usage(&key)), (Ok(Status::Ok), Some(usage)));
                lost = replaced;
            }
            if let Some(key) = lost {
                let (owner, hash) = self.owner(&key);
                owner.note_loss(hash, MissCause::Evicted);
            }
        }
    }

    /// The node, and the key that it will evict.
    fn target_for(&mut self, usage: Usage, home: usize) -> Option<(usize, Option<Vec<u8>>)> {
        let others = Vec::from_iter((0..self.nodes.len()).filter(|&node| node != home));
        if let Some(&node) = others.iter().find(|&&it| self.nodes[it].store.room().objects > 0) {
            return Some((node, None));
        }
        let one = Room { bytes: 0, objects: 1 };
        let coldest = others.iter().map(|&it| (it, self.nodes[it].store.coldest(one).remove(0)));
        let coldest = Vec::from_iter(coldest);
        let store = &self.nodes[home].store;
        let (node, victim) = coldest.into_iter().min_by_key(|(_, it)| store.worth(it.usage))?;
        store.is_clearly_worth_more(usage, victim.usage).then_some((node, Some(victim.key)))
    }
}
