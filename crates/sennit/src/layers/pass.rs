//! The steps between the mixers, on whichever device the call runs.
//!
//! Every unsafe function here asks the same: its views are alive on the pass's device, dense, and of the shapes that the
//! step implies, and those that it writes overlap no others.

use super::{MlpWeights, cpu, gpu};
use crate::device::Gemm;
use crate::kernels::decoder::{ADD, SIGMOID_GATE, SILU_GATE};
use crate::op::choose::{self, Forced};
use crate::tensor::{Arena, RawView};
use crate::{
    Choice, DType, Device, DevicePtr, Result, Route, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure,
};

/// `out = N(x, weight)`.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub weight: RawView,
    pub out: RawView,
    pub eps: f32,
}

/// A weight, and where its product goes.
pub(super) type Projection<'a> = (View<'a>, RawView);

/// The step after some projections.
#[derive(Clone, Copy)]
pub(super) enum Finish {
    Nothing,
    /// `sum` is the first result plus x. It may be that result's own buffer.
    Residual {
        x: RawView,
        sum: RawView,
    },
    /// [`Combine::SiluGate`] of the first two results.
    Gated {
        product: RawView,
    },
}

/// A function of a and b, element by element.
#[derive(Clone, Copy)]
pub(super) enum Combine {
    /// `a + b`, which may overwrite a.
    Add = ADD as isize,
    /// `sigmoid(a) b`.
    SigmoidGate = SIGMOID_GATE as isize,
    /// a becomes `silu(a)`, and the result is then `a b`.
    SiluGate = SILU_GATE as isize,
}

/// What all steps of one call share.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub stream: &'a Stream,
    pub dtype: DType,
    pub tokens: usize,
    /// The route that the caller asked for.
    pub forced: Option<Route>,
    /// That of the layers' own kernels.
    pub choice: Choice,
}

impl<'a> Pass<'a> {
    pub fn new(stream: &'a Stream, dtype: DType, tokens: usize, forced: Option<Route>) -> Result<Self> {
        let untuned = (dtype != DType::BF16).then_some("the tuned kernels need bf16");
        let choice = choose::route("decoder_layer", stream.properties(), Forced::read(forced)?, untuned)?;
        Ok(Self { stream, dtype, tokens, forced, choice })
    }

    /// Room for `[T, width]`.
    pub fn rows(&self, space: &mut Space, width: usize) -> RawView {
        space.take(TensorSpec::of(self.dtype, &[self.tokens, width]))
    }

    /// The workspace of [`Self::project`].
    pub fn gemm_space(&self, space: &mut Space) -> DevicePtr {
        space.bytes(if self.stream.device() == Device::Cpu { 0 } else { Gemm::WORKSPACE_BYTES }).ptr
    }

    /// Projects x, or its norm, with each weight.
    pub unsafe fn project(
        &self,
        x: RawView,
        norm: Option<Norm>,
        projections: &[Projection<'_>],
        finish: Finish,
        workspace: DevicePtr,
    ) -> Result<()> {
        let on_cpu = self.stream.device() == Device::Cpu;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(matvec) = gpu::Matvec::new(self, x, norm, projections) {
                return matvec.finished_by(finish).run(self);
            }
            match norm {
                Some(norm) if on_cpu => cpu::norm(x, norm)?,
                Some(norm) => gpu::norm(self.stream, x, norm)?,
                None => {}
            }
            let x = norm.map_or(x, |norm| norm.out);
            if on_cpu {
                cpu::project(x, projections)?;
            } else {
                for (weight, out) in projections {
                    let sizes = [self.tokens, weight.shape()[0], weight.shape()[1]];
                    let (x, weight, out) = (x.ptr, weight.ptr(), out.ptr);
                    self.stream.gemm(&Gemm { x, weight, out, sizes, dtype: self.dtype, workspace })?;
                }
            }
            match finish {
                Finish::Nothing => Ok(()),
                Finish::Residual { x, sum } => self.combine(Combine::Add, projections[0].1, x, sum),
                Finish::Gated { product } => {
                    self.combine(Combine::SiluGate, projections[0].1, projections[1].1, product)
                }
            }
        }
    }

    pub unsafe fn combine(&self, operation: Combine, a: RawView, b: RawView, out: RawView) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.stream.device() {
                Device::Cpu => cpu::combine(operation, a, b, out),
                Device::Cuda(_) => gpu::combine(self, operation, a, b, out),
            }
        }
    }

    /// All that follows the mixer. `buffers` are a scratch's last seven, from the mixer's gated output on.
    pub unsafe fn finish_layer(
        &self,
        x: RawView,
        (out_proj, mlp, eps): (View<'_>, &MlpWeights<'_>, f32),
        [mixed, o, x_resid, x_norm2, gate_act, up_act, x_out]: [RawView; 7],
        MlpSpace { product, gemm }: MlpSpace,
    ) -> Result<()> {
        let norm = Norm { weight: mlp.post_attention_layernorm.raw, out: x_norm2, eps };
        let widening = [(mlp.gate_proj, gate_act), (mlp.up_proj, up_act)];
        // SAFETY: the caller's promise. x is not read after the first step, so it may be `x_out`.
        unsafe {
            self.project(mixed, None, &[(out_proj, o)], Finish::Residual { x, sum: x_resid }, gemm)?;
            self.project(x_resid, Some(norm), &widening, Finish::Gated { product }, gemm)?;
            self.project(product, None, &[(mlp.down_proj, x_out)], Finish::Residual { x: x_resid, sum: x_out }, gemm)
        }
    }
}

/// What a layer's projections keep in the workspace. The mixer uses the same bytes in between.
#[derive(Clone, Copy)]
pub(super) struct MlpSpace {
    pub product: RawView,
    pub gemm: DevicePtr,
}

impl MlpSpace {
    pub fn carve(pass: &Pass<'_>, space: &mut Space, intermediate_size: usize) -> Self {
        Self { product: pass.rows(space, intermediate_size), gemm: pass.gemm_space(space) }
    }

    /// The workspace of a layer whose mixer needs `mixer_bytes`.
    pub fn layer_bytes(pass: &Pass<'_>, intermediate_size: usize, mixer_bytes: usize) -> usize {
        let mut space = Space::imagined(pass.stream);
        Self::carve(pass, &mut space, intermediate_size);
        space.needed().max(mixer_bytes)
    }
}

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

/// A dense tensor in another shape of as many elements.
pub(super) fn reshaped(view: RawView, shape: &[usize]) -> RawView {
    RawView::dense(view.device, view.ptr, TensorSpec::of(view.dtype(), shape))
}
