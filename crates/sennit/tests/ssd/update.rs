//! The state update against its formula in float64.

use sennit::ops::ssd::{self, Options, UpdateInputs, UpdateOutputs, UpdatePlan};
use sennit::{DType, Device, Result, Stream, Tensor, View, ViewMut, bf16};

use crate::common::{assert_refused, values, waves};
use crate::{assert_close, list, wide, zeros};

/// A tensor's first numbers, each repeated along the dimensions of `shape` from `varying` on.
fn expanded<'a>(tensor: &'a Tensor, shape: &[usize], varying: usize) -> View<'a> {
    let stride = |i: usize| if i < varying { shape[i + 1..varying].iter().product::<usize>() as i64 } else { 0 };
    let strides = Vec::from_iter((0..shape.len()).map(stride));
    assert!(shape[..varying].iter().product::<usize>() <= tensor.spec().elements());
    // SAFETY: the assertion keeps the elements in the tensor, which the view borrows.
    unsafe { View::from_raw(Device::Cpu, tensor.ptr(), DType::F32, shape, Some(&strides)) }.unwrap()
}

/// `heads` and `groups` are empty for the layout without them.
fn check(heads: &[usize], groups: &[usize], [size, states]: [usize; 2], per_head: bool) -> Result<()> {
    let slots = [3i64, -1, 0];
    let (head, group) = ([heads, &[size]].concat(), [&[3], groups, &[states]].concat());
    let (row, matrix) = ([&[3], &head[..]].concat(), [&head[..], &[states]].concat());
    let ([x, dt, z], [b, c]) = ([0.0, 1.0, 2.0].map(|i| waves(&row, i)), [3.0, 4.0].map(|i| waves(&group, i)));
    let (a, [d, bias]) = (waves(&matrix, 5.0), [6.0, 7.0].map(|i| waves(&head, i)));
    let mut state = waves(&[&[4], &matrix[..]].concat(), 8.0);
    let (mut want_state, mut want) = (wide(&state), vec![0.0; x.spec().elements()]);

    let mut inputs = UpdateInputs::new(x.view(), dt.view(), a.view(), b.view(), c.view());
    (inputs.d, inputs.dt_bias) = (Some(d.view()), Some(bias.view()));
    (inputs.z, inputs.state_batch_indices) = (Some(z.view()), Some(list(&slots)));
    if per_head {
        (inputs.dt, inputs.a) = (expanded(&dt, &row, 2), expanded(&a, &matrix, 1));
        (inputs.d, inputs.dt_bias) = (Some(expanded(&d, &head, 1)), Some(expanded(&bias, &head, 1)));
    }
    let out = ssd::state_update(&Stream::cpu(), state.view_mut(), &inputs, &Options::softplus())?;

    let [x, dt, z, a, b, c, d, bias] = [x, dt, z, a, b, c, d, bias].map(|tensor| wide(&tensor));
    let (channels, shared) = (d.len(), if per_head { size } else { 1 });
    for (i, y) in want.iter_mut().enumerate() {
        let (Ok(slot), p) = (usize::try_from(slots[i / channels]), i % channels) else { continue };
        let (step, group) = ((dt[i / shared] + bias[p / shared]).exp().ln_1p(), i * b.len() / states / x.len());
        for (n, s) in want_state[(slot * channels + p) * states..][..states].iter_mut().enumerate() {
            let rate = a[if per_head { p / size } else { p * states + n }];
            *s = (step * rate).exp() * *s + step * x[i] * b[group * states + n];
            *y += *s * c[group * states + n];
        }
        *y = (*y + d[p / shared] * x[i]) * z[i] / (1.0 + (-z[i]).exp());
    }
    assert_close(&wide(&out), &want);
    assert_close(&wide(&state), &want_state);
    Ok(())
}

#[test]
fn rows_update_their_slots_and_padding_gives_zeros() -> Result<()> {
    check(&[6], &[2], [80, 20], true)?;
    check(&[6], &[3], [3, 128], false)?;
    check(&[], &[], [150, 16], false)
}

#[test]
fn the_output_comes_from_the_state_before_it_is_rounded() -> Result<()> {
    let (mut state, x, one) = ([bf16::ONE], [1e-3f32], [1.0f32]);
    let (x, one) = (View::from_slice(&x, &[1, 1])?, View::from_slice(&one, &[1, 1])?);
    let inputs = UpdateInputs::new(x, one, zeros(DType::F32, &[1, 1]), one, one);
    let out =
        ssd::state_update(&Stream::cpu(), ViewMut::from_slice(&mut state, &[1, 1, 1])?, &inputs, &Options::default())?;
    assert_eq!((values(&out), state), (vec![1.001], [bf16::ONE]));
    Ok(())
}

#[test]
fn a_bad_update_is_refused_before_anything_is_written() -> Result<()> {
    let (stream, mut state, mut out) = (Stream::cpu(), waves(&[3, 4, 8, 16], 0.0), waves(&[2, 4, 8], 0.0));
    let (x, floats) = (waves(&[2, 4, 8], 1.0), |shape: &[usize]| zeros(DType::F32, shape));
    let good = UpdateInputs::new(x.view(), x.view(), floats(&[4, 8, 16]), floats(&[2, 2, 16]), floats(&[2, 2, 16]));
    let mut refuses = |edit: &dyn Fn(&mut UpdateInputs<'_>), words| {
        let mut inputs = good;
        edit(&mut inputs);
        let run = |plan: UpdatePlan<'_>| plan.run(&mut UpdateOutputs::new(state.view_mut(), out.view_mut()), None);
        assert_refused(UpdatePlan::new(&stream, &inputs, &Options::default()).and_then(run), words);
    };
    refuses(&|i| i.dt = floats(&[2, 4]), "dt has shape [2, 4], but it must match x: expected [2, 4, 8]");
    refuses(&|i| i.a = floats(&[4]), "A has shape [4]");
    refuses(&|i| i.d = Some(floats(&[4])), "D has shape [4]");
    refuses(&|i| i.b = floats(&[2, 16]), "both without their second dimension");
    refuses(&|i| i.b = floats(&[2, 3, 16]), "B has 3 groups");
    refuses(&|i| i.b = floats(&[1, 2, 16]), "x has a batch of 2");
    refuses(&|i| (i.a, i.b, i.c) = (floats(&[4, 8, 8]), floats(&[2, 2, 8]), floats(&[2, 2, 8])), "state has shape");
    refuses(&|i| i.state_batch_indices = Some(list(&[0, 3])), "state_batch_indices[1] is 3, but state has 3 slots");
    refuses(&|i| i.state_batch_indices = Some(list(&[1, 1])), "is 1 again");
    refuses(&|i| i.state_batch_indices = Some(floats(&[2])), "expected int32 or int64");
    assert_eq!(values(&state), values(&waves(&[3, 4, 8, 16], 0.0)));

    let mut short = waves(&[1, 4, 8, 16], 0.0);
    assert_refused(ssd::state_update(&stream, short.view_mut(), &good, &Options::default()), "expected [2, 4, 8, 16]");
    Ok(())
}
