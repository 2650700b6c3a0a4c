//! The error of every CUDA operation.

use std::sync::Arc;

/// What went wrong, in one line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(Arc<str>);

impl Error {
    pub fn new(message: impl AsRef<str>) -> Self {
        Self(message.as_ref().into())
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
