//! The three chunk functions.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::super::call::{ChunkStateCall, Chunks, CumsumCall, VarlenStateCall};
use super::problem::{CHUNK, Piece};
use super::steps::activate;
use crate::Result;
use crate::device::pool;
use crate::kernels::ssd::chunk_state::ROUNDING_RATIO;
use crate::ops::cpu::math::exp;
use crate::ops::cpu::matrix::Matrix;
use crate::ops::cpu::pieces;
use crate::ops::cpu::state::{load_state, store_state};
use crate::tensor::{HostRow, HostView};

fn between(offsets: HostRow, i: usize) -> Range<usize> {
    offsets.index(i) as usize..offsets.index(i + 1) as usize
}

/// # Safety
/// The call keeps the promises of [`super::super::call`], and its memory is alive on the host.
pub(in super::super) unsafe fn cumsum(call: &CumsumCall) -> Result<()> {
    // SAFETY: the caller promises it, and tasks write disjoint elements.
    let host = |view| unsafe { HostView::new(view) };
    let (dt, dt_out, da_cumsum) = (host(call.dt).transposed(), host(call.dt_out), host(call.da_cumsum));
    let (a, dt_bias, offsets) =
        (host(call.a).flat(), call.dt_bias.map(|view| host(view).flat()), host(call.offsets).flat());
    let scratch = || vec![0.0; call.chunk_size];
    pool::for_each(0..call.chunks, call.chunks, scratch, |row, chunk| {
        let tokens = between(offsets, chunk);
        for head in 0..call.heads {
            let (a, bias) = (a.get(head), dt_bias.map_or(0.0, |bias| bias.get(head)));
            dt.row(&[head]).part(tokens.clone()).read(row);
            row[..tokens.len()].iter_mut().for_each(|step| *step = activate(call.rule, *step + bias).0);
            dt_out.row(&[head, chunk]).write(row);
            let mut sum = 0.0;
            for value in &mut row[..tokens.len()] {
                sum += f64::from(*value * a);
                *value = sum as f32;
            }
            row[tokens.len()..].fill(sum as f32);
            da_cumsum.row(&[head, chunk]).write(row);
        }
    })
}

/// # Safety
/// As for [`cumsum`].
pub(in super::super) unsafe fn chunk_state(call: &ChunkStateCall) -> Result<()> {
    // SAFETY: the caller promises it, and tasks write disjoint elements.
    let (inputs, offsets, states) =
        unsafe { (Inputs::new(&call.inputs), HostView::new(call.offsets).flat(), HostView::new(call.states)) };
    let stretch = |chunk| {
        let (tokens, end) = (between(offsets, chunk), call.inputs.chunk_size - 1);
        Stretch { chunk, first: tokens.start, tokens, end, start: None }
    };
    Arch::new().dispatch(States { inputs, states, stretch })
}

/// # Safety
/// As for [`cumsum`].
pub(in super::super) unsafe fn varlen_state(call: &VarlenStateCall) -> Result<()> {
    // SAFETY: the caller promises it, and tasks write disjoint elements.
    let (inputs, host) = unsafe { (Inputs::new(&call.inputs), |view| HostView::new(view)) };
    let (offsets, indexed) =
        (host(call.cu_seqlens).flat(), call.indexed.map(|views| views.map(|view| host(view).flat())));
    let (chunk_states, initial_states, size) =
        (host(call.chunk_states), call.initial_states.map(host), call.inputs.chunk_size);
    let stretch = |sequence| {
        let (tokens, initial) = (between(offsets, sequence), initial_states.map(|states| (states, sequence)));
        if tokens.is_empty() {
            return Stretch { chunk: 0, first: 0, tokens, end: 0, start: initial };
        }
        let last = tokens.end - 1;
        let chunk = indexed.map_or(last / size, |[chunks, _]| chunks.index(sequence) as usize);
        let first = indexed.map_or(chunk * size, |[_, offsets]| offsets.index(chunk) as usize);
        let start = if tokens.start < first { Some((chunk_states, chunk)) } else { initial };
        Stretch { chunk, first, tokens: tokens.start.max(first)..tokens.end, end: last - first, start }
    };
    Arch::new().dispatch(States { inputs, states: host(call.states), stretch })
}

