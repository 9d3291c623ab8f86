//! Runs sennit's kernel sources on the host, in the driver's place. `docs/internals/emulator.md` is the guide.

pub mod array;
pub mod attention;
pub mod compare;
mod device;
mod gemm;
pub mod kda;
mod recording;
mod report;
mod runtime;
pub mod ssd;
mod tensor_map;

pub use device::{Emulator, kernels_never_run};
