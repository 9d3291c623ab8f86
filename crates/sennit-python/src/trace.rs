//! Reports routes to `sennit._core.trace`. No Python code runs unless a trace is open or a call leaves the tuned route.

use std::fmt::Display;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;
use sennit::{Choice, Route};

use crate::error::Result;

const MODULE: &str = "sennit._core.trace";

/// Runs a pass without the GIL, and reports its route.
pub fn run(
    py: Python<'_>,
    op: impl Display + Copy,
    choice: Choice,
    pass: impl FnOnce() -> sennit::Result<()> + Send,
) -> Result<()> {
    warn_of_fallback(py, op, choice)?;
    py.detach(pass)?;
    Ok(record(py, op, choice.route, choice.reason)?)
}

/// Reports the route of work that is already queued, for a call that learns it only by running.
pub fn report(py: Python<'_>, choice: Choice) -> Result<()> {
    record(py, choice.op, choice.route, choice.reason)?;
    Ok(warn_of_fallback(py, choice.op, choice)?)
}

/// Comes before the work, so that a warning that is set to raise leaves nothing written.
fn warn_of_fallback(py: Python<'_>, op: impl Display, choice: Choice) -> PyResult<()> {
    static WARN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if choice.fell_back {
        WARN.import(py, MODULE, "warn_of_fallback")?.call1((op.to_string(), choice.route.name(), choice.reason))?;
    }
    Ok(())
}

fn record(py: Python<'_>, op: impl Display, route: Route, reason: &str) -> PyResult<()> {
    static OPEN_TRACES: PyOnceLock<Py<PyList>> = PyOnceLock::new();
    if !OPEN_TRACES.import(py, MODULE, "open_traces")?.is_empty() {
        py.import(MODULE)?.call_method1("record", (op.to_string(), route.name(), reason))?;
    }
    Ok(())
}
