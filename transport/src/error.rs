use std::io;
use std::time::Duration;
use tensortier_common::limits::LimitError;
use tensortier_common::wire::{Refusal, WireError};
use tensortier_platform::cuda::Failures;

/// Why a stream ended, or could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection was closed")]
    Closed,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("silent for {0:?}")]
    Silent(Duration),
    #[error(transparent)]
    Wire(WireError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// CUDA could not copy a part of the payload.
    #[error(transparent)]
    Device(#[from] Failures),
    /// What was asked for cannot work here, however often it is tried.
    #[error("{0}")]
    Unusable(String),
}

impl Error {
    pub fn unexpected(expected: &'static str) -> Self {
        WireError::Unexpected(expected).into()
    }

    /// Whether every later attempt, at any node of a cluster, would end the same way.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Refused(refusal) => !matches!(refusal, Refusal::Busy(_) | Refusal::NotMember(_)),
            other => matches!(other, Self::Unusable(_)),
        }
    }

    /// Whether the stream has changed bytes on their way.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Io(error) if error.get_ref().is_some_and(|it| it.is::<WireError>()))
    }
}

impl From<WireError> for Error {
    /// Damage is the fault of the link and not of the peer, so another stream may do better.
    fn from(error: WireError) -> Self {
        match error {
            WireError::Damaged => Self::Io(io::Error::new(io::ErrorKind::InvalidData, error)),
            error => Self::Wire(error),
        }
    }
}

impl From<LimitError> for Error {
    fn from(error: LimitError) -> Self {
        Self::Wire(error.into())
    }
}
