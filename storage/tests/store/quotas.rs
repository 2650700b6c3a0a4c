//! Namespace quotas.

use super::*;
use std::collections::BTreeMap;

const OTHER: Namespace = Namespace { name: "other", kind: NamespaceKind::Cache };

impl Fixture {
    pub fn set_quotas(&mut self, quotas: &[(Namespace<'_>, u64)]) {
        let named = quotas.iter().map(|(namespace, bytes)| (namespace.name.into(), *bytes));
        self.store.set_quotas(&named.collect());
    }

    /// Of the current namespace, with no clean-up first.
    fn bytes(&self) -> u64 {
        let mut all = self.store.namespaces().into_iter();
        all.find(|info| info.name == self.namespace.name).map_or(0, |info| info.bytes)
    }

    /// A value that has been admitted in a call of its own.
    fn filled(&mut self, key: &str, len: u64) -> Value {
        let block = crate::reserved(self.guard().admit(key.as_bytes(), len).unwrap());
        Value { block, layout: Layout::default(), checksum: 0 }
    }
}

#[test]
fn a_cache_at_its_quota_takes_no_page_from_the_others() {
    let mut fixture = Fixture::new(6 * PAGE, 100);
    fixture.set_quotas(&[(CACHE, 4 * PAGE)]);
    fixture.namespace = OTHER;
    fixture.put("oldest", 2 * PAGE);
    fixture.namespace = CACHE;
    for window in 0..10 {
        let keys = [0, 1, 2, 3, 4].map(|at| [window, at]);
        let mut guard = fixture.guard();
        let admissions = keys.map(|key| guard.admit(&key, PAGE).unwrap());
        assert!(matches!(admissions[4], Admission::Decided(Status::Full)), "the window ends");
        for (key, block) in keys.iter().zip(admissions.into_iter().take(4).map(crate::reserved)) {
            let value = Value { block, layout: Layout::default(), checksum: 0 };
            assert_eq!(guard.commit(key, value, WriteOptions::default()), Ok(Status::Ok));
        }
    }
    fixture.namespace = OTHER;
    assert_eq!(fixture.keys(), ["oldest"]);
    let counters = fixture.store.stats().counters;
    assert_eq!((counters.evictions, counters.quota_evictions), (36, 36));
}

#[test]
fn puts_that_race_do_not_overshoot() {
    for (namespace, last) in [(CACHE, Status::Ok), (RETAINED, Status::Full)] {
        let mut fixture = Fixture::new(100 * PAGE, 100);
        fixture.namespace = namespace;
        fixture.set_quotas(&[(namespace, 2 * PAGE)]);
        let racing = ["a", "b", "c"].map(|key| (key, fixture.filled(key, PAGE)));
        let statuses = racing.map(|(key, value)| {
            fixture.guard().commit(key.as_bytes(), value, WriteOptions::default())
        });
        assert_eq!(statuses, [Status::Ok, Status::Ok, last].map(Ok));
        assert_eq!(fixture.bytes(), 2 * PAGE);
    }
}

#[test]
fn a_prepared_write_keeps_its_room_and_a_copy_needs_none() {
    let mut fixture = Fixture::new(100 * PAGE, 100);
    let options = WriteOptions::default();
    fixture.namespace = RETAINED;
    fixture.guard().create_namespace().unwrap();
    fixture.set_quotas(&[(RETAINED, 2 * PAGE)]);
    let value = fixture.filled("any", PAGE);
    let prepare = |fixture: &mut Fixture, key: &[u8], claim: Option<&QuotaClaim>| {
        fixture.guard().prepare(key, &value, options, claim, &mut 0).unwrap()
    };
    let [a, b, c] = [(); 3].map(|()| QuotaClaim::default());
    assert_eq!(prepare(&mut fixture, b"a", Some(&a)), Status::Ok);
    assert_eq!(prepare(&mut fixture, b"b", Some(&b)), Status::Ok);
    assert_eq!(prepare(&mut fixture, b"c", Some(&c)), Status::Full);
    fixture.guard().apply(b"a", value.clone(), options, 1, Some(&a));
    drop(b);
    assert_eq!(prepare(&mut fixture, b"c", Some(&c)), Status::Ok);
    assert_eq!(fixture.put("d", PAGE), Status::Full);
    assert_eq!(prepare(&mut fixture, b"copy", None), Status::Ok);
}

#[test]
fn a_lower_quota_trims_a_cache_in_bounded_calls() {
    let mut fixture = Fixture::new(1 << 30, 100_000);
    for key in 0..10_000 {
        fixture.put(&key.to_string(), PAGE);
    }
    fixture.get("5");
    fixture.guard().pin(b"7", ME, MINUTE);
    fixture.set_quotas(&[(CACHE, 3 * PAGE)]);
    assert_eq!(fixture.try_put("new", PAGE, None), Err(WouldBlock::Yield));
    assert!(fixture.bytes() > 7000 * PAGE);
    assert_eq!(fixture.used_bytes(), 3 * PAGE);
    assert_eq!(fixture.keys(), ["5", "7", "9999"]);

    fixture.set_quotas(&[(CACHE, 0)]);
    assert_eq!(fixture.used_bytes(), PAGE);
    fixture.now = fixture.now.after(MINUTE);
    assert_eq!(fixture.used_bytes(), 0);
    fixture.set_quotas(&[]);
    assert_eq!(fixture.put("new", PAGE), Status::Ok);
}

#[test]
fn values_that_have_expired_make_room_before_a_refusal() {
    let mut fixture = Fixture::new(1 << 30, 100_000);
    fixture.namespace = RETAINED;
    fixture.set_quotas(&[(RETAINED, 5000 * PAGE)]);
    for key in 0..5000 {
        fixture.try_put(&key.to_string(), PAGE, Some(MINUTE)).unwrap();
    }
    assert_eq!(fixture.put("all", 5000 * PAGE), Status::Full);
    fixture.now = fixture.now.after(MINUTE);
    assert_eq!(fixture.put("all", 5000 * PAGE), Status::Ok);
}

/// One namespace, as its quota's rules have it.
#[derive(Default)]
struct Model {
    quota: Option<u64>,
    /// Key, bytes and whether it is pinned.
    oldest_first: Vec<(String, u64, bool)>,
}

impl Model {
    fn bytes(&self) -> u64 {
        self.oldest_first.iter().map(|(_, bytes, _)| bytes).sum()
    }

    fn takes(&self, bytes: u64) -> bool {
        self.quota.is_none_or(|quota| bytes <= quota)
    }

    fn trim(&mut self, coming: u64) {
        while !self.takes(self.bytes() + coming)
            && let Some(at) = self.oldest_first.iter().position(|(_, _, pinned)| !pinned)
        {
            self.oldest_first.remove(at);
        }
    }

    fn put(&mut self, cached: bool, key: &str, at: Option<usize>, bytes: u64) -> Status {
        let growth = bytes.saturating_sub(at.map_or(0, |at| self.oldest_first[at].1));
        let pinned = self.oldest_first.iter().filter(|held| held.2).map(|held| held.1).sum();
        let staying = if cached { pinned } else { self.bytes() };
        match at {
            Some(at) if cached => {
                self.oldest_first[at..].rotate_left(1);
                return Status::Exists;
            }
            _ if growth > 0 && !self.takes(staying + growth) => return Status::Full,
            Some(at) => self.oldest_first[at].1 = bytes,
            None if !cached && !self.takes(256 * (self.oldest_first.len() as u64 + 1)) => {
                return Status::Full;
            }
            None => {
                if cached && bytes > 0 {
                    self.trim(bytes);
                }
                self.oldest_first.push((key.into(), bytes, false));
            }
        }
        Status::Ok
    }
}

#[test]
fn follows_a_plain_model_under_random_use_pins_quotas_and_clears() {
    let all = [CACHE, OTHER, RETAINED];
    let mut tight = 0;
    let mut evictions = 0;
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut fixture = Fixture::new(1000 * PAGE, 1000);
        let mut models = all.map(|_| Model { quota: Some(u64::MAX), ..Model::default() });
        fixture.set_quotas(&all.map(|namespace| (namespace, u64::MAX)));
        for _ in 0..1000 {
            let which = rng.usize(..all.len());
            let key = rng.u8(..12).to_string();
            fixture.namespace = all[which];
            let model = &mut models[which];
            let cached = all[which].kind == NamespaceKind::Cache;
            let at = model.oldest_first.iter().position(|held| held.0 == key);
            match (rng.u8(..40), at) {
                (0..20, _) => {
                    let sizes = [(0, 0), (1, 256), (PAGE, PAGE), (2 * PAGE + 1, 3 * PAGE)];
                    let (len, bytes) = rng.choice(sizes).unwrap();
                    assert_eq!(fixture.put(&key, len), model.put(cached, &key, at, bytes));
                }
                (20..26, Some(at)) => {
                    assert!(fixture.get(&key).is_some());
                    model.oldest_first[at..].rotate_left(1);
                }
                (26..34, Some(at)) => {
                    let pinned = &mut model.oldest_first[at].2;
                    let was_pinned = *pinned;
                    *pinned = match was_pinned {
                        false => fixture.guard().pin(key.as_bytes(), ME, MINUTE) == Status::Ok,
                        true => fixture.guard().unpin(key.as_bytes(), ME) != Status::Ok,
                    };
                    if cached && was_pinned {
                        model.trim(0);
                    }
                }
                (34..37, Some(at)) => {
                    fixture.guard().remove(key.as_bytes());
                    if model.oldest_first.remove(at).2 && cached {
                        model.trim(0);
                    }
                }
                (37, _) => {
                    fixture.guard().clear(rng.bool());
                    model.oldest_first.clear();
                }
                (38.., _) => {
                    model.quota = Some(rng.u64(..10 * PAGE));
                    if cached {
                        model.trim(0);
                    }
                    let quotas = all.iter().zip(&models);
                    let quotas =
                        quotas.filter_map(|(at, model)| Some((at.name.into(), model.quota?)));
                    fixture.store.set_quotas(&BTreeMap::from_iter(quotas));
                }
                _ => {}
            }
            let model = &models[which];
            let mut expected: Vec<_> =
                model.oldest_first.iter().map(|held| held.0.clone()).collect();
            expected.sort();
            assert_eq!((fixture.keys(), fixture.bytes()), (expected, model.bytes()), "seed {seed}");
            tight += u64::from(!model.takes(model.bytes() + PAGE));
            for info in fixture.store.namespaces() {
                let model = &models[all.iter().position(|at| at.name == info.name).unwrap()];
                let expected = (model.quota, model.oldest_first.len() as u64);
                assert_eq!((info.quota_bytes, info.objects), expected);
            }
        }
        evictions += fixture.store.stats().counters.quota_evictions;
    }
    assert!(tight > 1000 && evictions > 1000, "the quotas hardly mattered");
}
