//! The C library's allocator in a client's process, whose settings belong to the host program.

/// Makes the C library's `malloc` keep at least `bytes` of free memory, in a process that is not a
/// node. It otherwise returns all but 128 KiB to the system, and faults it in again when it needs it.
///
/// glibc raises that limit to twice the size of any large block that is freed, up to 32 MiB. Freeing
/// one changes nothing in a program that has set the limit itself, or has freed a larger array.
pub fn keep_free(bytes: usize) {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(bytes / 2)));
}
