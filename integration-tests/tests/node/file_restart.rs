//! What a node holds when it starts again.

use crate::file_tier::{OK, tiered};
use std::fs;
use std::time::Duration;
use tensortier_client::NamespaceKind::Retained;
use tensortier_client::*;
use tensortier_integration_tests::*;

#[tokio::test]
async fn a_kill_keeps_what_was_on_file_and_revives_nothing_whatever_became_of_the_catalog() {
    let mut node = Node::start(&tiered("4M", "64M")).await;
    let catalog = node.path("a/tensortier.index");
    let old_catalog = node.path("old");
    let mut other = options(Transport::Shm, Retained);
    other.namespace = "cleared".into();
    let cache = node.cache(Transport::Shm).await;
    let retained = node.retained(Transport::Shm).await;
    let cleared = node.connect(other.clone()).await;
    let cached = keys("cached", 500);
    let names = ["kept", "removed", "overwritten"];
    let [small, large] = ["small", "large"].map(|size| names.map(|name| format!("{size} {name}")));
    for client in [&retained, &cleared] {
        store_durably(client, &small, 1, 100).await;
        store_durably(client, &large, 1, MIB).await;
    }
    store(&cache, &cached, 1, 10 * KIB).await;
    node.until_written().await;
    copy_dir(&catalog, &old_catalog);
    for keys in [&small, &large] {
        assert_eq!(retained.remove(&keys[1]).await.unwrap(), OK);
        assert_eq!(store(&retained, &keys[2..], 2, 200 * KIB).await, [OK]);
    }
    cleared.clear().await.unwrap();
    let brief = PutOptions::default().durable().ttl(Duration::from_millis(1));
    store_with(&retained, &["expired"], 1, 100, brief).await;

    let mangle = |change: fn(&mut Vec<u8>)| {
        for file in fs::read_dir(&catalog).unwrap().flatten().filter(|file| file.path().is_file()) {
            let mut bytes = fs::read(file.path()).unwrap();
            change(&mut bytes);
            fs::write(file.path(), bytes).unwrap();
        }
    };
    // Each change to the catalog comes with whether the next start has to scan.
    let changes: [(bool, &dyn Fn()); 6] = [
        (false, &|| {}),
        (true, &|| copy_dir(&old_catalog, &catalog)),
        (true, &|| fs::remove_dir_all(&catalog).unwrap()),
        (true, &|| mangle(|bytes| bytes.truncate(bytes.len() / 100))),
        (true, &|| {
            mangle(|bytes| bytes.iter_mut().skip(500).step_by(999).for_each(|byte| *byte ^= 4))
        }),
        (false, &|| {}),
    ];
    for (scans, change_catalog) in changes {
        node.kill();
        change_catalog();
        node.restart().await;
        assert_eq!(node.log().contains("scanning"), scans);
        assert_holds(&node.cache(Transport::Shm).await, &cached, 1).await;
        let retained = node.retained(Transport::Shm).await;
        for keys in [&small, &large] {
            assert_eq!(fetch(&retained, keys).await, [Some(1), None, Some(2)]);
        }
        assert_eq!(fetch(&retained, &["expired"]).await, [None]);
        other.kind = None;
        let cleared = node.connect(other.clone()).await;
        assert_eq!((cleared.kind(), cleared.list_keys("").await.unwrap()), (Retained, vec![]));
        // The flush of this put also saves the rebuilt catalog.
        store_durably(&retained, &["probe"], 1, 10).await;
    }
}

