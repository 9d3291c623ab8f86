//! The end of a language model: log-probabilities and losses from rows of logits.
//!
//! [`log_probs`] and [`log_probs_backward`] allocate their results, and [`LogProbsPlan`] fills the caller's buffers.
//!
//! ```
//! use sennit::ops::head::{LogProbsInputs, LogProbsOptions, log_probs};
//! use sennit::{Stream, View};
//!
//! let (logits, target) = ([1.0f32; 4], [2i64]);
//! let inputs = LogProbsInputs::new(View::from_slice(&logits, &[1, 4])?, View::from_slice(&target, &[1])?);
//! let stream = Stream::cpu();
//! let result = log_probs(&stream, &inputs, &LogProbsOptions::default())?;
//! assert!((result.to_vec::<f32>()?[0] - 0.25f32.ln()).abs() < 1e-6);
//! # Ok::<(), sennit::Error>(())
//! ```

mod cpu;
pub(crate) mod forms;
mod gpu;
mod rescale;

pub use rescale::{Rescale, RescaleInputs, RescaleOptions, RescaleOutputs, RescalePlan};

use crate::kernels::faults::Fault;
use crate::kernels::head::FAULT_TARGET;
use crate::op::check::{host_indices, raw};
use crate::op::stage::{Need, Staging};
use crate::op::{Backward, Declared, Op, Work, operation, specs};
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Stream, Tensor, View, ViewMut, error::ensure};

pub(super) const OPERATIONS: &[crate::op::Operation] =
    &[forms::CROSS_ENTROPY, forms::SELECTIVE, forms::CHUNK, Rescale::OPERATION];

operation! {
    /// The statistics of `p = softmax(z)` for each row, where `z = softcap tanh(logits / softcap) / temperature`.
    ///
    /// The backward needs no earlier call, and may write the gradient over the logits. It can give `log_probs` too, so
    /// one launch turns logits into a loss and its gradient.
    pub struct LogProbs, plan LogProbsPlan, function "log_probs";
    /// Rows of logits, and a class for each. Both have any strides.
    inputs LogProbsInputs {
        logits: View<'a> = Float[.., V],
        /// int32 or int64, from 0 to V - 1 or else `ignore_index`. On a GPU any other is a fault, and its row gets NaN.
        target: View<'a> = Index[..];
        /// With `weight`, what logits of 16 bits are the rounded products of. The logits of the target and of the
        /// likeliest classes are then computed again in fp32.
        hidden: Option<View<'a>> = Like(logits)[.., H],
        /// The head's weight.
        weight: Option<View<'a>> = Like(logits)[V, H],
        /// The head's bias.
        bias: Option<View<'a>> = Like(logits)[V],
    };
    /// The options of the statistics.
    options LogProbsOptions {
        /// A row with this target is not read, and all of its results and gradients are 0.
        ignore_index: Option<i64> = None,
        /// From 0 to 1. `log_probs` takes this share from the mean of `log p`, and the rest from the target.
        label_smoothing: f32 = 0.0,
        /// Positive.
        temperature: f32 = 1.0,
        /// Positive. Without it there is no tanh.
        softcap: Option<f32> = None,
        /// `log_probs` has the other sign, which makes it the cross entropy.
        negated: bool = false,
    };
    /// One number for each row.
    outputs LogProbsOutputs {
        /// `log p` of the target.
        log_probs: ViewMut<'a> = F32[..];
        /// `-sum(p log p)`.
        entropy: Option<ViewMut<'a>> = F32[..] if with_statistics,
        /// 1 if the target is the first of the largest z, and else 0.
        is_top1: Option<ViewMut<'a>> = I32[..] if with_statistics,
        /// The mean of z.
        mean_logits: Option<ViewMut<'a>> = F32[..] if with_statistics,
        /// `log sum(p^2)`.
        log_sum_sq_probs: Option<ViewMut<'a>> = F32[..] if with_statistics,
    };
    /// The gradients of the statistics that have one.
    incoming LogProbsOutputGradients {
        /// That of `log_probs`.
        log_probs as "d_log_probs": View<'a> = GradientOf(log_probs);
        /// That of `entropy`.
        entropy as "d_entropy": Option<View<'a>> = GradientOf(entropy),
    };
    gradients LogProbsGradients, LogProbsBackward { logits = GradientOf(logits) => log_probs };
}

