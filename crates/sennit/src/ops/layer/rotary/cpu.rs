//! A task takes all heads of a token.

use super::Rotary;
use crate::Result;
use crate::device::pool;
use crate::ops::layer::offset_norm::cpu::RowNorm;
use crate::ops::layer::rows::rounded;
use crate::tensor::HostView;

pub(super) unsafe fn forward(rotary: &Rotary<'_>, past: usize) -> Result<()> {
    let ([tokens, heads, key_heads, size], dtype, pairs) = (rotary.sizes(), rotary.k.dtype(), rotary.rope.width / 2);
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
            for head in 0..heads {
                q_full.row(&[token, head]).read(row);
                q_split.row(&[token, head]).write(row);
                gate_split.row(&[token, head]).write(&row[size..]);
                finish(&q_norm, head, &mut row[..size]);
            }
            for head in 0..key_heads {
                k.row(&[token, head]).read(row);
                finish(&k_norm, head, &mut row[..size]);
            }
        },
    )
}
