//! Why an agent's call or transfer failed.

use tensortier_common::limits::LimitError;

/// Why a call or a transfer failed. The variant is the kind, and the text describes the cause.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong, or names memory that is not registered. Nothing was touched.
    #[error("{0}")]
    Invalid(String),
    /// The transport that was asked for cannot work, or a limit has been reached. Nothing was
    /// touched, unless a transfer ran out of staging buffers part of the way through.
    #[error("{0}")]
    Refused(String),
    /// The peer is dead, silent or invalidated. If that came mid-transfer, some bytes have moved.
    #[error("{0}")]
    Unreachable(String),
    /// The file of a transfer cannot be opened, read or written.
    #[error("{0}")]
    File(String),
    /// CUDA has failed a copy or a wait. Some bytes may have moved.
    #[error("{0}")]
    Device(String),
    #[error("the transfer was cancelled")]
    Cancelled,
    #[error("the agent is closed")]
    Closed,
}

impl From<LimitError> for Error {
    fn from(error: LimitError) -> Self {
        Self::Invalid(error.to_string())
    }
}