const MAX_CLASSES: usize = 1 << 30;

/// What a call's errors say: the function's name, and the words for a target that is no class.
#[derive(Debug, Clone, Copy)]
struct Wording {
    function: &'static str,
    explain: fn(&Fault) -> String,
}

impl Wording {
    const fn of_target(function: &'static str) -> Self {
        Self { function, explain: |fault| no_class("target", fault) }
    }
}

fn no_class(name: &str, fault: &Fault) -> String {
    format!("{name} holds {}: expected a class from 0 to {}", fault.value, fault.high - 1)
}

/// What the routes know beside the tensors.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rows {
    wording: Wording,
    options: LogProbsOptions,
    count: usize,
    classes: usize,
}

impl Rows {
    fn new(wording: Wording, inputs: &LogProbsInputs<'_>, options: &LogProbsOptions) -> Result<Self> {
        let (count, classes) = (inputs.target.spec().elements(), inputs.logits.shape().last().copied().unwrap_or(0));
        ensure!((1..=MAX_CLASSES).contains(&classes), "the logits have {classes} classes: expected 1 to 2^30");
        ensure!(i32::try_from(count).is_ok(), "the logits have {count} rows: expected fewer than 2^31");
        let width = inputs.weight.map_or(0, |weight| weight.shape()[1]);
        ensure!(inputs.hidden.is_some() == inputs.weight.is_some(), "hidden and weight must be given together");
        ensure!(width <= MAX_CLASSES, "the weight has {width} columns: expected at most 2^30");
        let smoothing = options.label_smoothing;
        ensure!((0.0..=1.0).contains(&smoothing), "label_smoothing is {smoothing}: expected 0 to 1");
        for (name, value) in [("temperature", options.temperature), ("softcap", options.softcap.unwrap_or(1.0))] {
            ensure!(value.is_normal() && value > 0.0, "{name} is {value}: expected a finite, positive number");
        }
        for (index, value) in (0..).zip(host_indices(&inputs.target)) {
            let fault = Fault { kind: FAULT_TARGET, index, value, low: 0, high: classes as i64 };
            let is_valid = (0..fault.high).contains(&value) || options.ignore_index == Some(value);
            ensure!(is_valid, "{}", (wording.explain)(&fault));
        }
        Ok(Self { wording, options: *options, count, classes })
    }

    fn sign(&self) -> f32 {
        if self.options.negated { -1.0 } else { 1.0 }
    }
}

/// A pass as its route sees it. The logits and their gradient are `[batch, rows, V]`, and the others are dense.
#[derive(Clone, Copy)]
struct Pass {
    logits: RawView,
    target: RawView,
    /// The hidden states, which are stacked like the logits, and the weight, if the logits have 16 bits.
    operands: Option<[RawView; 2]>,
    bias: Option<RawView>,
    /// In the order of [`LogProbsOutputs`].
    statistics: [Option<RawView>; 5],
    gradient: Option<RawView>,
    d_log_probs: Option<RawView>,
    d_entropy: Option<RawView>,
}

impl Pass {
    fn need(name: &str) -> Need {
        match name {
            "logits" | "hidden" => Need::Stack { in_pieces: false },
            "weight" => Need::Any,
            _ => Need::Flat,
        }
    }

    fn reading(s: &mut Staging<'_>, inputs: &LogProbsInputs<'_>, statistics: [Option<RawView>; 5]) -> Self {
        let LogProbsInputs { logits, target, hidden, weight, bias } = s.all(inputs, Self::need);
        let operands = hidden.zip(weight).filter(|_| logits.dtype().size() == 2).map(|(x, w)| [x.raw, w.raw]);
        let bias = raw(&bias).copied();
        Self {
            logits: logits.raw,
            target: target.raw,
            operands,
            bias,
            statistics,
            gradient: None,
            d_log_probs: None,
            d_entropy: None,
        }
    }

