//! Launches the kernel for rows of logits, which serves every GPU.

use super::{Pass, Rows};
use crate::device::{DeviceProperties, Launch};
use crate::kernels::head::{LOGIT_RING, LOGIT_SUM_BYTES, LOGIT_THREADS, LogitParams, LogitRows};
use crate::kernels::{HEAD_LOGITS_BF16, HEAD_LOGITS_FP16, HEAD_LOGITS_WIDE};
use crate::op::stage::Need;
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{DType, Result, Stream};

const PIECE_BYTES: usize = 16;
const RING: usize = LOGIT_RING as usize;
const THREADS: usize = LOGIT_THREADS as usize;
const SUM_BYTES: usize = LOGIT_SUM_BYTES as usize;
/// The pieces that a block aims to give each thread, which is about what its share of shared memory holds.
const STEPS: usize = 16;
/// The shared memory that the system takes for each block.
const RESERVED_BYTES: usize = 1024;

fn logit_rows(view: RawView) -> LogitRows {
    let strides = view.strides();
    LogitRows { data: view.ptr, batch_stride: strides[0], row_stride: strides[1], class_stride: strides[2] }
}

pub(super) unsafe fn run(stream: &Stream, device: &DeviceProperties, rows: &Rows, pass: &Pass) -> Result<()> {
    let (dtype, options) = (pass.logits.dtype(), &rows.options);
    let (kernel, piece) = match dtype {
        DType::BF16 => (&HEAD_LOGITS_BF16, 8),
        DType::F16 => (&HEAD_LOGITS_FP16, 8),
        _ => (&HEAD_LOGITS_WIDE, 4),
    };
    // Only the classes decide the threads, and with them the order of the sums.
    let pieces = rows.classes.div_ceil(piece);
    let threads = pieces.div_ceil(STEPS).next_power_of_two().clamp(32, THREADS);
    // A multiprocessor has the registers for `THREADS`, and its blocks share its memory.
    let share = (device.shared_memory_per_block + RESERVED_BYTES) * threads / THREADS;
    let slots = share.saturating_sub(RESERVED_BYTES + SUM_BYTES) / (threads * PIECE_BYTES);
    let held = pass.gradient.map_or(0, |_| slots.min(pieces.div_ceil(threads)).saturating_sub(RING));

    let [log_probs, entropy, is_top1, mean_logits, log_sum_sq_probs] =
        pass.statistics.map(|x| RawView::ptr_or_null(&x));
    let width = pass.operands.map_or(0, |[_, weight]| weight.shape()[1]);
    let params = LogitParams {
        logits: logit_rows(pass.logits),
        gradient: pass.gradient.map(logit_rows).unwrap_or_default(),
        hidden: pass.operands.map(|[hidden, _]| logit_rows(hidden)).unwrap_or_default(),
        weight: pass.operands.map(|[_, weight]| logit_rows(weight.with_unit_dimension(0))).unwrap_or_default(),
        bias: dense_array(&pass.bias),
        width: width as i32,
        in_pieces: width.is_multiple_of(piece)
            && pass.operands.iter().flatten().all(|view| Need::Rows(dtype).is_met(view)),
        target: dense_array(&Some(pass.target)),
        d_log_probs: RawView::ptr_or_null(&pass.d_log_probs),
        d_entropy: RawView::ptr_or_null(&pass.d_entropy),
        log_probs,
        entropy,
        log_sum_sq_probs,
        mean_logits,
        is_top1,
        faults: stream.fault_site(rows.wording.function, rows.wording.explain)?,
        ignore_index: options.ignore_index.unwrap_or(0),
        inner: pass.logits.shape()[1] as u32,
        classes: rows.classes as i32,
        dtype: dtype.tag(),
        held: held as i32,
        scale: options.temperature.recip(),
        softcap: options.softcap.unwrap_or(0.0),
        smoothing: options.label_smoothing,
        sign: rows.sign(),
        ignores: options.ignore_index.is_some(),
        all_sums: pass.needs_all_sums(rows),
    };
    let launch = Launch::linear(rows.count, threads, SUM_BYTES + (held + RING) * threads * PIECE_BYTES);
    // SAFETY: the caller's promises. A block touches only its own row, and checks its target before it uses it.
    unsafe { stream.launch(kernel, launch, &params) }
}
