//! A scan's inputs as the host reads them, and its division into pieces.

use std::ops::Range;

use super::super::call::{Call, Rule, Shape};
use crate::ops::cpu::matrix::{Matrix, padded};
use crate::ops::cpu::pieces;
use crate::tensor::{HostRow, HostView};
use crate::{DType, TensorSpec};

/// Tokens between checkpoints.
pub(super) const CHUNK: usize = 64;

/// The transposed state at one end of each chunk: [b, chunks, H, N, P].
pub(super) fn checkpoints(shape: &Shape) -> TensorSpec {
    let chunks = shape.tokens.div_ceil(CHUNK);
    TensorSpec::of(DType::F32, &[shape.batch, chunks, shape.heads, shape.state_size, shape.head_size])
}

pub(super) struct Problem {
    pub shape: Shape,
    pub rule: Rule,
    pub x: HostView,
    /// Shown as [b, H, T].
    pub dt: HostView,
    pub b: HostView,
    pub c: HostView,
    pub z: Option<HostView>,
    /// Shown as [., H, N, P].
    pub initial_states: Option<HostView>,
    pub a: HostRow,
    pub dt_bias: Option<HostRow>,
    d: Option<HostRow>,
    seq_idx: Option<HostView>,
}

/// Up to a chunk of tokens that lie in one sequence.
pub(super) struct Piece {
    pub batch: usize,
    pub tokens: Range<usize>,
    /// Whether `seq_idx` changes at its first token.
    pub restarts: bool,
}

impl Problem {
    /// # Safety
    /// The call's tensors meet the terms of [`HostView::new`] while the result lives.
    pub unsafe fn new(call: &Call) -> Self {
        // SAFETY: the caller promises it.
        let host = |view| unsafe { HostView::new(view) };
        Self {
            shape: call.shape,
            rule: call.rule,
            x: host(call.x),
            dt: host(call.dt).transposed(),
            b: host(call.b),
            c: host(call.c),
            z: call.z.map(host),
            initial_states: call.initial_states.map(|view| host(view).transposed()),
            a: host(call.a).flat(),
            dt_bias: call.dt_bias.map(|view| host(view).flat()),
            d: call.d.map(|view| host(view).flat()),
            seq_idx: call.seq_idx.map(host),
        }
    }

    /// These tokens, cut wherever the state restarts, and after each whole chunk.
    pub fn pieces(&self, batch: usize, tokens: Range<usize>) -> Vec<Piece> {
        let Some(ids) = self.seq_idx.map(|ids| ids.row(&[batch])) else {
            return Vec::from_iter(pieces(tokens, CHUNK).map(|tokens| Piece { batch, tokens, restarts: false }));
        };
        let mut pieces: Vec<Piece> = Vec::new();
        for token in tokens {
            let restarts = token > 0 && ids.index(token) != ids.index(token - 1);
            match pieces.last_mut() {
                Some(piece) if !restarts && piece.tokens.len() < CHUNK => piece.tokens.end += 1,
                _ => pieces.push(Piece { batch, tokens: token..token + 1, restarts }),
            }
        }
        pieces
    }

    /// D for each channel of a head, as a padded row.
    pub fn skip(&self, head: usize) -> Option<Vec<f32>> {
        let (d, size) = (self.d?, self.shape.head_size);
        let mut skip = vec![0.0; padded(size)];
        if self.shape.d_per_channel {
            d.part(head * size..(head + 1) * size).read(&mut skip);
        } else {
            skip[..size].fill(d.get(head));
        }
        Some(skip)
    }
}

impl Piece {
    /// Its rows of one head or group of a [b, T, heads, size] tensor, and zeros after them.
    pub fn load(&self, tensor: HostView, head: usize, rows: &mut Matrix) {
        let len = self.tokens.len();
        rows.resize(len, tensor.shape()[3]);
        for (i, token) in self.tokens.clone().enumerate() {
            tensor.row(&[self.batch, token, head]).read(rows.row_mut(i));
        }
        (len..rows.rows()).for_each(|i| rows.row_mut(i).fill(0.0));
    }

    pub fn store(&self, tensor: HostView, head: usize, rows: &Matrix) {
        for (i, token) in self.tokens.clone().enumerate() {
            tensor.row(&[self.batch, token, head]).write(rows.row(i));
        }
    }
}
