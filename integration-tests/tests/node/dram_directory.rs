//! The directories that a node refuses as its `dram.path`, and those that it finds damaged.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use tensortier_client::*;
use tensortier_integration_tests::*;

const KEYS: [&str; 3] = ["first key", "second key", "third key"];

/// A node that has been killed with the [`KEYS`] as retained values.
async fn killed_node(dram: &DramDir) -> Node {
    let mut node = Node::start(&dram.settings("4M")).await;
    store(&node.retained(Transport::Tcp).await, &KEYS, 1, 64 * KIB).await;
    node.kill();
    node
}

async fn restart_and_fetch(node: &mut Node) -> Vec<Option<u32>> {
    node.restart().await;
    fetch(&node.retained(Transport::Tcp).await, &KEYS).await
}

#[tokio::test]
async fn format_1_opens_whole() {
    let dram = DramDir::default();
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", "-xzf"]).arg(fixtures::path("dram-1.tar.gz"));
    stdout_of(tar.current_dir(dram.path()).output().unwrap()).unwrap();
    let node = Node::start(&dram.settings("1M")).await;
    fixtures::assert_retained_is_whole(&node.retained(Transport::Shm).await).await;
    fixtures::assert_cache_is_whole(&node.cache(Transport::Shm).await).await;
    assert_eq!(node.stats().warnings, [""; 0]);
}

#[tokio::test]
async fn a_directory_is_private_and_belongs_to_one_node() {
    let dram = DramDir::default();
    fs::set_permissions(dram.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let node = Node::start(&dram.settings("4M")).await;
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(dram.path()), 0o700);
    assert!(fs::read_dir(dram.path()).unwrap().all(|file| mode(&file.unwrap().path()) == 0o600));
    assert!(node.refusal().await.contains("in use by another node"));
}

#[tokio::test]
async fn a_foreign_or_newer_directory_is_refused_and_left_as_it_is() {
    let dram = DramDir::default();
    let mut node = killed_node(&dram).await;
    for file in ["records", "holds"] {
        for (at, message) in [(0, "is not a file of tensortier"), (8, "it has format 3")] {
            dram.edit(file, |bytes| bytes[at] ^= 2);
            let before = fs::read(dram.file(file)).unwrap();
            assert!(node.refusal().await.contains(message));
            assert!(fs::read(dram.file(file)).unwrap() == before);
            dram.edit(file, |bytes| bytes[at] ^= 2);
        }
    }
    fs::rename(dram.file("holds"), dram.file("elsewhere")).unwrap();
    symlink(dram.file("elsewhere"), dram.file("holds")).unwrap();
    assert!(node.refusal().await.contains("is not a file of tensortier"));
    fs::rename(dram.file("elsewhere"), dram.file("holds")).unwrap();
    if can_change_user() {
        std::os::unix::fs::chown(dram.file("arena"), Some(OTHER_UID), None).unwrap();
        assert!(node.refusal().await.contains("belongs to another user"));
        std::os::unix::fs::chown(dram.file("arena"), Some(0), None).unwrap();
    }
    assert_eq!(restart_and_fetch(&mut node).await, [Some(1); 3]);

    node.configure("dram.path = '/proc/tensortier'");
    assert!(node.refusal().await.contains("on neither tmpfs nor hugetlbfs"));
}

