//! The heap allocator of a node.
//!
//! The Python module holds both the client and the `tensortier` command, so the allocator is chosen
//! at run time. [`Allocator`] passes every request to the C library's `malloc` until
//! [`configure_for_node`] is called. A program that only uses the client therefore keeps its own
//! `malloc`, with the behaviour under `fork` that it expects.
//!
//! In a node, small blocks come from mimalloc. Its threads allocate without a shared lock, and
//! memory that one thread frees is reused by the others, so the index does not grow once for each
//! thread. It reads the page size at run time, so one build works with 4 KiB and 64 KiB pages.
//!
//! Large blocks stay with `malloc`, which gives each its own mapping. A growing vector is then
//! remapped without a second copy, and a freed one goes back to the system at once.

use libmimalloc_sys as mi;
use rustix::process::{Resource, getrlimit};
use std::alloc::{GlobalAlloc, Layout, System};
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Thread};
use std::time::Duration;

/// Blocks of this size or more are large.
const LARGE_BYTES: usize = 1 << 20;
/// mimalloc would make a separate mapping for a block with a much larger alignment.
const MAX_MIMALLOC_ALIGNMENT: usize = 4096;
/// How long free pages are kept before they go back to the system. With less, a node would fault in
/// the pages of QUIC's buffers and of replaced keys again and again.
const PURGE_DELAY: Duration = Duration::from_secs(5);

/// Once set, it is never cleared.
static USES_MIMALLOC: AtomicBool = AtomicBool::new(false);
/// Whether a block has been freed since the last purge.
static NEEDS_PURGE: AtomicBool = AtomicBool::new(false);
static PURGE_THREAD: OnceLock<Thread> = OnceLock::new();

/// The global allocator of every program that can run a node.
#[derive(Debug)]
pub struct Allocator;

/// Prepares the heap for a node's many threads. Call it once, before the first thread starts.
///
/// Under `ulimit -d` or `ulimit -v`, small blocks stay with `malloc` too. Those limits count address
/// space, which mimalloc reserves ahead for each thread and never returns, so the index could not
/// rely on its budget. A control group counts only memory that is in use, and needs no such care.
pub fn configure_for_node() -> io::Result<()> {
    configure_malloc();
    let is_limited = |resource| getrlimit(resource).current.is_some();
    if is_limited(Resource::Data) || is_limited(Resource::As) {
        return Ok(());
    }
    configure_mimalloc();
    // A start frees the buffers in which it has read the catalog while it builds the index. mimalloc
    // does not reuse them for smaller blocks, so they would add to the peak.
    purge_at_once_from(64 << 10);
    let purger = thread::Builder::new().name("tt-heap".into()).spawn(purge_forever)?;
    PURGE_THREAD.set(purger.thread().clone()).expect("the heap is configured only once");
    USES_MIMALLOC.store(true, Ordering::Release);
    Ok(())
}

/// Call it once the node has opened its tiers. From then on, free pages are kept for a moment, or each
/// chunk that QUIC sends would fault its pages in again.
pub fn finish_start() {
    purge_at_once_from(LARGE_BYTES);
}

/// Makes mimalloc return a free range of at least this size to the system without a delay.
fn purge_at_once_from(bytes: usize) {
    // SAFETY: the call only sets a parameter of the allocator, which is stored atomically.
    unsafe { mi::mi_option_set(mi::mi_option_arena_purge_immediate_size, (bytes >> 10) as _) };
}

