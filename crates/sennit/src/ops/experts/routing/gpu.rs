//! Launches the routing kernels, which serve every GPU.

use super::{Pass, RoutingOptions};
use crate::device::Launch;
use crate::kernels::experts::routing::{ROUTING_THREADS, RoutingParams};
use crate::kernels::{EXPERTS_ROUTING, EXPERTS_ROUTING_BACKWARD};
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{Result, Stream};

pub(super) unsafe fn run(stream: &Stream, pass: &Pass) -> Result<()> {
    let RoutingOptions { top_k, sigmoid, groups, top_groups, normalize, scale, .. } = pass.options;
    let params = RoutingParams {
        logits: dense_array(&Some(pass.logits)),
        bias: dense_array(&pass.bias),
        weights: pass.weights.ptr,
        index: pass.index.ptr,
        d_logits: RawView::ptr_or_null(&pass.d_logits),
        tokens: pass.tokens as i32,
        experts: pass.experts as i32,
        top_k: top_k as i32,
        groups: groups as i32,
        top_groups: top_groups as i32,
        scale,
        sigmoid,
        normalize,
    };
    let kernel = if pass.d_logits.is_some() { &EXPERTS_ROUTING_BACKWARD } else { &EXPERTS_ROUTING };
    let warps = ROUTING_THREADS as usize / 32;
    let launch = Launch::linear(pass.tokens.div_ceil(warps), 32 * warps, warps * pass.experts * 2 * size_of::<u32>());
    // SAFETY: the caller's promises, and a warp touches only its own token.
    unsafe { stream.launch(kernel, launch, &params) }
}