#[tokio::test]
async fn damage_costs_only_the_values_that_it_has_hit_and_is_reported() {
    let cut_arena = |dram: &DramDir| {
        let arena = fs::File::options().write(true).open(dram.file("arena")).unwrap();
        arena.set_len(130 * KIB as u64).unwrap();
    };
    let zero_record = |dram: &DramDir| {
        dram.edit("records", |bytes| {
            let cell = memchr::memmem::find(bytes, KEYS[0].as_bytes()).unwrap() / 128 * 128;
            bytes[cell..cell + 128].fill(0);
        })
    };
    type Damage<'a> = &'a dyn Fn(&DramDir);
    let cases: [(Damage<'_>, _); 5] = [
        (&|dram| dram.flip_bit_at("records", KEYS[1].as_bytes()), [Some(1), None, Some(1)]),
        (&zero_record, [None, Some(1), Some(1)]),
        (&cut_arena, [Some(1), Some(1), None]),
        (&|dram| fs::remove_file(dram.file("arena")).unwrap(), [None; 3]),
        (&|dram| fs::write(dram.file("records"), "").unwrap(), [None; 3]),
    ];
    for (damage, expected) in cases {
        let dram = DramDir::default();
        let mut node = killed_node(&dram).await;
        damage(&dram);
        assert_eq!(restart_and_fetch(&mut node).await, expected);
        assert!(node.log().contains("dram.path is damaged"));
        assert_eq!(node.stats().counters.lossy_restarts, 1);
        assert_eq!(restart_and_fetch(&mut node).await, expected);
        assert_eq!(node.stats().counters.lossy_restarts, 0);
    }
}

#[tokio::test]
async fn random_damage_to_the_records_never_gives_a_wrong_value() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..25 {
        let dram = DramDir::default();
        let mut node = killed_node(&dram).await;
        // The first 16 bytes name the format, and the records take the next few cells.
        dram.edit("records", |bytes| {
            (0..3).for_each(|_| bytes[rng.usize(16..1280)] ^= rng.u8(1..))
        });
        let is_whole = restart_and_fetch(&mut node).await == [Some(1); 3];
        assert!(is_whole || node.stats().counters.lossy_restarts == 1, "{}", node.log());
    }
}

#[tokio::test]
async fn a_half_written_directory_is_replaced_under_the_views_of_the_old_one() {
    let dram = DramDir::default();
    let mut node = killed_node(&dram).await;
    node.restart().await;
    let client = node.retained(Transport::Shm).await;
    let view = client.batch_view(&KEYS[..1]).await.unwrap().check().unwrap().remove(0).unwrap();
    node.kill();
    fs::remove_file(dram.file("holds")).unwrap();
    for _ in 0..2 {
        assert!(node.refusal().await.contains("no longer says which pages"));
    }
    dram.edit("records", |bytes| bytes[..8].fill(0));
    assert_eq!(restart_and_fetch(&mut node).await, [None; 3]);
    assert_eq!(node.stats().counters.lossy_restarts, 1);
    store(&client, &KEYS, 2, MIB).await;
    assert_eq!(version_in(KEYS[0], &view), 1);
}

#[tokio::test]
async fn after_a_panic_the_bytes_of_every_value_are_checked() {
    let dram = DramDir::default();
    let mut node = killed_node(&dram).await;
    let trigger = node.path("trigger");
    node.respawn_with(|command| _ = command.env("PANIC_AT", &trigger));
    node.until_logged("ready").await;
    dram.flip_bit_at("arena", &content(KEYS[2], 1, 32));
    fs::write(trigger, "").unwrap();
    assert!(!node.exit().await.success());
    assert_eq!(restart_and_fetch(&mut node).await, [Some(1), Some(1), None]);
    assert!(node.log().contains("damaged=1 verified=true"));
    node.restart().await;
    assert!(node.log().contains("verified=false"));
}

/// Runs a shell script in which `a` is a file system of its own, and `"$@"` starts a node on that.
fn serve_on(
    file_system: &str,
    script: &str,
    capacity: &str,
) -> (Process, String, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("a")).unwrap();
    let settings = format!("dram.path = 'a'\ndram.capacity = '{capacity}'");
    fs::write(dir.path().join("node.toml"), settings).unwrap();
    let address = free_address();
    let node = serve(dir.path(), address, free_address());
    let mut unshare = Command::new("unshare");
    let script = format!("mount -t {file_system} none a && {script}");
    unshare.args(["--mount", "--map-root-user", "sh", "-c", &script, "sh"]).current_dir(&dir);
    unshare.arg(node.get_program()).args(node.get_args());
    unshare.env("TENSORTIER_NODE_SOCKET_DIR", dir.path());
    (Process::spawn(&mut unshare), address.to_string(), dir)
}

