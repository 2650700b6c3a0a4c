//! The node's allocator. It changes the whole process, so it has a test program with one test.

use std::time::{Duration, Instant};
use tensortier_platform::heap;

#[global_allocator]
static ALLOCATOR: heap::Allocator = heap::Allocator;

const MIB: usize = 1 << 20;

/// A number from `/proc/self/status`.
fn status(label: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(label)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

fn resident_bytes() -> usize {
    status("RssAnon:") << 10
}

/// Makes about 128 MiB of small blocks on a thread that then ends.
fn small_blocks() -> Vec<Vec<u8>> {
    std::thread::spawn(|| vec![vec![1; 250]; MIB / 2]).join().unwrap()
}

#[test]
fn blocks_survive_the_switch_and_free_memory_is_reused_and_returned() {
    let mut older = vec![7_u8; 100];
    let also_older = vec![8_u8; 100];
    let huge_pages = status("THP_enabled:");
    heap::configure_for_node().unwrap();
    heap::finish_start();

    // The block moves from malloc to mimalloc, and then there and back again.
    for len in [1000, 5000, 2 * MIB, 8 * MIB, 50] {
        older.resize(len, 7);
        older.shrink_to_fit();
        assert!(older.iter().all(|&byte| byte == 7));
    }
    drop(also_older);
    assert_eq!(status("THP_enabled:"), huge_pages, "the arena needs huge pages");

    let empty = resident_bytes();
    for _ in 0..4 {
        let _blocks = small_blocks();
        let grown = resident_bytes() - empty;
        assert!((100 * MIB..200 * MIB).contains(&grown), "the heap grew by {grown} bytes");
    }
    let deadline = Instant::now() + Duration::from_secs(60);
    while resident_bytes() > empty + 16 * MIB {
        assert!(Instant::now() < deadline, "{} bytes stay resident", resident_bytes() - empty);
        std::thread::sleep(Duration::from_millis(200));
    }
}
