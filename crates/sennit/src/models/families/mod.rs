//! The families. Each reads its keys of `config.json`, and lists its blocks on the tensors that transformers' modules have.

mod blocks;
mod keys;
mod kimi;
mod llama;
mod nemotron;
mod qwen;
mod qwen35;

use super::files::Object;
use super::module::Module;
use crate::Result;
use crate::decoder::{Block, Norm};

pub(super) use keys::MAX_WIDTH;
pub use qwen35::{LayerType, Qwen35Config};

/// All that lies between the embedding and the head.
pub(super) struct Parts {
    /// The blocks of each layer, which has at least one.
    pub layers: Vec<Vec<Block<'static>>>,
    pub norm: Norm<'static>,
}

pub(super) struct Family {
    pub model_type: &'static str,
    /// Whether the decoder may be the `text_config` of a larger model. Alone, it has `_text` after its type.
    pub nested: bool,
    pub parts: fn(&Object<'_>, &Module<'_>) -> Result<Parts>,
}

pub(super) static FAMILIES: [Family; 7] = [
    Family { model_type: "qwen3_5", nested: true, parts: qwen::dense },
    Family { model_type: "qwen3_5_moe", nested: true, parts: qwen::sparse },
    Family { model_type: "qwen3_next", nested: false, parts: qwen::next },
    Family { model_type: "nemotron_h", nested: false, parts: nemotron::parts },
    Family { model_type: "kimi_linear", nested: false, parts: kimi::parts },
    Family { model_type: "llama", nested: false, parts: llama::llama },
    Family { model_type: "qwen3", nested: false, parts: llama::qwen3 },
];