#[tokio::test]
async fn a_small_tmpfs_is_refused_and_a_full_one_only_holds_fewer_values() {
    let (mut node, _, _dir) = serve_on("tmpfs -o size=19M", r#"{ "$@"; du -sk a; }"#, "16M");
    node.exit().await;
    let log = node.log();
    assert!(log.contains("needs 20 MiB more of its file system, which has 19 MiB"), "{log}");
    assert!(log.ends_with("0\ta\n"), "{log}");

    let (mut node, address, _dir) = serve_on("tmpfs -o size=20M", r#"exec "$@""#, "16M");
    node.until_logged("ready").await;
    let connect = async |kind| Client::connect(&[&address], options(Transport::Shm, kind)).await;
    let cache = connect(NamespaceKind::Cache).await.unwrap();
    let retained = connect(NamespaceKind::Retained).await.unwrap();
    let many = keys("key", 20_000);
    assert_eq!(store(&cache, &many, 1, 100).await, [Status::Ok; 20_000]);
    let statuses = store(&retained, &many, 1, 100).await;
    let stored = statuses.iter().take_while(|&&status| status == Status::Ok).count();
    assert!(stored > 10_000 && statuses[stored..].iter().all(|&status| status == Status::Full));
    assert_holds(&retained, &many[..stored], 1).await;
    assert!(stored < 20_000 && node.log().contains("the file system of dram.path is full"));
}

guest_tests!(hugetlbfs_keeps_values_and_views);
/// It runs in the guest because it changes the kernel's pool of huge pages.
async fn hugetlbfs_keeps_values_and_views() {
    let dram = DramDir::default();
    let run = |command: &mut Command| stdout_of(command.output().unwrap()).unwrap();
    fs::write("/proc/sys/vm/nr_hugepages", "16").unwrap();
    run(Command::new("mount").args(["-t", "hugetlbfs", "none"]).arg(dram.path()));
    let mut node = Node::start(&dram.settings("13M")).await;
    assert!(node.log().contains("huge_pages=true"));
    let client = node.retained(Transport::Shm).await;
    // These need more records than the table has at first.
    let many = keys("key", 17_000);
    assert_eq!(store(&client, &many, 1, 100).await, [Status::Ok; 17_000]);
    store(&client, &KEYS, 1, MIB).await;
    let view = client.batch_view(&KEYS[..1]).await.unwrap().check().unwrap().remove(0).unwrap();

    node.kill();
    node.configure(&dram.settings("64M"));
    assert!(
        node.refusal().await.contains("needs 50 MiB more of its file system, which has 12 MiB")
    );
    node.configure(&dram.settings("10M"));
    node.restart().await;
    store(&client, &KEYS[..1], 2, MIB).await;
    assert_eq!(fetch(&client, &KEYS).await, [Some(2), Some(1), Some(1)]);
    assert_holds(&client, &many, 1).await;
    assert_eq!((version_in(KEYS[0], &view), dram.bytes_of("arena")), (1, 10 * MIB));
    node.kill();
    run(Command::new("umount").arg("--lazy").arg(dram.path()));
    fs::write("/proc/sys/vm/nr_hugepages", "0").unwrap();
}

#[test]
fn doctor_checks_the_path_and_changes_nothing() {
    let dram = DramDir::default();
    let path = dram.path().join("new");
    let check = |path: &str, size| {
        let output = command().args(["doctor", "--dram-path", path, "--dram", size]).output();
        let report = stdout_of(output.unwrap()).unwrap();
        report.lines().find(|line| line.starts_with("dram.path")).unwrap().to_owned()
    };
    assert!(check(path.to_str().unwrap(), "4M").contains(" ok "));
    assert!(check(path.to_str().unwrap(), "15TiB").contains("the node needs 15"));
    assert!(check("/proc/tensortier", "4M").contains("on neither tmpfs nor hugetlbfs"));
    assert!(!path.exists());
    symlink("nowhere", &path).unwrap();
    assert!(check(path.to_str().unwrap(), "4M").contains("is not a directory"));
}

#[tokio::test]
async fn a_node_whose_files_are_deleted_warns_and_still_keeps_others_out() {
    let dram = DramDir::default();
    let mut node = Node::start(&dram.settings("4M")).await;
    store(&node.retained(Transport::Tcp).await, &KEYS, 1, 100).await;
    fs::read_dir(dram.path()).unwrap().for_each(|it| fs::remove_file(it.unwrap().path()).unwrap());
    assert!(node.stats().warnings[0].contains("have been deleted"));
    assert!(node.refusal().await.contains("in use by another node"));
    node.terminate().await;
    assert!(node.log().contains("3 retained values are lost"));
}
