//! Copies what a route cannot take into the workspace, and its results back out.

use crate::tensor::{Arena, RawView, Source, copy};
use crate::{DType, DevicePtr, Result, Stream, Tensor, TensorSpec, ViewMut, error::ensure};

/// What a GPU route needs of a tensor. The CPU route takes any strides and float dtype, except where it needs `Flat`.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Need {
    /// Aligned elements.
    Any,
    /// Aligned elements with no gaps.
    Flat,
    /// This dtype, in rows of stride 1 whose address and pitches are positive multiples of 16 bytes.
    Rows(DType),
    /// This dtype, with no gaps and from a multiple of 16 bytes.
    Dense(DType),
}

impl Need {
    pub(crate) fn is_met(self, view: &RawView) -> bool {
        let is_pitch = |&stride: &i64| {
            let bytes = stride * view.dtype().size() as i64;
            bytes % 16 == 0 && (1..1 << 40).contains(&bytes)
        };
        match self {
            Self::Any => view.is_aligned(),
            Self::Flat => view.is_aligned() && view.is_dense(),
            Self::Rows(_) | Self::Dense(_) if view.device == crate::Device::Cpu => view.is_aligned(),
            Self::Rows(dtype) | Self::Dense(dtype) if view.dtype() != dtype || !view.ptr.is_aligned_to(16) => false,
            Self::Rows(_) => matches!(view.strides(), [pitches @ .., 1] if pitches.iter().all(is_pitch)),
            Self::Dense(_) => view.is_dense(),
        }
    }

    fn applied_to(self, spec: TensorSpec) -> TensorSpec {
        match self {
            Self::Any | Self::Flat => spec,
            Self::Rows(dtype) | Self::Dense(dtype) => spec.with_dtype(dtype),
        }
    }
}

/// The workspace of one call, and the copies around it.
///
/// An operation describes its tensors twice with the same code: to [`Staging::measure`], and then to [`Staging::run`].
pub(crate) struct Staging<'a> {
    stream: &'a Stream,
    arena: Arena,
    before: Vec<(Source, RawView)>,
    after: Vec<(Source, RawView)>,
}

impl<'a> Staging<'a> {
    fn new(stream: &'a Stream, base: DevicePtr) -> Self {
        Self { stream, arena: Arena::new(base), before: Vec::new(), after: Vec::new() }
    }

    /// The bytes of workspace that a call needs, wherever they start.
    pub(crate) fn measure<T>(stream: &'a Stream, describe: impl Fn(&mut Self) -> T) -> usize {
        let mut staging = Self::new(stream, DevicePtr::NULL);
        describe(&mut staging);
        staging.bytes()
    }

    /// Copies inputs in, runs `route` on what `describe` returned, and copies outputs back. Without a `workspace`, it
    /// allocates one if any is needed.
    ///
    /// # Safety
    /// What `describe` names is alive on the stream's device. Its outputs and the workspace overlap nothing.
    pub(crate) unsafe fn run<T>(
        stream: &'a Stream,
        workspace: Option<ViewMut<'_>>,
        describe: impl Fn(&mut Self) -> T,
        route: impl FnOnce(&T) -> Result<()>,
    ) -> Result<()> {
        let mut staging = Self::new(stream, DevicePtr::NULL);
        let call = describe(&mut staging);
        let bytes = staging.bytes();
        if bytes == 0 {
            return route(&call);
        }
        let owned;
        let start = match workspace {
            Some(workspace) => {
                let given = workspace.spec().bytes();
                ensure!(workspace.raw.is_dense(), "workspace has strides {:?}: expected no gaps", workspace.strides());
                ensure!(given >= bytes, "workspace has {given} bytes, but this call needs {bytes}");
                workspace.ptr()
            }
            None => {
                owned = Tensor::empty(stream, TensorSpec::new(DType::U8, &[bytes])?)?;
                owned.ptr()
            }
        };
        staging = Self::new(stream, DevicePtr::new(start.address().next_multiple_of(Arena::ALIGNMENT as u64)));
        let call = describe(&mut staging);
        // SAFETY: each copy is between a tensor that the caller vouches for and its own piece of the workspace.
        let copy_all = |copies: &[_]| copies.iter().try_for_each(|&(from, to)| unsafe { copy(stream, from, to) });
        copy_all(&staging.before)?;
        route(&call)?;
        copy_all(&staging.after)
    }

