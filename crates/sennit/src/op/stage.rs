//! Copies what a route cannot take into the workspace, and its results back out.

use super::{Field, Kind, Rule, Tensors};
use crate::tensor::{Arena, RawView, Source, copy};
use crate::{DType, DevicePtr, Result, Stream, TensorSpec, ViewMut};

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
    /// Aligned elements, which on a GPU are not fp64.
    Weight,
    /// `[..., H, M]` shown as `[batch, H, M]`, which the heads of a wider projection's slice can be. If `in_pieces`,
    /// these are `Rows` of the tensor's own dtype.
    Stack { in_pieces: bool },
}

impl Need {
    pub(crate) fn is_met(self, view: &RawView) -> bool {
        let is_pitch = |&stride: &i64| {
            let bytes = stride * view.dtype().size() as i64;
            bytes % 16 == 0 && (1..1 << 40).contains(&bytes)
        };
        match self {
            Self::Weight if view.dtype() == DType::F64 => Self::Dense(DType::F32).is_met(view),
            Self::Stack { in_pieces } => view
                .as_stack()
                .is_some_and(|rows| if in_pieces { Self::Rows(view.dtype()).is_met(&rows) } else { rows.is_aligned() }),
            Self::Any | Self::Weight => view.is_aligned(),
            Self::Flat => view.is_aligned() && view.is_dense(),
            Self::Rows(_) | Self::Dense(_) if view.device == crate::Device::Cpu => view.is_aligned(),
            Self::Rows(dtype) | Self::Dense(dtype) if view.dtype() != dtype || !view.ptr.is_aligned_to(16) => false,
            Self::Rows(_) => matches!(view.strides(), [pitches @ .., 1] if pitches.iter().all(is_pitch)),
            Self::Dense(_) => view.is_dense(),
        }
    }

    fn applied_to(self, spec: TensorSpec) -> TensorSpec {
        match self {
            Self::Weight if spec.dtype() == DType::F64 => spec.with_dtype(DType::F32),
            Self::Any | Self::Flat | Self::Weight | Self::Stack { .. } => spec,
            Self::Rows(dtype) | Self::Dense(dtype) => spec.with_dtype(dtype),
        }
    }

    /// A view that meets the need, as the route sees it.
    #[inline]
    fn shown(self, view: RawView) -> RawView {
        match self {
            Self::Stack { .. } => view.as_stack().expect("its batches are evenly spaced"),
            _ => view,
        }
    }
}

/// The workspace of one call, and the copies around it.
///
/// An operation describes its tensors to it once to measure the workspace, and once more to place them in it.
pub(crate) struct Staging<'a> {
    stream: &'a Stream,
    arena: Arena,
    before: Vec<(Source, RawView)>,
    after: Vec<(Source, RawView)>,
}

impl<'a> Staging<'a> {
    /// The workspace starts at `start`, or is only being measured.
    pub(super) fn new(stream: &'a Stream, start: DevicePtr) -> Self {
        let base = DevicePtr::new(start.address().next_multiple_of(Arena::ALIGNMENT as u64));
        Self { stream, arena: Arena::new(base), before: Vec::new(), after: Vec::new() }
    }

    /// Copies inputs in, runs `route`, and copies outputs back.
    ///
    /// # Safety
    /// The tensors and the workspace are alive on the stream's device, and what is written overlaps nothing.
    pub(super) unsafe fn around(&self, route: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: each copy is between a tensor that the caller vouches for and its own piece of the workspace.
        let copy_all = |copies: &[_]| copies.iter().try_for_each(|&(from, to)| unsafe { copy(self.stream, from, to) });
        copy_all(&self.before)?;
        route()?;
        copy_all(&self.after)
    }

    pub(super) fn bytes(&self) -> usize {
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
    #[inline]
    pub(crate) fn input(&mut self, view: RawView, need: Need) -> RawView {
        need.shown(if need.is_met(&view) { view } else { self.replace(&view, need, Kind::Read) })
    }

    /// The view itself if it meets the need, and else a dense tensor that will be copied into it.
    #[inline]
    pub(crate) fn output(&mut self, view: RawView, need: Need) -> RawView {
        need.shown(if need.is_met(&view) { view } else { self.replace(&view, need, Kind::Written) })
    }

    #[cold]
    fn replace(&mut self, view: &RawView, need: Need, kind: Kind) -> RawView {
        let staged = self.scratch(need.applied_to(view.spec()));
        match kind {
            Kind::Read => self.before.push((Source::View(*view), staged)),
            _ => self.after.push((Source::View(staged), *view)),
        }
        staged
    }

    /// As [`Self::input`], with zeros after the view where its `last` sizes are larger than its own.
    #[inline]
    pub(crate) fn padded_input(&mut self, view: RawView, need: Need, last: &[usize]) -> RawView {
        if view.shape().ends_with(last) { self.input(view, need) } else { self.pad(&view, need, last, Kind::Read) }
    }

    /// As [`Self::output`], with room after the view where its `last` sizes are larger than its own.
    #[inline]
    pub(crate) fn padded_output(&mut self, view: RawView, need: Need, last: &[usize]) -> RawView {
        if view.shape().ends_with(last) { self.output(view, need) } else { self.pad(&view, need, last, Kind::Written) }
    }

    #[cold]
    fn pad(&mut self, view: &RawView, need: Need, last: &[usize], kind: Kind) -> RawView {
        let shape = [&view.shape()[..view.shape().len() - last.len()], last].concat();
        let padded = self.scratch(TensorSpec::of(need.applied_to(view.spec()).dtype(), &shape));
        let corner = view.shape().iter().enumerate().fold(padded, |part, (axis, &size)| part.narrowed(axis, 0..size));
        match kind {
            Kind::Read => self.before.extend([(Source::ZERO, padded), (Source::View(*view), corner)]),
            _ => self.after.push((Source::View(corner), *view)),
        }
        padded
    }

    /// A dense gradient like `input`, which routes always write. One that is not wanted goes to the workspace.
    pub(crate) fn required(&mut self, wanted: &Option<ViewMut<'_>>, input: RawView) -> RawView {
        match wanted {
            Some(view) => self.padded_output(view.raw, Need::Dense(input.dtype()), input.shape()),
            None => self.scratch(input.spec()),
        }
    }

    /// Every tensor of a struct, as an input or an output. `need` is given its name, or a gradient's input's.
    pub(crate) fn all<T: Tensors>(&mut self, tensors: &T, need: impl Fn(&str) -> Need) -> T {
        self.declared(T::FIELDS, tensors, need)
    }

    /// The same with these fields, which a bare view does not bring.
    pub(super) fn declared<T: Tensors>(&mut self, fields: &[Field], tensors: &T, need: impl Fn(&str) -> Need) -> T {
        let mut staged = fields.iter().zip(tensors.views()).map(|(field, view)| {
            let is_gradient = matches!(field.rule, Rule::GradientOf(_) | Rule::WideGradientOf(_));
            let need = need(field.source().filter(|_| is_gradient).unwrap_or(field.name));
            view.map(|&view| if field.kind == Kind::Read { self.input(view, need) } else { self.output(view, need) })
        });
        T::build(|| Ok(staged.next().flatten())).expect("nothing here fails")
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
