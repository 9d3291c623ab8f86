//! The operations, one module for each family.

pub mod attention;
pub(crate) mod cpu;
pub mod delta_rule;
pub mod head;
pub mod layer;
pub(crate) mod params;
pub mod sample;
pub mod ssd;

use crate::op::Operation;

/// Every operation as a binding to another language sees it. Not a stable interface.
#[doc(hidden)]
pub static ALL: &[Operation] = &[
    // The delta rules.
    delta_rule::CHUNK_WITH_BACKWARD,
    delta_rule::CHUNK_WITH_STATES,
    delta_rule::RECURRENT,
    delta_rule::RECURRENT_IN_PLACE,
    // Mamba-2.
    ssd::SCAN,
    ssd::PACKED_SCAN,
    ssd::SCAN_WITH_VARLEN_STATES,
    ssd::SCAN_WITH_TYPED_STATES,
    ssd::VARLEN_SCAN,
    ssd::UPDATE,
    ssd::UPDATE_WITH_LIMIT,
    ssd::ChunkCumsum::OPERATION,
    ssd::CHUNK_STATE,
    ssd::CHUNK_STATE_INTO,
    ssd::VARLEN_STATE,
    // Attention.
    attention::forms::WHOLE,
    attention::forms::PACKED,
    attention::forms::MULTIHEAD,
    attention::forms::CACHE_READ,
    attention::forms::CACHE_APPEND,
    // The small operations of a layer.
    layer::Conv::OPERATION,
    layer::ConvUpdate::OPERATION,
    layer::norm_forms::MAMBA,
    layer::norm_forms::GATED,
    layer::norm_forms::RESIDUAL,
    layer::packing::Packing::OPERATION,
    layer::glu_forms::SWIGLU,
    layer::glu_forms::SIGMOIDGLU,
    layer::glu_forms::SQRELU,
    layer::Rotary::OPERATION,
    // The head.
    head::forms::CROSS_ENTROPY,
    head::forms::SELECTIVE,
    head::forms::CHUNK,
    sample::SAMPLE,
];
