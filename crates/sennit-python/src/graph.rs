//! A CUDA graph of whatever Python queues, torch's kernels included.

use pyo3::prelude::*;

use crate::caller::{Caller, Object};
use crate::error::{Result, guard};

/// It runs on the stream that was current when it was made. Python keeps alive that stream and the memory that it uses.
#[pyclass(frozen, module = "sennit._native")]
pub struct Graph(sennit::Graph);

#[pymethods]
impl Graph {
    /// Calls `record` with the handle of a stream on `like`'s device, and keeps what it queues there.
    #[new]
    fn new(like: &Object<'_>, record: &Object<'_>) -> Result<Self> {
        guard(|| {
            let mut recorded = Ok(());
            let call = |stream: &sennit::Stream| {
                recorded = record.call1((stream.raw().expose_provenance(),)).map(drop);
                Ok(())
            };
            // SAFETY: this class is private, and its users hold the graph's memory whenever they launch it.
            let graph = unsafe { sennit::Graph::capture(Caller::of("like", like)?.stream(), call) };
            recorded?;
            Ok(Self(graph?))
        })
    }

    fn launch(&self, py: Python<'_>) -> Result<()> {
        guard(|| Ok(py.detach(|| self.0.launch())?))
    }
}
