//! Element types, borrowed strided views and owned tensors.

mod arena;
mod copy;
mod dtype;
mod host;
mod overlap;
mod owned;
mod pointer;
mod raw;
mod view;

pub(crate) use arena::Arena;
pub(crate) use copy::{Source, copy};
pub use dtype::{DType, Element};
pub(crate) use host::{HostRow, HostView, vectorized};
pub use owned::Tensor;
pub use pointer::DevicePtr;
pub use raw::TensorSpec;
pub(crate) use raw::{MAX_RANK, RawView};
pub use view::{View, ViewMut};
