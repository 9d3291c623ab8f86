//! The one error type.

/// Why a call failed. A call that is refused for its arguments has written nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument has a bad shape, dtype, device or value. A value in a GPU's memory is checked by the kernel, so its
    /// error comes from the next call on that device, or from [`Stream::synchronize`](crate::Stream::synchronize).
    #[error("{0}")]
    Value(String),
    /// The request makes sense, but sennit does not serve it.
    #[error("{0}")]
    NotImplemented(String),
    /// The driver or the device is missing, or failed.
    #[error("{0}")]
    Runtime(String),
    /// Memory could not be allocated.
    #[error("{0}")]
    Memory(String),
}

/// The result of any sennit call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns [`Error::Value`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Value(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
