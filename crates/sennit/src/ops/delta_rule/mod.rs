//! Kimi Delta Attention (KDA).

mod arguments;
mod call;
mod cpu;
mod decode;
mod hopper;
mod portable;
mod recurrence;
mod signatures;

pub use arguments::{ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients, RecurrentOutputs, StatePool};
pub use signatures::{ChunkPlan, RecurrentPlan};
