//! The choice of a token from each row of logits, greedy or drawn.
//!
//! ```
//! use sennit::ops::sample::{SampleInputs, SampleOptions, SamplePlan};
//! use sennit::{Stream, View};
//!
//! let (stream, logits) = (Stream::cpu(), [0.5f32, 2.0, 2.0, -1.0]);
//! let inputs = SampleInputs::new(View::from_slice(&logits, &[1, 4])?);
//! let [tokens] = SamplePlan::new(&stream, &inputs, &SampleOptions::default())?.results(["tokens"])?;
//! assert_eq!(tokens.to_vec::<i32>()?, [1]);
//! # Ok::<(), sennit::Error>(())
//! ```

mod cpu;
mod gpu;
pub(crate) mod settings;

#[cfg(feature = "models")]
pub(crate) use cpu::mixed;

use crate::op::check::{self, raw};
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Operation, Passed, Work, form, operation};
use crate::{DType, Result, Stream, View, ViewMut, error::ensure};

operation! {
    /// Applies the penalties and the bans, then the temperature, top-k, top-p and min-p, and chooses a token.
    ///
    /// A row is at fault if a logit is NaN or +infinity, if no token is left, or if a setting is out of its range.
    pub struct Sample, plan SamplePlan, function "sample";
    /// Rows of logits, and the settings of each. Integers are int32 or int64.
    inputs SampleInputs {
        logits: View<'a> = Float[N, V];
        /// Without it, or at 0, the first of the largest scores is taken. It needs `seeds` and `positions`.
        temperature: Option<View<'a>> = Float[N],
        /// Scores below the k-th largest go. 0 or less keeps all.
        top_k: Option<View<'a>> = Index[N],
        /// A token stays if those above it have less than this share of the mass. The first always does.
        top_p: Option<View<'a>> = Float[N],
        /// Tokens with less than this share of the largest probability go.
        min_p: Option<View<'a>> = Float[N],
        /// A draw's random numbers depend only on its seed and its position.
        seeds: Option<View<'a>> = Index[N],
        positions: Option<View<'a>> = Index[N],
        /// Each row's distinct row of `seen`, which by default is its own. A negative one is padding, and gives 0.
        slots: Option<View<'a>> = Index[N],
        /// Divides the positive logits of seen tokens, and multiplies their negative ones.
        repetition_penalty: Option<View<'a>> = Float[N],
        /// Is then taken from the scores of tokens that were chosen before.
        presence_penalty: Option<View<'a>> = Float[N],
        /// Tokens that a row cannot get while its position is below `banned_until`. Other numbers are ignored.
        banned: Option<View<'a>> = Index[B],
        banned_until: Option<View<'a>> = Index[N],
    };
    /// The options of sampling.
    options SampleOptions {
        /// Whether a row at fault is an error. Otherwise only its token of -1 tells.
        reports: bool = true,
    };
    /// What sampling writes.
    outputs SampleOutputs {
        tokens: ViewMut<'a> = I32[N];
        /// `log softmax(logits)` at the token, before any setting.
        log_probs: Option<ViewMut<'a>> = F32[N] if with_log_probs,
        /// uint8: 0 for a token that is unseen, 1 for one in the prompt, and 2 for a chosen one, as this call's become.
        seen: Option<ViewMut<'a>> = Any[SLOTS, V],
    };
}

pub(super) const OPERATIONS: &[Operation] = &[SAMPLE];

const SAMPLE: Operation = form!(
    Sample, operator "sample", function "sample";
    |call, inputs: SampleInputs<'_>, _seen as "seen": Passed<Option<ViewMut<'_>>> = Any|
    SamplePlan::new(call.stream(), &inputs, &SampleOptions { route: call.route(), ..SampleOptions::default() })
);

const MAX_VOCABULARY: usize = 1 << 24;
/// For a draw, a block keeps two numbers for each segment of its row in shared memory.
pub(crate) const MAX_DRAWN_VOCABULARY: usize = 1 << 20;
/// Each run of logits is compared with all of them.
const MAX_BANNED: usize = 1024;

impl Op for Sample {
    type Problem<'a> = SampleOptions;

    fn check(_: &Stream, inputs: &SampleInputs<'_>, options: &SampleOptions) -> Result<SampleOptions> {
        let shape = inputs.logits.shape();
        ensure!(
            shape[0] <= 1 << 20 && (1..=MAX_VOCABULARY).contains(&shape[1]),
            "logits has shape {shape:?}: expected at most 2^20 rows of 1 to 2^24 tokens"
        );
        ensure!(
            inputs.temperature.is_none() || shape[1] <= MAX_DRAWN_VOCABULARY,
            "logits has shape {shape:?}: expected at most 2^20 tokens with a temperature"
        );
        let banned = inputs.banned.map_or(0, |banned| banned.shape()[0]);
        ensure!(banned <= MAX_BANNED, "banned has {banned} tokens: expected at most {MAX_BANNED}");
        let SampleInputs { temperature, top_k, top_p, min_p, seeds, positions, banned, banned_until, .. } = inputs;
        for (name, given, other, needed) in [
            ("temperature", temperature, "seeds", seeds),
            ("temperature", temperature, "positions", positions),
            ("top_k", top_k, "temperature", temperature),
            ("top_p", top_p, "temperature", temperature),
            ("min_p", min_p, "temperature", temperature),
            ("banned", banned, "positions", positions),
            ("banned", banned, "banned_until", banned_until),
            ("banned_until", banned_until, "banned", banned),
        ] {
            ensure!(given.is_none() || needed.is_some(), "{name} is given, so {other} is needed");
        }
        Ok(*options)
    }

    fn check_outputs(plan: &SamplePlan<'_>, outputs: &SampleOutputs<'_>) -> Result<()> {
        let SampleInputs { logits, slots, repetition_penalty, presence_penalty, .. } = &plan.inputs;
        let Some(seen) = raw(&outputs.seen) else {
            let users =
                [("slots", slots), ("repetition_penalty", repetition_penalty), ("presence_penalty", presence_penalty)];
            for (name, given) in users {
                ensure!(given.is_none(), "{name} is given, so seen is needed");
            }
            return Ok(());
        };
        let (rows, count) = (logits.shape()[0], seen.shape()[0]);
        ensure!(seen.dtype() == DType::U8, "seen has dtype {}: expected uint8", seen.dtype());
        if let Some(slots) = slots {
            return check::slots("slots", slots, "seen", count);
        }
        ensure!(count >= rows, "seen has {count} slots, but logits has {rows} rows");
        Ok(())
    }

    unsafe fn forward(plan: &SamplePlan<'_>, outputs: &SampleOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, reports) = (plan.stream, plan.problem.reports);
        let need = |name: &str| if matches!(name, "logits" | "seen") { Need::Any } else { Need::Flat };
        let bytes = stream.properties().map_or(0, |_| gpu::summary_bytes(plan.inputs.logits.shape()));
        let describe = |s: &mut Staging<'_>| (s.all(&plan.inputs, need), s.all(outputs, need), s.reserve(bytes));
        // SAFETY: the caller's promises, and staging meets the routes' needs.
        unsafe {
            work.run(describe, |(inputs, outputs, summaries)| match stream.properties() {
                Some(device) => gpu::run(stream, device, inputs, outputs, *summaries, reports),
                None => cpu::run(inputs, outputs, reports),
            })
        }
    }
}
