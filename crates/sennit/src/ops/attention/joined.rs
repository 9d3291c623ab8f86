//! Attention over a tensor that holds q, k and v, or k and v, side by side. Its gradient is written as one tensor.

use super::problem::check_dtype;
use super::whole::Holder;
use super::{Attention, BackwardInputs, ForwardOutputs, GradientOutputs, Inputs, Options, Packing, Plan};
use crate::op::check::raw;
use crate::op::{Backward, Op, Work, operation};
use crate::tensor::RawView;
use crate::{DevicePtr, Error, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

operation! {
    /// [`Attention`] whose inputs are the parts of one tensor, which are read where they lie.
    pub struct Joined, plan JoinedPlan, function "flash_attn_qkvpacked_func";
    /// The fields are those of [`Inputs`], where they have the same names.
    inputs JoinedInputs {
        /// qkv `[B, T, 3, H, D]`, or with a separate q, kv `[B, T, 2, Hk, D]`. If packed, it has N for B and T.
        joined as "joined" / "qkv or kv": View<'a> = Any;
        #[allow(missing_docs)] q: Option<View<'a>> = Any,
        #[allow(missing_docs)] learnable_sink: Option<View<'a>> = Float,
        #[allow(missing_docs)] alibi_slopes: Option<View<'a>> = F32,
        #[allow(missing_docs)] dropout_seed: Option<View<'a>> = Index,
        /// As in [`Packing`]. The two come together.
        cu_seqlens_q: Option<View<'a>> = I32,
        /// Likewise.
        cu_seqlens_k: Option<View<'a>> = I32,
    };
    options Options;
    outputs ForwardOutputs;
    incoming BackwardInputs;
    gradients JoinedGradients, JoinedBackward {
        joined = GradientOf(joined); q = GradientOf(q), learnable_sink = WideGradientOf(learnable_sink),
    };
}

/// Part `index` of `[.., parts, H, D]`.
fn part(joined: &RawView, index: usize) -> RawView {
    let axis = joined.shape().len() - 3;
    let (first, shape, strides) = (joined.narrowed(axis, index..index + 1), joined.shape(), joined.strides());
    let spec = TensorSpec::of(joined.dtype(), &[&shape[..axis], &shape[axis + 1..]].concat());
    RawView::strided(first.device, first.ptr, spec, &[&strides[..axis], &strides[axis + 1..]].concat())
        .expect("these are some of the tensor's elements")
}

/// The parts as q, k and v. `q` stands in if there are only two.
fn split(joined: &RawView, q: Option<RawView>) -> [Option<RawView>; 3] {
    let parts = joined.shape()[joined.shape().len() - 3];
    [if parts == 3 { Some(part(joined, 0)) } else { q }, Some(part(joined, parts - 2)), Some(part(joined, parts - 1))]
}

/// The plan for the parts. `longest` is the bounds on a packed batch's lengths.
pub(super) fn plan_parts<'a>(
    stream: &'a Stream,
    inputs: &JoinedInputs<'a>,
    options: &Options,
    longest: [usize; 2],
) -> Result<Plan<'a>> {
    let JoinedInputs { joined, q, learnable_sink, alibi_slopes, dropout_seed, cu_seqlens_q, cu_seqlens_k } = *inputs;
    ensure!(
        cu_seqlens_q.is_some() == cu_seqlens_k.is_some(),
        "only one of cu_seqlens_q and cu_seqlens_k is given: expected both or neither"
    );
    let packing = cu_seqlens_q.zip(cu_seqlens_k).map(|(of_q, of_k)| Packing::new(of_q, of_k, longest[0], longest[1]));
    let (name, parts) = if q.is_some() { ("kv", 2) } else { ("qkv", 3) };
    let (tokens, rank) = if packing.is_some() { ("N", 4) } else { ("B, T", 5) };
    let shape = joined.shape();
    ensure!(
        shape.len() == rank && shape[rank - 3] == parts,
        "{name} has shape {shape:?}: expected [{tokens}, {parts}, H, D]"
    );
    check_dtype(name, &joined)?;
    if let Some(of_q) = q.map(|q| q.dtype()).filter(|&of_q| of_q != joined.dtype()) {
        return Err(Error::Value(format!("kv has dtype {}, but q has {of_q}: expected the same", joined.dtype())));
    }
    let [q, k, v] = split(&joined.raw, raw(&q).copied()).map(|view| View::new(view.expect("it has the parts")));
    Plan::new(stream, &Inputs { q, k, v, packing, learnable_sink, alibi_slopes, dropout_seed }, options)
}

impl Op for Joined {
    type Problem<'a> = Plan<'a>;

    fn check<'a>(stream: &'a Stream, inputs: &JoinedInputs<'a>, options: &Options) -> Result<Plan<'a>> {
        plan_parts(stream, inputs, options, [usize::MAX; 2])
    }

    fn function(parts: &Plan<'_>) -> &'static str {
        Attention::function(&parts.problem)
    }

    fn why_untuned(parts: &Plan<'_>) -> Option<&'static str> {
        Attention::why_untuned(&parts.problem)
    }

    fn spec(plan: &JoinedPlan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        Attention::spec(&plan.problem, name)
    }

    unsafe fn forward(plan: &JoinedPlan<'_>, outputs: &ForwardOutputs<'_>, work: Work<'_>) -> Result<()> {
        // SAFETY: the caller's promises, which hold for the parts too.
        unsafe { Attention::forward(&plan.problem, outputs, work) }
    }
}

impl Backward for Joined {
    unsafe fn backward(
        plan: &JoinedPlan<'_>,
        _: DevicePtr,
        given: &BackwardInputs<'_>,
        gradients: &JoinedGradients<'_>,
        work: Work<'_>,
    ) -> Result<()> {
        let (joined, dq) = (raw(&gradients.joined), raw(&gradients.q).copied());
        let [q, k, v] = joined.map_or([dq, None, None], |joined| split(joined, dq)).map(|view| view.map(ViewMut::new));
        let learnable_sink = raw(&gradients.learnable_sink).copied().map(ViewMut::new);
        // With one token, a part's strides would not show how far apart the tokens are.
        let holder = joined
            .filter(|whole| whole.shape()[whole.shape().len() - 4] > 1)
            .map(|&whole| Holder { whole, first: usize::from(plan.inputs.q.is_some()) });
        // SAFETY: the caller's promises, and the parts of a gradient do not overlap.
        unsafe { plan.problem.go_back(given, &GradientOutputs { q, k, v, learnable_sink }, holder, work) }
    }
}
