//! The two things that attention's functions do without calling an operation.

use pyo3::prelude::*;
use sennit::{FlashAttention, TensorSpec};

use crate::caller::{Caller, Object};
use crate::error::{Result, guard};
use crate::operation::setting::size;

/// Refuses the sizes of a `FlashAttention` that could serve no call.
#[pyfunction]
pub fn check_flash_attention(dim: &Object<'_>, num_heads: &Object<'_>) -> Result<()> {
    guard(|| Ok(FlashAttention::new(size("dim", dim)?, size("num_heads", num_heads)?, false).map(drop)?))
}

/// A tensor of shape `[0]` with the library, device and dtype of `out`.
#[pyfunction]
pub fn empty_mask<'py>(out: &Object<'py>) -> Result<Object<'py>> {
    guard(|| {
        let caller = Caller::of("out", out)?;
        let spec = TensorSpec::new(caller.input("out", out)?.view().dtype(), &[0])?;
        Ok(caller.new_tensor("S_dmask", spec, None)?.0)
    })
}
