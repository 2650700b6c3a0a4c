//! `namespace` and `events`, and their routes, on a node in no cluster.

use serde_json::{Value, json};
use tensortier_client::{LimitChange, Status, Transport};
use tensortier_integration_tests::*;

fn run(node: &Node, args: &[&str]) -> Result<String, CommandError> {
    stdout_of(command().args(args).args(["--address", &node.address.to_string()]).output().unwrap())
}

fn listed(node: &Node) -> Value {
    node.rest("GET /v1/namespaces", "").1["namespaces"][0].take()
}

#[tokio::test]
async fn the_hit_ratio_counts_the_blocks_that_an_engine_did_not_get() {
    let node = Node::with_dram(16 * MIB).await;
    let client = node.cache(Transport::Tcp).await;
    store(&client, &["shared"], 1, KIB).await;
    for request in 0..100 {
        let prompt = [vec!["shared".into()], keys(&format!("{request}-"), 9)].concat();
        assert_eq!(client.match_prefix(&prompt, None).await.unwrap(), 1);
        assert_holds(&client, &prompt[..1], 1).await;
        store(&client, &prompt[1..], 1, KIB).await;
    }
    assert_eq!(listed(&node)["hit_ratio"], 0.1);
    let text = run(&node, &["namespace", "ls"]).unwrap();
    let expected = "  hit ratio 10.0%: 100 usable of 1000 blocks asked for\n  \
                    local: 100 dram; remote: none\n  misses: 900 never stored\n";
    assert!(text.contains(expected) && text.contains("with four times"), "{text}");
    let metrics = node.http_get("/metrics", "").1;
    for series in [
        r#"asked_blocks_total{namespace="cache"} 1000"#,
        r#"usable_blocks_total{namespace="cache",source="local",tier="dram"} 100"#,
        r#"missed_blocks_total{cause="never_stored",namespace="cache"} 900"#,
    ] {
        assert!(metrics.contains(&format!("\ntensortier_cache_{series}\n")), "{series}");
    }

    run(&node, &["namespace", "clear", "cache"]).unwrap();
    assert_eq!((&listed(&node)["objects"], &listed(&node)["hit_ratio"]), (&json!(0), &json!(0.1)));
    run(&node, &["namespace", "drop", "cache"]).unwrap();
    store(&client, &["k"], 1, KIB).await;
    assert_eq!(fetch(&client, &["k", "missing"]).await, [Some(1), None]);
    assert_eq!(listed(&node)["hit_ratio"], 0.5);
    let misspelt = run(&node, &["namespace", "drop", "cahce"]).unwrap_err();
    assert!(misspelt.output().contains("there is no namespace"));
}

#[tokio::test]
async fn a_standalone_node_keeps_its_limits_beside_its_own_quotas() {
    let mut node =
        Node::start("dram.capacity = '4MiB'\nfile = { paths = 'a', capacity = '16MiB' }").await;
    run(&node, &["namespace", "set", "retained", "--quota", "256KiB"]).unwrap();
    node.until_logged("limits are set namespace=\"retained\" quota_bytes=262144 by=\"a client")
        .await;
    node.restart().await;
    let client = node.retained(Transport::Tcp).await;
    let accepted = async |prefix: &str| {
        let statuses = store(&client, &keys(prefix, 8), 1, 64 * KIB).await;
        statuses.iter().filter(|it| **it == Status::Ok).count()
    };
    assert_eq!(accepted("a").await, 4);

    assert_eq!(node.rest("PATCH /v1/config", "quotas.retained = '512KiB'").0, 200);
    assert_eq!(accepted("b").await, 0);
    let (status, answer) = node.rest("POST /v1/namespaces/retained/set?quota=none", "");
    assert_eq!(
        (status, &answer["limits"]["quota_bytes"], &answer["warnings"]),
        (200, &json!(null), &json!([]))
    );
    assert_eq!(accepted("c").await, 4);
    node.restart().await;
    assert_eq!(listed(&node)["limits"]["quota_bytes"], json!(null));
}

#[tokio::test]
async fn limits_that_cannot_hold_or_be_saved_say_so() {
    let node = Node::with_dram(4 * MIB).await;
    for (query, status, message) in [
        ("", 400, "a quota, a reserve or both"),
        ("quota=0", 400, "1 B"),
        ("reserve=much", 400, "much"),
        ("reserve=5MiB", 409, "hold only 4 MiB"),
        ("quota=1MiB&reserve=2MiB", 409, "above the namespace's quota"),
        ("reserve=1MiB", 200, "not kept across a restart"),
    ] {
        let answer = node.rest(&format!("POST /v1/namespaces/cache/set?{query}"), "");
        assert!(
            answer.0 == status && answer.1.to_string().contains(message),
            "{query}: {answer:?}"
        );
    }
    let client = node.cache(Transport::Tcp).await;
    let is_kept = client.set_limits("cache", LimitChange::Set(2 << 20), LimitChange::Keep).await;
    assert_eq!(is_kept, Ok(false));
    assert_eq!(listed(&node)["limits"], json!({ "quota_bytes": 2 * MIB, "reserve_bytes": MIB }));
}

