//! The answers of etcd's JSON gateway, with only the fields that a node uses.
//!
//! The gateway leaves out each field that has its default value. It writes 64-bit numbers as
//! strings, and bytes in Base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

fn number<'de, D: Deserializer<'de>>(field: D) -> Result<i64, D::Error> {
    String::deserialize(field)?.parse().map_err(D::Error::custom)
}

fn bytes<'de, D: Deserializer<'de>>(field: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(field)?).map_err(D::Error::custom)
}

/// One answer of a streaming call: a watch, or the renewal of a lease.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Streamed<T: Default> {
    pub result: T,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Header {
    /// The revision of the whole store when the request was handled.
    #[serde(deserialize_with = "number")]
    pub revision: i64,
}

/// A key with its value.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Row {
    #[serde(deserialize_with = "bytes")]
    pub key: Vec<u8>,
    #[serde(deserialize_with = "bytes")]
    pub value: Vec<u8>,
    /// The revision at which the key was last written or deleted.
    #[serde(deserialize_with = "number")]
    pub mod_revision: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Range {
    pub header: Header,
    pub kvs: Vec<Row>,
    #[serde(deserialize_with = "number")]
    pub count: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Transaction {
    pub header: Header,
    /// Whether all its comparisons held.
    pub succeeded: bool,
    pub responses: Vec<OperationAnswer>,
}

/// The answer to one operation of a transaction. It is empty unless that operation is a read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OperationAnswer {
    pub response_range: Range,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WatchAnswer {
    /// Set if etcd has ended the watch, for example because its revision has been compacted.
    pub canceled: bool,
    pub events: Vec<WatchEvent>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WatchEvent {
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub kv: Row,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventKind {
    #[default]
    Put,
    Delete,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Lease {
    #[serde(rename = "ID", deserialize_with = "number")]
    pub id: i64,
    /// Not above 0 if the lease has ended.
    #[serde(rename = "TTL", deserialize_with = "number")]
    pub ttl_seconds: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MemberList {
    pub members: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Login {
    pub token: String,
}

#[derive(Deserialize)]
pub struct Version {
    pub etcdserver: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_event_without_a_type_is_a_put() {
        let line = r#"{"result": {"header": {"revision": "8"}, "events": [
            {"kv": {"key": "YQ==", "mod_revision": "7", "value": "REVMRVRF", "lease": "1"}},
            {"type": "DELETE", "kv": {"key": "Yg==", "mod_revision": "8"}}
        ]}}"#;
        let Streamed::<WatchAnswer> { result } = serde_json::from_str(line).unwrap();
        let [put, delete] = &result.events[..] else { panic!("expected two events") };
        assert!(!result.canceled);
        assert_eq!(put.kind, EventKind::Put);
        assert_eq!(put.kv.value, b"DELETE");
        assert_eq!(put.kv.mod_revision, 7);
        assert_eq!(delete.kind, EventKind::Delete);
        assert_eq!(delete.kv.key, b"b");
    }

    #[test]
    fn the_renewal_of_an_ended_lease_has_no_time_left() {
        let line = r#"{"result": {"ID": "-5"}}"#;
        let Streamed::<Lease> { result } = serde_json::from_str(line).unwrap();
        assert_eq!(result.id, -5);
        assert_eq!(result.ttl_seconds, 0);
    }
}
