//! The errors of calls to etcd.

use reqwest::StatusCode;
use std::time::Duration;

/// Why a call to etcd failed. The call may have taken effect all the same. The messages follow
/// "cannot use etcd" in the log, so "it" is etcd.
#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error(transparent)]
    Connection(#[from] reqwest::Error),
    #[error("no answer in {0:?}")]
    Silent(Duration),
    /// etcd has reported an error, with this message.
    #[error("{0:?}")]
    Refused(String),
    #[error("{0}")]
    Status(StatusCode),
    #[error("it does not answer like etcd's JSON gateway ({status}): {text:?}")]
    NotGateway { status: StatusCode, text: String },
    #[error("its answer is malformed")]
    Malformed(#[from] serde_json::Error),
    #[error("its answer is too long")]
    TooLong,
    #[error("it has answered with a key that was not asked for")]
    UnexpectedKey,
    /// etcd has cancelled or closed the watch, or calls have moved on to another endpoint.
    #[error("the watch has ended")]
    WatchEnded,
}

impl EtcdError {
    /// The message followed by those of its causes, which hold details such as a refused connection
    /// or a bad certificate.
    pub fn with_causes(&self) -> String {
        anyhow::Chain::new(self).map(ToString::to_string).collect::<Vec<_>>().join(": ")
    }
}
