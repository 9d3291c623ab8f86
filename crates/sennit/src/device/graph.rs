//! Work that is recorded once and queued many times.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};

use super::{Device, Stream, driver::GraphHandle};
use crate::{Result, error::ensure};

/// A CUDA graph: a sequence of calls that costs the host one launch.
#[derive(Debug)]
pub struct Graph {
    stream: Stream,
    /// The driver lets one thread at a time use a graph.
    handle: Mutex<GraphHandle>,
}

impl Graph {
    /// Records what `record` queues on the stream that it is given, and runs none of it. `stream` is a GPU's.
    ///
    /// # Safety
    ///
    /// `record` keeps no clone of its stream and no tensor made on it. Whenever the graph runs, the memory that the
    /// recorded calls borrowed is alive, and is used by nothing else in a way that those borrows would forbid.
    pub unsafe fn capture(stream: &Stream, record: impl FnOnce(&Stream) -> Result<()>) -> Result<Self> {
        ensure!(stream.device() != Device::Cpu, "a graph needs a GPU: on the CPU, make the calls themselves");
        let (driver, mut recording) = (stream.gpu()?, stream.clone());
        recording.handle = driver.begin_capture()?;
        let recorded = panic::catch_unwind(AssertUnwindSafe(|| record(&recording)));
        // SAFETY: the stream is being captured, and the caller kept nothing that uses it.
        let handle = unsafe { driver.end_capture(recording.handle) };
        let graph = handle.map(|handle| Self { stream: stream.clone(), handle: Mutex::new(handle) });
        recorded.unwrap_or_else(|payload| panic::resume_unwind(payload)).and(graph)
    }

    /// Queues the recorded work on the stream that [`Self::capture`] was given.
    pub fn launch(&self) -> Result<()> {
        self.stream.raise_fault()?;
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the promise made to `capture`, and the lock is held.
        unsafe { self.stream.gpu()?.launch_graph(self.stream.handle, *handle) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let handle = *self.handle.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the handle is ours. It fails only once the context is lost, and the graph with it.
        drop(self.stream.gpu().and_then(|driver| unsafe { driver.destroy_graph(handle) }));
    }
}