#[tokio::test]
async fn sigterm_flushes_retained_values_first_and_says_what_it_could_not() {
    let mut node = Node::start(&tiered("32M", "8M")).await;
    let kept = keys("k", 30);
    let cached = keys("c", 100);
    store(&node.retained(Transport::Shm).await, &kept, 1, 200 * KIB).await;
    store(&node.cache(Transport::Shm).await, &cached, 1, 1000).await;
    assert!(node.terminate().await.success());
    node.restart().await;
    let retained = node.retained(Transport::Shm).await;
    assert_holds(&retained, &kept, 1).await;
    assert_holds(&node.cache(Transport::Shm).await, &cached, 1).await;

    assert_eq!(store(&retained, &["too much"], 1, 4 * MIB).await, [OK]);
    assert_eq!(node.terminate().await.code(), Some(1));
    assert!(node.log().contains("1 retained values did not reach the file tier"));
    node.restart().await;
    assert!(
        node.stats().counters.lost_values == 1
            && node.log().contains("1 retained values were lost")
    );
}

#[tokio::test]
async fn a_changed_capacity_or_list_of_paths_loses_nothing_that_fits() {
    let config = |paths, capacity| {
        format!("dram.capacity = '4M'\nfile = {{ paths = {paths}, capacity = '{capacity}M' }}")
    };
    let mut node = Node::start(&config("['a', 'b']", 64)).await;
    let fillers = keys("filler", 40);
    let small = keys("small", 2000);
    let large = keys("large", 8);
    let cache = node.cache(Transport::Shm).await;
    let retained = node.retained(Transport::Shm).await;
    store_durably(&retained, &fillers, 1, MIB).await;
    store_durably(&cache, &small, 1, 2000).await;
    store_durably(&retained, &large, 1, MIB).await;
    retained.batch_remove(&fillers).await.unwrap().check().unwrap();
    for (paths, capacity, share) in
        [("['b', 'a']", 24, 12), ("['c', 'a', 'b']", 18, 6), ("['a', 'b', 'c']", 90, 30)]
    {
        node.configure(&config(paths, capacity));
        node.restart().await;
        let size = |path| fs::metadata(node.path(path).join("tensortier.data")).unwrap().len();
        eventually("the files have their size", async || ["a", "b"].map(size) == [share << 20; 2])
            .await;
        assert_holds(&node.cache(Transport::Shm).await, &small, 1).await;
        assert_holds(&node.retained(Transport::Shm).await, &large, 1).await;
    }
    // Retained values stay even where they do not fit.
    node.configure(&config("['a', 'b', 'c']", 3));
    node.restart().await;
    assert_holds(&node.retained(Transport::Shm).await, &large, 1).await;
}

#[tokio::test]
async fn a_missing_disk_is_never_taken_for_an_empty_one() {
    for (paths, missing) in [("['a', 'b']", "b"), ("['a']", "a")] {
        let config = format!("dram.capacity = '1M'\nfile = {{ paths = {paths}, capacity = '4M' }}");
        let mut node = Node::start(&config).await;
        let keys = keys("k", 20);
        store_durably(&node.retained(Transport::Shm).await, &keys, 1, 100).await;
        let mounted = node.path(missing);
        let unmounted = node.path("unmounted");
        node.kill();
        fs::rename(&mounted, &unmounted).unwrap();
        assert!(node.refusal().await.contains("lack a disk") && !mounted.exists());
        fs::create_dir(&mounted).unwrap();
        let refusal = node.refusal().await;
        // This fails unless the refused start has left the mount point empty.
        fs::rename(&unmounted, &mounted).unwrap();
        node.restart().await;
        assert_holds(&node.retained(Transport::Shm).await, &keys, 1).await;

        node.kill();
        fs::rename(&mounted, &unmounted).unwrap();
        node.restart_without_disks(&refusal).await;
        assert!(
            node.stats().counters.lossy_restarts == 1
                && node.log().contains("going on without disk")
        );
        let client = node.retained(Transport::Shm).await;
        assert!(fetch(&client, &keys).await.contains(&None));
        assert_eq!(store_durably(&client, &keys, 2, 100).await, [OK; 20]);
        node.restart().await;
        assert_holds(&node.retained(Transport::Shm).await, &keys, 2).await;
    }
}

