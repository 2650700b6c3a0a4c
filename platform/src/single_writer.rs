//! A value with one writer and any number of readers.
//!
//! It differs from a plain read-write lock in one way: the writer reads without locking, since
//! nobody else can change the value. A writer that mostly reads then pays only for its changes.

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::ops::Deref;
use std::sync::Arc;

/// The only handle through which the value can change. It dereferences to the value.
///
/// ```compile_fail,E0502
/// # use tensortier_platform::single_writer::Writer;
/// let mut writer = Writer::new(0);
/// let unlocked: &u32 = &writer;
/// *writer.write() = 1;
/// drop(unlocked);
/// ```
#[derive(Debug, Default)]
pub struct Writer<T>(Arc<RwLock<T>>);

/// A handle that reads the value under its lock.
#[derive(Debug)]
pub struct Reader<T>(Arc<RwLock<T>>);

impl<T> Writer<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(RwLock::new(value)))
    }

    pub fn reader(&self) -> Reader<T> {
        Reader(self.0.clone())
    }

    /// Waits for the readers that hold the lock, and keeps others out while the guard lives.
    #[inline]
    pub fn write(&mut self) -> RwLockWriteGuard<'_, T> {
        self.0.write()
    }
}

impl<T> Deref for Writer<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the value changes only through the guard of `write`, which borrows this handle
        // exclusively, and there is no second writer. So it cannot change during this borrow.
        unsafe { &*self.0.data_ptr() }
    }
}

impl<T> Reader<T> {
    /// A thread must not hold two guards of one value: a writer that waits between them deadlocks.
    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.read()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_never_see_half_of_a_change() {
        let mut writer = Writer::new([0; 2]);
        let reader = writer.reader();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..200 {
                    let [first, second] = *reader.read();
                    assert_eq!(first, second);
                }
            });
            for number in 1..=200 {
                assert_eq!(*writer, [number - 1; 2]);
                let mut pair = writer.write();
                pair[0] = number;
                pair[1] = number;
            }
        });
    }
}
