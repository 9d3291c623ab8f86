//! A block takes one head of a token.

use super::{Past, Rotary};
use crate::device::Launch;
use crate::kernels::decoder::{HEAD_THREADS, RotaryParams};
use crate::kernels::{DECODER_HOPPER_ROTARY, DECODER_ROTARY};
use crate::ops::layer::decoder::{SHARES_BYTES, launch};
use crate::ops::layer::offset_norm;
use crate::{DevicePtr, Result, Route, Stream};

pub(super) unsafe fn forward(stream: &Stream, route: Route, rotary: &Rotary<'_>) -> Result<()> {
    let ([tokens, heads, key_heads, size], pairs) = (rotary.sizes(), rotary.rope.width / 2);
    let (past, known_past) = match rotary.past {
        Past::Host(count) => (DevicePtr::NULL, count as i32),
        Past::Device(counter) => (counter.ptr(), 0),
    };
    let mut params = RotaryParams {
        q_full: rotary.q_full.ptr,
        q_split: rotary.q_split.ptr,
        gate_split: rotary.gate_split.ptr,
        k: rotary.k.ptr,
        q_norm: offset_norm::gpu::describe(rotary.q_norm),
        k_norm: offset_norm::gpu::describe(rotary.k_norm),
        past,
        known_past,
        heads: heads as i32,
        key_heads: key_heads as i32,
        head_size: size as i32,
        pairs: pairs as i32,
        dtype: rotary.k.dtype().tag(),
        magnitude: rotary.rope.magnitude(),
        frequencies: Default::default(),
    };
    for (place, frequency) in params.frequencies.iter_mut().flat_map(|bank| &mut bank.at).zip(rotary.rope.frequencies())
    {
        *place = frequency;
    }
    let grid = [tokens, heads + key_heads, 1];
    let geometry = Launch { grid, block: [HEAD_THREADS as usize, 1, 1], shared_bytes: SHARES_BYTES };
    // SAFETY: the caller's promise.
    unsafe { launch(stream, route, [&DECODER_ROTARY, &DECODER_HOPPER_ROTARY], geometry, &params) }
}
