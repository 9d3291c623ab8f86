//! The rotary embedding of queries and keys, after an optional norm of each head.

mod cpu;
mod gpu;

use super::rows::{MAX_COUNT, check_eps};
use crate::op::check::{self, raw};
use crate::op::stage::{Need, Staging};
use crate::op::{Backward, Op, Operation, Work, form, operation, specs};
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Error, Result, Stream, Tensor, View, ViewMut, error::ensure};

operation! {
    /// Turns channel `a < R / 2` of each head with channel `b = a + R / 2`, and leaves those from R on:
    /// `out_a = n_a cos_a - n_b sin_a` and `out_b = n_b cos_b + n_a sin_b`. n is the head, or its RMS norm if it has a weight.
    pub struct Rotary, plan RotaryPlan, function "apply_rotary_pos_emb";
    /// What a rotation reads. Each tensor has a float dtype of its own, and any strides.
    inputs RotaryInputs {
        /// `[B, T, H, D]`, or `[B, H, T, D]` with `heads_first`.
        q: View<'a> = Float,
        /// The same, with its own number of heads.
        k: View<'a> = Float,
        /// `[B or 1, T, R]`, where R is even and at most D.
        cos: View<'a> = Float,
        /// In the shape of `cos`.
        sin: View<'a> = Float;
        /// `[D]`.
        q_weight: Option<View<'a>> = Float,
        /// `[D]`.
        k_weight: Option<View<'a>> = Float,
    };
    /// The options of a rotation.
    options RotaryOptions {
        /// Heads come before tokens in the shapes of q and k.
        heads_first: bool = false,
        /// Added to the norms' mean squares.
        eps: f32 = 1e-6,
        /// The norms scale by `1 + weight`.
        zero_centered: bool = false,
    };
    /// What a rotation writes.
    outputs RotaryOutputs {
        /// Like q.
        q as "q_out": ViewMut<'a> = Same(q),
        /// Like k.
        k as "k_out": ViewMut<'a> = Same(k),
    };
    /// The gradients of a rotation's results.
    incoming RotaryOutputGradients {
        /// Like q.
        q as "d_q_out": View<'a> = GradientOf(q_out),
        /// Like k.
        k as "d_k_out": View<'a> = GradientOf(k_out),
    };
    gradients RotaryGradients, RotaryBackward {
        q = GradientOf(q), k = GradientOf(k); q_weight = WideGradientOf(q_weight), k_weight = WideGradientOf(k_weight),
    };
}

impl Rotary {
    pub(crate) const OPERATION: Operation = form!(
        Rotary, operator "rotary", function "apply_rotary_pos_emb", with backward;
        |call, q: View<'_> = Float, k: View<'_> = Float, q_weight: Option<View<'_>> = Float,
            k_weight: Option<View<'_>> = Float, cos: View<'_> = Float, sin: View<'_> = Float, unsqueeze_dim: i64,
            eps: f32, zero_centered: bool| {
            let heads_first = unsqueeze_dim == 1;
            ensure!(
                heads_first || unsqueeze_dim == 2,
                "unsqueeze_dim is {unsqueeze_dim}: expected 1 for [B, H, T, D] or 2 for [B, T, H, D]"
            );
            let options = RotaryOptions { heads_first, eps, zero_centered, route: call.route() };
            RotaryPlan::new(call.stream(), &RotaryInputs { q, k, cos, sin, q_weight, k_weight }, &options)
        }
    );
}

/// What the routes know beside the tensors.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RotaryShape {
    options: RotaryOptions,
    /// The most heads in all of q or of k.
    rows: usize,
    size: usize,
    in_pieces: bool,
}

/// The queries or the keys, as `[B, T, H, D]`.
#[derive(Clone, Copy)]
struct Side {
    x: RawView,
    weight: Option<RawView>,
    /// The backward reads its gradient here.
    out: RawView,
    dx: Option<RawView>,
    d_weight: Option<RawView>,
}

/// A pass as its route sees it.
///
/// Running it is `unsafe` on these terms: its tensors are alive, meet their needs, and overlap nothing if written,
/// except that a side's `dx` may be its `x` or its `out`.
struct Pass {
    sides: [Side; 2],
    /// Each is `[B or 1, T, R]`.
    cos: RawView,
    sin: RawView,
    is_backward: bool,
    scratch: DevicePtr,
}

impl RotaryShape {
    fn need(&self, view: &RawView) -> Need {
        match view.dtype() {
            _ if !self.in_pieces || view.spec().elements() == 0 => Need::Any,
            DType::F64 => Need::Rows(DType::F32),
            dtype => Need::Rows(dtype),
        }
    }

    fn by_token(&self, view: RawView) -> RawView {
        if self.options.heads_first { view.with_axes_exchanged(1, 2) } else { view }
    }

    fn input(&self, s: &mut Staging<'_>, view: RawView) -> RawView {
        s.input(self.by_token(view), self.need(&view))
    }

    fn output(&self, s: &mut Staging<'_>, view: RawView) -> RawView {
        s.output(self.by_token(view), self.need(&view))
    }

    /// A forward, whose `outs` are staged.
    fn pass(&self, s: &mut Staging<'_>, inputs: &RotaryInputs<'_>, [q_out, k_out]: [RawView; 2]) -> Pass {
        let sides = [(inputs.q, inputs.q_weight, q_out), (inputs.k, inputs.k_weight, k_out)].map(|(x, weight, out)| {
            let weight = weight.map(|weight| s.input(weight.raw, Need::Weight));
            Side { x: self.input(s, x.raw), weight, out, dx: None, d_weight: None }
        });
        let [cos, sin] = [inputs.cos.raw, inputs.sin.raw].map(|view| {
            let view = if view.strides()[0] == 0 { view.narrowed(0, 0..1) } else { view };
            s.input(view, self.need(&view))
        });
        Pass { sides, cos, sin, is_backward: false, scratch: DevicePtr::NULL }
    }