/// Shows x and B with a batch of 1.
struct Inputs {
    x: HostView,
    b: HostView,
    dt: HostView,
    da_cumsum: HostView,
}

impl Inputs {
    /// # Safety
    /// The tensors meet the terms of [`HostView::new`] while the result lives.
    unsafe fn new(chunks: &Chunks) -> Self {
        let views = [chunks.x.with_unit_dimension(0), chunks.b.with_unit_dimension(0), chunks.dt, chunks.da_cumsum];
        // SAFETY: the caller promises it.
        let [x, b, dt, da_cumsum] = views.map(|view| unsafe { HostView::new(view) });
        Self { x, b, dt, da_cumsum }
    }
}

/// The tokens of a chunk that make up one state of the result.
struct Stretch {
    chunk: usize,
    /// The chunk's first token.
    first: usize,
    tokens: Range<usize>,
    /// The position in the chunk to which everything decays.
    end: usize,
    /// The state before the first of the tokens, as an entry of a tensor.
    start: Option<(HostView, usize)>,
}

/// Fills each entry of `states` from its stretch.
struct States<F> {
    inputs: Inputs,
    states: HostView,
    stretch: F,
}

impl<F: Fn(usize) -> Stretch + Sync> WithSimd for States<F> {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let &[entries, heads, head_size, state_size] = self.states.shape() else { unreachable!("states have rank 4") };
        let scratch = || {
            [(head_size, state_size), (CHUNK, head_size), (CHUNK, state_size)]
                .map(|(rows, size)| Matrix::zeros(rows, size))
        };
        let count = entries * heads;
        pool::for_each(0..count, count, scratch, |scratch, i| {
            self.inputs.sum(simd, scratch, &(self.stretch)(i / heads), i % heads);
            store_state(Some(self.states), &[i / heads, i % heads], &scratch[0]);
        })
    }
}

impl Inputs {
    fn sum<S: Simd>(&self, simd: S, [state, x, b]: &mut [Matrix; 3], stretch: &Stretch, head: usize) {
        let Stretch { chunk, first, ref tokens, end, start } = *stretch;
        load_state(start.map(|(states, _)| states), &[start.map_or(0, |(_, entry)| entry), head], state);
        if tokens.is_empty() {
            return;
        }
        let (steps, sums) = (self.dt.row(&[head, chunk]), self.da_cumsum.row(&[head, chunk]));
        let total = sums.get(end);
        // A rise that is no more than the sums' rounding counts as none.
        let rounding = 0.0..=total.abs() / ROUNDING_RATIO as f32;
        let kept = |sum: f32| exp(if rounding.contains(&(total - sum)) { 0.0 } else { total - sum });
        let before = (tokens.start - first).checked_sub(1).map_or(0.0, |i| sums.get(i));
        let mut keep = if start.is_some() { kept(before) } else { 0.0 };
        let group = head / (self.x.shape()[2] / self.b.shape()[2]);
        for tokens in pieces(tokens.clone(), CHUNK) {
            let (mut weights, mut running) = ([0.0; CHUNK], [0.0; CHUNK]);
            let positions = tokens.start - first..tokens.end - first;
            steps.part(positions.clone()).read(&mut weights);
            sums.part(positions).read(&mut running);
            weights.iter_mut().zip(&running[..tokens.len()]).for_each(|(weight, &sum)| *weight *= kept(sum));
            let piece = Piece { batch: 0, tokens, restarts: false };
            piece.load(self.x, head, x);
            piece.load(self.b, group, b);
            x.scale_rows(simd, &weights);
            state.add_product(simd, keep, x.transposed(), b);
            keep = 1.0;
        }
    }
}
