//! The error of a whole call: its kind, its message, and the lower-level error that caused it.

use crate::Status;
use std::error::Error as StdError;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use tensortier_common::limits::LimitError;

/// Why a whole call failed. What happens to single keys is in its [`crate::Batch`].
///
/// The message is complete by itself. [`source`](StdError::source) returns the lower-level error
/// that it describes, if there is one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// An argument or option is wrong. Nothing was sent.
    Invalid(Message),
    /// No node could be reached at connection time.
    Unreachable(Message),
    /// The node rejects this client's token, its transport, its namespace's kind or its command.
    Refused(Message),
    /// A key, or a call that has no keys, failed. `status` is the first failure.
    Failed { status: Status, message: Message },
    /// This many bytes could not be allocated for a call's values.
    OutOfMemory(u64),
    /// A put named a value lease that has ended or is another client's. Nothing was sent.
    LeaseEnded,
    /// [`crate::Client::close`] has been called.
    Closed,
    /// The client was made by the parent of this process.
    Forked,
}

/// The variant of an [`Error`] without its details, for comparing and counting errors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    Invalid,
    Unreachable,
    Refused,
    Failed,
    OutOfMemory,
    LeaseEnded,
    Closed,
    Forked,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::Unreachable(_) => ErrorKind::Unreachable,
            Self::Refused(_) => ErrorKind::Refused,
            Self::Failed { .. } => ErrorKind::Failed,
            Self::OutOfMemory(_) => ErrorKind::OutOfMemory,
            Self::LeaseEnded => ErrorKind::LeaseEnded,
            Self::Closed => ErrorKind::Closed,
            Self::Forked => ErrorKind::Forked,
        }
    }

    /// An `Invalid` whose message is that of its cause.
    pub(crate) fn invalid(cause: impl Into<Cause>) -> Self {
        Self::Invalid(Message::of(cause))
    }

    /// Whether a node has failed to answer, which may pass.
    pub(crate) fn is_unanswered(&self) -> bool {
        matches!(self, Self::Failed { status: Status::Unavailable | Status::Timeout, .. })
    }

    pub(crate) fn of_status(status: Status) -> Self {
        Self::failed(status, status.meaning())
    }

    pub(crate) fn failed(status: Status, message: impl Into<Message>) -> Self {
        Self::Failed { status, message: message.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(message)
            | Self::Unreachable(message)
            | Self::Refused(message)
            | Self::Failed { message, .. } => f.write_str(message),
            Self::OutOfMemory(bytes) => {
                write!(f, "cannot allocate {bytes} bytes for a call's values")
            }
            Self::LeaseEnded => {
                f.write_str("the lease has ended, or belongs to another client; take a new one")
            }
            Self::Closed => f.write_str("the client is closed"),
            Self::Forked => {
                f.write_str("this client belongs to the parent process; connect again after a fork")
            }
        }
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Invalid(message)
            | Self::Unreachable(message)
            | Self::Refused(message)
            | Self::Failed { message, .. } => Some(message.cause.as_deref()?),
            Self::OutOfMemory(_) | Self::LeaseEnded | Self::Closed | Self::Forked => None,
        }
    }
}

impl From<LimitError> for Error {
    fn from(error: LimitError) -> Self {
        Self::invalid(error)
    }
}

pub(crate) type Cause = Box<dyn StdError + Send + Sync>;

/// The text of an [`Error`], together with its cause. It dereferences to the text, and two messages
/// are equal if their texts are.
#[derive(Clone)]
pub struct Message {
    text: Box<str>,
    cause: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Message {
    /// A message that is the text of its cause.
    pub(crate) fn of(cause: impl Into<Cause>) -> Self {
        let cause = cause.into();
        Self::caused_by(cause.to_string(), cause)
    }

    /// A message that reads `context: cause`.
    pub(crate) fn with_context(context: impl fmt::Display, cause: impl Into<Cause>) -> Self {
        let cause = cause.into();
        Self::caused_by(format!("{context}: {cause}"), cause)
    }

    pub(crate) fn caused_by(text: String, cause: impl Into<Cause>) -> Self {
        Self { text: text.into(), cause: Some(cause.into().into()) }
    }

    /// Another text with the same cause.
    pub(crate) fn reworded(&self, text: String) -> Self {
        Self { text: text.into(), cause: self.cause.clone() }
    }
}

impl Deref for Message {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Message {}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self { text: text.into(), cause: None }
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        Self { text: text.into(), cause: None }
    }
}

impl From<crate::CudaError> for Message {
    fn from(error: crate::CudaError) -> Self {
        Self::of(error)
    }
}

impl From<Message> for String {
    fn from(message: Message) -> Self {
        message.text.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io;

    #[test]
    fn an_error_has_a_kind_a_whole_message_and_its_cause() {
        let cause = io::Error::new(io::ErrorKind::ConnectionRefused, "refused");
        let error = Error::Unreachable(Message::with_context("cannot reach a", cause));
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert_eq!(error.to_string(), "cannot reach a: refused");
        let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.kind(), io::ErrorKind::ConnectionRefused);
        assert_eq!(error, Error::Unreachable("cannot reach a: refused".into()));
        assert!(Error::Closed.source().is_none());
    }
}
