//! A block takes one head of a token.

use super::{Heads, Past};
use crate::device::Launch;
use crate::kernels::decoder::{HEAD_THREADS, RotaryParams};
use crate::kernels::{DECODER_HOPPER_ROTARY, DECODER_ROTARY};
use crate::ops::layer::decoder::{SHARES_BYTES, launch};
use crate::{DevicePtr, Result, Route, Stream};

pub(super) unsafe fn forward(stream: &Stream, route: Route, call: &Heads<'_>) -> Result<()> {
    let ([tokens, heads, key_heads, size], pairs) = (call.sizes(), call.rope.width / 2);
    let (past, known_past) = match call.past {
        Past::Host(count) => (DevicePtr::NULL, count as i32),
        Past::Device(counter) => (counter.ptr(), 0),
    };
    let mut params = RotaryParams {
        q_full: call.q_full.ptr,
        q_split: call.q_split.ptr,
        gate_split: call.gate_split.ptr,
        k: call.k.ptr,
        q_norm: call.q_norm.describe(),
        k_norm: call.k_norm.describe(),
        past,
        known_past,
        heads: heads as i32,
        key_heads: key_heads as i32,
        head_size: size as i32,
        pairs: pairs as i32,
        dtype: call.k.dtype().tag(),
        magnitude: call.rope.magnitude(),
        frequencies: Default::default(),
    };
    for (place, frequency) in params.frequencies.iter_mut().flat_map(|bank| &mut bank.at).zip(call.rope.frequencies()) {
        *place = frequency;
    }
    let grid = [tokens, heads + key_heads, 1];
    let geometry = Launch { grid, block: [HEAD_THREADS as usize, 1, 1], shared_bytes: SHARES_BYTES };
    // SAFETY: the caller's promise.
    unsafe { launch(stream, route, [&DECODER_ROTARY, &DECODER_HOPPER_ROTARY], geometry, &params) }
}
