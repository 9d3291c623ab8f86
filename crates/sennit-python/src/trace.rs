//! Reports routes to `sennit._trace`. No Python code runs unless a trace is open or a call leaves the tuned route.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;
use sennit::{Choice, Route};

const MODULE: &str = "sennit._trace";

/// Comes before the work, so that a warning that is set to raise leaves nothing written.
pub fn warn_of_fallback(py: Python<'_>, op: &str, choice: Choice) -> PyResult<()> {
    static WARN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if choice.fell_back {
        WARN.import(py, MODULE, "warn_of_fallback")?.call1((op, choice.route.name(), choice.reason))?;
    }
    Ok(())
}

pub fn record(py: Python<'_>, op: &str, route: Route, reason: &str) -> PyResult<()> {
    static OPEN_TRACES: PyOnceLock<Py<PyList>> = PyOnceLock::new();
    if !OPEN_TRACES.import(py, MODULE, "open_traces")?.is_empty() {
        py.import(MODULE)?.call_method1("record", (op, route.name(), reason))?;
    }
    Ok(())
}
