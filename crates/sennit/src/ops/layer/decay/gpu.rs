//! Launches the gate's kernels, which serve every GPU.

use super::{DecayGradients, DecayInputs, DecayOptions, Rows};
use crate::device::{DeviceProperties, Launch};
use crate::kernels::layer::PIECE_CHANNELS;
use crate::kernels::layer::decay::{DECAY_BLOCKS, DECAY_THREADS, DecayParams};
use crate::kernels::{LAYER_DECAY_BACKWARD, LAYER_DECAY_BACKWARD_ANY, LAYER_DECAY_FORWARD, LAYER_DECAY_FORWARD_ANY};
use crate::op::check::raw;
use crate::ops::layer::rows::{rows, rows_or_null};
use crate::ops::layer::total::Parts;
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Stream, View, ViewMut};

/// One wave of blocks, and the partial sums that its walkers leave.
fn grid(device: &DeviceProperties, shape: &Rows<DecayOptions>) -> (Launch, Parts) {
    let (threads, each) = (DECAY_THREADS as usize, if shape.in_pieces { PIECE_CHANNELS as usize } else { 1 });
    let across = shape.channels.div_ceil(threads * each);
    let count = (device.multiprocessors * DECAY_BLOCKS as usize / across).min(shape.count).max(1);
    let launch = Launch { grid: [across, count, 1], block: [threads, 1, 1], shared_bytes: 0 };
    (launch, Parts { count, channels: shape.channels })
}

fn params(shape: &Rows<DecayOptions>, inputs: &DecayInputs<'_>, out: RawView) -> DecayParams {
    DecayParams {
        g: rows(inputs.g.raw),
        out: rows(out),
        a_log: rows_or_null(raw(&inputs.a_log).copied()),
        dt_bias: rows_or_null(raw(&inputs.dt_bias).copied()),
        rows: shape.count as i32,
        inner: out.shape()[1].max(1) as i32,
        channels: shape.channels as i32,
        lower_bound: shape.options.lower_bound.unwrap_or(0.0),
        ..Default::default()
    }
}

pub fn scratch_bytes(device: &DeviceProperties, shape: &Rows<DecayOptions>, to: &DecayGradients<'_>) -> usize {
    if to.a_log.is_some() || to.dt_bias.is_some() { 2 * grid(device, shape).1.plane_bytes() } else { 0 }
}

pub unsafe fn forward(
    stream: &Stream,
    device: &DeviceProperties,
    shape: &Rows<DecayOptions>,
    inputs: &DecayInputs<'_>,
    out: &ViewMut<'_>,
) -> Result<()> {
    let kernel = if shape.in_pieces { &LAYER_DECAY_FORWARD } else { &LAYER_DECAY_FORWARD_ANY };
    // SAFETY: the caller's promises, and a thread stays within the rows and channels.
    unsafe { stream.launch(kernel, grid(device, shape).0, &params(shape, inputs, out.raw)) }
}

pub unsafe fn backward(
    stream: &Stream,
    device: &DeviceProperties,
    shape: &Rows<DecayOptions>,
    inputs: &DecayInputs<'_>,
    d_out: &View<'_>,
    to: &DecayGradients<'_>,
    scratch: DevicePtr,
) -> Result<()> {
    let kernel = if shape.in_pieces { &LAYER_DECAY_BACKWARD } else { &LAYER_DECAY_BACKWARD_ANY };
    let [dg, totals @ ..] = [&to.g, &to.a_log, &to.dt_bias].map(|view| raw(view).copied());
    let (launch, parts) = grid(device, shape);
    let params =
        DecayParams { dg: rows_or_null(dg), parts: parts.places(scratch, &totals), ..params(shape, inputs, d_out.raw) };
    // SAFETY: as in the forward. The scratch has a row of each plane for each walker, which writes all of it.
    unsafe {
        stream.launch(kernel, launch, &params)?;
        if totals.iter().any(Option::is_some) { parts.add_up(stream, scratch, &totals) } else { Ok(()) }
    }
}
