//! Stream capture. The GPU's context must be current.

use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::check;
use super::sys;
use crate::Result;

const DOING: &str = "capturing a graph";

/// The idle streams for recording, since the default one cannot be captured. They are kept, because torch holds a
/// workspace for each stream that it has seen.
#[derive(Debug, Default)]
pub(super) struct Recorders(Mutex<Vec<usize>>);

impl Recorders {
    fn idle(&self) -> MutexGuard<'_, Vec<usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn begin(&self) -> Result<sys::CUstream> {
        let mut stream: sys::CUstream = ptr::with_exposed_provenance_mut(self.idle().pop().unwrap_or(0));
        // SAFETY: the first call writes one handle, and the others take it.
        unsafe {
            if stream.is_null() {
                check(sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32), DOING)?;
            }
            // In this mode libraries may still load, and other threads go on as they like.
            let status = sys::cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
            check(status, DOING).inspect_err(|_| _ = sys::cuStreamDestroy_v2(stream))?;
        }
        Ok(stream)
    }

    /// # Safety
    /// `stream` came from [`Self::begin`], and is not used again.
    pub(super) unsafe fn end(&self, stream: sys::CUstream) -> Result<sys::CUgraphExec> {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the caller's promise. The executable does not need the graph that it was made from.
        unsafe {
            let status = sys::cuStreamEndCapture(stream, &mut graph);
            self.idle().push(stream.expose_provenance());
            check(status, DOING)?;
            let status = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0);
            sys::cuGraphDestroy(graph);
            check(status, DOING)?;
        }
        Ok(executable)
    }
}