    unsafe fn run(&self, stream: &Stream, pass: &Pass) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe {
            match stream.properties() {
                Some(device) => gpu::run(stream, device, self, pass),
                None => cpu::run(self, pass),
            }
        }
    }
}

impl Op for Rotary {
    type Problem<'a> = RotaryShape;

    fn check(stream: &Stream, inputs: &RotaryInputs<'_>, options: &RotaryOptions) -> Result<RotaryShape> {
        let RotaryInputs { q, k, cos, sin, q_weight, k_weight } = inputs;
        let (layout, heads_axis) = if options.heads_first { ("[B, H, T, D]", 1) } else { ("[B, T, H, D]", 2) };
        let Ok(mut shape @ [batch, _, _, size @ 1..=MAX_COUNT]) = <[usize; 4]>::try_from(q.shape()) else {
            return Err(Error::Value(format!("q has shape {:?}: expected {layout}, with D from 1 to 2^24", q.shape())));
        };
        let tokens = shape[3 - heads_axis];
        shape[heads_axis] = if k.shape().len() == 4 { k.shape()[heads_axis] } else { shape[heads_axis] };
        check::shape("k", &k.raw, &shape, format_args!("q is {layout} = {:?}", q.shape()))?;
        let width = cos.shape().last().copied().unwrap_or(0);
        ensure!(
            matches!(*cos.shape(), [b, t, _] if (b == 1 || b == batch) && t == tokens)
                && width % 2 == 0
                && width <= size,
            "cos has shape {:?}, but q is {layout} = {:?}: expected [{batch} or 1, {tokens}, R], with an even R up to {size}",
            cos.shape(),
            q.shape()
        );
        check::shape("sin", &sin.raw, cos.shape(), "it goes with cos")?;
        for (name, weight) in [("q_weight", q_weight), ("k_weight", k_weight)] {
            raw(weight)
                .map_or(Ok(()), |view| check::shape(name, view, &[size], format_args!("a head has {size} channels")))?;
        }
        check_eps(options.eps)?;
        let rows = q.spec().elements().max(k.spec().elements()) / size;
        let in_pieces = stream.properties().is_some() && k.dtype() == q.dtype() && gpu::has_pieces(q, rows, width);
        Ok(RotaryShape { options: *options, rows, size, in_pieces })
    }

    unsafe fn forward(plan: &RotaryPlan<'_>, outputs: &RotaryOutputs<'_>, work: Work<'_>) -> Result<()> {
        let shape = &plan.problem;
        let describe = |s: &mut Staging<'_>| {
            let outs = [outputs.q.raw, outputs.k.raw].map(|view| shape.output(s, view));
            shape.pass(s, &plan.inputs, outs)
        };
        // SAFETY: the caller's promises, and staging meets the routes' needs.
        unsafe { work.run(describe, |pass| shape.run(plan.stream, pass)) }
    }
}

impl Backward for Rotary {
    const GRADIENTS_IN_ORDER: bool = true;

    fn may_overwrite(gradient: &str, read: &str) -> bool {
        matches!((gradient, read), ("q", "q" | "d_q_out") | ("k", "k" | "d_k_out"))
    }

    unsafe fn backward(
        plan: &RotaryPlan,
        _: DevicePtr,
        from: &RotaryOutputGradients,
        to: &RotaryGradients,
        work: Work,
    ) -> Result<()> {
        let (shape, is_summed) = (&plan.problem, to.q_weight.is_some() || to.k_weight.is_some());
        let bytes =
            plan.stream.properties().filter(|_| is_summed).map_or(0, |device| gpu::scratch_bytes(device, shape));
        let describe = |s: &mut Staging<'_>| {
            let outs = [from.q.raw, from.k.raw].map(|view| shape.input(s, view));
            let mut pass = shape.pass(s, &plan.inputs, outs);
            for (side, (dx, d_weight)) in pass.sides.iter_mut().zip([(&to.q, &to.q_weight), (&to.k, &to.k_weight)]) {
                side.dx = raw(dx).map(|&view| shape.output(s, view));
                side.d_weight = raw(d_weight).map(|&view| s.output(view, Need::Weight));
            }
            Pass { is_backward: true, scratch: s.reserve(bytes), ..pass }
        };
        // SAFETY: as in the forward.
        unsafe { work.run(describe, |pass| shape.run(plan.stream, pass)) }
    }
}

specs!(RotaryPlan {
    /// The rotated queries: q's shape and dtype.
    q_spec = q_out,
    /// The rotated keys: k's shape and dtype.
    k_spec = k_out,
});

/// The rotated queries and keys.
pub fn rotary(stream: &Stream, inputs: &RotaryInputs<'_>, options: &RotaryOptions) -> Result<(Tensor, Tensor)> {
    RotaryPlan::new(stream, inputs, options)?.results(["q_out", "k_out"]).map(Into::into)
}

/// The gradients of [`rotary`], given those of its results. It needs no earlier call.
pub fn rotary_backward(
    stream: &Stream,
    inputs: &RotaryInputs,
    options: &RotaryOptions,
    incoming: &RotaryOutputGradients,
) -> Result<RotaryBackward> {
    RotaryPlan::new(stream, inputs, options)?.gradients(incoming)
}
