//! Damaged files, and disks that are full or gone.

use crate::file_tier::{OK, tiered};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use tensortier_client::*;
use tensortier_integration_tests::*;

fn data_file(node: &Node) -> File {
    File::options().write(true).open(node.path("a/tensortier.data")).unwrap()
}

#[tokio::test]
async fn a_flipped_bit_is_a_miss_or_corrupt() {
    // The scrub is off, since it would find the damage too, and count it.
    let mut node = Node::start(&(tiered("4M", "8M") + "scrub_rate = 0")).await;
    for len in [100, MIB] {
        let cache = node.cache(Transport::Shm).await;
        let retained = node.retained(Transport::Shm).await;
        let [cached, kept] = ["cached", "kept"].map(|kind| keys(&format!("{kind} {len} "), 2));
        store_durably(&cache, &cached, 1, len).await;
        store_durably(&retained, &kept, 1, len).await;
        node.kill();
        assert!([&cached[0], &kept[0]].iter().all(|key| node.flip_bit_in(key, len)));
        node.restart().await;

        let cache = node.cache(Transport::Shm).await;
        let retained = node.retained(Transport::Shm).await;
        assert_eq!(fetch(&cache, &cached).await, [None, Some(1)]);
        assert!(matches!(
            retained.get(&kept[0]).await,
            Err(Error::Failed { status: Status::Corrupt, .. })
        ));
        assert_holds(&retained, &kept[1..], 1).await;
        // The client asks twice for a damaged value. The retained one fails both times, but the
        // cache entry is dropped after the first.
        assert_eq!(node.stats().counters.checksum_failures, 3);
        node.until_logged("checksum").await;
        assert_eq!(store(&cache, &cached[..1], 2, len).await, [OK]);
    }
}

#[tokio::test]
async fn the_scrub_repairs_a_file_from_dram_and_reports_what_it_cannot() {
    let mut node = Node::start(&tiered("4M", "8M")).await;
    store_durably(&node.retained(Transport::Shm).await, &["lost", "kept"], 1, 1000).await;
    node.restart().await;
    assert_holds(&node.retained(Transport::Shm).await, &["kept"], 1).await;
    assert!(["lost", "kept"].iter().all(|key| node.flip_bit_in(key, 1000)));
    node.until_logged("no good copy of them").await;
    assert!(node.log().contains("count=1") && node.stats().counters.mended_values == 1);
    assert!(node.stats().warnings[0].contains("1 retained values are damaged"));
    node.until_written().await;
    node.restart().await;
    assert_holds(&node.retained(Transport::Shm).await, &["kept"], 1).await;
}

#[tokio::test]
async fn damage_to_one_copy_of_the_metadata_loses_nothing() {
    let mut node = Node::start(&tiered("1M", "1M")).await;
    store_durably(&node.retained(Transport::Shm).await, &["k"], 1, 100).await;
    for superblock in [1, 2, 0] {
        node.kill();
        data_file(&node).write_all_at(&[0x81], superblock * 4096 + 9).unwrap();
        fs::write(node.path("a/tensortier.namespaces"), "").unwrap();
        node.restart().await;
        let client = node.retained(Transport::Shm).await;
        assert_holds(&client, &["k"], 1).await;
        store_durably(&client, &["probe"], 1, 10).await;
    }
}

#[tokio::test]
async fn what_is_listed_is_readable_after_a_clear_and_after_the_file_is_lost() {
    let mut node = Node::start(&tiered("2M", "16M")).await;
    let keys = keys("k", 40);
    let faults: [fn(&Node); 3] = [
        |_| {},
        |node| data_file(node).set_len(3 * MIB as u64).unwrap(),
        |node| fs::remove_file(node.path("a/tensortier.data")).unwrap(),
    ];
    for (fault, survivors) in faults.into_iter().zip([40..=40, 0..=39, 0..=0]) {
        let client = node.cache(Transport::Shm).await;
        for version in [1, 2] {
            client.clear().await.unwrap();
            assert_eq!(store_durably(&client, &keys, version, 200 * KIB).await, [OK; 40]);
            assert_holds(&client, &keys, version).await;
        }
        node.kill();
        fault(&node);
        node.restart().await;
        let client = node.cache(Transport::Shm).await;
        let listed = client
            .list_keys("")
            .await
            .unwrap()
            .into_iter()
            .map(|info| String::from_utf8(info.key).unwrap());
        let listed: Vec<_> = listed.collect();
        assert!(survivors.contains(&listed.len()));
        assert_holds(&client, &listed, 2).await;
        assert_eq!(
            (node.stats().counters.file_errors > 0, node.log().contains("lost")),
            (listed.len() < 40, listed.len() < 40)
        );
    }
}

