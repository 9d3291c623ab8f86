//! The three signatures under which a binding sees the statistics of logits.

use super::{LogProbs, LogProbsInputs, LogProbsOptions, LogProbsPlan, Rows, Wording, no_class};
use crate::op::{Call, Operation, check, form};
use crate::{DType, Error, Result, View, error::ensure};

/// Checks the tensors under the function's own names for them.
fn named<'a>(
    call: &Call<'a>,
    wording: Wording,
    [(rows, logits), (name, target)]: [(&'static str, View<'a>); 2],
    options: LogProbsOptions,
) -> Result<LogProbsPlan<'a>> {
    let (inputs, dtype) = (LogProbsInputs::new(logits, target), target.dtype());
    check::devices(&[(rows, Some(&logits.raw)), (name, Some(&target.raw))], call.stream().device())?;
    check::float(rows, &logits.raw)?;
    if dtype.is_float() {
        return Err(Error::NotImplemented(format!(
            "{name} has dtype {dtype}: only classes are supported, as integers"
        )));
    }
    ensure!(matches!(dtype, DType::I32 | DType::I64), "{name} has dtype {dtype}: expected int32 or int64");
    let Some((1.., leading)) = logits.shape().split_last() else {
        return Err(Error::Value(format!("{rows} has shape {:?}: expected [..., V], with V above 0", logits.shape())));
    };
    check::shape(name, &target.raw, leading, format_args!("{rows} has shape {:?}, with classes last", logits.shape()))?;
    LogProbsPlan::checked_by(call.stream(), &inputs, call.route(), || Rows::new(wording, &inputs, &options))
}

pub(crate) const CROSS_ENTROPY: Operation = form!(
    LogProbs, operator "cross_entropy", function "cross_entropy", results [log_probs], with backward;
    |call, logits as "logits" / "input": View<'_> = Float[.., V], target: View<'_> = Index[..], ignore_index: i64,
        label_smoothing: f32| {
        let ignore_index = Some(ignore_index);
        let options = LogProbsOptions { ignore_index, label_smoothing, negated: true, ..LogProbsOptions::default() };
        named(call, Wording::of_target("cross_entropy"), [("input", logits), ("target", target)], options)
    }
);

pub(crate) const SELECTIVE: Operation = form!(
    LogProbs, operator "selective_log_softmax", function "selective_log_softmax", results [log_probs], with backward;
    |call, logits: View<'_> = Float[.., V], target as "target" / "index": View<'_> = Index[..]| {
        let wording = Wording { function: "selective_log_softmax", explain: |fault| no_class("index", fault) };
        named(call, wording, [("logits", logits), ("index", target)], LogProbsOptions::default())
    }
);

/// For a chunk of a head's logits.
pub(crate) const CHUNK: Operation = form!(
    LogProbs, operator "logit_statistics", function "linear_log_probs", with backward;
    |call, inputs: LogProbsInputs<'_>, options: LogProbsOptions| {
        let wording = Wording::of_target(if options.negated { "linear_cross_entropy" } else { "linear_log_probs" });
        LogProbsPlan::checked_by(call.stream(), &inputs, call.route(), || Rows::new(wording, &inputs, &options))
    }
);
