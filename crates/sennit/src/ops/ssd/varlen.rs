//! The forward over packed chunks.

use super::arguments::Leading;
use super::call::{Pick, SpanRequest};
use super::faults::require;
use super::problem::Problem;
use super::scanner::{Scanner, stage_states};
use super::sizes::{self, MAX_COUNT};
use super::wrapped::wrapped_plan;
use super::{Inputs, Options, hopper};
use crate::kernels::ssd::{FAULT_INTERMEDIATE_PICK, FAULT_LAST_PICK};
use crate::op::stage::{Need, Staging, pass_state};
use crate::op::{Op, Operation, Passed, Tensors, Work, check, form, operation, tensors};
use crate::{DType, DevicePtr, Result, Route, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

tensors! {
    /// How a [`VarlenPlan`] cuts its tokens into K chunks, and which states it returns. All are int32 or int64, and a
    /// negative chunk index counts from the end.
    #[derive(Clone, Copy)]
    pub struct Chunking {
        /// K + 1 offsets. Each chunk lies in one sequence, and may have any length.
        cu_chunk_seqlens: View<'a> = Index[OFFSETS],
        /// The chunks whose leaving states go to [`VarlenOutputs::states`]. `None` means all K.
        last_chunk_indices: Option<View<'a>> = Index[S];
        /// The same for [`VarlenOutputs::intermediate_states`]. It needs `last_chunk_indices`.
        intermediate_chunk_indices: Option<View<'a>> = Index[I],
    }
}

tensors! {
    /// Where a [`VarlenPlan`] writes. Both tensors of states have one float dtype, of the caller's choice.
    pub struct VarlenOutputs {
        /// The output, in x's shape and any float dtype. Rows outside every chunk get zeros.
        out: ViewMut<'a> = Float[.., H, P],
        /// The states that leave the chunks in [`Chunking::last_chunk_indices`].
        states: ViewMut<'a> = Float[sequences, H, P, n];
        /// It goes together with [`Chunking::intermediate_chunk_indices`].
        intermediate_states: Option<ViewMut<'a>> = Float[I, H, P, n] if intermediate_chunk_indices,
    }
}

type VarlenInputs<'a> = (Inputs<'a>, Chunking<'a>);

operation! {
    pub(super) struct Varlen, plan Planned, function "mamba_chunk_scan_combined_varlen";
    inputs VarlenInputs;
    options Options;
    outputs VarlenOutputs;
}

wrapped_plan! {
    /// Checked inputs and the route that will scan them, for sequences that are packed in chunks and each have an
    /// initial state: the prefill of an inference engine. There is no backward.
    pub struct VarlenPlan(Planned), outputs VarlenOutputs
}

/// With `every_state`, all chunks take the place of `last_chunk_indices`.
pub(crate) const VARLEN_SCAN: Operation = form!(
    Varlen, operator "ssd_varlen_scan", function "mamba_chunk_scan_combined_varlen";
    |call, leading: Leading<'_>, chunking: Chunking<'_>, out: Passed<ViewMut<'_>> = Float, every_state: bool,
     state_dtype: Option<DType>| {
        let Leading { inputs, chunk_size, options } = leading;
        ensure!(chunk_size.is_power_of_two(), "chunk_size is {chunk_size}: expected a power of two");
        ensure!(
            every_state || chunking.last_chunk_indices.is_some(),
            "last_chunk_indices is None: expected each sequence's last chunk, or return_intermediate_states"
        );
        ensure!(
            !every_state || chunking.intermediate_chunk_indices.is_none(),
            "intermediate_chunk_indices is given, but return_intermediate_states returns every chunk's state: \
             expected only one of them"
        );
        let chunking = if every_state { Chunking::new(chunking.cu_chunk_seqlens, None) } else { chunking };
        Planned::new(call.stream(), &(inputs, chunking), &options)?.with_state_dtype(state_dtype)
    }
);

impl Op for Varlen {
    type Problem<'a> = Problem;

    fn check(stream: &Stream, (inputs, chunking): &VarlenInputs<'_>, options: &Options) -> Result<Problem> {
        let Chunking { cu_chunk_seqlens, last_chunk_indices: last, intermediate_chunk_indices: others } = chunking;
        let problem = Problem::packed(inputs, cu_chunk_seqlens, options)?.on(stream);
        let chunks = cu_chunk_seqlens.shape()[0] - 1;
        ensure!(last.is_some() || others.is_none(), "intermediate_chunk_indices is given without last_chunk_indices");
        check_picks("last_chunk_indices", FAULT_LAST_PICK, last, chunks)?;
        check_picks("intermediate_chunk_indices", FAULT_INTERMEDIATE_PICK, others, chunks)?;
        Ok(problem)
    }

    fn why_untuned(problem: &Problem) -> Option<&'static str> {
        hopper::why_untuned(&problem.shape)
    }

    fn size(plan: &Planned<'_>, name: &str) -> Option<usize> {
        match name {
            "n" => Some(plan.problem.shape.state_size),
            "sequences" => plan.inputs.1.last_chunk_indices.map(|last| last.shape()[0]).or(plan.problem.shape.spans),
            _ => None,
        }
    }

    fn spec(plan: &Planned<'_>, name: &str) -> Result<Option<TensorSpec>> {
        let count = match name {
            "states" => Self::size(plan, "sequences"),
            "intermediate_states" => plan.inputs.1.intermediate_chunk_indices.map(|indices| indices.shape()[0]),
            _ => None,
        };
        plan.problem.states_spec(count)
    }

    fn check_outputs(plan: &Planned<'_>, outputs: &VarlenOutputs<'_>) -> Result<()> {
        let (others, dtype) = (outputs.intermediate_states.as_ref().map(ViewMut::dtype), outputs.states.dtype());
        ensure!(
            others.is_some() == plan.inputs.1.intermediate_chunk_indices.is_some(),
            "only one of intermediate_states and intermediate_chunk_indices is given: expected both or neither"
        );
        let others = others.unwrap_or(dtype);
        ensure!(others == dtype, "intermediate_states has dtype {others}: expected {dtype}");
        Ok(())
    }

    unsafe fn forward(plan: &Planned<'_>, outputs: &VarlenOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, (inputs, chunking)) = (plan.stream, &plan.inputs);
        if plan.problem.shape.spans == Some(0) {
            let zeros = Vec::from_iter(outputs.views());
            // SAFETY: the caller's promises.
            return work.direct(|| unsafe { pass_state(stream, None, None, &zeros) });
        }
        let scanner = Scanner { stream, target: plan.target(), inputs, problem: plan.problem };
        let describe = |staging: &mut Staging<'_>| {
            let request = (chunking.request(staging, outputs), outputs.states.dtype());
            scanner.stage_forward(staging, outputs.out.raw.with_unit_dimension(0), None, None, Some(request))
        };
        // SAFETY: the caller's promises, and `work` fills the staged copies first.
        unsafe { work.run(describe, |staged| scanner.forward(staged)) }
    }
}

