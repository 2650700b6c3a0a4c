//! Tokens, certificates, and requests that web pages of other sites make.

use memchr::memmem::find;
use std::sync::{Arc, Mutex};
use tensortier_client::NamespaceKind::Cache;
use tensortier_client::*;
use tensortier_integration_tests::*;

const TLS: &str = "tls_cert = 'node.pem', tls_key = 'node.key'";
const BEARER: &str = "Authorization: Bearer s3cret\r\n";

transport_tests!(a_token_is_required_once_set);
transport_tests!(a_configured_certificate_is_checked_and_closes_plain_text: tls Tls, quic Quic);
transport_tests!(client_certificates_are_demanded_of_all_but_health_checks: tls Tls, quic Quic);

/// A node with `settings` as its section `security`. Its directory has a token, and certificates
/// named `node`, `client` and `other`, which the settings may refer to.
async fn secured(settings: &str) -> Node {
    let dir = tempfile::tempdir().unwrap();
    let write = |name: String, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
    write("token".into(), "\u{feff}s3cret\r\n");
    for name in ["node", "client", "other"] {
        let made = rcgen::generate_simple_self_signed([free_address().ip().to_string()]).unwrap();
        write(format!("{name}.pem"), &made.cert.pem());
        write(format!("{name}.key"), &made.signing_key.serialize_pem());
    }
    let config = format!("dram.capacity = '8M'\nlog.level = 'trace'\nsecurity = {{ {settings} }}");
    let mut node = Node::spawn(dir, free_address(), &config);
    node.until_logged("ready id=").await;
    node
}

async fn refusal(node: &Node, options: Options) -> String {
    match Client::connect(&[node.address.to_string()], options).await {
        Err(Error::Refused(why)) => why.into(),
        other => panic!("{other:?}"),
    }
}

async fn a_token_is_required_once_set(transport: Transport) {
    let node = secured("token_file = 'token'").await;
    let with = |token: Option<&str>| {
        let mut options = options(transport, Cache);
        options.token = token.map(Into::into);
        options
    };
    for wrong in [None, Some(""), Some("s3cre")] {
        assert!(refusal(&node, with(wrong)).await.contains("token"));
    }
    assert_eq!(store(&node.connect(with(Some("s3cret"))).await, &["k"], 1, 9).await, [Status::Ok]);
    assert!(!node.log().contains("s3cre"));
}

#[tokio::test]
async fn every_route_but_the_health_checks_needs_the_token() {
    let node = secured("token_file = 'token'").await;
    let api: serde_json::Value =
        serde_json::from_str(&node.http_get("/openapi.json", BEARER).1).unwrap();
    let mut open = Vec::new();
    let mut guarded = 0;
    for (route, methods) in api["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let path = route.replace(['{', '}'], "");
            let status = |headers| node.http(&method.to_uppercase(), &path, headers).0;
            // The Basic credentials are `s3cret:x` and `x:s3cret`.
            let wrong =
                ["", "Authorization: Bearer s3cre\r\n", "Authorization: Basic czNjcmV0Ong=\r\n"];
            let is_guarded = wrong.map(status) == [401; 3];
            assert_eq!(is_guarded, operation.get("security").is_some(), "{method} {route}");
            for right in [BEARER, "Authorization: Basic eDpzM2NyZXQ=\r\n"] {
                assert!(operation["responses"].get(status(right).to_string()).is_some());
                assert_ne!(status(right), 401);
            }
            if is_guarded { guarded += 1 } else { open.push(path) }
        }
    }
    assert!(open == ["/healthz", "/readyz"] && guarded >= 11, "{open:?} {guarded}");
    assert_eq!(node.http_get("/no/such/route", "").0, 401);
    assert!(
        !node.http_get("/v1/config", BEARER).1.contains("s3cre") && !node.log().contains("s3cre")
    );
}

#[tokio::test]
async fn a_page_of_another_origin_changes_nothing() {
    let node = Node::with_dram(MIB).await;
    let client = node.cache(Transport::Tcp).await;
    store(&client, &["k"], 1, 9).await;
    let clear = |headers: &str| node.http("POST", "/v1/namespaces/cache/clear", headers).0;
    let host = format!("Host: {}\r\n", node.admin);
    for foreign in [
        format!("{host}Origin: http://site.example\r\n"),
        format!("{host}Origin: http://{}\r\n", node.address),
        format!("{host}Origin: null\r\n"),
        format!("{host}Sec-Fetch-Site: same-site\r\n"),
        // DNS rebinding: the site has pointed its own name at the node.
        "Host: site.example\r\nOrigin: http://site.example\r\n".into(),
    ] {
        assert_eq!(clear(&foreign), 403, "{foreign}");
    }
    assert_eq!(node.http_get("/v1/namespaces", "Host: site.example\r\n").0, 403);
    assert_holds(&client, &["k"], 1).await;
    assert_eq!(clear(&format!("{host}Origin: http://{}\r\n", node.admin)), 200);

    // A browser adds the credentials that it remembers to any site's request.
    let node = secured("token_file = 'token'").await;
    let patch = |origin| {
        let headers = format!("{BEARER}Host: node.example\r\nOrigin: http://{origin}\r\n");
        node.http("PATCH", "/v1/config", &headers).0
    };
    assert_eq!(["site.example", "node.example"].map(patch), [403, 200]);
}

