//! The scan's forward and backward.

use super::arguments::Leading;
use super::call::SpanRequest;
use super::problem::Problem;
use super::scanner::{Scanner, stage_states};
use super::{Inputs, Options, hopper, sequences};
use crate::op::check::raw;
use crate::op::stage::{Need, Staging, pass_state};
use crate::op::{Backward, Op, Operation, Passed, Tensors, Work, form, operation, specs};
use crate::{DType, DevicePtr, Error, Result, Route, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

operation! {
    /// The scan of whole rows: for prefill and training. To plan a backward anew, set [`Options::route`] to the
    /// forward's.
    pub struct Scan, plan ScanPlan, function "mamba_chunk_scan_combined";
    inputs Inputs;
    options Options;
    /// Where the forward writes. `n` is the state size.
    outputs ForwardOutputs {
        /// The output, in x's shape and dtype.
        out: ViewMut<'a> = Like(x)[.., H, P];
        /// The state after each row's last token.
        final_states: Option<ViewMut<'a>> = F32[batch, H, P, n] if with_final_states,
        /// The state after each sequence's last token, in C's dtype. It needs [`Inputs::cu_seqlens`], and rules out
        /// a tape.
        varlen_states: Option<ViewMut<'a>> = Like(C)[sequences, H, P, n] if cu_seqlens,
        /// What the backward needs. It is dense, and aligned to 256 bytes on a GPU and to 16 on the CPU.
        tape as "tape" / "the tape": Option<ViewMut<'a>> = Tape[bytes],
    };
    /// The gradients of the forward's results. `None` means 0.
    #[derive(Default)]
    incoming OutputGradients {
        /// In the output's shape and dtype.
        out as "d_out" / "dout": Option<View<'a>> = GradientOf(out),
        /// In the final states' shape, fp32.
        final_states as "d_final_states" / "dfinal_states": Option<View<'a>> = GradientOf(final_states),
    };
    gradients GradientOutputs, Gradients {
        x = GradientOf(x), dt = GradientOf(dt), a = WideGradientOf(A), b = GradientOf(B), c = GradientOf(C);
        d = WideGradientOf(D), z = GradientOf(z), dt_bias = WideGradientOf(dt_bias),
        initial_states = WideGradientOf(initial_states),
    };
    taped;
}

pub(crate) const SCAN: Operation = form!(
    Scan, operator "ssd_scan", function "mamba_chunk_scan_combined", results [out, final_states], with backward;
    |call, leading: Leading<'_>| ScanPlan::new(call.stream(), &leading.inputs, &leading.options)
);

pub(crate) const PACKED_SCAN: Operation = form!(
    Scan, operator "ssd_packed_scan", function "mamba_chunk_scan_combined", results [out, final_states], with backward;
    |call, leading: Leading<'_, true>| ScanPlan::new(call.stream(), &leading.inputs, &leading.options)
);

pub(crate) const SCAN_WITH_VARLEN_STATES: Operation = form!(
    Scan, operator "ssd_scan_with_varlen_states", function "mamba_chunk_scan_combined";
    |call, leading: Leading<'_>, with_final_states: Passed<bool>, cu_seqlens: View<'_> = Index[OFFSETS]|
    packed(call.stream(), leading, cu_seqlens, None)
);

pub(crate) const SCAN_WITH_TYPED_STATES: Operation = form!(
    Scan, operator "ssd_scan_with_typed_states", function "mamba_chunk_scan_combined";
    |call, leading: Leading<'_>, with_final_states: Passed<bool>, cu_seqlens: View<'_> = Index[OFFSETS],
     state_dtype: DType| packed(call.stream(), leading, cu_seqlens, Some(state_dtype))
);

fn packed<'a>(
    stream: &'a Stream,
    leading: Leading<'a>,
    offsets: View<'a>,
    dtype: Option<DType>,
) -> Result<ScanPlan<'a>> {
    let mut plan = ScanPlan::new(stream, &Inputs { cu_seqlens: Some(offsets), ..leading.inputs }, &leading.options)?;
    plan.problem.state_dtype = dtype;
    Ok(plan)
}

impl Op for Scan {
    type Problem<'a> = Problem;

    fn check(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Problem> {
        Ok(Problem::batched(inputs, options)?.on(stream))
    }

    fn why_untuned(problem: &Problem) -> Option<&'static str> {
        hopper::why_untuned(&problem.shape)
    }

    fn size(plan: &ScanPlan<'_>, name: &str) -> Option<usize> {
        let shape = &plan.problem.shape;
        match name {
            "batch" => Some(shape.batch),
            "n" => Some(shape.state_size),
            "sequences" => plan.inputs.cu_seqlens.map(|offsets| offsets.shape()[0] - 1),
            _ => Some(plan.tape_spec().bytes()),
        }
    }

    fn spec(plan: &ScanPlan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        match name {
            // Initial states that were left out are zeros, which still have a gradient.
            "initial_states" => Ok(Some(plan.final_states_spec())),
            "varlen_states" => plan.problem.states_spec(Self::size(plan, "sequences")),
            _ => Ok(None),
        }
    }

    fn check_outputs(plan: &ScanPlan<'_>, outputs: &ForwardOutputs<'_>) -> Result<()> {
        if outputs.varlen_states.is_some() {
            plan.varlen_states_spec()?;
            if outputs.tape.is_some() {
                let message = "a scan that returns varlen_states has no backward: leave them out to train";
                return Err(Error::NotImplemented(message.into()));
            }
        }
        sequences::check_on_host(&plan.inputs, outputs.final_states.is_some())
    }

