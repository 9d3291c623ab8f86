//! The threads of the CPU route.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, process, ptr, thread};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::denormals;
use crate::{Error, Result};

const MAX_THREADS: usize = 1024;

/// The threads that help a caller, and the process in which they exist.
struct Pool {
    process: u32,
    helpers: Option<ThreadPool>,
}

/// Runs `work` on every task, on the caller's thread and the pool's, with denormals flushed to zero.
///
/// Each thread makes one `scratch` for all the tasks that it takes. Which thread takes a task is left to chance, so
/// results repeat only if no task depends on another or on what was left in the scratch.
pub(crate) fn for_each<Task: Send, Scratch>(
    tasks: impl Iterator<Item = Task> + Send,
    count: usize,
    scratch: impl Fn() -> Scratch + Sync,
    work: impl Fn(&mut Scratch, Task) + Sync,
) -> Result<()> {
    let tasks = Mutex::new(tasks);
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    let drain = || {
        let mut own = None;
        denormals::flushed(&mut || {
            while let Some(task) = next() {
                work(own.get_or_insert_with(&scratch), task);
            }
        });
    };
    match &Pool::current()?.helpers {
        Some(helpers) if count > 1 => helpers.in_place_scope(|scope| {
            for _ in 0..helpers.current_num_threads().min(count - 1) {
                scope.spawn(|_| drain());
            }
            drain();
        }),
        _ => drain(),
    }
    Ok(())
}

/// How many threads [`for_each`] may use. It may size tasks, but must change no result.
pub(crate) fn threads() -> Result<usize> {
    Ok(1 + Pool::current()?.helpers.as_ref().map_or(0, ThreadPool::current_num_threads))
}

impl Pool {
    /// A forked child inherits the pool but none of its threads, so it starts its own. No lock guards this, because a
    /// fork could catch the lock held.
    fn current() -> Result<&'static Self> {
        static CURRENT: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());
        loop {
            let seen = CURRENT.load(Ordering::Acquire);
            // SAFETY: a pool that was published is never freed.
            if let Some(pool) = unsafe { seen.as_ref() }.filter(|pool| pool.process == process::id()) {
                return Ok(pool);
            }
            let fresh = Box::into_raw(Box::new(Self::start()?));
            if CURRENT.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread published first, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    fn start() -> Result<Self> {
        let variable = |name| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let threads = thread_count(variable("SENNIT_NUM_THREADS").as_deref(), variable("OMP_NUM_THREADS").as_deref())?;
        let builder = ThreadPoolBuilder::new().num_threads(threads - 1).thread_name(|i| format!("sennit-{i}"));
        let helpers = (threads > 1).then(|| builder.build()).transpose().map_err(|error| {
            Error::Runtime(format!("could not start {threads} threads ({error}): lower SENNIT_NUM_THREADS"))
        })?;
        Ok(Self { process: process::id(), helpers })
    }
}

/// Our own variable must be valid. OpenMP's, a list by nesting level, is only a hint.
fn thread_count(ours: Option<&str>, open_mp: Option<&str>) -> Result<usize> {
    let parse = |text: &str| text.trim().parse().ok().filter(|count| (1..=MAX_THREADS).contains(count));
    if let Some(text) = ours.filter(|text| !text.is_empty()) {
        return parse(text).ok_or_else(|| {
            Error::Value(format!("SENNIT_NUM_THREADS is {text:?}: expected a whole number from 1 to {MAX_THREADS}"))
        });
    }
    let hint = open_mp.and_then(|list| parse(list.split(',').next()?));
    Ok(hint.unwrap_or_else(|| thread::available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_variable_wins_and_must_be_valid() {
        assert_eq!(thread_count(Some("3"), Some("5")), Ok(3));
        assert_eq!(thread_count(Some(""), Some("5,2")), Ok(5));
        assert_eq!(thread_count(None, Some("many")), thread_count(None, None));
        for text in ["0", "-1", "many", "1025"] {
            assert!(thread_count(Some(text), None).unwrap_err().to_string().contains("SENNIT_NUM_THREADS"));
        }
    }

    #[test]
    fn every_task_runs_once() {
        let mut runs = [0; 100];
        for_each(runs.iter_mut(), 100, || (), |(), runs| *runs += 1).unwrap();
        assert_eq!(runs, [1; 100]);
    }
}
