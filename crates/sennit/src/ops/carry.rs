//! Carries a state through the summaries of a sequence's pieces, for scans that are spread over several devices.

use crate::device::{Launch, pool};
use crate::kernels::carry::{CARRY_COLUMNS, CARRY_MOST_ROWS, CARRY_SHARED_BYTES, CARRY_THREADS, CarryParams, Matrices};
use crate::kernels::{CARRY_THROUGH_MATRICES, CARRY_THROUGH_NUMBERS};
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Operation, Work, operation};
use crate::tensor::{HostView, RawView};
use crate::{DType, Result, Stream, View, ViewMut, error::ensure};

pub(super) const OPERATIONS: &[Operation] = &[Carry::OPERATION];

/// Of a state, and what a matrix may span in memory.
const MOST_ELEMENTS: usize = 1 << 23;
const MOST_SPAN: i64 = 1 << 30;

operation! {
    /// `S <- M S + H` for each of N steps, in each of B rows and H heads.
    pub struct Carry, plan CarryPlan, function "carry_states", operator "carry_states";
    /// The steps, and where they start. Each has any strides.
    inputs CarryInputs {
        /// M: `[K, K]`, or a number as `[1, 1]`.
        transitions: View<'a> = F32[B, N, H, ROWS, COLUMNS],
        /// H.
        added: View<'a> = F32[B, N, H, K, V];
        /// Zeros without it.
        first: Option<View<'a>> = F32[B, H, K, V],
        /// Where it is 0, the step starts afresh from its H, whatever S holds.
        links: Option<View<'a>> = I32[N, H],
    };
    /// The order of the steps.
    options CarryOptions {
        /// Whether the steps go from the last to the first.
        reverse: bool = false,
    };
    /// The states that are wanted.
    outputs CarryOutputs {
        /// The state before each step.
        entering: Option<ViewMut<'a>> = F32[B, N, H, K, V] if wants_entering,
        /// The state after them all.
        leaving: Option<ViewMut<'a>> = F32[B, H, K, V] if wants_leaving,
    };
}

struct Call {
    transitions: RawView,
    added: RawView,
    /// With one step.
    first: Option<RawView>,
    links: Option<RawView>,
    entering: Option<RawView>,
    leaving: Option<RawView>,
    reverse: bool,
}

impl Op for Carry {
    /// Whether the steps are reversed.
    type Problem<'a> = bool;

    fn check(_: &Stream, inputs: &CarryInputs<'_>, options: &CarryOptions) -> Result<bool> {
        let (square, [rows, columns]) = (&inputs.transitions.shape()[3..], [3, 4].map(|i| inputs.added.shape()[i]));
        let fits = square == [1, 1] || square == [rows, rows] && rows <= CARRY_MOST_ROWS as usize;
        ensure!(
            fits,
            "transitions are {square:?} for {rows} rows: expected [1, 1] or squares of up to {CARRY_MOST_ROWS}"
        );
        ensure!(rows * columns <= MOST_ELEMENTS, "added has states of {rows} x {columns}: the limit is 2^23 elements");
        Ok(options.reverse)
    }

    unsafe fn forward(plan: &CarryPlan<'_>, outputs: &CarryOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, inputs) = (plan.stream, &plan.inputs);
        let describe = |staging: &mut Staging<'_>| {
            let mut matrices = |view: View<'_>| {
                let mut axes = view.raw.shape().iter().zip(view.raw.strides()).rev().take(2);
                let near = axes.all(|(&size, stride)| stride.abs() < MOST_SPAN / (size as i64 + 256));
                staging.input(view.raw, if near { Need::Any } else { Need::Dense(DType::F32) })
            };
            Call {
                transitions: matrices(inputs.transitions),
                added: matrices(inputs.added),
                first: inputs.first.map(|view| matrices(view).with_unit_dimension(1)),
                links: inputs.links.map(|view| staging.input(view.raw, Need::Flat)),
                entering: outputs.entering.as_ref().map(|view| staging.output(view.raw, Need::Dense(DType::F32))),
                leaving: outputs.leaving.as_ref().map(|view| staging.output(view.raw, Need::Dense(DType::F32))),
                reverse: plan.problem,
            }
        };
        // SAFETY: the caller's promises, and staging meets the routes' needs.
        unsafe { work.run(describe, |call| if stream.properties().is_some() { gpu(stream, call) } else { cpu(call) }) }
    }
}