impl Chunking<'_> {
    pub(super) fn request(&self, staging: &mut Staging<'_>, outputs: &VarlenOutputs<'_>) -> SpanRequest {
        let Self { cu_chunk_seqlens, last_chunk_indices: last, intermediate_chunk_indices: others } = *self;
        let offsets = staging.input(cu_chunk_seqlens.raw, Need::Flat);
        if last.is_none() {
            return SpanRequest::Every { offsets, states: stage_states(staging, &outputs.states) };
        }
        let lists = [last.zip(Some(&outputs.states)), others.zip(outputs.intermediate_states.as_ref())];
        let picks = lists.map(|list| {
            let (indices, states) = list.filter(|(indices, _)| indices.shape() != [0])?;
            let indices = staging.input(indices.raw, Need::Flat);
            Some(Pick { indices, states: stage_states(staging, states), passages: DevicePtr::NULL })
        });
        SpanRequest::Picked { offsets, picks }
    }
}

impl Planned<'_> {
    /// Fixes the dtype of the states. `None` means C's.
    fn with_state_dtype(mut self, dtype: Option<DType>) -> Result<Self> {
        self.problem.state_dtype = Some(sizes::state_dtype(dtype.unwrap_or(self.inputs.0.c.dtype()))?);
        Ok(self)
    }
}

impl<'a> VarlenPlan<'a> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &Inputs<'a>, chunking: &Chunking<'a>, options: &Options) -> Result<Self> {
        Planned::new(stream, &(*inputs, *chunking), options).map(Self)
    }

    /// The output: x's shape and dtype.
    pub fn out_spec(&self) -> TensorSpec {
        self.0.inputs.0.x.spec()
    }

    /// A state `[H, P, N]` for each of [`Chunking::last_chunk_indices`], in `dtype` or else C's.
    pub fn states_spec(&self, dtype: Option<DType>) -> Result<TensorSpec> {
        self.0.clone().with_state_dtype(dtype)?.spec("states")
    }

    /// The same for [`Chunking::intermediate_chunk_indices`], if they are given.
    pub fn intermediate_states_spec(&self, dtype: Option<DType>) -> Result<Option<TensorSpec>> {
        Varlen::spec(&self.0.clone().with_state_dtype(dtype)?, "intermediate_states")
    }
}

fn check_picks(name: &str, kind: i32, indices: &Option<View<'_>>, chunks: usize) -> Result<()> {
    let Some(indices) = indices else { return Ok(()) };
    let (count, valid) = (indices.shape()[0], -(chunks as i64)..chunks as i64);
    ensure!(count <= MAX_COUNT, "{name} has {count} entries: the limit is 2^24");
    ensure!(count == 0 || chunks > 0, "{name} has {count} entries, but cu_chunk_seqlens has no chunks");
    let mut picks = check::host_indices(indices).enumerate();
    picks.try_for_each(|(i, chunk)| require(valid.contains(&chunk), kind, i, chunk, [0, chunks]))
}

/// The results of [`varlen_forward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct VarlenForward {
    /// The output, in x's shape and dtype.
    pub out: Tensor,
    /// The states that leave the chunks in [`Chunking::last_chunk_indices`].
    pub states: Tensor,
    /// Those that leave the chunks in [`Chunking::intermediate_chunk_indices`].
    pub intermediate_states: Option<Tensor>,
    /// The route that ran.
    pub route: Route,
}

/// Scans packed chunks. The states come in `state_dtype`, or else in C's.
pub fn varlen_forward(
    stream: &Stream,
    inputs: &Inputs<'_>,
    chunking: &Chunking<'_>,
    state_dtype: Option<DType>,
    options: &Options,
) -> Result<VarlenForward> {
    let plan = VarlenPlan::new(stream, inputs, chunking, options)?;
    let empty = |spec| Tensor::empty(stream, spec);
    let (mut out, mut states) = (empty(plan.out_spec())?, empty(plan.states_spec(state_dtype)?)?);
    let mut intermediate_states = plan.intermediate_states_spec(state_dtype)?.map(empty).transpose()?;
    let mut outputs = VarlenOutputs::new(out.view_mut(), states.view_mut());
    outputs.intermediate_states = intermediate_states.as_mut().map(Tensor::view_mut);
    plan.run(&mut outputs, None)?;
    Ok(VarlenForward { out, states, intermediate_states, route: plan.choice().route })
}
