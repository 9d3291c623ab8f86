//! The steps between the mixers on the CPU. The unsafe functions ask for the promises of [`super::pass`].

mod project;

use half::{bf16, f16};
pub(super) use project::project;

use super::full::Rotary;
use super::pass::{Combine, Norm};
use crate::device::pool;
use crate::op::check::host_indices;
use crate::ops::cpu::{math::sigmoid, pieces};
use crate::tensor::{HostView, RawView, vectorized};
use crate::{DType, Result, View};

/// The elements that are worth waking a thread for.
const TASK: usize = 1 << 13;

/// What x would be after a store and a load.
#[inline(always)]
fn rounded(x: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(x).to_f32(),
        DType::F16 => f16::from_f32(x).to_f32(),
        _ => x,
    }
}

/// A [`Norm`], ready for rows.
struct RowNorm {
    weight: Vec<f32>,
    eps: f32,
    out: HostView,
}

impl RowNorm {
    unsafe fn new(norm: Norm) -> Self {
        // SAFETY: the caller's promise.
        let [source, out] = [norm.weight, norm.out].map(|view| unsafe { HostView::new(view) });
        let mut weight = vec![0.0; source.shape()[0]];
        source.flat().read(&mut weight);
        Self { weight, eps: norm.eps, out }
    }

    fn apply(&self, row: &mut [f32]) {
        let squares: f64 = row.iter().map(|&x| f64::from(x * x)).sum();
        let scale = 1.0 / ((squares / row.len() as f64) as f32 + self.eps).sqrt();
        row.iter_mut().zip(&self.weight).for_each(|(x, weight)| *x = *x * scale * (1.0 + weight));
    }
}

pub(super) unsafe fn norm(x: RawView, norm: Norm) -> Result<()> {
    // SAFETY: the caller's promise, and each row has one task.
    let (x, norm) = unsafe { (HostView::new(x), RowNorm::new(norm)) };
    let width = x.shape()[1];
    let tasks = pieces(0..x.shape()[0], TASK.div_ceil(width));
    let count = tasks.len();
    pool::for_each(
        tasks,
        count,
        || vec![0.0; width],
        |row, tokens| {
            for token in tokens {
                x.row(&[token]).read(row);
                norm.apply(row);
                norm.out.row(&[token]).write(row);
            }
        },
    )
}

pub(super) unsafe fn combine(operation: Combine, a: RawView, b: RawView, out: RawView) -> Result<()> {
    let (dtype, elements) = (out.dtype(), out.spec().elements());
    // SAFETY: the caller's promise, and each element has one task, which reads it before writing it.
    let [a, b, out] = [a, b, out].map(|view| unsafe { HostView::new(view) }.flat());
    let buffers = || [(); 2].map(|()| vec![0.0; TASK.min(elements)]);
    pool::for_each(pieces(0..elements, TASK), elements.div_ceil(TASK), buffers, |[left, right], range| {
        let [a, b, out] = [a, b, out].map(|row| row.part(range.clone()));
        a.read(left);
        b.read(right);
        let pairs = left.iter_mut().zip(right.iter_mut());
        vectorized(
            #[inline(always)]
            || match operation {
                Combine::Add => pairs.for_each(|(a, b)| *b += *a),
                Combine::SigmoidGate => pairs.for_each(|(a, b)| *b *= sigmoid(*a).0),
                Combine::SiluGate => pairs.for_each(|(a, b)| {
                    *a = rounded(*a * sigmoid(*a).0, dtype);
                    *b *= *a;
                }),
            },
        );
        if let Combine::SiluGate = operation {
            a.write(left);
        }
        out.write(right);
    })
}

pub(super) unsafe fn rotate(rotary: &Rotary<'_>, past: usize) -> Result<()> {
    let (config, dtype, tokens) = (rotary.config, rotary.k.dtype(), rotary.k.shape()[0]);
    let (size, pairs) = (config.head_dim, config.rotary_dim / 2);
    let views = [rotary.q_full, rotary.q_split, rotary.gate_split, rotary.k];
    // SAFETY: the caller's promise, and each token has one task.
    let ([q_full, q_split, gate_split, k], q_norm, k_norm) =
        unsafe { (views.map(|view| HostView::new(view)), RowNorm::new(rotary.q_norm), RowNorm::new(rotary.k_norm)) };
    let (frequencies, magnitude) = (Vec::from_iter(rotary.rope.frequencies()), rotary.rope.magnitude());
    pool::for_each(
        0..tokens,
        tokens,
        || vec![0.0; 2 * size],
        |row, token| {
            let turns = frequencies.iter().map(|frequency| ((past + token) as f32 * frequency).sin_cos());
            let turns: Vec<_> = turns.map(|(sine, cosine)| (sine * magnitude, cosine * magnitude)).collect();
            let finish = |norm: &RowNorm, head: usize, row: &mut [f32]| {
                norm.apply(row);
                for (i, (sine, cosine)) in turns.iter().enumerate() {
                    let (a, b) = (rounded(row[i], dtype), rounded(row[i + pairs], dtype));
                    (row[i], row[i + pairs]) = (a * cosine - b * sine, b * cosine + a * sine);
                }
                norm.out.row(&[token, head]).write(row);
            };
            for head in 0..config.heads {
                q_full.row(&[token, head]).read(row);
                q_split.row(&[token, head]).write(row);
                gate_split.row(&[token, head]).write(&row[size..]);
                finish(&q_norm, head, &mut row[..size]);
            }
            for head in 0..config.key_value_heads {
                k.row(&[token, head]).read(row);
                finish(&k_norm, head, &mut row[..size]);
            }
        },
    )
}

/// The ids lie within the table.
pub(super) unsafe fn embed(table: RawView, ids: &View<'_>, out: RawView) {
    let bytes = table.shape()[1] * table.dtype().size();
    for (token, id) in host_indices(ids).enumerate() {
        let (source, target) = (table.ptr.add_bytes(id as usize * bytes), out.ptr.add_bytes(token * bytes));
        // SAFETY: the caller's promise.
        unsafe { target.as_ptr::<u8>().copy_from_nonoverlapping(source.as_ptr(), bytes) };
    }
}

pub(super) unsafe fn greedy(logits: RawView, token: RawView, position: Option<RawView>, only_finite: bool) {
    let mut values = vec![0.0; logits.shape()[0]];
    // SAFETY: the caller's promise.
    unsafe { HostView::new(logits) }.flat().read(&mut values);
    let largest = || (1..values.len()).fold(0, |best, i| if values[i] > values[best] { i } else { best });
    let best = values.iter().position(|value| value.is_nan()).unwrap_or_else(largest);
    // SAFETY: the caller's promise: each is one int32.
    unsafe {
        token.ptr.as_ptr::<i32>().write(if only_finite && !values[best].is_finite() { -1 } else { best as i32 });
        if let Some(position) = position.map(|view| view.ptr.as_ptr::<i32>()) {
            position.write(position.read().wrapping_add(1));
        }
    }
}
