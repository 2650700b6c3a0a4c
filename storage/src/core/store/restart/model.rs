//! Kills a store after every single word that it writes to its table, and has another adopt what is left.

use super::Inheritance;
use crate::core::restart::{NoteKind, Topic};
use crate::core::{Admission, Namespace, Run, Store, Value};
use crate::tiers::dram::FakeDram;
use crate::time::Timestamp;
use std::collections::BTreeMap;
use std::time::Duration;
use tensortier_common::wire::{Extent, WriteOptions};
use tensortier_common::{Layout, NamespaceKind};
use tensortier_platform::pages::{Block, BlockMut, Pool, footprint};
use tensortier_platform::{CELL_BYTES, checksum};

const CAPACITY: usize = 256 << 10;
const NAMESPACES: [Namespace<'_>; 2] = [
    Namespace { name: "cache", kind: NamespaceKind::Cache },
    Namespace { name: "retained", kind: NamespaceKind::Retained },
];
const NOW: Timestamp = Timestamp::EPOCH;

/// A value's checksum, version and expiry.
type Description = (u32, u64, Option<u64>);

/// All that a client could learn of a store: the values by namespace and key, and the notes.
#[derive(Debug, PartialEq, Eq, Default)]
struct Contents {
    values: BTreeMap<(String, Vec<u8>), Description>,
    notes: Vec<(u128, Vec<u8>)>,
}

fn contents(store: &Store) -> Contents {
    let current = store.index.iter().filter(|(_, it)| store.namespaces.is_current(it.generation));
    let values = current.map(|(id, entry)| {
        assert_eq!(checksum::of(entry.block.as_ref().unwrap().spans()), entry.checksum, "torn");
        let version = if store.is_cache_entry(id) { 0 } else { store.index.version(id) };
        let name = (store.namespaces.name(entry.generation).into(), entry.key().into());
        (name, (entry.checksum, version, entry.expiry.stored()))
    });
    Contents { values: values.collect(), notes: store.notes(NoteKind::LocalWrites) }
}

struct Process {
    store: Store,
    dram: FakeDram,
    /// The table as it was before the stores that have not been replayed.
    table: Vec<u8>,
    held: Vec<Block>,
}

impl Process {
    fn start(arena: &[u8], table: &[u8], capacity: usize, held: &[Extent]) -> Self {
        let dram = FakeDram::with_bytes(arena, table);
        let (arena, left) = dram.open(capacity);
        assert!(!left.found.is_damaged, "a kill looks like damage");
        let mut store = Store::new(Pool::on_arena(arena), 40);
        let adopted = store.adopt_dram(Inheritance { held: held.into(), ..left }, NOW).unwrap();
        store.take_commands(drop);
        store.check();
        let held = adopted.held.into_values().flatten().collect();
        Self { store, dram, table: table.into(), held }
    }

    fn arena(&self) -> Vec<u8> {
        let [arena, _] = self.dram.bytes();
        arena
    }

    /// Shows `visit` the table after each store since the last replay.
    fn replay(&mut self, mut visit: impl FnMut(&[u8])) {
        let stores =
            std::mem::take(&mut *self.store.recorder.as_ref().unwrap().table.stores.lock());
        for (cell, word, value) in stores {
            let at = cell as usize * CELL_BYTES + word * 8;
            self.table.resize(self.table.len().max(at + 8), 0);
            self.table[at..at + 8].copy_from_slice(&value.to_le_bytes());
            visit(&self.table);
        }
    }

    /// Ends a store call, and checks that a kill at any point leaves all of it or none.
    fn end_call(&mut self, before: &Contents) -> Contents {
        self.store.take_commands(drop);
        self.store.check();
        let after = contents(&self.store);
        let arena = self.arena();
        let mut is_committed = false;
        self.replay(|table| {
            let next = Self::start(&arena, table, CAPACITY, &[]);
            let found = contents(&next.store);
            assert!(found == after || (found == *before && !is_committed), "{found:?}");
            is_committed = found == after && after != *before;
            let sizes = next.store.index.iter().map(|(id, _)| footprint(next.store.size(id)));
            assert_eq!(next.store.dram.pool.used_bytes(), sizes.sum::<u64>(), "space has leaked");
        });
        assert!(is_committed || after == *before, "the call has not been committed");
        after
    }