    /// Whether it needs more than the sum of the exponentials.
    fn needs_all_sums(&self, rows: &Rows) -> bool {
        let is_asked = self.statistics[1..].iter().any(Option::is_some);
        is_asked || self.d_entropy.is_some() || rows.options.label_smoothing != 0.0
    }

    /// # Safety
    /// The tensors are alive and meet their needs. One that is written overlaps no other, but the gradient may be the
    /// logits.
    unsafe fn run(&self, stream: &Stream, rows: &Rows) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe {
            match stream.properties() {
                _ if rows.count == 0 => Ok(()),
                Some(device) => gpu::run(stream, device, rows, self),
                None => cpu::run(rows, self),
            }
        }
    }
}

impl Op for LogProbs {
    type Problem<'a> = Rows;

    fn check(_: &Stream, inputs: &LogProbsInputs<'_>, options: &LogProbsOptions) -> Result<Rows> {
        Rows::new(Wording::of_target(Self::FUNCTION), inputs, options)
    }

    fn function(rows: &Rows) -> &'static str {
        rows.wording.function
    }

    unsafe fn forward(plan: &LogProbsPlan<'_>, outputs: &LogProbsOutputs<'_>, work: Work<'_>) -> Result<()> {
        let describe = |s: &mut Staging<'_>| {
            let to = s.all(outputs, Pass::need);
            let statistics = [Some(to.log_probs), to.entropy, to.is_top1, to.mean_logits, to.log_sum_sq_probs];
            Pass::reading(s, &plan.inputs, statistics.map(|view| raw(&view).copied()))
        };
        // SAFETY: the caller's promises, and staging meets the routes' needs.
        unsafe { work.run(describe, |pass| pass.run(plan.stream, &plan.problem)) }
    }
}

impl Backward for LogProbs {
    fn may_overwrite(gradient: &str, read: &str) -> bool {
        (gradient, read) == ("logits", "logits")
    }

    unsafe fn backward(
        plan: &LogProbsPlan,
        _: DevicePtr,
        from: &LogProbsOutputGradients,
        to: &LogProbsGradients,
        work: Work,
    ) -> Result<()> {
        let describe = |s: &mut Staging<'_>| {
            let (from, to) = (s.all(from, Pass::need), s.all(to, Pass::need));
            Pass {
                gradient: raw(&to.logits).copied(),
                d_log_probs: Some(from.log_probs.raw),
                d_entropy: raw(&from.entropy).copied(),
                ..Pass::reading(s, &plan.inputs, [raw(&to.log_probs).copied(), None, None, None, None])
            }
        };
        // SAFETY: as in the forward.
        unsafe { work.run(describe, |pass| pass.run(plan.stream, &plan.problem)) }
    }
}

specs!(LogProbsPlan {
    /// `log_probs`: the target's shape, in fp32. The other results have it too, but `is_top1` is int32.
    log_probs_spec = log_probs,
});

/// The log-probability of each row's target, in fp32. [`Plan::results`](crate::op::Plan::results) gives the others.
pub fn log_probs(stream: &Stream, inputs: &LogProbsInputs<'_>, options: &LogProbsOptions) -> Result<Tensor> {
    LogProbsPlan::new(stream, inputs, options)?.results(["log_probs"]).map(|[log_probs]| log_probs)
}

/// The gradient of the logits. It needs no earlier call.
pub fn log_probs_backward(
    stream: &Stream,
    inputs: &LogProbsInputs,
    options: &LogProbsOptions,
    incoming: &LogProbsOutputGradients,
) -> Result<LogProbsBackward> {
    LogProbsPlan::new(stream, inputs, options)?.gradients(incoming)
}
