//! The result of a call for one key, and the two kinds of namespace.

use crate::KeywordError;
use bincode::{Decode, Encode};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// What happened to one key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode)]
#[non_exhaustive]
pub enum Status {
    Ok,
    /// A cache already held the key, and kept the old value.
    Exists,
    NotFound,
    /// The node has no room, and evicting everything that it may evict would not make enough.
    Full,
    /// The value is larger than all that the node or the cluster can hold.
    TooLarge,
    /// The buffer's size, dtype or shape differs from the value's. The buffer is untouched.
    Mismatch,
    /// The bytes do not match their checksum.
    Corrupt,
    /// The node could not be reached. A write did not happen.
    Unavailable,
    /// No answer came in time. A write may or may not have happened.
    Timeout,
    /// Another node has the key, or soon will. The client retries there, so callers never see this.
    #[doc(hidden)]
    Moved,
    /// The key has kept the value that it had: a cache's is not that of a single put, or a retained one's
    /// version is not the one that the put required.
    Conflict,
}

impl Status {
    /// Whether this is an error, as opposed to an answer such as `NotFound`.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Ok | Self::Exists | Self::NotFound)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "OK",
            Self::Exists => "EXISTS",
            Self::NotFound => "NOT_FOUND",
            Self::Full => "FULL",
            Self::TooLarge => "TOO_LARGE",
            Self::Mismatch => "MISMATCH",
            Self::Corrupt => "CORRUPT",
            Self::Unavailable => "UNAVAILABLE",
            Self::Timeout => "TIMEOUT",
            Self::Moved => "MOVED",
            Self::Conflict => "CONFLICT",
        }
    }

    /// Explains the status in a phrase, for error messages.
    #[doc(hidden)]
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Ok => "done",
            Self::Exists => "the cache kept the value that it had",
            Self::NotFound => "there is no such key",
            Self::Full => {
                "the node's tiers, its index or the namespace's quota have no room, and nothing can be \
                 evicted; see `tensortier status`"
            }
            Self::TooLarge => {
                "the value is larger than all that the node or the cluster can hold; a node holds more \
                 than its DRAM only with a [file] tier"
            }
            Self::Mismatch => {
                "the buffer's size, dtype or shape differs from the value's, or its range ends after the \
                 value"
            }
            Self::Corrupt => "the value does not match its checksum",
            Self::Conflict => {
                "the key has another value, and a cache is write-once; remove the key first, or use \
                 a namespace of kind=\"retained\" (--kind retained), whose values can be overwritten"
            }
            Self::Unavailable | Self::Moved => {
                "the node cannot be reached, has no lease from etcd, or has a failed disk"
            }
            Self::Timeout => {
                "the node's space stayed held, or a disk, the object store, etcd or another node that it \
                 needs stalled or failed; see `tensortier status`"
            }
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a namespace promises about its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Encode, Decode, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum NamespaceKind {
    /// Write-once and evictable.
    Cache,
    /// Overwritable and never evicted.
    Retained,
}

impl fmt::Display for NamespaceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cache => "cache",
            Self::Retained => "retained",
        })
    }
}

impl FromStr for NamespaceKind {
    type Err = KeywordError;

    fn from_str(text: &str) -> Result<Self, KeywordError> {
        match text {
            "cache" => Ok(Self::Cache),
            "retained" => Ok(Self::Retained),
            _ => Err(KeywordError::new("kind", "\"cache\" or \"retained\"", text)),
        }
    }
}
