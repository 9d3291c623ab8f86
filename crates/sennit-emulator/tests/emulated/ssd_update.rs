//! The kernels of Mamba-2's state update against the CPU route.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, F64, I32, I64};
use sennit::ops::ssd::{self, Options, UpdateInputs};
use sennit::{Error, Result, Stream, Tensor, View, ViewMut};
use sennit_emulator::array::{Array, Results, download, view};
use sennit_emulator::{Emulator, compare};

#[derive(Debug, Clone, Copy)]
struct Case {
    head_size: usize,
    state_size: usize,
    dtype: DType,
    /// Of dt, A, D and the bias.
    parameter_dtype: DType,
    state_dtype: DType,
    /// Whether dt, A, D and the bias vary within a head.
    mamba1: bool,
    /// Whether the state has N outside P.
    transposed: bool,
    /// D, z, the bias, the softplus and limits that bind.
    options: bool,
    slots: Option<(DType, [i32; BATCH])>,
}

const BATCH: usize = 3;
const SLOTS: usize = 4;
const HEADS: usize = 6;
const GROUPS: usize = 2;

const USUAL: Case = Case {
    head_size: 64,
    state_size: 128,
    dtype: BF16,
    parameter_dtype: F32,
    state_dtype: F32,
    mamba1: false,
    transposed: false,
    options: true,
    slots: None,
};
const SMALL: Case = Case { head_size: 12, state_size: 20, ..USUAL };

/// Repeats the tensor's dimensions of size 1.
fn expanded<'a>(tensor: &'a Tensor, shape: &[usize]) -> Result<View<'a>> {
    let dense = tensor.view();
    let strides =
        Vec::from_iter(dense.strides().iter().zip(dense.shape()).map(|(&stride, &size)| stride * i64::from(size > 1)));
    // SAFETY: these are the tensor's own elements, and the view borrows it.
    unsafe { View::from_raw(tensor.device(), tensor.ptr(), tensor.dtype(), shape, Some(&strides)) }
}

impl Case {
    /// Also returns the fault that was reported.
    fn run(&self, stream: &Stream) -> Result<(Results, Option<Error>)> {
        let Self { head_size, state_size, .. } = *self;
        let mut rng = Rng::with_seed(0);
        let mut normal = |dtype, shape: &[usize], mean| Array::normal(&mut rng, dtype, shape, mean, 0.5).upload(stream);
        let (own_rows, own_columns) = if self.mamba1 { (head_size, state_size) } else { (1, 1) };
        let (rows, shape) = ([BATCH, HEADS, head_size], [SLOTS, HEADS, head_size, state_size]);
        let state = normal(self.state_dtype, &shape, 0.0)?;
        let (x, z) = (normal(self.dtype, &rows, 0.0)?, normal(self.dtype, &rows, 0.0)?);
        let b = normal(self.dtype, &[BATCH, GROUPS, state_size], 0.0)?;
        let c = normal(self.dtype, &[BATCH, GROUPS, state_size], 0.0)?;
        let dt = normal(self.parameter_dtype, &[BATCH, HEADS, own_rows], 0.5)?;
        let a = normal(self.parameter_dtype, &[HEADS, own_rows, own_columns], -1.0)?;
        let d = normal(self.parameter_dtype, &[HEADS, own_rows], 1.0)?;
        let bias = normal(self.parameter_dtype, &[HEADS, own_rows], -1.0)?;
        let slots = self.slots.map(|(dtype, slots)| Array::new(dtype, &[BATCH], |i| slots[i] as f32).upload(stream));
        let slots = slots.transpose()?;

        let mut inputs =
            UpdateInputs::new(x.view(), expanded(&dt, &rows)?, expanded(&a, &shape[1..])?, b.view(), c.view());
        let mut options = Options::default();
        inputs.state_batch_indices = view(&slots);
        if self.options {
            (inputs.d, inputs.dt_bias) = (Some(expanded(&d, &rows[1..])?), Some(expanded(&bias, &rows[1..])?));
            (inputs.z, options.dt_softplus, options.dt_limit) = (Some(z.view()), true, (0.3, 0.8));
        }
        let mut strides = state.view().strides().to_vec();
        if self.transposed {
            strides[2..].copy_from_slice(&[1, head_size as i64]);
        }
        // SAFETY: these are the state's own elements, each once, and nothing else uses them until the call returns.
        let in_place =
            unsafe { ViewMut::from_raw(state.device(), state.ptr(), state.dtype(), &shape, Some(&strides)) }?;
        let out = ssd::state_update(stream, in_place, &inputs, &options)?;
        let fault = stream.synchronize().err();
        Ok((download([("out", Some(out)), ("state", Some(state))])?, fault))
    }

    #[track_caller]
    fn check(&self) {
        let ((got, fault), (want, _)) = (self.run(&Emulator::h100(0)).unwrap(), self.run(&Stream::cpu()).unwrap());
        assert_eq!(fault, None);
        // Both round the same fp32 values, so only a few 16-bit results differ, and in their last bit.
        let limit = |dtype: DType| if dtype.size() == 2 { 5e-4 } else { 2e-6 };
        let (table, passed) =
            compare::table(&got, &want, |name| limit(if name == "out" { self.dtype } else { self.state_dtype }));
        println!("{table}");
        assert!(passed, "the kernels differ from the CPU route\n{self:?}");
    }
}

#[test]
fn every_size_is_updated() {
    for (head_size, state_size) in [(64, 128), (80, 64), (4, 256), (8, 4), (12, 136), (5, 16), (8, 37), (1, 1)] {
        Case { head_size, state_size, ..USUAL }.check();
    }
}

#[test]
fn every_dtype_is_read_and_written() {
    for (dtype, parameter_dtype, state_dtype) in
        [(BF16, BF16, BF16), (F16, F16, F16), (F32, BF16, F32), (F32, F32, BF16), (F16, F32, F32), (F32, F64, F64)]
    {
        Case { dtype, parameter_dtype, state_dtype, ..SMALL }.check();
    }
}

#[test]
fn every_form_takes_every_option() {
    for form in [SMALL, Case { mamba1: true, ..SMALL }, Case { transposed: true, ..SMALL }] {
        form.check();
        Case { options: false, ..form }.check();
        Case { slots: Some((I32, [3, -1, 0])), ..form }.check();
    }
}

#[test]
fn a_bad_slot_is_reported_and_its_rows_store_nothing() -> Result<()> {
    for form in [SMALL, Case { mamba1: true, ..SMALL }] {
        for (slots, padded) in [([3, SLOTS as i32, 0], [3, -1, 0]), ([2, 1, 2], [-1, 1, -1])] {
            let bad = Case { slots: Some((I64, slots)), ..form };
            let (refusal, (got, fault)) = (bad.run(&Stream::cpu()).err().unwrap(), bad.run(&Emulator::h100(0))?);
            let expected = format!("in an earlier call of selective_state_update on cuda:0, {refusal}");
            assert_eq!(fault, Some(Error::Value(expected)));
            let (want, _) = Case { slots: Some((I64, padded)), ..form }.run(&Emulator::h100(0))?;
            let [got_rows, rows] = [&got, &want].map(|results| results[0].1.values.chunks(HEADS * form.head_size));
            for ((got, want), slot) in got_rows.zip(rows).zip(padded) {
                assert!(if slot < 0 { got.iter().all(|x| x.is_nan()) } else { got == want });
            }
            assert_eq!(got[1].1.values, want[1].1.values);
        }
    }
    Ok(())
}
