//! The limit on locked memory, which registered memory counts against.

use rustix::mm::{self, MapFlags, MlockFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// The bytes that this process may register, or `None` if there is no limit.
pub fn lock_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    // CAP_IPC_LOCK lifts the limit, but not inside a user namespace, so only an attempt tells.
    let beyond = (limit as usize).checked_add(rustix::param::page_size());
    (!beyond.is_some_and(can_lock)).then_some(limit)
}

/// Whether `len` bytes can be locked. The test allocates no memory, since it never touches the pages.
fn can_lock(len: usize) -> bool {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel picks the range, and nothing else learns of it before it is unmapped.
    unsafe {
        mm::mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::READ, flags).is_ok_and(|start| {
            let locked = mm::mlock_with(start, len, MlockFlags::ONFAULT);
            let _ = mm::munmap(start, len);
            locked.is_ok()
        })
    }
}