fn trusting(node: &Node, transport: Transport, authority: Option<&str>) -> Options {
    let mut options = options(transport, Cache);
    options.ca_file = authority.map(|name| node.path(name));
    options
}

/// The status of a GET that verifies the node's certificate, and presents the client certificate
/// `own`.
async fn https(node: &Node, path: &str, own: Option<&str>) -> Option<u16> {
    #[allow(deprecated, reason = "it is the provider that the node uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let read = |name: &str| std::fs::read(node.path(name)).unwrap();
    let authority = reqwest::Certificate::from_pem(&read("node.pem")).unwrap();
    let mut client = reqwest::Client::builder().no_proxy().tls_certs_only([authority]);
    if let Some(own) = own {
        let pem = ["pem", "key"].map(|part| read(&format!("{own}.{part}"))).concat();
        client = client.identity(reqwest::Identity::from_pem(&pem).unwrap());
    }
    let response = client.build().unwrap().get(format!("https://{}{path}", node.admin)).send();
    Some(response.await.ok()?.status().as_u16())
}

#[tokio::test]
async fn auto_prefers_tls_and_sends_no_key_or_value_in_the_clear() {
    let node = secured(TLS).await;
    node.hide_socket();
    let relay = Relay::to(node.address).await;
    let passed = Arc::new(Mutex::new(Vec::new()));
    for direction in [Direction::ToNode, Direction::ToClient] {
        let passed = passed.clone();
        relay.tamper(direction, move |bytes| passed.lock().unwrap().extend_from_slice(bytes));
    }
    let client = relay.connect(trusting(&node, Transport::Auto, Some("node.pem"))).await;
    assert_eq!(client.transport(), Transport::Tls);
    let key = "a confidential key";
    assert_eq!(store(&client, &[key], 1, 2 * MIB).await, [Status::Ok]);
    assert_holds(&client, &[key], 1).await;
    let passed = passed.lock().unwrap();
    assert!(passed.len() > 4 * MIB);
    assert!([key.as_bytes(), &content(key, 1, 32)].iter().all(|it| find(&passed, it).is_none()));
}

#[tokio::test]
async fn auto_takes_quic_when_tls_does_not_get_through() {
    let node = secured(TLS).await;
    node.hide_socket();
    let relay = Relay::to(node.address).await;
    relay.tamper(Direction::ToNode, |bytes| bytes.fill(0));
    let client = relay.connect(trusting(&node, Transport::Auto, Some("node.pem"))).await;
    assert_eq!(client.transport(), Transport::Quic);
    assert_eq!(store(&client, &["k"], 1, 9).await, [Status::Ok]);
    assert_holds(&client, &["k"], 1).await;
}

async fn a_configured_certificate_is_checked_and_closes_plain_text(transport: Transport) {
    let node = secured(TLS).await;
    let client = node.connect(trusting(&node, transport, Some("node.pem"))).await;
    assert_eq!(store(&client, &["k"], 1, 9).await, [Status::Ok]);
    assert!(refusal(&node, trusting(&node, Transport::Tcp, None)).await.contains("requires TLS"));
    for authority in [Some("other.pem"), None] {
        assert!(refusal(&node, trusting(&node, transport, authority)).await.contains("ca_file"));
    }
    assert_eq!(https(&node, "/v1/stats", None).await, Some(200));
    let plain = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    assert!(plain.get(format!("http://{}/healthz", node.admin)).send().await.is_err());

    let generated = Node::with_dram(MIB).await;
    assert!(generated.log().contains("encrypts, but does not authenticate"));
    let verifying = trusting(&node, Transport::Auto, Some("node.pem"));
    assert!(refusal(&generated, verifying).await.contains("TLS"));
}

#[tokio::test]
async fn plain_text_is_accepted_on_the_transports_that_allow_plaintext_names() {
    let node = secured(&format!("{TLS}, allow_plaintext = 'tcp'")).await;
    let client = node.connect(trusting(&node, Transport::Tcp, None)).await;
    assert_eq!(store(&client, &["k"], 1, 9).await, [Status::Ok]);
    assert!(node.log().contains("RDMA is off: it is not encrypted"));
    assert!(refusal(&node, trusting(&node, Transport::Quic, None)).await.contains("ca_file"));
}

async fn client_certificates_are_demanded_of_all_but_health_checks(transport: Transport) {
    let node = secured(&format!("{TLS}, client_ca_file = 'client.pem'")).await;
    let with_certificate = |own: Option<&str>| {
        let mut options = trusting(&node, transport, Some("node.pem"));
        let file = |part| own.map(|own| node.path(&format!("{own}.{part}")));
        options.cert_file = file("pem");
        options.key_file = file("key");
        options
    };
    for wrong in [None, Some("other")] {
        assert!(refusal(&node, with_certificate(wrong)).await.contains("cert_file"));
    }
    let client = node.connect(with_certificate(Some("client"))).await;
    assert_eq!(store(&client, &["k"], 1, 9).await, [Status::Ok]);
    assert_eq!(https(&node, "/readyz", None).await, Some(200));
    assert_eq!(https(&node, "/v1/stats", None).await, Some(403));
    assert_eq!(https(&node, "/v1/stats", Some("other")).await, None);
    assert_eq!(https(&node, "/v1/stats", Some("client")).await, Some(200));
}