#[tokio::test]
async fn a_file_that_is_cut_short_under_the_node_gives_misses_and_statuses() {
    let node = Node::start(&tiered("2M", "16M")).await;
    let cache = node.cache(Transport::Shm).await;
    let retained = node.retained(Transport::Shm).await;
    store_durably(&retained, &["k"], 1, 200 * KIB).await;
    store_durably(&cache, &keys("k", 20), 1, 200 * KIB).await;
    data_file(&node).set_len(0).unwrap();
    assert!(retained.get("k").await.unwrap_err().to_string().contains("UNAVAILABLE"));
    assert_eq!(fetch(&cache, &["k15"]).await, [None], "the batch's tail is only on file");
    assert!(node.stats().counters.file_errors == 2 && node.log().contains("cut short"));
    assert_eq!(retained.remove("k").await.unwrap(), OK);
}

#[tokio::test]
async fn one_failed_path_leaves_the_others_serving() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("file"), "").unwrap();
    let config = "dram.capacity = '2M'\nfile = { paths = ['file/below', 'a', 'b'], capacity = '48M', put_wait = 60 }";
    let node = Node::start_in(dir, config).await;
    assert!(node.stats().counters.file_errors == 1 && node.log().contains("file/below"));
    let client = node.retained(Transport::Shm).await;
    let before = keys("old", 10);
    let after = keys("new", 40);
    store_durably(&client, &before, 1, 200 * KIB).await;

    fs::remove_dir_all(node.path("a")).unwrap();
    assert_eq!(store(&client, &after, 1, 200 * KIB).await, [OK; 40]);
    assert!(node.stats().counters.file_errors > 1 && node.log().contains("cannot write"));
    assert_eq!(store_durably(&client, &keys("durable", 10), 1, 100).await, [OK; 10]);
    assert_holds(&client, &[before.clone(), after].concat(), 1).await;
    // A record that cannot be deleted on its disk must not be reported as removed.
    let removed = client.batch_remove(&before).await.unwrap().into_results();
    assert!(
        removed.contains(&Ok(OK)) && removed.contains(&Err(Status::Unavailable)),
        "{removed:?}"
    );
}

/// Starts a node with its own file system on the path `a`.
fn serve_on(file_system: &str, capacity: &str, dir: &std::path::Path) -> (Process, String) {
    fs::create_dir_all(dir.join("a")).unwrap();
    fs::write(dir.join("node.toml"), tiered("2M", capacity)).unwrap();
    let address = free_address();
    let node = serve(dir, address, free_address());
    let mut unshare = Command::new("unshare");
    let script = format!("mount -t {file_system} none a && exec \"$@\"");
    unshare.args(["--mount", "--map-root-user", "sh", "-c", &script, "sh"]).current_dir(dir);
    unshare.arg(node.get_program()).args(node.get_args()).env("TENSORTIER_NODE_SOCKET_DIR", dir);
    (Process::spawn(&mut unshare), address.to_string())
}

#[tokio::test]
async fn a_small_disk_is_named_and_one_without_direct_io_works() {
    let dir = tempfile::tempdir().unwrap();
    let (mut process, _) = serve_on("tmpfs -o size=4M", "16M", dir.path());
    assert_eq!(process.exit().await.code(), Some(1));
    assert!(process.log().contains("No space left") && process.log().lines().count() == 1);

    // The second file system has room for the data, and for little else.
    for (file_system, expected_log) in
        [("ramfs", "buffered"), ("tmpfs -o size=16400K", "No space left")]
    {
        let (mut process, address) = serve_on(file_system, "16M", dir.path());
        process.until_logged("ready").await;
        let client = Client::connect(&[address], options(Transport::Tcp, NamespaceKind::Cache))
            .await
            .unwrap();
        assert_eq!(store(&client, &keys("k", 3000), 1, 4000).await, [OK; 3000]);
        assert_holds(&client, &["k2999"], 1).await;
        assert!(fetch(&client, &["k0"]).await == [Some(1)] || file_system != "ramfs");
        process.until_logged(expected_log).await;
    }
}

#[tokio::test]
async fn where_io_uring_is_blocked_auto_falls_back_and_asking_for_it_fails() {
    let dir = tempfile::tempdir().unwrap();
    let address = free_address();
    fs::write(dir.path().join("node.toml"), tiered("1M", "8M")).unwrap();
    let mut blocked = serve(dir.path(), address, free_address());
    let process = Process::ready(blocked.env("BLOCK_IO_URING", "1")).await;
    assert!(process.log().contains("threads"));
    let client =
        Client::connect(&[address.to_string()], options(Transport::Shm, NamespaceKind::Cache))
            .await
            .unwrap();
    store(&client, &keys("k", 20), 1, 200 * KIB).await;
    assert_holds(&client, &keys("k", 20), 1).await;
    drop(process);
    Process::spawn(blocked.env("TENSORTIER_FILE_BACKEND", "io_uring"))
        .until_logged("io_uring is not available")
        .await;
}
