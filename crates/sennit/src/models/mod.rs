//! Whole language models from Hugging Face folders: the text decoder of Qwen3.5.
//!
//! ```no_run
//! use sennit::models::Qwen35;
//! use sennit::{Device, Stream};
//!
//! let model = Qwen35::load(&Stream::new(Device::Cuda(0))?, "Qwen3.5-0.8B", None)?;
//! let mut sequence = model.sequence(1024)?;
//! sequence.feed(&[760, 6511, 314])?;
//! for token in sequence.generate(&model.config().eos_token_ids).take(20) {
//!     println!("{}", token?);
//! }
//! # Ok::<(), sennit::Error>(())
//! ```

mod checkpoint;
mod config;
mod end_tokens;
mod families;
mod files;
mod module;
mod pass;
mod qwen35;
mod rope;
mod sequence;
mod shard;
mod text;
mod weights;

pub use config::Config;
pub use families::{LayerType, Qwen35Config};
pub use qwen35::{Layer, Qwen35};
pub use sequence::Sequence;
pub use text::{Chat, TextStream, Tokenizer};
