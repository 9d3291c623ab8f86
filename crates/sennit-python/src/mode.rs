//! Whether a call is batch invariant. `sennit._core.mode` decides, and is not asked before its first block.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use sennit::Route;

static DECIDE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// Follows the name of a route, or of its setting, in the mode.
pub const MARK: &str = " batch_invariant";

/// From now on, every call asks `decide` for its mode.
#[pyfunction]
pub fn follow_mode(py: Python<'_>, decide: Py<PyAny>) {
    DECIDE.get_or_init(py, || decide);
}

#[inline]
pub fn is_on(py: Python<'_>) -> PyResult<bool> {
    DECIDE.get(py).map_or(Ok(false), |decide| decide.bind(py).call0()?.is_truthy())
}

/// What a forward tells its backward.
pub fn marked(py: Python<'_>, route: Route, is_on: bool) -> Bound<'_, PyString> {
    if is_on { PyString::new(py, &format!("{route}{MARK}")) } else { PyString::new(py, route.name()) }
}

/// The inverse of [`marked`]. A text without a route's name gives only the mode.
pub fn unmarked(text: &str) -> sennit::Result<(Option<Route>, bool)> {
    let name = text.strip_suffix(MARK);
    let route = Some(name.unwrap_or(text)).filter(|name| !name.is_empty());
    Ok((route.map(str::parse).transpose()?, name.is_some()))
}
