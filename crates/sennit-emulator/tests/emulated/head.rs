//! The kernel for rows of logits against the CPU route.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, F64, I32, I64};
use sennit::ops::head::{
    self, LogProbsGradients, LogProbsInputs, LogProbsOptions, LogProbsOutputGradients, LogProbsPlan,
};
use sennit::{Result, Stream, Tensor};
use sennit_emulator::Emulator;
use sennit_emulator::array::{Array, download};

use crate::layer::check;
use crate::rows::over;

/// Row 0 has its largest logit twice, first at the target. Row 1 has it before the target too, and row 2 is ignored.
fn check_rows(dtype: DType, classes: usize, mut options: LogProbsOptions, with_entropy: bool) {
    options.ignore_index = Some(-100);
    check(1, |stream| {
        let (rng, last) = (&mut Rng::with_seed(0), classes - 1);
        let mut logits = Array::normal(rng, dtype, &[4, classes], 0.3, 2.0);
        for tied in [last / 2, last, classes + last / 2, classes + last] {
            logits.values[tied] = 12.0;
        }
        logits.values[2 * classes..3 * classes].fill(f32::NAN);
        let (logits, targets) = (logits.upload(stream)?, [(last / 2) as f32, last as f32, -100.0, 0.0]);
        let target = Array::new(if with_entropy { I32 } else { I64 }, &[4], |i| targets[i]).upload(stream)?;
        let plan = LogProbsPlan::new(stream, &LogProbsInputs::new(logits.view(), target.view()), &options)?;
        let names = ["log_probs", "entropy", "mean_logits", "log_sum_sq_probs", "is_top1"];
        let [statistics @ .., is_top1] = plan.results(names)?;
        assert_eq!(is_top1.to_vec::<i32>()?[..3], [1, i32::from(classes == 1), 0]);

        let mut normal = || Array::normal(rng, F32, &[4], 0.0, 1.0).upload(stream);
        let (d_log_probs, d_entropy, mut again) = (normal()?, normal()?, normal()?);
        let (mut incoming, mut to) = (LogProbsOutputGradients::new(d_log_probs.view()), LogProbsGradients::default());
        incoming.entropy = with_entropy.then(|| d_entropy.view());
        (to.logits, to.log_probs) = (over(&logits), Some(again.view_mut()));
        plan.backward(incoming, &mut to, None)?;
        let results = names.into_iter().zip(statistics).chain([("again", again), ("dlogits", logits)]);
        download(results.map(|(name, tensor)| (name, Some(tensor))))
    });
}

#[test]
fn logits_of_every_dtype_and_length_become_their_gradient_in_place() {
    for (dtype, classes) in [(BF16, 1), (BF16, 4000), (F16, 1003), (F32, 4100), (F32, 77), (F64, 300)] {
        check_rows(dtype, classes, LogProbsOptions::default(), false);
    }
}

#[test]
fn a_row_that_shared_memory_cannot_hold_is_read_again() {
    check_rows(BF16, 200_008, LogProbsOptions::default(), false);
}

#[test]
fn every_option_reaches_the_kernel() {
    let mut options = LogProbsOptions::default();
    (options.label_smoothing, options.temperature, options.softcap, options.negated) = (0.1, 0.7, Some(9.0), true);
    check_rows(F32, 2052, options, true);
    check_rows(BF16, 523, options, true);
}

#[test]
fn a_target_that_is_no_class_gives_the_cpus_error_and_nan() -> Result<()> {
    for bad in [-1i64, 8, 1 << 32] {
        let run = |stream: &Stream| {
            let logits = Tensor::zeros(stream, F32, &[2, 8])?;
            let target = Tensor::from_slice(stream, &[3, bad], &[2])?;
            head::log_probs(stream, &LogProbsInputs::new(logits.view(), target.view()), &LogProbsOptions::default())
        };
        let (expected, gpu) = (run(&Stream::cpu()).unwrap_err().to_string(), Emulator::h100(0));
        let result = run(&gpu)?;
        assert!(gpu.synchronize().unwrap_err().to_string().ends_with(&expected));
        assert_eq!(result.to_vec::<f32>()?.into_iter().map(f32::is_nan).collect::<Vec<_>>(), [false, true]);
    }
    Ok(())
}
