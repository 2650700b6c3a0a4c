//! The checks that batch calls share.

use crate::error::{Error, Message};
use tensortier_common::limits;

/// What a batch's keys may be.
pub trait Key: AsRef<[u8]> + Sync {}
impl<K: AsRef<[u8]> + Sync> Key for K {}

/// Returns the keys' bytes, if their number and their lengths are within the limits.
pub fn check_keys(keys: &[impl Key]) -> Result<Vec<&[u8]>, Error> {
    limits::check_range("the number of keys in a batch", keys.len(), 0, limits::MAX_BATCH_KEYS)?;
    let keys: Vec<&[u8]> = keys.iter().map(AsRef::as_ref).collect();
    for (index, key) in keys.iter().enumerate() {
        limits::check_key(key).map_err(|error| {
            Error::Invalid(Message::with_context(format_args!("key at index {index}"), error))
        })?;
    }
    Ok(keys)
}

/// Checks that there is one of `what`, such as "values", for each key.
pub fn check_one_per_key(keys: usize, count: usize, what: &str) -> Result<(), Error> {
    if keys == count {
        Ok(())
    } else {
        Err(Error::Invalid(format!("got {keys} keys but {count} {what}").into()))
    }
}

/// The items at `indices`, for the retry of some of a batch.
pub fn pick<T: Clone>(items: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|&index| items[index].clone()).collect()
}
