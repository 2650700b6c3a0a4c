//! An event of a cache, as the command and the REST route show it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use tensortier_common::events::EventKind;

#[derive(Serialize, utoipa::ToSchema)]
pub struct JsonEvent {
    /// The id of the node at which it has happened.
    node: String,
    /// `stored`, `lost`, `cleared`, `reset` or `synced`. The command also tells `node_up`, `node_down`
    /// and `node_left`.
    kind: &'static str,
    /// The key as text, with U+FFFD in place of bytes that are not UTF-8.
    key: Option<String>,
    /// The exact bytes of the key, in base64.
    key_base64: Option<String>,
    /// Why a key was lost.
    cause: Option<&'static str>,
}

impl JsonEvent {
    pub fn new(node: &str, event: &EventKind) -> Self {
        Self {
            node: node.into(),
            kind: event.name(),
            key: event.key().map(|key| String::from_utf8_lossy(key).into()),
            key_base64: event.key().map(|key| STANDARD.encode(key)),
            cause: event.cause_name(),
        }
    }
}

#[derive(Serialize, utoipa::ToSchema)]
pub struct JsonEvents {
    pub events: Vec<JsonEvent>,
    /// Resumes after the last of `events`.
    pub cursor: String,
}
