//! The kernel for rows of logits against the CPU route.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, F64, I32, I64};
use sennit::ops::head::{
    self, LogProbsGradients, LogProbsInputs, LogProbsOptions, LogProbsOutputGradients, LogProbsPlan, RescaleInputs,
    RescaleOptions, RescaleOutputs, RescalePlan,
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

/// The bias makes neighbours heavy, and two classes that one thread reads in different steps.
#[test]
fn heavy_classes_are_computed_again() {
    for (dtype, classes, width, deviation) in [(BF16, 9000, 264, 0.3), (BF16, 70, 13, 0.1), (F16, 1003, 520, 0.2)] {
        check(1, |stream| {
            let rng = &mut Rng::with_seed(0);
            let hidden = Array::normal(rng, dtype, &[6, width], 0.0, 1.0);
            let weight = Array::normal(rng, dtype, &[classes, width], 0.0, deviation);
            let bias = Array::new(dtype, &[classes], |i| if [3, 4, 8195].contains(&i) { 16.0 } else { 4.0 });
            let logits = Array::new(dtype, &[6, classes], |i| {
                let pairs = hidden.values[i / classes * width..].iter().zip(&weight.values[i % classes * width..]);
                pairs.take(width).map(|(x, w)| x * w).sum::<f32>() + bias.values[i % classes]
            });
            let [hidden, weight, bias, logits] = [hidden, weight, bias, logits].map(|x| x.upload(stream).unwrap());
            let target = Array::new(I64, &[6], |i| i as f32).upload(stream)?;
            let mut inputs = LogProbsInputs::new(logits.view(), target.view());
            (inputs.hidden, inputs.weight, inputs.bias) = (Some(hidden.view()), Some(weight.view()), Some(bias.view()));
            let plan = LogProbsPlan::new(stream, &inputs, &LogProbsOptions::default())?;
            let names = ["log_probs", "entropy", "log_sum_sq_probs"];
            let (statistics, upstream) =
                (plan.results(names)?, Array::normal(rng, F32, &[6], 0.0, 1.0).upload(stream)?);
            let (mut incoming, mut to) = (LogProbsOutputGradients::new(upstream.view()), LogProbsGradients::default());
            (incoming.entropy, to.logits) = (Some(upstream.view()), over(&logits));
            plan.backward(incoming, &mut to, None)?;
            download(names.into_iter().zip(statistics).chain([("dlogits", logits)]).map(|(name, x)| (name, Some(x))))
        });
    }
}

#[test]
fn a_matrix_is_rescaled_in_place() {
    for (dtype, factor) in [(BF16, 0.3), (F16, 1.0), (F32, -2.5), (F64, 0.1)] {
        check(1, |stream| {
            let mut values = Array::normal(&mut Rng::with_seed(0), dtype, &[3, 37], 0.0, 1.0).upload(stream)?;
            let factor = Array::new(F32, &[1], |_| factor).upload(stream)?;
            let plan = RescalePlan::new(stream, &RescaleInputs::new(factor.view()), &RescaleOptions::default())?;
            plan.run(&mut RescaleOutputs::new(values.view_mut()), None)?;
            download([("values", Some(values))])
        });
    }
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
