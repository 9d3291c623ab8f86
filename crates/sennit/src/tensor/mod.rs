//! Element types, borrowed strided views and owned tensors.

mod arena;
mod dtype;
mod host;
mod owned;
mod pointer;
mod raw;
mod view;

pub(crate) use arena::Arena;
pub use dtype::{DType, Element};
pub(crate) use host::{HostRow, HostView};
pub use owned::Tensor;
pub use pointer::DevicePtr;
pub use raw::TensorSpec;
pub(crate) use raw::{MAX_RANK, RawView};
pub use view::{View, ViewMut};
