//! Launches a kernel as a graph of one node, whose parameters are set anew each time.
//!
//! That takes the host less time than a launch, and the GPU a little more. The GPU's context must be current.

use std::ptr;
use std::sync::Mutex;

use super::check;
use super::modules::RelaxedCapture;
use super::sys::{self, CUDA_KERNEL_NODE_PARAMS as Node, CUresult, CUstreamCaptureStatus};
use crate::Result;

const DOING: &str = "launching a kernel as a graph";
/// Further pairs of a kernel and a stream are launched as usual.
const MOST_GRAPHS: usize = 64;
/// This handle names another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

/// Each stream has its own, since a graph waits for its last launch. Handles live as long as the process.
struct Known {
    function: usize,
    stream: usize,
    node: usize,
    executable: usize,
}

#[derive(Default)]
pub(super) struct Relauncher(Mutex<Vec<Known>>);

impl Relauncher {
    /// Returns false if it has queued nothing: in a capture, or while another thread is here.
    ///
    /// # Safety
    /// The kernel may be launched with these parameters on this stream.
    pub(super) unsafe fn launch(&self, stream: sys::CUstream, kernel: &Node) -> Result<bool> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        // SAFETY: it writes one status.
        let is_free = unsafe { sys::cuStreamIsCapturing(stream, &mut status) } == CUresult::CUDA_SUCCESS
            && status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (true, Ok(mut graphs)) = (is_free && stream.addr() != PER_THREAD_STREAM, self.0.try_lock()) else {
            return Ok(false);
        };
        let place = graphs.iter().position(|it| (it.function, it.stream) == (kernel.func.addr(), stream.addr()));
        let known = match place {
            Some(place) => &graphs[place],
            None if graphs.len() >= MOST_GRAPHS => return Ok(false),
            None => {
                // SAFETY: the caller's promise.
                graphs.push(unsafe { Known::new(stream, kernel) }?);
                &graphs[graphs.len() - 1]
            }
        };
        let (executable, node) = (known.executable as sys::CUgraphExec, known.node as sys::CUgraphNode);
        // SAFETY: the caller's promise, and the lock is held. Launches that are queued keep their parameters.
        unsafe {
            check(sys::cuGraphExecKernelNodeSetParams_v2(executable, node, kernel), DOING)?;
            check(sys::cuGraphLaunch(executable, stream), DOING).map(|()| true)
        }
    }
}

impl Known {
    /// # Safety
    /// The kernel's parameters are alive.
    unsafe fn new(stream: sys::CUstream, kernel: &Node) -> Result<Self> {
        let _capture = RelaxedCapture::begin()?;
        let (mut graph, mut node, mut executable) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: each call writes one handle. The graph is kept, since its node names that of the executable.
        unsafe {
            check(sys::cuGraphCreate(&mut graph, 0), DOING)?;
            check(sys::cuGraphAddKernelNode_v2(&mut node, graph, ptr::null(), 0, kernel), DOING)
                .and_then(|()| check(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0), DOING))
                .inspect_err(|_| _ = sys::cuGraphDestroy(graph))?;
        }
        let (function, stream) = (kernel.func.addr(), stream.addr());
        Ok(Self { function, stream, node: node as usize, executable: executable as usize })
    }
}
