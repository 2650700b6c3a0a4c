//! What a subscriber to one node's events knows of its keys.

use futures_util::future::join_all;
use std::time::Duration;
use tensortier_client::NamespaceKind::Cache;
use tensortier_client::*;
use tensortier_integration_tests::*;

const NODE: &str = "node.id = 'a'\ndram.capacity = '1M'";

/// Reads until the subscriber has exactly the node's keys, and returns the names of the events.
async fn catch_up(subscriber: &mut Subscriber, client: &Client) -> Vec<&'static str> {
    let listed = client.list_keys("").await.unwrap().into_iter().map(|info| info.key).collect();
    let keys = KeysByNode::from([("a".into(), listed)]);
    subscriber.until("it has the node's keys", async |it| it.keys == keys).await;
    let names = subscriber.names("a");
    subscriber.seen.clear();
    names
}

async fn a_subscriber_learns_each_gain_and_loss(transport: Transport) {
    let node = Node::start(NODE).await;
    let client = node.cache(transport).await;
    store(&client, &keys("old", 5), 1, 10).await;
    let mut subscriber = Subscriber::new(&client, None).await;
    assert_eq!(catch_up(&mut subscriber, &client).await, ["node_up", "reset", "stored", "synced"]);

    // Another namespace's keys are not told, and the ids of removed entries are used again.
    store(&node.retained(transport).await, &["retained"], 1, 10).await;
    client.batch_remove(&keys("old", 5)).await.unwrap().check().unwrap();
    assert_eq!(catch_up(&mut subscriber, &client).await, ["removed"]);
    let prompt = keys("block", 20);
    store(&client, &prompt, 1, KIB).await;
    subscriber.until("the prompt is told", async |it| it.seen.len() == prompt.len()).await;
    let told = subscriber.seen.iter().map(|event| event.kind.key().unwrap());
    assert!(told.eq(prompt.iter().map(String::as_bytes)));

    for key in keys("large", 40) {
        store(&client, &[key], 1, 64 * KIB).await;
    }
    assert!(catch_up(&mut subscriber, &client).await.contains(&"evicted"));

    client.clear().await.unwrap();
    assert_eq!(catch_up(&mut subscriber, &client).await, ["cleared"]);

    // No call comes between the put and the event.
    let briefly = PutOptions::default().ttl(Duration::from_millis(200));
    store_with(&client, &["brief"], 1, 10, briefly).await;
    subscriber.until_told("a", "expired").await;
    assert_eq!(catch_up(&mut subscriber, &client).await, ["stored", "expired"]);

    store(&client, &["meanwhile"], 1, 10).await;
    subscriber.resume(&node.cache(transport).await).await;
    assert_eq!(catch_up(&mut subscriber, &client).await, ["stored"]);
}

transport_tests!(a_subscriber_learns_each_gain_and_loss: shm Shm, tcp Tcp, quic Quic);

#[tokio::test]
async fn after_an_overflow_or_a_restart_a_subscriber_is_told_all_keys_again() {
    let mut node = Node::start(&format!("{NODE}\n{FILES}")).await;
    let client = node.cache(Transport::Tcp).await;
    let mut subscriber = Subscriber::new(&client, None).await;
    catch_up(&mut subscriber, &client).await;

    // The keys take several pages, and their gains and losses more than the ring.
    let long = keys(&"k".repeat(1000), 1000);
    for _ in 0..7 {
        store(&client, &long, 1, 4).await;
        client.batch_remove(&long).await.unwrap().check().unwrap();
    }
    store(&client, &long, 1, 4).await;
    subscriber.until_told("a", "synced").await;
    assert!(catch_up(&mut subscriber, &client).await.ends_with(&["reset", "stored", "synced"]));

    assert!(node.terminate().await.success());
    subscriber.until_told("a", "node_down").await;
    node.restart().await;
    let names = catch_up(&mut subscriber, &client).await;
    assert_eq!(names[..4], ["node_down", "node_up", "reset", "stored"]);
    assert_eq!(subscriber.keys["a"].len(), long.len());

    // A subscriber that was away during a restart has a cursor of the node's former run.
    node.configure(NODE);
    node.restart().await;
    let client = node.cache(Transport::Tcp).await;
    store(&client, &["new"], 1, 4).await;
    subscriber.resume(&client).await;
    assert_eq!(catch_up(&mut subscriber, &client).await, ["reset", "stored", "synced"]);

    node.configure("node.id = 'b'\ndram.capacity = '1M'");
    node.restart().await;
    subscriber.until_told("b", "synced").await;
    assert_eq!(subscriber.keys, [("b".into(), [].into())].into());
    assert_eq!(subscriber.names("a").last(), Some(&"node_left"));
}

#[tokio::test]
async fn subscriptions_that_wait_hold_up_no_other_call() {
    let node = Node::start(NODE).await;
    let client = node.cache(Transport::Tcp).await;
    let mut subscribers = join_all((0..20).map(|_| Subscriber::new(&client, Some("a")))).await;
    join_all(subscribers.iter_mut().map(|it| it.until_told("a", "synced"))).await;
    let hurried = client.with_deadline(Duration::from_secs(20));
    assert_eq!(tiers(&hurried, &["k"]).await, [None]);
    store(&client, &["k"], 1, 4).await;
    join_all(subscribers.iter_mut().map(|it| it.until_told("a", "stored"))).await;
}

#[tokio::test]
async fn a_read_token_is_enough_and_bad_input_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let token = "a-long-secret-of-the-node";
    std::fs::write(dir.path().join("token"), token).unwrap();
    let node = Node::start_in(dir, &format!("{NODE}\nsecurity.token_file = 'token'")).await;
    let connect = async |token: &str, kind| {
        let mut options = options(Transport::Tcp, kind);
        options.token = Some(token.into());
        node.connect(options).await
    };
    let mut create = command();
    create.args(["token", "create", "--namespace", "cache", "--role", "read", "--token-file"]);
    let read_token = stdout_of(create.arg(node.path("token")).output().unwrap()).unwrap();
    let reader = connect(read_token.lines().next().unwrap(), Cache).await;
    let mut subscriber = Subscriber::new(&reader, None).await;
    store(&connect(token, Cache).await, &["k"], 1, 4).await;
    subscriber.until_told("a", "stored").await;

    let mut unknown = EventOptions::default();
    unknown.node = Some("b".into());
    assert!(reader.events(unknown).await.unwrap_err().to_string().contains("no node \"b\""));
    let retained = connect(token, NamespaceKind::Retained).await;
    let refused = retained.events(EventOptions::default()).await.unwrap_err();
    assert!(refused.to_string().contains("only a cache"));

    let mut events = reader.events(EventOptions::default()).await.unwrap();
    reader.close();
    assert_eq!(events.next(None).await, Err(Error::Closed));
}
