//! Launches the scans that replace the chunked kernels' own on an H100, for the gated delta rule.

use super::super::call::Call;
use super::chunked::scan_blocks;
use crate::device::Launch;
use crate::kernels::delta_rule::hopper::slabs::{
    MOST_SLAB_STAGES, SLAB_FIXED_BYTES, SLAB_FIXED_PANEL_BYTES, SLAB_PANEL_BYTES, SLAB_STAGE_BYTES, SLAB_THREADS,
    SlabScanParams,
};
use crate::kernels::delta_rule::portable::chunked::{ChunkedScanParams, relay::Relay};
use crate::kernels::{
    GDN_SLAB_FORWARD_64, GDN_SLAB_FORWARD_128, GDN_SLAB_FORWARD_256, GDN_SLAB_REVERSE_64, GDN_SLAB_REVERSE_128,
    GDN_SLAB_REVERSE_256,
};
use crate::ops::params::panel_map;
use crate::tensor::RawView;
use crate::{DeviceProperties, Result, Stream};

/// What an SM can give one block, and each of two.
const SHARED_BYTES: [i32; 2] = [227 * 1024, 113 * 1024];

/// `source` is v, or do for the reverse scan, which is the one with a `relay`.
///
/// # Safety
/// As for the portable scan with the same parameters, on an H100.
pub(super) unsafe fn scan(
    stream: &Stream,
    gpu: &DeviceProperties,
    call: &Call,
    source: &RawView,
    scan: ChunkedScanParams,
    relay: Option<Relay>,
) -> Result<()> {
    let (panels, kernels) = match call.shape.key_size {
        ..=64 => (1, [&GDN_SLAB_FORWARD_64, &GDN_SLAB_REVERSE_64]),
        65..=128 => (2, [&GDN_SLAB_FORWARD_128, &GDN_SLAB_REVERSE_128]),
        _ => (4, [&GDN_SLAB_FORWARD_256, &GDN_SLAB_REVERSE_256]),
    };
    let blocks = scan_blocks(&call.shape);
    let shares_an_sm = blocks > gpu.multiprocessors && panels == 1;
    let fixed_bytes = SLAB_FIXED_BYTES + panels * SLAB_FIXED_PANEL_BYTES;
    let stage_bytes = SLAB_STAGE_BYTES + panels * SLAB_PANEL_BYTES;
    let stages = ((SHARED_BYTES[usize::from(shares_an_sm)] - fixed_bytes) / stage_bytes).min(MOST_SLAB_STAGES);
    let result = RawView::dense(stream.device(), scan.result, source.spec());
    let [q, k, source, result] = [&call.q, &call.k, source, &result].map(|rows| panel_map(stream, rows));
    let params = SlabScanParams {
        scan,
        q: q?,
        k: k?,
        source: source?,
        result: result?,
        stages,
        relay: relay.unwrap_or_default(),
    };
    let launch = Launch::linear(blocks, SLAB_THREADS as usize, (fixed_bytes + stages * stage_bytes) as usize);
    // SAFETY: the caller's promises, and the block has room for so many stages.
    unsafe { stream.launch(kernels[usize::from(relay.is_some())], launch, &params) }
}