fn configure_malloc() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these calls only set parameters of the allocator.
    unsafe {
        // glibc would otherwise reserve 64 MiB of address space for each thread, and a thread would
        // not reuse the memory that was freed in another's share.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BYTES as libc::c_int);
        // Without a few free MiB, each chunk that QUIC sends would fault its pages in again.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

fn configure_mimalloc() {
    // SAFETY: these calls only set parameters of the allocator, which no thread uses yet.
    unsafe {
        // Address space is reserved in steps that start at 64 MiB, and becomes writable only when it
        // is used. The default step of 1 GiB would count in full where overcommit is off.
        mi::mi_option_set(mi::mi_option_arena_reserve, 64 << 10);
        mi::mi_option_set(mi::mi_option_arena_eager_commit, 0);
        mi::mi_option_set(mi::mi_option_purge_delay, PURGE_DELAY.as_millis() as _);
        mi::mi_option_set(mi::mi_option_arena_purge_mult, 1);
        // These keep little free memory resident while the index turns over. A thread hands its full
        // pages to the others at once, and looks for its free pages ten times as often as by default.
        mi::mi_option_set(mi::mi_option_page_full_retain, 0);
        mi::mi_option_set(mi::mi_option_generic_collect, 1000);
        // Huge pages would make the unused part of each thread's share resident. mimalloc has been
        // initialised when the program was loaded, so this leaves them on for the rest of the process.
        mi::mi_option_disable(mi::mi_option_allow_thp);
    }
}

/// Returns free pages to the system. mimalloc does that only while it is being called, so a node
/// that has become idle would keep them. The thread waits for a request, since an idle node must use
/// no CPU.
fn purge_forever() {
    loop {
        thread::park();
        thread::sleep(PURGE_DELAY);
        NEEDS_PURGE.store(false, Ordering::SeqCst);
        // SAFETY: any thread may call this at any time.
        unsafe { mi::mi_collect(true) };
    }
}

/// Wakes the purge thread without allocating. Nearly every call only reads the flag.
#[inline]
fn request_purge() {
    if !NEEDS_PURGE.load(Ordering::Relaxed) {
        NEEDS_PURGE.store(true, Ordering::SeqCst);
        if let Some(thread) = PURGE_THREAD.get() {
            thread.unpark();
        }
    }
}

/// Whether a new block with this size and alignment comes from mimalloc.
#[inline]
fn goes_to_mimalloc(size: usize, alignment: usize) -> bool {
    USES_MIMALLOC.load(Ordering::Acquire)
        && size < LARGE_BYTES
        && alignment <= MAX_MIMALLOC_ALIGNMENT
}

/// The layout alone does not tell, since a small block may be older than [`configure_for_node`].
#[inline]
fn came_from_mimalloc(block: *mut u8, layout: Layout) -> bool {
    // SAFETY: the call accepts any address, and does not read from it.
    goes_to_mimalloc(layout.size(), layout.align())
        && unsafe { mi::mi_any_heap_contains(block.cast()) }
}

// SAFETY: both allocators meet the trait's contract, and a block is resized and freed only by the
// one that it came from.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller passes a layout that is not empty.
        unsafe {
            if goes_to_mimalloc(layout.size(), layout.align()) {
                mi::mi_malloc_aligned(layout.size(), layout.align()).cast()
            } else {
                System.alloc(layout)
            }
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller passes a layout that is not empty.
        unsafe {
            if goes_to_mimalloc(layout.size(), layout.align()) {
                mi::mi_zalloc_aligned(layout.size(), layout.align()).cast()
            } else {
                System.alloc_zeroed(layout)
            }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller passes a live block of this allocator, with its layout.
        unsafe {
            if came_from_mimalloc(block, layout) {
                mi::mi_free(block.cast());
                request_purge();
            } else {
                System.dealloc(block, layout);
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let alignment = layout.align();
        // SAFETY: the caller passes a live block of this allocator, with its layout, and a size that
        // makes a valid layout. A block that moves is copied only as far as both sizes reach.
        unsafe {
            match (came_from_mimalloc(block, layout), goes_to_mimalloc(new_size, alignment)) {
                (true, true) => mi::mi_realloc_aligned(block.cast(), new_size, alignment).cast(),
                (false, false) => System.realloc(block, layout, new_size),
                (true, false) | (false, true) => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(new_size, alignment));
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, layout.size().min(new_size));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}