/// # Safety
/// The tensors are alive and staged, and the results overlap nothing.
unsafe fn gpu(stream: &Stream, call: &Call) -> Result<()> {
    let [batch, steps, heads, rows, columns] = std::array::from_fn(|axis| call.added.shape()[axis]);
    let matrices = |view: &RawView| {
        let [batch, step, head, row, column] = std::array::from_fn(|axis| view.strides()[axis]);
        Matrices { data: view.ptr, batch, step, head, row: row as i32, column: column as i32 }
    };
    let in_vectors = |view: RawView| {
        matches!(view.strides(), [pitches @ .., 1] if pitches.iter().all(|pitch| pitch % 4 == 0))
            && view.ptr.is_aligned_to(16)
    };
    let is_square = |view: RawView| in_vectors(view) && view.strides()[3] == 128;
    let whole = (rows, call.transitions.shape()[3], columns % CARRY_COLUMNS as usize) == (128, 128, 0)
        && (is_square(call.transitions) || is_square(call.transitions.transposed()))
        && in_vectors(call.added)
        && call.first.is_none_or(in_vectors);
    let params = CarryParams {
        transitions: matrices(&call.transitions),
        added: matrices(&call.added),
        first: call.first.as_ref().map(matrices).unwrap_or_default(),
        links: RawView::ptr_or_null(&call.links),
        entering: RawView::ptr_or_null(&call.entering),
        leaving: RawView::ptr_or_null(&call.leaving),
        steps: steps as i32,
        heads: heads as i32,
        rows: rows as i32,
        columns: columns as i32,
        reverse: call.reverse.into(),
        whole: whole.into(),
    };
    let threads = CARRY_THREADS as usize;
    let (kernel, slabs, shared_bytes) = match call.transitions.shape()[3] {
        1 => (&CARRY_THROUGH_NUMBERS, (rows * columns).div_ceil(threads), 0),
        _ => (&CARRY_THROUGH_MATRICES, columns.div_ceil(CARRY_COLUMNS as usize), CARRY_SHARED_BYTES as usize),
    };
    let launch = Launch { grid: [batch * heads, slabs, 1], ..Launch::linear(1, threads, shared_bytes) };
    // SAFETY: the caller's promises, and the kernels stay within the sizes.
    unsafe { stream.launch(kernel, launch, &params) }
}

/// # Safety
/// As for [`gpu`].
unsafe fn cpu(call: &Call) -> Result<()> {
    let [batch, steps, heads, rows, columns] = std::array::from_fn(|axis| call.added.shape()[axis]);
    // SAFETY: the caller's promises, and each head has one task.
    let host = |view: RawView| unsafe { HostView::new(view) };
    let chains = if rows * columns == 0 { 0 } else { batch * heads };
    let buffers = || (vec![0.0; rows * columns], vec![0.0; rows * columns], vec![0.0; call.transitions.shape()[4]]);
    pool::for_each(0..chains, chains, buffers, |(state, next, weights), chain| {
        let (b, head) = (chain / heads, chain % heads);
        let line = |view, step, row| host(view).row(&[b, step, head, row]);
        match call.first {
            Some(first) => state.chunks_mut(columns).enumerate().for_each(|(row, x)| line(first, 0, row).read(x)),
            None => state.fill(0.0),
        }
        for turn in 0..steps {
            let step = if call.reverse { steps - 1 - turn } else { turn };
            let linked = (turn > 0 || call.first.is_some())
                && call.links.is_none_or(|links| host(links).row(&[step]).index(head) != 0);
            for (row, sums) in next.chunks_mut(columns).enumerate() {
                call.entering.inspect(|&to| line(to, step, row).write(&state[row * columns..][..columns]));
                line(call.added, step, row).read(sums);
                // A number weighs only the row's own state.
                let (of, from) = if weights.len() == 1 { (0, row) } else { (row, 0) };
                line(call.transitions, step, of).read(weights);
                for (weight, earlier) in weights.iter().zip(state.chunks(columns).skip(from)).filter(|_| linked) {
                    sums.iter_mut().zip(earlier).for_each(|(sum, x)| *sum += weight * x);
                }
            }
            std::mem::swap(state, next);
        }
        let Some(leaving) = call.leaving else { return };
        state.chunks(columns).enumerate().for_each(|(row, x)| host(leaving).row(&[b, head, row]).write(x));
    })
}