    fn bytes(&self) -> usize {
        match self.arena.used() {
            0 => 0,
            used => used + Arena::ALIGNMENT,
        }
    }

    /// Bytes for the route itself.
    pub(crate) fn reserve(&mut self, bytes: usize) -> DevicePtr {
        self.arena.take_bytes(bytes)
    }

    /// A dense tensor for a result that nobody asked for.
    pub(crate) fn scratch(&mut self, spec: TensorSpec) -> RawView {
        RawView::dense(self.stream.device(), self.reserve(spec.bytes()), spec)
    }

    /// A dense tensor of one value.
    pub(crate) fn constant(&mut self, spec: TensorSpec, value: f32) -> RawView {
        let filled = self.scratch(spec);
        self.before.push((Source::Constant(value), filled));
        filled
    }

    /// The view itself if it meets the need, and else a dense copy.
    pub(crate) fn input(&mut self, view: RawView, need: Need) -> RawView {
        if need.is_met(&view) {
            return view;
        }
        let staged = self.scratch(need.applied_to(view.spec()));
        self.before.push((Source::View(view), staged));
        staged
    }

    /// The view itself if it meets the need, and else a dense tensor that will be copied into it.
    pub(crate) fn output(&mut self, view: RawView, need: Need) -> RawView {
        if need.is_met(&view) {
            return view;
        }
        let staged = self.scratch(need.applied_to(view.spec()));
        self.after.push((Source::View(staged), view));
        staged
    }
}

/// All that happens without tokens: a state, or its gradient, goes from one end to the other, and the rest is zero.
///
/// # Safety
/// The views are alive on the stream's device, and those that are written overlap nothing.
pub(crate) unsafe fn pass_state(
    stream: &Stream,
    from: Option<RawView>,
    to: Option<&RawView>,
    zeros: &[Option<&RawView>],
) -> Result<()> {
    let zeros = zeros.iter().flatten().map(|&view| (Source::ZERO, view));
    let mut copies = zeros.chain(to.map(|to| (Source::or_zero(from), to)));
    // SAFETY: the caller's promise.
    copies.try_for_each(|(source, target)| unsafe { copy(stream, source, *target) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    fn is_taken(need: Need, address: u64, strides: [i64; 3]) -> bool {
        let spec = TensorSpec::of(DType::BF16, &[4, 2, 8]);
        need.is_met(&RawView::strided(Device::Cuda(0), DevicePtr::new(address), spec, &strides).unwrap())
    }

    #[test]
    fn slices_of_a_projection_are_taken_without_a_copy() {
        assert!(is_taken(Need::Rows(DType::BF16), 4096 + 32, [48, 8, 1]));
        assert!(is_taken(Need::Rows(DType::BF16), 4096, [8, 32, 1]));
        assert!(!is_taken(Need::Dense(DType::BF16), 4096, [48, 8, 1]));
    }

    #[test]
    fn rows_that_the_copy_engine_cannot_read_are_staged() {
        for strides in [[17, 8, 1], [0, 8, 1], [-16, 8, 1], [32, 16, 2], [1 << 39, 8, 1]] {
            assert!(!is_taken(Need::Rows(DType::BF16), 1 << 20, strides), "{strides:?}");
        }
        assert!(!is_taken(Need::Rows(DType::BF16), 4098, [16, 8, 1]));
        assert!(!is_taken(Need::Rows(DType::F32), 4096, [16, 8, 1]));
        assert!(!is_taken(Need::Any, 4097, [16, 8, 1]));
    }
}
