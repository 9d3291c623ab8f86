//! Gives an upstream gradient to a gradient that was made before it was known.

use crate::device::{Launch, pool};
use crate::kernels::HEAD_RESCALE;
use crate::kernels::head::{RESCALE_THREADS, RescaleParams};
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Work, operation};
use crate::tensor::{HostView, RawView};
use crate::{DType, Result, Stream, View, ViewMut, error::ensure};

operation! {
    /// Multiplies a matrix in place. A factor of 1 costs no pass over it, and no wait for the device.
    pub struct Rescale, plan RescalePlan, function "rescale", operator "rescale";
    /// What a matrix is multiplied by.
    inputs RescaleInputs {
        /// One number.
        factor: View<'a> = F32[ONE],
    };
    /// It has none but the route.
    options RescaleOptions {};
    /// What is multiplied.
    outputs RescaleOutputs {
        /// Dense, and on a GPU from a multiple of 16 bytes.
        values: ViewMut<'a> = Updated[ROWS, COLUMNS],
    };
}

impl Op for Rescale {
    type Problem<'a> = ();

    fn check(_: &Stream, inputs: &RescaleInputs<'_>, _: &RescaleOptions) -> Result<()> {
        ensure!(inputs.factor.shape() == [1], "factor has shape {:?}: expected [1]", inputs.factor.shape());
        Ok(())
    }

    fn check_outputs(_: &RescalePlan<'_>, RescaleOutputs { values }: &RescaleOutputs<'_>) -> Result<()> {
        ensure!(Need::Dense(values.dtype()).is_met(&values.raw), "values has gaps or is not aligned to 16 bytes");
        Ok(())
    }

    unsafe fn forward(plan: &RescalePlan<'_>, outputs: &RescaleOutputs<'_>, work: Work<'_>) -> Result<()> {
        let describe = |s: &mut Staging<'_>| s.input(plan.inputs.factor.raw, Need::Dense(DType::F32));
        // SAFETY: the caller's promises, and the layouts are checked or staged.
        unsafe { work.run(describe, |&factor| run(plan.stream, outputs.values.raw, factor)) }
    }
}

/// # Safety
/// Both are alive and meet their needs, and `values` overlaps nothing.
unsafe fn run(stream: &Stream, values: RawView, factor: RawView) -> Result<()> {
    if let Some(device) = stream.properties() {
        let (count, dtype) = (values.spec().elements() as i64, values.dtype().tag());
        let params = RescaleParams { values: values.ptr, factor: factor.ptr, count, dtype };
        let launch = Launch::linear(2 * device.multiprocessors, RESCALE_THREADS as usize, 0);
        // SAFETY: the caller's promises, and the kernel stays below `count`.
        return unsafe { stream.launch(&HEAD_RESCALE, launch, &params) };
    }
    // SAFETY: the caller's promises, and each row has one task.
    let host = |view: RawView| unsafe { HostView::new(view) };
    let (factor, buffer) = (host(factor).flat().get(0), || vec![0.0; values.shape()[1]]);
    let rows = if factor == 1.0 { 0 } else { values.shape()[0] };
    pool::for_each(0..rows, rows, buffer, |buffer, row| {
        let row = host(values).row(&[row]);
        row.read(buffer);
        buffer.iter_mut().for_each(|x| *x *= factor);
        row.write(buffer);
    })
}
