//! Tokens and certificates.

use tensortier_client::NamespaceKind::Cache;
use tensortier_client::*;
use tensortier_integration_tests::*;

transport_tests!(a_token_is_required_once_set);

async fn refusal(node: &Node, options: Options) -> String {
    match Client::connect(&[node.address.to_string()], options).await {
        Err(Error::Refused(why)) => why,
        other => panic!("{other:?}"),
    }
}

async fn a_token_is_required_once_set(transport: Transport) {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("token"), "\u{feff}s3cret\r\n").unwrap();
    let node = Node::start_in(dir, "dram.capacity = '1M'\nsecurity.token_file = 'token'").await;
    let with = |token: Option<&str>| {
        let mut options = options(transport, Cache);
        options.token = token.map(Into::into);
        options
    };
    for wrong in [None, Some(""), Some("s3cre")] {
        assert!(refusal(&node, with(wrong)).await.contains("token"));
    }
    assert_eq!(store(&node.connect(with(Some("s3cret"))).await, &["k"], 1, 9).await, [Status::Ok]);
    assert_eq!(node.http_get("/v1/stats", "Authorization: Bearer wrong\r\n").0, 401);
    assert_eq!(node.http_get("/v1/stats", "Authorization: Bearer s3cret\r\n").0, 200);
    assert_eq!(node.http_get("/readyz", "").0, 200);
    assert!(!node.log().contains("s3cre"));
}

#[tokio::test]
async fn a_configured_certificate_is_checked_and_closes_tcp() {
    let dir = tempfile::tempdir().unwrap();
    for name in ["node", "other"] {
        let made = rcgen::generate_simple_self_signed([free_address().ip().to_string()]).unwrap();
        std::fs::write(dir.path().join(format!("{name}.pem")), made.cert.pem()).unwrap();
        let key = made.signing_key.serialize_pem();
        std::fs::write(dir.path().join(format!("{name}.key")), key).unwrap();
    }
    let config = "dram.capacity = '1M'\nsecurity = { tls_cert = 'node.pem', tls_key = 'node.key' }";
    let node = Node::start_in(dir, config).await;
    let trusting = |transport, authority: Option<&str>| {
        let mut options = options(transport, Cache);
        options.ca_file = authority.map(|name| node.path(name));
        options
    };
    let client = node.connect(trusting(Transport::Quic, Some("node.pem"))).await;
    assert_eq!(store(&client, &["k"], 1, 9).await, [Status::Ok]);
    assert!(refusal(&node, trusting(Transport::Tcp, None)).await.contains("requires TLS"));
    for authority in [Some("other.pem"), None] {
        assert!(refusal(&node, trusting(Transport::Quic, authority)).await.contains("ca_file"));
    }
    let generated = Node::with_dram(MIB).await;
    assert!(generated.log().contains("encrypts, but does not authenticate"));
    assert!(refusal(&generated, trusting(Transport::Auto, Some("node.pem"))).await.contains("TLS"));
}
