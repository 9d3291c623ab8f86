//! Captured work. The default stream runs what it is given, and every other stream is a recording.

use sennit::hook::{Driver, Gemm, GraphHandle, KernelEntry, Launch, StreamHandle, TensorMap};
use sennit::{DevicePtr, Error, Result};

#[derive(Clone)]
pub(crate) enum Command {
    /// The parameters are kept in tensor maps for their alignment.
    Launch(&'static KernelEntry, Launch, Vec<TensorMap>),
    Memset(DevicePtr, u8, usize),
    Gemm(Gemm),
}

impl Command {
    /// # Safety
    /// `params` points to the kernel's parameters.
    pub(crate) unsafe fn launch(kernel: &'static KernelEntry, launch: Launch, params: *const u8) -> Self {
        let mut copy = vec![TensorMap::default(); kernel.params_bytes.div_ceil(size_of::<TensorMap>())];
        // SAFETY: the caller's promise, and the copy has room.
        unsafe { copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(params, kernel.params_bytes) };
        Self::Launch(kernel, launch, copy)
    }

    /// # Safety
    /// As for the call that was recorded.
    pub(crate) unsafe fn run(&self, driver: &dyn Driver, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Launch(kernel, launch, params) => {
                    driver.launch(stream, kernel, *launch, params.as_ptr().cast(), false)
                }
                &Self::Memset(target, value, bytes) => driver.memset(stream, target, value, bytes),
                Self::Gemm(gemm) => driver.gemm(stream, gemm),
            }
        }
    }
}

/// Recording n is both stream n and graph n, counted from 1.
#[derive(Default)]
pub(crate) struct Recordings(Vec<Vec<Command>>);

impl Recordings {
    pub(crate) fn begin(&mut self) -> StreamHandle {
        self.0.push(Vec::new());
        self.0.len()
    }

    /// Whether the stream is a recording, which has then taken the command.
    pub(crate) fn record(&mut self, stream: StreamHandle, command: impl FnOnce() -> Command) -> bool {
        stream.checked_sub(1).map(|index| self.0[index].push(command())).is_some()
    }

    /// Fails on a recording, so that tests see what a graph should not hold.
    pub(crate) fn refuse(stream: StreamHandle, what: &str) -> Result<()> {
        if stream == 0 { Ok(()) } else { Err(Error::Runtime(format!("{what} was made while a graph was captured"))) }
    }

    pub(crate) fn commands(&self, graph: GraphHandle) -> Vec<Command> {
        self.0[graph - 1].clone()
    }
}
