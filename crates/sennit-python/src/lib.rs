//! `sennit._native`: carries tensors, streams and errors between Python and the `sennit` crate.
//!
//! It does no arithmetic, and checks only what that crate cannot see. The public signatures are in `python/sennit`.

mod attention;
mod caller;
mod decoder;
mod dlpack;
mod error;
mod graph;
mod info;
mod mode;
mod models;
mod operation;
mod replay;
mod tensor;
mod torch;
mod trace;

// Torch's C interface is called under the GIL, so a free-threaded Python must turn it on.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        attention::{check_flash_attention, empty_mask},
        caller::{copied, current_stream, describe, synchronize},
        decoder::Decoder,
        graph::Graph,
        info::{driver_version, gpus, route_setting},
        mode::follow_mode,
        models::{Model, batch::ModelBatch, sequence::ModelSequence, text::TextStream, text::Tokenizer},
        operation::{Operation, operations},
        replay::{Window, addresses, allocate, layouts, multiply, observe, window},
        tensor::Tensor,
        torch::{is_left_alone, wants_gradient},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
