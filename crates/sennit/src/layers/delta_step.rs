//! One token's delta rule and gated norm on a GPU, in one launch.
//!
//! The unsafe function asks for the promises of [`crate::ops::layer::decoder`].

use super::LinearAttentionConfig;
use super::pass::Pass;
use super::recurrence::Recurrence;
use crate::Result;
use crate::device::Launch;
use crate::kernels::decoder::{DELTA_ROWS, DELTA_SHARED_BYTES, DELTA_THREADS, DeltaStepParams};
use crate::kernels::{DECODER_DELTA, DECODER_HOPPER_DELTA};
use crate::ops::layer::decoder::launch;
use crate::ops::params::dense_array;

/// Whether a head's state fits in the registers of one block.
pub(super) fn fits(config: &LinearAttentionConfig) -> bool {
    config.key_head_dim <= 4 * DELTA_THREADS as usize / config.value_head_dim * DELTA_ROWS as usize
}

/// It needs [`fits`].
pub(super) unsafe fn run(pass: &Pass<'_>, mixer: &Recurrence<'_>) -> Result<()> {
    let config = mixer.config;
    let params = DeltaStepParams {
        qkv: mixer.c.ptr,
        z: mixer.z.ptr,
        a: mixer.a.ptr,
        b: mixer.b.ptr,
        a_log: dense_array(&Some(mixer.a_log)),
        dt_bias: dense_array(&Some(mixer.dt_bias)),
        norm: dense_array(&Some(mixer.norm)),
        state: mixer.state.ptr,
        y: mixer.y.ptr,
        gated: mixer.gated.ptr,
        key_heads: config.key_heads as i32,
        value_heads: config.value_heads as i32,
        key_size: config.key_head_dim as i32,
        value_size: config.value_head_dim as i32,
        dtype: pass.dtype.tag(),
        eps: config.eps,
    };
    let geometry = Launch::linear(config.value_heads, DELTA_THREADS as usize, DELTA_SHARED_BYTES as usize);
    // SAFETY: the caller's promise.
    unsafe { launch(pass.stream, pass.choice.route, [&DECODER_DELTA, &DECODER_HOPPER_DELTA], geometry, &params) }
}