    unsafe fn forward(plan: &ScanPlan<'_>, outputs: &ForwardOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (mut scanner, final_states) = (plan.scanner(), raw(&outputs.final_states));
        scanner.problem.shape.spans = outputs.varlen_states.as_ref().map(|states| states.shape()[0] + 2);
        if plan.is_empty() && outputs.varlen_states.is_none() {
            let initial_states = raw(&plan.inputs.initial_states).copied();
            // SAFETY: the caller's promises.
            return work.direct(|| unsafe { pass_state(plan.stream, initial_states, final_states, &[]) });
        }
        let describe = |staging: &mut Staging<'_>| {
            let request = plan.inputs.cu_seqlens.zip(outputs.varlen_states.as_ref()).map(|(offsets, states)| {
                let offsets = staging.input(offsets.raw, Need::Flat);
                (SpanRequest::Sequences { offsets, states: stage_states(staging, states) }, states.dtype())
            });
            let tape = outputs.tape.as_ref().map(ViewMut::ptr);
            scanner.stage_forward(staging, outputs.out.raw, final_states, tape, request)
        };
        // SAFETY: the caller's promises, and `work` fills the staged copies first.
        unsafe { work.run(describe, |staged| scanner.forward(staged)) }
    }
}

impl Backward for Scan {
    unsafe fn backward(
        plan: &ScanPlan<'_>,
        tape: DevicePtr,
        incoming: &OutputGradients<'_>,
        to: &GradientOutputs<'_>,
        work: Work<'_>,
    ) -> Result<()> {
        if plan.is_empty() {
            let (last, all) = (raw(&incoming.final_states).copied(), Vec::from_iter(to.views()));
            // SAFETY: the caller's promises. Every gradient is zeroed before the states' is copied.
            return work.direct(|| unsafe { pass_state(plan.stream, last, raw(&to.initial_states), &all) });
        }
        let scanner = plan.scanner();
        let describe = |staging: &mut Staging<'_>| scanner.stage_backward(staging, tape, incoming, to);
        // SAFETY: as in the forward, and the caller vouches for the tape.
        unsafe { work.run(describe, |staged| scanner.backward(staged)) }
    }
}

specs!(ScanPlan {
    /// The output: x's shape and dtype.
    out_spec = out,
    /// The final states: fp32 `[b, H, P, N]`.
    final_states_spec = final_states,
});

impl ScanPlan<'_> {
    /// The state after each sequence of [`Inputs::cu_seqlens`]: `[S, H, P, N]` in C's dtype.
    ///
    /// An empty sequence gets zeros, except that the first gets the initial state.
    pub fn varlen_states_spec(&self) -> Result<TensorSpec> {
        ensure!(self.inputs.cu_seqlens.is_some(), "varlen_states are asked for, but cu_seqlens is not given");
        self.spec("varlen_states")
    }

    /// The tape: bytes whose layout belongs to the route. It is never empty.
    pub fn tape_spec(&self) -> TensorSpec {
        let bytes = if self.is_empty() { 0 } else { self.scanner().tape_bytes() };
        TensorSpec::of(DType::U8, &[bytes.max(1)])
    }

    /// Queues the backward. It leaves the tape as it is, and gives the same bits every time.
    ///
    /// # Safety
    ///
    /// `tape` holds what [`Self::forward`] wrote for the same inputs, options, route and device. Kernels may take
    /// addresses from it.
    pub unsafe fn backward(
        &self,
        tape: View<'_>,
        incoming: &OutputGradients<'_>,
        gradients: &mut GradientOutputs<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue_backward(Some(&tape.raw), incoming, gradients, workspace) }
    }

    fn scanner(&self) -> Scanner<'_> {
        Scanner { stream: self.stream, target: self.target(), inputs: &self.inputs, problem: self.problem }
    }

    fn is_empty(&self) -> bool {
        self.problem.shape.rows() == 0
    }
}

/// The results of a scan.
#[derive(Debug)]
#[non_exhaustive]
pub struct Forward {
    /// The output, in x's shape and dtype.
    pub out: Tensor,
    /// The state after each row's last token, in fp32.
    pub final_states: Tensor,
    /// The state after each sequence of [`Inputs::cu_seqlens`], in C's dtype. Only [`forward`] gives it.
    pub varlen_states: Option<Tensor>,
    /// The route that ran.
    pub route: Route,
}

/// What a [`training_forward`] leaves for [`training_backward`].
pub type TrainingContext<'a> = crate::op::TrainingContext<'a, Scan>;

/// Scans the rows, and keeps nothing for a backward.
pub fn forward(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    let plan = ScanPlan::new(stream, inputs, options)?;
    let route = plan.choice().route;
    if inputs.cu_seqlens.is_none() {
        let [out, final_states] = plan.results(["out", "final_states"])?;
        return Ok(Forward { out, final_states, varlen_states: None, route });
    }
    let [out, final_states, varlen_states] = plan.results(["out", "final_states", "varlen_states"])?;
    Ok(Forward { out, final_states, varlen_states: Some(varlen_states), route })
}

/// Scans the rows, and keeps what [`training_backward`] needs.
pub fn training_forward<'a>(
    stream: &'a Stream,
    inputs: &Inputs<'a>,
    options: &Options,
) -> Result<(Forward, TrainingContext<'a>)> {
    let plan = ScanPlan::new(stream, inputs, options)?;
    let [out, final_states, tape] = plan.results(["out", "final_states", "tape"])?;
    let forward = Forward { out, final_states, varlen_states: None, route: plan.choice().route };
    Ok((forward, TrainingContext { plan, tape, kept: () }))
}

/// The gradients of the inputs of a [`training_forward`], on its stream. It may be repeated, and gives the same bits.
pub fn training_backward(context: &TrainingContext<'_>, incoming: &OutputGradients<'_>) -> Result<Gradients> {
    context.gradients(incoming)
}
