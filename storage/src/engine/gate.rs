//! How a node in a cluster keeps the store from answering for keys that are not its own.

use tensortier_common::Status;

/// Says why this node does not answer for a key, if it does not.
pub type KeyCheck<'a> = &'a dyn Fn(&[u8]) -> Result<(), Status>;

pub trait Gate {
    /// Runs `work`, and keeps the check's answers true until that returns. `work` does not wait, but it
    /// may take the store's lock.
    fn hold<R>(&self, work: impl FnOnce(KeyCheck<'_>) -> R) -> R;
}

/// The gate of a node that answers for every key.
#[derive(Debug, Clone, Copy)]
pub struct OpenGate;

impl Gate for OpenGate {
    fn hold<R>(&self, work: impl FnOnce(KeyCheck<'_>) -> R) -> R {
        work(&|_| Ok(()))
    }
}
