//! The client commands.

use serde_json::{Value, json};
use std::fs;
use tensortier_integration_tests::*;

/// Standard output on success, else standard error.
fn run(node: &Node, args: &[&str]) -> Result<String, String> {
    let mut command = command();
    command.env("TENSORTIER_ADDRESS", node.address.to_string()).current_dir(node.dir());
    let output = command.args(args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn report(node: &Node, args: &[&str]) -> Value {
    serde_json::from_str(&run(node, &[args, &["--json"]].concat()).unwrap()).unwrap()
}

#[tokio::test]
async fn files_go_in_and_come_out() {
    let node = Node::with_dram(4 * MIB).await;
    let run = |args: &[&str]| run(&node, args);
    fs::write(node.path("big"), content("k", 1, 3 * MIB)).unwrap();
    fs::write(node.path("small"), "hello").unwrap();
    assert_eq!(run(&["put", "k", "big"]).unwrap(), "stored k (3 MiB)\n");
    assert!(run(&["put", "k", "small"]).unwrap().contains("kept the old value"));
    run(&["get", "k", "-o", "copy"]).unwrap();
    assert!(run(&["get", "no", "-o", "copy"]).unwrap_err().contains("no is not in namespace"));
    assert!(fs::read(node.path("copy")).unwrap() == content("k", 1, 3 * MIB));

    let awkward = "a\n\u{1b}[2J";
    run(&["put", awkward, "small"]).unwrap();
    assert_eq!(run(&["get", awkward, "--transport", "quic"]).unwrap(), "hello");
    assert_eq!(run(&["ls"]).unwrap(), "a\\n\\u{1b}[2J\nk\n");
    assert_eq!(report(&node, &["ls", "a"])[0]["key"], awkward);
    assert_eq!(run(&["ls", "--namespace", "other"]).unwrap(), "");
    assert_eq!(run(&["rm", "k", "k"]).unwrap(), "removed k\nnot found: k\n");
    assert_eq!(report(&node, &["status"])["nodes"][0]["tiers"]["dram"]["objects"], 1);
    assert!(run(&["status"]).unwrap().contains("256 B of 4 MiB, 1 objects"));

    fs::write(node.path("huge"), vec![0; 4 * MIB + 1]).unwrap();
    assert!(run(&["put", "k", "huge"]).unwrap_err().contains("TOO_LARGE"));
    assert!(run(&["put", "k", "missing"]).unwrap_err().contains("cannot open \"missing\""));
}

#[tokio::test]
async fn replay_counts_leading_hits_under_lru() {
    let node = Node::with_dram(MIB).await;
    let requests = [json!([1, 2, 3]), json!([1, 2, 4]), json!([1, 2, 3]), json!([5, 2])];
    let lines = requests.map(|blocks| json!({ "hash_ids": blocks }).to_string());
    fs::write(node.path("trace"), lines.join("\r\n")).unwrap();
    for (blocks, hits) in [("3", 4), ("4", 5)] {
        let report = report(&node, &["replay", "trace", "--blocks", blocks]);
        assert_eq!((&report["hits"], &report["blocks"]), (&hits.into(), &11.into()));
    }
    let live = report(&node, &["replay", "trace", "--address", &node.address.to_string()]);
    assert!(live["hits"] == 5 && node.stats().counters.hits == 5);
    assert_eq!(node.stats().tiers[&tensortier_client::Tier::Dram].objects, 0);

    fs::write(node.path("trace"), format!("{}\n{{\"hash_ids\": [1,", lines[0])).unwrap();
    assert!(run(&node, &["replay", "trace"]).unwrap_err().contains("line 2"));
}

#[tokio::test]
async fn bench_moves_every_size() {
    let node = Node::with_dram(8 * MIB).await;
    let address = node.address.to_string();
    let args =
        ["bench", "--sizes", "4K,1M", "--total", "2M", "--rounds", "1", "--address", &address];
    assert_eq!(report(&node, &args)["rows"][1]["value_bytes"], MIB);
    assert_eq!(node.stats().counters.put_bytes, 8 * MIB as u64);
}
