//! `sennit._native`: carries tensors, streams and errors between Python and the `sennit` crate.
//!
//! It does no arithmetic, and checks only what that crate cannot see. The public signatures are in `python/sennit`.

mod allocator;
mod attention;
mod caller;
mod dlpack;
mod error;
mod info;
mod models;
mod operation;
mod options;
mod outline;
mod ssd;
mod tensor;
mod torch;
mod trace;

// Torch's C interface is called under the GIL, so a free-threaded Python must turn it on.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        attention::{check_flash_attention, empty_mask},
        caller::{current_stream, describe, synchronize},
        info::{driver_version, gpus},
        models::{Model, sequence::ModelSequence},
        operation::{Operation, operations},
        ssd::chunks::{ssd_chunk_state, ssd_cumsum, ssd_varlen_state},
        ssd::scan::{ssd_backward, ssd_forward, ssd_tape_bytes, ssd_varlen},
        ssd::update::ssd_update,
        tensor::Tensor,
        torch::wants_gradient,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
