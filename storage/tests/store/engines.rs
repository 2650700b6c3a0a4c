//! Stores under the traffic of inference engines: a match, gets of what it has found, and puts of the
//! rest.

use super::workloads::Request;
use super::*;
use tensortier_common::limits::MAX_REQUEST_KEYS;

pub type Key = [u8; 8];

pub fn keys_of(numbers: impl IntoIterator<Item = u64>) -> Vec<Key> {
    numbers.into_iter().map(u64::to_le_bytes).collect()
}

pub fn slices(keys: &[Key]) -> Vec<&[u8]> {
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
