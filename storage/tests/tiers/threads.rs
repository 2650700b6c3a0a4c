//! Gets that take no lock on the store, beside calls that hold it.

use crate::{CACHE, RETAINED, get, put, remove, storage};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use tensortier_common::wire::GetItem;
use tensortier_common::{Status, Tier};
use tensortier_platform::checksum;
use tensortier_storage::{Lookup, OpenGate, PAGE_BYTES};

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

#[test]
fn gets_and_existence_checks_go_on_while_the_store_is_locked_and_count_afterwards() {
    let storage = storage(2);
    let page = [7; PAGE_BYTES as usize];
    for key in [b"a", b"b"] {
        block_on(put(&storage, CACHE, key, &page, false));
    }
    // The lock is not reentrant, so a get that took it would hang.
    storage.with_store(|_| {
        assert_eq!(block_on(get(&storage, CACHE, b"a")).unwrap(), page);
        assert_eq!(block_on(get(&storage, CACHE, b"absent")), Err(Status::NotFound));
        let found = block_on(storage.exists(CACHE, &[b"b", b"absent"], &OpenGate, false));
        assert_eq!(found.unwrap(), [Status::Ok, Status::NotFound]);
    });
    block_on(put(&storage, CACHE, b"c", &page, false));
    let found = block_on(storage.exists(CACHE, &[b"a", b"b"], &OpenGate, false));
    assert_eq!(
        found.unwrap(),
        [Status::Ok, Status::NotFound],
        "the get of a has made b the oldest"
    );
    let dram = &block_on(storage.stats()).tiers[&Tier::Dram];
    assert_eq!((dram.hits, dram.misses), (1, 1));
}

#[test]
fn readers_see_whole_values_and_never_an_older_one_while_a_writer_changes_the_index() {
    const KEYS: u8 = 50;
    let storage = storage(1000);
    // In each round, every key is overwritten with bytes whose value and length say the round.
    let bytes_of_round = |round: u8| vec![round; 1 + usize::from(round)];
    let finished_round = AtomicU8::new(0);
    let is_done = AtomicBool::new(false);
    let keys: Vec<_> = (0..KEYS).map(|key| [key]).collect();
    let items: Vec<_> = keys.iter().map(|key| GetItem::any(key)).collect();
    let write_round = async |round: u8| {
        for key in &keys {
            assert_eq!(
                put(&storage, RETAINED, key, &bytes_of_round(round), false).await,
                Status::Ok
            );
            // Other keys come and go, so that ids are reused, tables grow and segments are added.
            put(&storage, RETAINED, &[key[0], round], b"other", false).await;
            remove(&storage, RETAINED, &[key[0], round / 2]).await;
        }
        finished_round.store(round, Ordering::SeqCst);
    };
    block_on(write_round(0));
    let read = || {
        let mut gets = 0;
        while !is_done.load(Ordering::SeqCst) {
            let at_least = finished_round.load(Ordering::SeqCst);
            for lookup in storage
                .get(
                    (RETAINED, Default::default()),
                    &items,
                    &OpenGate,
                    |_| true,
                    None,
                    &mut Default::default(),
                )
                .unwrap()
                .lookups
            {
                let Lookup::Ready(Ok(value)) = lookup else { panic!("{lookup:?}") };
                let bytes = crate::faults::bytes_of(&value.block);
                assert!(bytes[0] >= at_least && bytes == bytes_of_round(bytes[0]));
                assert_eq!(value.checksum, checksum::of([&bytes[..]]));
                gets += 1;
            }
        }
        gets
    };
    let gets: u64 = std::thread::scope(|scope| {
        let readers = [(); 3].map(|()| scope.spawn(read));
        let writer =
            scope.spawn(|| (1..=200).for_each(|round| block_on(write_round(round)))).join();
        is_done.store(true, Ordering::SeqCst);
        writer.unwrap();
        readers.into_iter().map(|reader| reader.join().unwrap()).sum()
    });
    assert_eq!(block_on(storage.stats()).counters.hits, gets, "every get is counted once");
    storage.with_store(|store| store.check());
}
