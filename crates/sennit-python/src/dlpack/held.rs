//! Keeps other libraries' tensors alive until the work that uses them is done.
//!
//! A library frees memory in the order of its own stream, and does not know of the work that we queued on another.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use sennit::{Mark, Stream};

static HELD: Mutex<Vec<(Mark, Vec<Py<PyAny>>)>> = Mutex::new(Vec::new());

/// Holds `owners` until what is now queued on `stream` has run. A graph's memory is its user's to keep.
pub fn hold(py: Python<'_>, stream: &Stream, owners: Vec<Py<PyAny>>) {
    match Mark::new(stream) {
        Ok(mark) => HELD.lock().unwrap_or_else(PoisonError::into_inner).extend(mark.map(|mark| (mark, owners))),
        Err(_) => drop(stream.wait_for_device()),
    }
    release(py);
}

/// Lets go of those whose work is done.
pub fn release(_attached: Python<'_>) {
    let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
    let done: Vec<_> = held.extract_if(.., |(mark, _)| mark.is_reached()).collect();
    // A deleter may run Python code, which may call us.
    drop(held);
    drop(done);
}
