//! The errors of a node's part in its cluster.

/// Why a change of the map failed.
#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("the cluster has no node {0:?}")]
    UnknownNode(String),
    #[error("{0}")]
    Conflict(String),
    #[error("etcd does not answer, so it is unknown whether the change was made")]
    NoAnswer,
    #[error("etcd does not answer, so nothing was changed")]
    EtcdDown,
}
