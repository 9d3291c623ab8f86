//! Kernels for the sequence mixers of hybrid language models, on NVIDIA GPUs and CPUs.
//!
//! Work is queued on a [`Stream`]. Operations read borrowed [`View`]s, and either return owned [`Tensor`]s or fill
//! [`ViewMut`]s of the caller's. Each family of operations has its module in [`ops`], and [`decoder`] runs a
//! whole model on a batch of sequences. [`layers`] runs one layer, and keeps every step's result. With the `models` feature, the module of that name loads and runs whole models.
#![warn(missing_docs)]

pub mod decoder;
mod device;
mod error;
mod kernels;
pub mod layers;
#[cfg(feature = "models")]
pub mod models;
pub mod op;
pub mod ops;
mod route;
mod tensor;

pub use device::{Device, DeviceProperties, Graph, Stream, synchronize};
#[doc(hidden)]
pub use device::{Gemm, Mark};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use layers::FullAttentionScratch;
pub use ops::attention::{FlashAttention, FlashAttentionGrads};
pub use route::{Choice, Route};
pub use tensor::{DType, DevicePtr, Element, Tensor, TensorSpec, View, ViewMut};

/// Another name for [`Tensor`], which lives on either kind of device.
pub type UnifiedTensor = Tensor;

/// What an emulator needs to stand in for the driver. Not a stable interface.
#[cfg(feature = "driver-hook")]
#[doc(hidden)]
pub use device::hook;
