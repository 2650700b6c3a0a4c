//! Helper threads for copies that one core cannot keep up with.

use crate::fork::PerProcess;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Together with the caller, these threads saturate the memory channels of one CPU socket.
const MAX_HELPERS: usize = 7;

struct Helpers {
    pool: rayon_core::ThreadPool,
    /// How many helpers no caller has reserved.
    idle: AtomicUsize,
}

static HELPERS: PerProcess<Option<Helpers>> = PerProcess::new(|| {
    let count = (std::thread::available_parallelism().ok()?.get() - 1).min(MAX_HELPERS);
    if count == 0 {
        return None;
    }
    let builder = rayon_core::ThreadPoolBuilder::new().num_threads(count);
    let pool = builder.thread_name(|index| format!("tt-copy-{index}")).build().ok()?;
    Some(Helpers { pool, idle: AtomicUsize::new(count) })
});

/// The most threads that work on one call, the caller's included.
pub fn max_threads() -> usize {
    1 + HELPERS.get().as_ref().map_or(0, |helpers| helpers.pool.current_num_threads())
}

/// Calls `work` once on this thread and on each of up to `max_helpers` others, with the number of threads.
///
/// Only idle helpers are asked, so that no caller waits behind another's copy.
fn on_threads(max_helpers: usize, work: impl Fn(usize) + Sync) {
    let Some(helpers) = (max_helpers > 0).then(|| HELPERS.get().as_ref()).flatten() else {
        return work(1);
    };
    let take = |idle: usize| idle.saturating_sub(max_helpers);
    let taken = helpers.idle.update(Ordering::Relaxed, Ordering::Relaxed, take).min(max_helpers);
    helpers.pool.in_place_scope(|scope| {
        for _ in 0..taken {
            scope.spawn(|_| {
                work(1 + taken);
                helpers.idle.fetch_add(1, Ordering::Relaxed);
            });
        }
        work(1 + taken);
    });
}

/// Calls `work` on every task, on this thread and up to `max_helpers` idle ones.
pub fn for_each<T: Send>(tasks: &mut [T], max_helpers: usize, work: impl Fn(&mut T) + Sync) {
    let wanted = max_helpers.min(tasks.len().saturating_sub(1));
    if wanted == 0 {
        return tasks.iter_mut().for_each(work);
    }
    let queue = Mutex::new(tasks.iter_mut());
    on_threads(wanted, |_| std::iter::from_fn(|| queue.lock().next()).for_each(&work));
}

/// Divides the tasks among this thread and up to `max_helpers` idle ones, for work that takes its tasks in
/// turns. Each thread calls `work` with its share, and with the number of threads.
pub fn in_groups<T: Send>(
    tasks: &mut [T],
    max_helpers: usize,
    work: impl Fn(&mut [T], usize) + Sync,
) {
    let wanted = max_helpers.min(tasks.len().saturating_sub(1));
    let undivided = Mutex::new((tasks, 0));
    on_threads(wanted, |threads| {
        let group = {
            let (rest, groups) = &mut *undivided.lock();
            let len = rest.len() / (threads - *groups);
            *groups += 1;
            rest.split_off_mut(..len).expect("it is a part of the rest")
        };
        work(group, threads)
    });
}

/// Runs `background` on a new thread while this one runs `main`. If no thread can be started, it runs
/// `background` first.
pub fn beside<A: Send, B>(
    background: impl FnOnce() -> A + Send,
    main: impl FnOnce() -> B,
) -> (A, B) {
    let background = Mutex::new(Some(background));
    let run = || background.lock().take().expect("it runs once")();
    std::thread::scope(|scope| match std::thread::Builder::new().spawn_scoped(scope, run) {
        Ok(thread) => {
            let result = main();
            (thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), result)
        }
        Err(_) => (run(), main()),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    #[cfg_attr(miri, ignore = "the helper threads outlive the test")]
    fn runs_every_task_once() {
        for helpers in [0, 1, 100] {
            let mut tasks = vec![0; 1000];
            super::for_each(&mut tasks, helpers, |count| *count += 1);
            assert_eq!(tasks, [1; 1000]);
        }
    }
}
