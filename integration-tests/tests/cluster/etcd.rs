//! An etcd that is slow, loses members, is rolled back or is lost, and how much traffic the nodes
//! send it.

use tensortier_client::*;
use tensortier_integration_tests::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_etcd_is_rolled_back_or_lost_the_nodes_wait_for_cluster_recover() {
    let mut cluster = Cluster::start(3, FILES).await;
    assert!(
        cluster
            .run(&["cluster", "recover"])
            .await
            .unwrap_err()
            .output()
            .contains("no node is waiting")
    );
    let old = keys("old", 200);
    let new = keys("new", 1000);
    store_durably(&cluster.retained().await, &old, 1, 3000).await;
    cluster.etcd.back_up().await;
    // The backup still has the namespace's generation from before this clear.
    cluster.retained().await.clear().await.unwrap();
    store_durably(&cluster.retained().await, &new, 1, 3000).await;

    for problem in ["has gone back", "has no cluster"] {
        cluster.etcd.restore().await;
        for node in &mut cluster.nodes {
            assert_eq!(node.exit().await.code(), Some(1));
        }
        for node in &mut cluster.nodes[..2] {
            node.respawn();
            node.until_logged(problem).await;
            assert_eq!(node.http_get("/readyz", "").0, 503);
        }
        assert!(
            cluster
                .run(&["status"])
                .await
                .unwrap_err()
                .output()
                .contains("tensortier cluster recover")
        );
        let error = cluster.run(&["cluster", "recover", "--timeout", "5"]).await.unwrap_err();
        let refusal = error.output();
        assert!(refusal.contains("not running: n2;"), "{refusal}");
        cluster.nodes[2].respawn();
        cluster.run(&["cluster", "recover"]).await.unwrap();
        cluster.nodes[0].until_logged("cluster recover has rebuilt the map").await;
        cluster.until_settled(3).await;
        let client = cluster.retained().await;
        assert_holds(&client, &new, 1).await;
        assert_eq!(fetch(&client, &old).await, [None; 200]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn nodes_without_files_keep_their_values_through_the_loss_of_etcd() {
    let mut cluster = Cluster::start(3, "").await;
    let client = cluster.retained().await;
    let keys = keys("k", 300);
    store(&client, &keys, 1, 100).await;
    cluster.nodes[2].kill();
    cluster.until_settled(2).await;
    cluster.etcd.restore().await;
    cluster.nodes[0].until_logged("cluster recover").await;
    assert_eq!(cluster.nodes[0].rest("POST /v1/cluster/recover?force=true", "").0, 200);
    cluster.until_settled(2).await;
    assert_holds(&client, &keys, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_clear_whose_write_to_etcd_lands_late_deletes_nothing() {
    let cluster = Cluster::start(3, FILES).await;
    let client = cluster.retained().await;
    let link = &cluster.etcd_links[0];
    // A clear takes two writes, and either may be the late one.
    for (version, passing) in [(1, 0), (2, 1)] {
        link.allow_etcd_writes(passing);
        assert!(client.with_deadline(2 * SHORT).clear().await.is_err());
        let keys = keys("k", 100);
        assert_eq!(store_durably(&client, &keys, version, 3000).await, [Status::Ok; 100]);
        let before = client.cluster().await.unwrap().epoch;
        link.allow_etcd_writes(usize::MAX);
        if passing == 0 {
            cluster
                .until(1, "its ticket has come and gone", |report| report.epoch >= before + 2)
                .await;
        }
        // This waits for the node's earlier changes.
        client.undrain("n0").await.unwrap();
        assert_holds(&client, &keys, version).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_cluster_goes_on_when_the_leader_of_three_etcd_members_dies() {
    let mut members = Etcd::start_three().await;
    members.sort_by_key(|member| !member.is_leader());
    let endpoints: Vec<_> =
        members.iter().map(|member| format!("http://{}", member.address)).collect();
    let config = format!("dram.capacity = '16M'\n{FILES}\ncluster.etcd = {endpoints:?}");
    let mut nodes =
        [Node::start(&config).await, Node::start(&config).await, Node::start(&config).await];
    let client = nodes[0].retained(Transport::Tcp).await;
    let keys = keys("k", 500);
    store_durably(&client, &keys, 1, 3000).await;
    let workload = Workload::start(vec![client.clone()]);
    members[0].process.kill();
    workload.advance().await;
    // The failover after this kill needs both a working watch and a write to etcd.
    nodes[2].kill();
    assert_eq!(workload.finish().await, 0);
    assert_holds(&client, &keys, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn one_crash_and_return_among_32_nodes_takes_a_handful_of_small_writes() {
    let mut cluster = Cluster::start(32, "dram.capacity = '1M'\ncluster.lease = 5").await;
    let client = cluster.retained().await;
    let traffic = |cluster: &Cluster| cluster.etcd_links.iter().map(Relay::bytes).sum::<usize>();
    let before = (client.cluster().await.unwrap().epoch, traffic(&cluster));
    cluster.nodes[20].kill();
    cluster.until_settled(31).await;
    cluster.restart(&[20]).await;
    cluster.until_settled(32).await;
    let writes = client.cluster().await.unwrap().epoch - before.0;
    let bytes = traffic(&cluster) - before.1;
    println!("{writes} changes of the map, and {bytes} bytes to and from etcd");
    // The slower the machine, the fewer edits arrive in time to share a change.
    assert!(writes < 20 && bytes < 10 * MIB, "{writes} changes and {bytes} bytes");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_node_without_files_waits_for_a_slow_etcd_before_it_stops_with_the_only_copy() {
    let mut cluster = Cluster::start(2, "cluster.replicas = 1\ncluster.lease = 30").await;
    let client = cluster.retained().await;
    let keys = keys("k", 200);
    assert!(store(&client, &keys, 1, 1000).await == [Status::Ok; 200]);
    cluster.link_to_etcd(1, false);
    cluster.nodes[1].signal(rustix::process::Signal::TERM);
    // This is longer than a node usually tries to announce that it is leaving.
    let later = cluster.nodes[0].stats().uptime_seconds + 7;
    cluster.nodes[0].until("time has passed", |stats| stats.uptime_seconds > later).await;
    cluster.link_to_etcd(1, true);
    assert!(cluster.nodes[1].exit().await.success());
    assert!(!cluster.nodes[1].log().contains("the only copy"), "{}", cluster.nodes[1].log());
    assert_holds(&client, &keys, 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_login_that_has_expired_is_renewed_and_is_no_failure() {
    let dir = tempfile::tempdir().unwrap();
    let secret = dir.path().join("secret");
    std::fs::write(&secret, "s3cret").unwrap();
    let tokens = format!("--auth-token=jwt,priv-key={},sign-method=HS256,ttl=2s", secret.display());
    let etcd = Etcd::spawn("http", &[tokens, "--bcrypt-cost=4".into()]);
    etcd.until_healthy().await;
    etcd.ctl(&["user", "add", "root:s3cret"]);
    etcd.ctl(&["auth", "enable"]);
    let login =
        format!("etcd = 'http://{}', user = 'root', password_file = 'secret'", etcd.address);
    let node = Node::start_in(dir, &format!("dram.capacity = '1M'\ncluster = {{ {login} }}")).await;
    node.until("its login has expired", |stats| stats.uptime_seconds > 3).await;
    assert_eq!(store(&node.retained(Transport::Tcp).await, &["k"], 1, 9).await, [Status::Ok]);
    assert!(!node.log().contains("auth token"), "{}", node.log());
}