#[tokio::test]
async fn a_disk_that_was_given_up_revives_nothing_when_it_returns() {
    let config =
        |paths| format!("dram.capacity = '1M'\nfile = {{ paths = {paths}, capacity = '4M' }}");
    let mut node = Node::start(&config("['a', 'b']")).await;
    let keys = keys("k", 20);
    store_durably(&node.retained(Transport::Shm).await, &keys, 1, 100).await;
    node.kill();
    node.configure(&config("['a']"));
    let refusal = node.refusal().await;
    node.restart_without_disks(&refusal).await;
    node.retained(Transport::Shm).await.batch_remove(&keys).await.unwrap().check().unwrap();
    node.configure(&config("['a', 'b']"));
    for _ in 0..2 {
        node.restart().await;
        assert_eq!(fetch(&node.retained(Transport::Shm).await, &keys).await, [None; 20]);
    }
}

#[tokio::test]
async fn retained_values_reach_an_idle_disk_and_any_loss_is_reported() {
    let mut node = Node::start(&tiered("4M", "16M")).await;
    let keys = keys("k", 100);
    let flags =
        |node: &Node| fs::read(node.path("a/tensortier.data")).unwrap()[4096..8192].to_vec();
    store(&node.retained(Transport::Shm).await, &keys, 1, 3000).await;
    node.until_written().await;
    let unwritten = flags(&node);
    eventually("it has noted that all is written", async || flags(&node) != unwritten).await;
    node.restart().await;
    let client = node.retained(Transport::Shm).await;
    assert_holds(&client, &keys, 1).await;
    assert!(node.stats().warnings.is_empty() && !node.log().contains("lost"));

    // The next value does not fit the file, so it is still unwritten whenever the crash comes.
    node.configure(&tiered("4M", "1M"));
    node.restart().await;
    assert_eq!(store(&node.retained(Transport::Shm).await, &["large"], 1, 2 * MIB).await, [OK]);
    node.restart().await;
    assert!(
        node.log().contains("crashed with retained values")
            && node.stats().counters.lossy_restarts == 1
    );
    let status =
        command().args(["status", "--address", &node.address.to_string()]).output().unwrap();
    assert!(String::from_utf8(status.stdout).unwrap().contains("warning: this node crashed"));

    let mut node = Node::with_dram(MIB).await;
    store(&node.retained(Transport::Shm).await, &keys, 1, 3000).await;
    assert!(
        node.terminate().await.success() && node.log().contains("100 retained values are lost")
    );
}

#[tokio::test]
async fn the_paths_and_the_objects_of_a_format_1_node_open_whole() {
    let fixture = fixtures::path("format-1-standalone");
    let dir = tempfile::tempdir().unwrap();
    ["a", "b"].iter().for_each(|path| copy_dir(&fixture.join(path), &dir.path().join(path)));
    let node = Node::start_in(
        dir,
        "dram.capacity = '4M'\nfile = { paths = ['a', 'b'], capacity = '512K' }",
    )
    .await;
    fixtures::assert_retained_is_whole(&node.retained(Transport::Shm).await).await;
    fixtures::assert_cache_is_whole(&node.cache(Transport::Shm).await).await;
    assert!(node.stats().warnings.is_empty());

    let s3 = S3::start().await;
    let mut folders = vec![fixture.join("bucket")];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.strip_prefix(fixture.join("bucket")).unwrap().to_str().unwrap();
            match fs::read(&path) {
                Ok(bytes) => s3.write(name, &bytes),
                Err(_) => folders.push(path),
            }
        }
    }
    let bucket = format!(
        "object = {{ endpoints = 'http://{}', bucket = 'test', timeout = 60 }}",
        s3.address
    );
    let node = Node::start(&format!("dram.capacity = '4M'\n{bucket}")).await;
    fixtures::assert_cache_is_whole(&node.cache(Transport::Shm).await).await;
}

