//! A layer's workspace, and the dry run that measures it.

use crate::tensor::{Arena, RawView};
use crate::{DType, Device, DevicePtr, Result, Stream, Tensor, TensorSpec, ViewMut, error::ensure};

/// A workspace that is being carved. In an imagined one a step only takes its pieces, and does not run.
pub(super) struct Space {
    arena: Arena,
    device: Device,
    pub is_real: bool,
}

impl Space {
    /// At an address that no real tensor has.
    pub fn imagined(stream: &Stream) -> Self {
        Self { arena: Arena::new(DevicePtr::new(1 << 62)), device: stream.device(), is_real: false }
    }

    /// Somewhere else again, for the arguments of an imagined call.
    pub fn imagined_arguments(stream: &Stream) -> Self {
        Self { arena: Arena::new(DevicePtr::new(1 << 61)), ..Self::imagined(stream) }
    }

    pub fn take(&mut self, spec: TensorSpec) -> RawView {
        RawView::dense(self.device, self.arena.take_bytes(spec.bytes()), spec)
    }

    pub fn bytes(&mut self, bytes: usize) -> RawView {
        self.take(TensorSpec::of(DType::U8, &[bytes]))
    }

    /// Calls `run` with a workspace of `bytes`, if this one is real.
    pub fn lend(&mut self, bytes: usize, run: impl FnOnce(Option<ViewMut<'_>>) -> Result<()>) -> Result<()> {
        let workspace = ViewMut::new(self.bytes(bytes));
        if self.is_real { run(Some(workspace)) } else { Ok(()) }
    }

    /// The bytes that hold what was taken, wherever they start.
    pub fn needed(&self) -> usize {
        self.arena.used() + Arena::ALIGNMENT
    }
}

/// The caller's workspace if it is large enough, and else one that is allocated in stream order.
pub(super) struct Workspace<'a> {
    stream: &'a Stream,
    start: DevicePtr,
    _owned: Option<Tensor>,
}

impl<'a> Workspace<'a> {
    pub fn new(stream: &'a Stream, given: Option<ViewMut<'a>>, bytes: usize) -> Result<Self> {
        if let Some(given) = given {
            ensure!(given.raw.is_dense(), "workspace has strides {:?}: expected no gaps", given.strides());
            if given.spec().bytes() >= bytes {
                return Ok(Self { stream, start: given.ptr(), _owned: None });
            }
        }
        let owned = Tensor::empty(stream, TensorSpec::new(DType::U8, &[bytes])?)?;
        Ok(Self { stream, start: owned.ptr(), _owned: Some(owned) })
    }

    /// All of it, from its start.
    pub fn space(&self) -> Space {
        let start = DevicePtr::new(self.start.address().next_multiple_of(Arena::ALIGNMENT as u64));
        Space { arena: Arena::new(start), device: self.stream.device(), is_real: true }
    }
}
