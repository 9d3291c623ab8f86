//! A b above 1 on a batch invariant stream.
//!
//! Elsewhere it hands its whole sequence to the precise kernels, which changes the bits of earlier tokens. Here
//! `allow_neg_eigval` hands over all sequences, and without that it is refused.

use super::call::{Beta, Call, ForwardCall};
use crate::device::Launch;
use crate::kernels::delta_rule::packed::{BetaCheckParams, CLOSE_THREADS, MarkAllParams};
use crate::kernels::{DELTA_RULE_CHECK_BETA, DELTA_RULE_MARK_ALL};
use crate::ops::params::{dense_array, token_rows};
use crate::tensor::HostView;
use crate::{Device, DevicePtr, Result, Stream, error::ensure};

pub(super) const LARGE_BETA: &str = "beta has a value above 1, which batch_invariant takes only from \
    use_beta_sigmoid_in_kernel with allow_neg_eigval";

/// Comes between a route's own forward and the precise one.
///
/// # Safety
/// The call's offsets are alive, and the marks were carved for its shape.
pub(super) unsafe fn mark_all(stream: &Stream, call: &Call, marks: DevicePtr) -> Result<()> {
    let (shape, threads) = (&call.shape, CLOSE_THREADS as usize);
    if !(shape.batch_invariant && shape.large_beta) {
        return Ok(());
    }
    let (count, heads) = (shape.sequences * shape.value_heads, shape.value_heads as i32);
    let offsets = dense_array(&call.cu_seqlens);
    let params = MarkAllParams { marks, offsets, count: count as i64, heads, tokens: shape.tokens as i32 };
    // SAFETY: the caller's promises.
    unsafe { stream.launch(&DELTA_RULE_MARK_ALL, Launch::linear(count.div_ceil(threads), threads, 0), &params) }
}

fn is_checked(call: &Call) -> bool {
    call.shape.batch_invariant && call.rule.beta == Beta::Given
}

/// Comes before the route.
///
/// # Safety
/// The call keeps the promises of [`super::call`].
pub(super) unsafe fn check_beta_on_host(call: &Call) -> Result<()> {
    if !is_checked(call) || call.beta.device != Device::Cpu {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let (beta, offsets) = unsafe { (HostView::new(call.beta), call.cu_seqlens.map(|view| HostView::new(view))) };
    let tokens = offsets.map_or(call.shape.tokens, |offsets| offsets.flat().index(call.shape.sequences) as usize);
    let mut heads = vec![0.0; call.shape.value_heads];
    for (row, token) in (0..call.shape.batch).flat_map(|row| (0..tokens).map(move |token| (row, token))) {
        beta.row(&[row, token]).read(&mut heads);
        ensure!(!heads.iter().any(|&b| b > 1.0), "{LARGE_BETA}");
    }
    Ok(())
}

/// Follows the route, and spoils what that wrote.
///
/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn check_beta_on_gpu(
    stream: &Stream,
    function: &'static str,
    call: &Call,
    out: &ForwardCall,
) -> Result<()> {
    if !is_checked(call) || stream.device() == Device::Cpu {
        return Ok(());
    }
    let (shape, threads) = (&call.shape, CLOSE_THREADS as usize);
    let params = BetaCheckParams {
        beta: token_rows(&call.beta),
        offsets: dense_array(&call.cu_seqlens),
        o: dense_array(&Some(out.o)),
        final_state: dense_array(&out.final_state),
        faults: stream.fault_site(function, super::packed::explain)?,
        state_size: (shape.key_size * shape.value_size) as i32,
        sequences: shape.sequences as i32,
        tokens: shape.tokens as i32,
        heads: shape.value_heads as i32,
        value_size: shape.value_size as i32,
    };
    let launch = Launch { grid: [shape.sequences, shape.value_heads, 1], ..Launch::linear(1, threads, 0) };
    // SAFETY: the caller's promises, and the kernel clamps the offsets.
    unsafe { stream.launch(&DELTA_RULE_CHECK_BETA, launch, &params) }
}