#[tokio::test]
async fn paths_that_are_not_this_nodes_to_use_are_refused_and_left_untouched() {
    let mut node = Node::start(&tiered("1M", "1M")).await;
    let mut other_node = Node::start(&tiered("1M", "1M")).await;
    store_durably(&node.retained(Transport::Shm).await, &["k"], 1, 100).await;
    assert!(node.refusal().await.contains("in use by another node"));
    node.kill();
    other_node.kill();
    node.configure(&tiered("1M", "1M").replace("'a'", "['a', 'b']"));
    for (source, cause) in
        [(other_node.path("a"), "another node's data"), (node.path("a"), "is a copy of")]
    {
        copy_dir(&source, &node.path("b"));
        assert!(node.refusal().await.contains(cause));
    }

    node.configure(&tiered("1M", "2M"));
    let data = node.path("a/tensortier.data");
    let mut bytes = fs::read(&data).unwrap();
    [8, 4096 + 8, 8192 + 8].into_iter().for_each(|format| bytes[format] = 2);
    fs::write(&data, &bytes).unwrap();
    assert!(node.refusal().await.contains("has format 2"));
    assert!(fs::read(&data).unwrap() == bytes);
}

/// `fixtures/format-1` holds what this returns, written by the first release. It never changes.
fn fixture_values() -> [(&'static str, NamespaceKind, usize, Layout); 3] {
    let tensor = Layout::tensor(Framework::Torch, "bfloat16", &[2, 25]).unwrap();
    [
        ("small", Retained, 100, tensor),
        ("large", Retained, 130 * KIB, Layout::default()),
        ("cached", NamespaceKind::Cache, 5000, Layout::default()),
    ]
}

#[tokio::test]
async fn the_directory_of_format_1_opens_whole() {
    for with_catalog in [true, false] {
        let dir = tempfile::tempdir().unwrap();
        copy_dir(&fixtures::path("format-1"), &dir.path().join("a"));
        if !with_catalog {
            fs::remove_dir_all(dir.path().join("a/tensortier.index")).unwrap();
        }
        let node = Node::start_in(dir, &tiered("1M", "192K")).await;
        for (key, kind, len, layout) in fixture_values() {
            let fetched =
                node.connect(options(Transport::Shm, kind)).await.get(key).await.unwrap().unwrap();
            assert!((fetched.bytes, fetched.layout) == (noise(key, 1, len), layout));
        }
        assert_eq!(
            fetch(&node.retained(Transport::Shm).await, &["removed", "cleared"]).await,
            [None; 2]
        );
    }
}

#[tokio::test]
async fn values_written_while_paths_were_apart_are_not_confused() {
    let config =
        |paths| format!("dram.capacity = '4M'\nfile = {{ paths = {paths}, capacity = '4M' }}");
    let mut node = Node::start(&config("['a', 'b']")).await;
    for (prefix, next) in [("old", "['b']"), ("new", "['a', 'b']")] {
        store_durably(&node.cache(Transport::Shm).await, &keys(prefix, 20), 1, 100).await;
        node.configure(&config(next));
        node.restart().await;
    }
    assert_holds(
        &node.cache(Transport::Shm).await,
        &[keys("old", 20), keys("new", 20)].concat(),
        1,
    )
    .await;
}

#[tokio::test]
async fn a_flush_writes_all_that_once_had_no_room_whatever_is_pinned() {
    let mut node = Node::start(&tiered("16M", "8M")).await;
    let cache = node.cache(Transport::Shm).await;
    let pinned = keys("pinned", 60);
    let kept = keys("k", 40_000);
    assert_eq!(store_durably(&cache, &pinned, 1, 128 * KIB).await, [OK; 60]);
    // This is about as much as one client may pin, and leaves too little for the retained values.
    cache.batch_pin(&pinned[..28], MINUTE).await.unwrap().check().unwrap();
    assert!(store(&node.retained(Transport::Shm).await, &kept, 1, 100).await == vec![OK; 40_000]);
    assert!(node.terminate().await.success());
    node.restart().await;
    assert_holds(&node.retained(Transport::Shm).await, &kept, 1).await;
}
