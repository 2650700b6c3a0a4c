//! The error of every CUDA operation.

use std::sync::Arc;

/// A failure of CUDA. It is cheap to clone, since one failure often affects many values.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<ErrorKind>);

/// What went wrong.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    #[error("there is no CUDA driver (libcuda.so.1 cannot be loaded)")]
    NoDriver,
    #[error("the CUDA driver is too old: it lacks {function}")]
    OldDriver { function: &'static str },
    #[error("libcuda.so.1 on the library path is the CUDA toolkit's stub")]
    Stub,
    #[error("there is no CUDA device {ordinal}: this process sees {count}, numbered from 0")]
    NoSuchDevice { ordinal: usize, count: usize },
    #[error("CUDA cannot be used after a fork")]
    Forked,
    /// A function of the driver returned the code that has this name.
    #[error("{function} failed with {code}")]
    Call { function: &'static str, code: String },
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// An error of the kind [`ErrorKind::Other`].
    pub fn new(message: impl AsRef<str>) -> Self {
        ErrorKind::Other(message.as_ref().into()).into()
    }

    pub fn kind(&self) -> &ErrorKind {
        &self.0
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self(Arc::new(kind))
    }
}
