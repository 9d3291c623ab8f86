//! Whole language models from Hugging Face folders, with their tokenizers and chat templates.
//!
//! ```no_run
//! use sennit::models::{Chat, Model, Tokenizer};
//! use sennit::{Device, Stream};
//!
//! let model = Model::load(&Stream::new(Device::Cuda(0))?, "Qwen3.5-0.8B", None)?;
//! let tokenizer = Tokenizer::load("Qwen3.5-0.8B")?;
//! let prompt = tokenizer.encode_chat(&Chat::for_reply().with("user", "Name a colour."))?;
//! for reply in model.generate_batch(&[&prompt; 4], 100, &model.sampling()?, &model.config().eos_token_ids)? {
//!     println!("{}", tokenizer.decode(&reply.tokens)?);
//! }
//! # Ok::<(), sennit::Error>(())
//! ```

mod batch;
mod checkpoint;
mod chooser;
mod config;
mod end_tokens;
mod families;
mod files;
mod model;
mod module;
mod qwen35;
mod rope;
mod runner;
mod sampling;
mod sequence;
mod shard;
mod text;
mod weights;

pub use batch::{Batch, BatchOptions, Completion, Handle, Token};
pub use config::Config;
pub use families::{LayerType, Qwen35Config};
pub use model::Model;
pub use qwen35::{Layer, Qwen35};
pub use sampling::Sampling;
pub use sequence::Sequence;
pub use text::{Chat, TextStream, Tokenizer};
