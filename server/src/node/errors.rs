//! Turns the storage's errors into those that end a stream.

use tensortier_common::limits::MAX_NAMESPACES;
use tensortier_common::wire::Refusal;
use tensortier_storage::NamespaceError;
use tensortier_transport::Error;

/// The error for a stream whose namespace the storage cannot use.
pub fn refusal(error: NamespaceError) -> Error {
    match error {
        NamespaceError::Kind(kind) => Refusal::Kind(kind).into(),
        NamespaceError::TooMany => {
            Refusal::Busy(format!("it has {MAX_NAMESPACES} namespaces")).into()
        }
        NamespaceError::Closed => Error::Closed,
    }
}
