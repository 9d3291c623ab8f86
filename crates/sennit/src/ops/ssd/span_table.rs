//! Launches what a scan with spans needs on a GPU, before and after either route.

use super::call::{Shape, SpanRequest, Spans};
use crate::tensor::RawView;
use crate::{Error, Result, Stream};

/// Fills the offsets and destinations, and zeroes the rows of `out` outside all spans.
///
/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn prepare(
    _stream: &Stream,
    _shape: &Shape,
    _request: &SpanRequest,
    _spans: &Spans,
    _out: &RawView,
) -> Result<()> {
    Err(Error::NotImplemented("the span table is not built yet".into()))
}

/// Writes the wanted states that the route did not: copies for repeated indices, and zeros.
///
/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn finish(_stream: &Stream, _shape: &Shape, _request: &SpanRequest, _spans: &Spans) -> Result<()> {
    Err(Error::NotImplemented("the span table is not built yet".into()))
}