    /// Admits and fills some values in one call, and commits them in another, with other changes.
    fn work(&mut self, rng: &mut fastrand::Rng, mut end_call: impl FnMut(&mut Self)) {
        let namespace = NAMESPACES[rng.usize(..2)];
        let key = |rng: &mut fastrand::Rng| vec![rng.u8(..12); [1, 40, 300][rng.usize(..3)]];
        let most = if namespace.kind == NamespaceKind::Cache { 60_000 } else { 5000 };
        let mut admitted = Vec::<(_, BlockMut)>::new();
        let mut guard = self.store.guard(namespace, NOW).unwrap();
        for _ in 0..rng.usize(..4) {
            let key = key(rng);
            let len = [0, rng.u64(..4096), rng.u64(..most), rng.u64(..most)][rng.usize(..4)];
            if let Ok(Admission::Reserved(block)) = guard.admit(&key, len) {
                admitted.push((key, block));
            }
        }
        end_call(self);
        let mut guard = self.store.guard(namespace, NOW).unwrap();
        for (key, mut block) in admitted {
            let bytes: Vec<_> = (0..block.size()).map(|_| rng.u8(..)).collect();
            let mut rest = &bytes[..];
            for mut span in block.spans_mut() {
                span.with_buffer(|to| to.put_slice(rest.split_off(..to.remaining()).unwrap()));
            }
            let checksum = checksum::of([&bytes[..]]);
            let value = Value { block: block.freeze(), layout: Layout::default(), checksum };
            let ttl = rng.bool().then(|| Duration::from_secs(rng.u64(1..100)));
            let _ = guard.commit(&key, value, WriteOptions { ttl, ..WriteOptions::default() });
        }
        match rng.u8(..20) {
            0 => guard.clear(rng.bool()),
            1..10 => drop(guard.remove(&key(rng))),
            _ => {}
        }
        let note = vec![rng.u8(..); rng.usize(..200)];
        guard.set_note(Topic(NoteKind::LocalWrites, rng.u128(..2)), || note);
        end_call(self);
    }
}

fn first_process() -> Process {
    Process::start(&[], &[], CAPACITY, &[])
}

#[test]
fn a_kill_at_any_step_leaves_all_of_a_store_call_or_none() {
    for seed in 0..2 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut process = first_process();
        let mut state = Contents::default();
        for round in 0..70 {
            process.work(&mut rng, |process| state = process.end_call(&state));
            if round % 10 == 9 {
                // A start may be killed too.
                process = Process::start(&process.arena(), &process.table, CAPACITY, &[]);
                assert_eq!(process.end_call(&state), state);
            }
        }
        assert!(process.store.dram.pool.used_bytes() > 0);
    }
}

#[test]
fn a_kill_in_the_middle_of_a_call_is_undone_for_good() {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut process = first_process();
    for _ in 0..200 {
        let mut images = Vec::new();
        process.work(&mut rng, |process| {
            process.store.take_commands(drop);
            images.clear();
            process.replay(|table| images.push(table.to_vec()));
        });
        // The next transaction has the number of the one that was cut short, and must not commit that.
        process =
            Process::start(&process.arena(), &images[rng.usize(..images.len())], CAPACITY, &[]);
        let state = contents(&process.store);
        process.replay(|_| {});
        let next = Process::start(&process.arena(), &process.table, CAPACITY, &[]);
        assert_eq!(contents(&next.store), state);
    }
}

#[test]
fn a_smaller_capacity_keeps_retained_values_and_held_pages_wherever_it_is_killed() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut process = first_process();
        for _ in 0..60 {
            process.work(&mut rng, |process| process.store.take_commands(drop));
        }
        process.replay(|_| {});
        let before = contents(&process.store);
        let blocks = process.store.index.iter().filter_map(|(_, entry)| entry.block.as_ref());
        let held: Vec<_> = blocks
            .filter(|it| it.size() < 9000)
            .step_by(5)
            .flat_map(Block::extents)
            .copied()
            .collect();
        let arena_before = process.arena();

        let mut smaller = Process::start(&process.arena(), &process.table, CAPACITY / 2, &held);
        let after = contents(&smaller.store);
        let mut retained = before.values.iter().filter(|((name, _), _)| name == "retained");
        assert!(retained.all(|(name, value)| after.values.get(name) == Some(value)));
        assert!(after.values.iter().all(|(name, value)| before.values[name] == *value));
        let arena_after = smaller.arena();
        for &Extent { offset, len } in &held {
            let range = offset as usize..(offset + len) as usize;
            assert!(arena_after[range.clone()] == arena_before[range], "a held page has changed");
            let is_kept = |it: &Block| it.extents().iter().any(|it| it.offset == offset);
            assert!(offset >= CAPACITY as u64 / 2 || smaller.held.iter().any(is_kept));
        }

        // The bytes are copied after the first commit, which only drops values.
        let committed = |table: &[u8]| table[16..24].to_vec();
        let first = committed(&process.table);
        smaller.replay(|table| {
            let arena = if committed(table) == first { &arena_before } else { &arena_after };
            let next = Process::start(arena, table, CAPACITY, &[]);
            let found = contents(&next.store).values;
            assert!(found == before.values || found == after.values);
        });
    }
}

#[test]
fn the_next_process_recalls_what_has_been_evicted() {
    let mut process = first_process();
    let keys: Vec<_> = (0..100).map(|number| [number]).collect();
    for (second, key) in (0..).zip(&keys) {
        let now = NOW.after(Duration::from_secs(second));
        let mut guard = process.store.guard(NAMESPACES[0], now).unwrap();
        guard.use_prefix_in(&mut Run::default(), &[key], &[]);
        let Ok(Admission::Reserved(block)) = guard.admit(key, 0) else { panic!("no room") };
        let value = Value { block: block.freeze(), layout: Layout::default(), checksum: 0 };
        guard.commit(key, value, WriteOptions::default()).unwrap();
        process.store.take_commands(drop);
    }
    process.replay(|_| {});
    let next = Process::start(&process.arena(), &process.table, CAPACITY, &[]);
    let generation = process.store.namespaces.current().next().unwrap();
    let hash = process.store.history_hash(generation, &keys[0]);
    assert_eq!(next.store.recall(hash).unwrap(), process.store.recall(hash).unwrap());
}
