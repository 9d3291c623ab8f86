//! The forward over packed chunks, into the caller's buffers.

use super::call::{Pick, SpanRequest};
use super::problem::Problem;
use super::scanner::{Scanner, StagedForward, stage_states};
use super::{Chunking, Inputs, Options, VarlenOutputs, sizes};
use crate::op::check::{self, Named, raw};
use crate::op::stage::{Need, Staging, pass_state};
use crate::{Choice, DType, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

/// Checked inputs and the route that will scan them, for sequences that are packed in chunks and each have an initial
/// state: the prefill of an inference engine. There is no backward.
#[derive(Debug, Clone)]
pub struct VarlenPlan<'a> {
    scanner: Scanner<'a>,
    chunking: Chunking<'a>,
    chunks: usize,
}

impl<'a> VarlenPlan<'a> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &Inputs<'a>, chunking: &Chunking<'a>, options: &Options) -> Result<Self> {
        let Chunking { cu_chunk_seqlens, last_chunk_indices: last, intermediate_chunk_indices: others } = chunking;
        check::devices(&named(chunking), stream.device())?;
        let problem = Problem::packed(stream.device(), inputs, cu_chunk_seqlens, options)?;
        let chunks = cu_chunk_seqlens.shape()[0] - 1;
        ensure!(last.is_some() || others.is_none(), "intermediate_chunk_indices is given without last_chunk_indices");
        check_picks("last_chunk_indices", last, chunks)?;
        check_picks("intermediate_chunk_indices", others, chunks)?;
        let scanner = Scanner::new("mamba_chunk_scan_combined_varlen", stream, problem, options)?;
        Ok(Self { scanner, chunking: *chunking, chunks })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.scanner.choice
    }

    /// The output: x's shape and dtype.
    pub fn out_spec(&self) -> TensorSpec {
        self.scanner.problem.inputs.x.spec()
    }

    /// A state `[H, P, N]` for each of [`Chunking::last_chunk_indices`], in `dtype` or else C's.
    pub fn states_spec(&self, dtype: Option<DType>) -> Result<TensorSpec> {
        self.spec(self.chunking.last_chunk_indices.map_or(self.chunks, |indices| indices.shape()[0]), dtype)
    }

    /// The same for [`Chunking::intermediate_chunk_indices`], if they are given.
    pub fn intermediate_states_spec(&self, dtype: Option<DType>) -> Result<Option<TensorSpec>> {
        self.chunking.intermediate_chunk_indices.map(|indices| self.spec(indices.shape()[0], dtype)).transpose()
    }

    /// The workspace that [`Self::run`] needs for these outputs.
    pub fn workspace_bytes(&self, outputs: &VarlenOutputs<'_>) -> Result<usize> {
        self.check(outputs, &None)?;
        if self.chunks == 0 {
            return Ok(0);
        }
        Ok(Staging::measure(self.scanner.stream, |staging| self.stage(staging, outputs)))
    }

    /// Queues the scan. A `workspace` is any dense tensor with enough bytes; without one, it allocates its own.
    pub fn run(&self, outputs: &mut VarlenOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check(outputs, &workspace)?;
        let stream = self.scanner.stream;
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap.
        unsafe {
            if self.chunks == 0 {
                let zeros = [Some(&outputs.out.raw), Some(&outputs.states.raw), raw(&outputs.intermediate_states)];
                return pass_state(stream, None, None, &zeros);
            }
            Staging::run(
                stream,
                workspace,
                |staging| self.stage(staging, outputs),
                |staged| self.scanner.forward(staged),
            )
        }
    }

    fn spec(&self, count: usize, dtype: Option<DType>) -> Result<TensorSpec> {
        let problem = &self.scanner.problem;
        TensorSpec::new(sizes::state_dtype(dtype.unwrap_or(problem.inputs.c.dtype()))?, &problem.states_shape(count))
    }

    fn check(&self, outputs: &VarlenOutputs<'_>, workspace: &Option<ViewMut<'_>>) -> Result<()> {
        let written @ [_, states, intermediate_states, _] = [
            ("out", Some(&outputs.out.raw)),
            ("states", Some(&outputs.states.raw)),
            ("intermediate_states", raw(&outputs.intermediate_states)),
            ("workspace", raw(workspace)),
        ];
        let dtype = Some(outputs.states.dtype());
        sizes::floats("out", Some(&outputs.out.view()), self.out_spec().shape(), "it must match x")?;
        check::spec(states, self.states_spec(dtype)?)?;
        let expected = self.intermediate_states_spec(dtype)?;
        ensure!(
            expected.is_some() == intermediate_states.1.is_some(),
            "only one of intermediate_states and intermediate_chunk_indices is given: expected both or neither"
        );
        expected.map_or(Ok(()), |expected| check::spec(intermediate_states, expected))?;
        let Scanner { stream, problem, .. } = &self.scanner;
        check::writable(&written, &[&problem.named_inputs(), &named(&self.chunking)], stream.device())
    }

    fn stage(&self, staging: &mut Staging<'_>, outputs: &VarlenOutputs<'_>) -> StagedForward {
        let Chunking { cu_chunk_seqlens, last_chunk_indices: last, intermediate_chunk_indices: others } = self.chunking;
        let offsets = staging.input(cu_chunk_seqlens.raw, Need::Flat);
        let request = if last.is_some() {
            let lists = [last.zip(Some(&outputs.states)), others.zip(outputs.intermediate_states.as_ref())];
            let picks = lists.map(|list| {
                let (indices, states) = list.filter(|(indices, _)| indices.shape() != [0])?;
                Some(Pick { indices: staging.input(indices.raw, Need::Flat), states: stage_states(staging, states) })
            });
            SpanRequest::Picked { offsets, picks }
        } else {
            SpanRequest::Every { offsets, states: stage_states(staging, &outputs.states) }
        };
        let out = outputs.out.raw.with_unit_dimension(0);
        self.scanner.stage_forward(staging, out, None, None, Some((request, outputs.states.dtype())))
    }
}

fn named<'a>(chunking: &'a Chunking<'_>) -> [Named<'a>; 3] {
    [
        ("cu_chunk_seqlens", Some(&chunking.cu_chunk_seqlens.raw)),
        ("last_chunk_indices", raw(&chunking.last_chunk_indices)),
        ("intermediate_chunk_indices", raw(&chunking.intermediate_chunk_indices)),
    ]
}

fn check_picks(name: &str, indices: &Option<View<'_>>, chunks: usize) -> Result<()> {
    let Some(indices) = indices else { return Ok(()) };
    sizes::indices(name, indices)?;
    for (i, chunk) in check::host_indices(indices).enumerate() {
        let chunks = chunks as i64;
        ensure!((-chunks..chunks).contains(&chunk), "{name}[{i}] is {chunk}, but cu_chunk_seqlens has {chunks} chunks");
    }
    Ok(())
}
