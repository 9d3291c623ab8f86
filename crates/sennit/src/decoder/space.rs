//! A pass's workspace, and the dry run that measures it.

use crate::tensor::{Arena, RawView};
use crate::{DType, Device, DevicePtr, Result, Stream, Tensor, TensorSpec, ViewMut, error::ensure};

/// A workspace that is being carved. In an imagined one a step only takes its pieces, and does not run.
#[derive(Clone)]
pub(crate) struct Space {
    start: DevicePtr,
    device: Device,
    /// Setting it back frees the pieces that were taken since.
    pub used: usize,
    peak: usize,
    pub is_real: bool,
}

impl Space {
    /// At an address that no real tensor has.
    pub fn imagined(stream: &Stream) -> Self {
        Self { start: DevicePtr::new(1 << 62), device: stream.device(), used: 0, peak: 0, is_real: false }
    }

    /// Somewhere else again, for the arguments of an imagined call.
    pub fn imagined_arguments(stream: &Stream) -> Self {
        Self { start: DevicePtr::new(1 << 61), ..Self::imagined(stream) }
    }

    /// The caller's workspace if it has `bytes`, and else a tensor that is allocated in stream order.
    pub fn real(stream: &Stream, given: Option<&ViewMut<'_>>, bytes: usize) -> Result<(Self, Option<Tensor>)> {
        if let Some(given) = given {
            ensure!(given.raw.is_dense(), "workspace has strides {:?}: expected no gaps", given.strides());
        }
        let (start, owned) = match given.filter(|given| given.spec().bytes() >= bytes) {
            Some(given) => (given.ptr(), None),
            None => Tensor::empty(stream, TensorSpec::new(DType::U8, &[bytes])?).map(|new| (new.ptr(), Some(new)))?,
        };
        let start = DevicePtr::new(start.address().next_multiple_of(Arena::ALIGNMENT as u64));
        Ok((Self { start, is_real: true, ..Self::imagined(stream) }, owned))
    }

    pub fn take(&mut self, spec: TensorSpec) -> RawView {
        let piece = RawView::dense(self.device, self.start.add_bytes(self.used), spec);
        self.used += spec.bytes().next_multiple_of(Arena::ALIGNMENT);
        self.peak = self.peak.max(self.used);
        piece
    }

    pub fn bytes(&mut self, bytes: usize) -> RawView {
        self.take(TensorSpec::of(DType::U8, &[bytes]))
    }

    /// The bytes that hold what was taken, wherever they start.
    pub fn needed(&self) -> usize {
        self.peak + Arena::ALIGNMENT
    }
}
