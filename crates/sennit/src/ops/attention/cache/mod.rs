//! Attention over a cache, on a GPU.

use super::call::{Cache, Call, ForwardCall, Shape};
use crate::{DeviceProperties, Error, Result, Route, Stream};

/// Why a call on a GPU of compute capability 9.0 does not count as tuned. `aligned` is [`Cache::aligned`].
pub(super) fn why_untuned(_shape: &Shape, _aligned: bool) -> Option<&'static str> {
    Some("there are no tuned kernels yet")
}

/// The addresses in `call` and `cache` must not be followed.
pub(super) fn workspace_bytes(_: &DeviceProperties, _: Route, _call: &Call, _cache: &Cache) -> usize {
    0
}

/// # Safety
/// The call keeps the promises of [`super::call`].
pub(super) unsafe fn forward(
    _: &Stream,
    _: &DeviceProperties,
    _: Route,
    _: &Call,
    _: &Cache,
    _: &ForwardCall,
) -> Result<()> {
    Err(Error::NotImplemented("attention over a cache has no GPU kernel yet".into()))
}