#[tokio::test]
async fn a_listing_that_outgrows_a_frame_is_cut_and_says_so() {
    let node = Node::with_dram(4 * MIB).await;
    for number in 0..400 {
        let mut options = options(Transport::Tcp, tensortier_client::NamespaceKind::Cache);
        options.namespace = format!("{number:03}{}", "\x01".repeat(250));
        node.connect(options).await;
    }
    let listing = node.cache(Transport::Tcp).await.namespaces(MINUTE).await.unwrap();
    assert!(listing.is_truncated && (200..400).contains(&listing.namespaces.len()));
}

#[tokio::test]
async fn a_tenants_token_sees_only_its_namespace_and_cannot_lift_its_limits() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("token"), "a-token-for-tests").unwrap();
    let node = Node::start_in(dir, "dram.capacity = '4MiB'\nsecurity.token_file = 'token'").await;
    let send = |token: &str, method, path: &str| {
        node.http(method, path, &format!("Authorization: Bearer {token}\r\n"))
    };
    for name in ["kv", "other"] {
        assert_eq!(
            send("a-token-for-tests", "POST", &format!("/v1/namespaces/{name}/set?quota=1MiB")).0,
            200
        );
    }
    let created = send("a-token-for-tests", "POST", "/v1/tokens?namespace=kv&role=write").1;
    let created: Value = serde_json::from_str(&created).unwrap();
    let token = created["token"].as_str().unwrap();
    assert_eq!(send(token, "POST", "/v1/namespaces/kv/set?quota=none").0, 403);
    assert_eq!(send(token, "GET", "/v1/namespaces/kv/events").0, 200);
    assert_eq!(send(token, "GET", "/v1/namespaces/other/events").0, 403);

    let file = node.path("limited");
    std::fs::write(&file, token).unwrap();
    let tenant = |namespace, args: &[&str]| {
        run(
            &node,
            &[args, &["--token-file", file.to_str().unwrap(), "--namespace", namespace]].concat(),
        )
    };
    assert_eq!(tenant("kv", &["namespace", "ls"]).unwrap(), "kv: does not exist, quota 1 MiB\n");
    assert!(tenant("kv", &["namespace", "set", "kv", "--quota", "none"]).is_err());
    assert!(tenant("kv", &["events", "--no-follow"]).is_ok());
    assert!(tenant("other", &["events", "--no-follow"]).is_err());
}

#[tokio::test]
async fn events_resume_from_a_cursor_by_the_command_and_by_the_route() {
    let node = Node::start("dram.capacity = '4MiB'\nnode.id = 'n'").await;
    let client = node.cache(Transport::Tcp).await;
    store(&client, &["a\nb"], 1, KIB).await;
    let events = |args: &[&str]| {
        run(&node, &[&["events", "--namespace", "cache", "--no-follow"], args].concat()).unwrap()
    };
    assert_eq!(events(&[]), "n\tnode_up\nn\treset\nn\tstored\ta\\nb\nn\tsynced\n");
    let batch: Value = serde_json::from_str(events(&["--json"]).lines().last().unwrap()).unwrap();
    let page = node.rest("GET /v1/namespaces/cache/events", "").1;
    assert_eq!(page["events"].as_array().unwrap().len(), 3);

    let request = format!(
        "GET /v1/namespaces/cache/events?wait=30&cursor={}",
        page["cursor"].as_str().unwrap()
    );
    let next = std::thread::scope(|scope| {
        let polling = scope.spawn(|| node.rest(&request, "").1);
        run(&node, &["rm", "--namespace", "cache", "a\nb"]).unwrap();
        polling.join().unwrap()
    });
    let lost = json!({ "node": "n", "kind": "lost", "key": "a\nb", "key_base64": "YQpi", "cause": "removed" });
    assert_eq!(next["events"], json!([lost]));
    assert_eq!(
        events(&["--cursor", batch["cursor"].as_str().unwrap()]),
        "n\tlost\ta\\nb\tremoved\n"
    );

    node.retained(Transport::Tcp).await;
    for (path, status) in
        [("cache/events?cursor=AAAA", 400), ("cache/events?wait=31", 400), ("retained/events", 409)]
    {
        assert_eq!(node.rest(&format!("GET /v1/namespaces/{path}"), "").0, status, "{path}");
    }
}
