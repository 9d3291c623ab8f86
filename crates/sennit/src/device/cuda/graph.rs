//! Stream capture. The GPU's context must be current.

use std::ptr;

use super::check;
use super::sys;
use crate::Result;

const DOING: &str = "capturing a graph";

/// A stream of its own, because the default one cannot be captured.
pub(super) fn begin() -> Result<sys::CUstream> {
    let mut stream = ptr::null_mut();
    // SAFETY: the first call writes one handle, and the others take it.
    unsafe {
        check(sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32), DOING)?;
        // In this mode libraries may still load, and other threads go on as they like.
        let status = sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        check(status, DOING).inspect_err(|_| _ = sys::cuStreamDestroy_v2(stream))?;
    }
    Ok(stream)
}

/// # Safety
/// `stream` came from [`begin`], and is not used again.
pub(super) unsafe fn end(stream: sys::CUstream) -> Result<sys::CUgraphExec> {
    let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the caller's promise. The executable does not need the graph that it was made from.
    unsafe {
        let status = sys::cuStreamEndCapture(stream, &mut graph);
        sys::cuStreamDestroy_v2(stream);
        check(status, DOING)?;
        let status = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0);
        sys::cuGraphDestroy(graph);
        check(status, DOING)?;
    }
    Ok(executable)
}
