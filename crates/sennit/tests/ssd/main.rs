//! Mamba-2's Rust interface, on the CPU. The emulator's tests check the numbers of the scans.

mod chunks;
#[path = "../common/mod.rs"]
mod common;
mod scan;
mod update;

use sennit::{DType, Device, DevicePtr, Element, Tensor, View};

fn list<T: Element>(values: &[T]) -> View<'_> {
    View::from_slice(values, &[values.len()]).unwrap()
}

/// Zeros of any shape, which take no memory.
fn zeros(dtype: DType, shape: &[usize]) -> View<'static> {
    static ZERO: u64 = 0;
    let strides = vec![0; shape.len()];
    // SAFETY: with strides of 0 every element is `ZERO`.
    unsafe { View::from_raw(Device::Cpu, DevicePtr::from_host(&raw const ZERO), dtype, shape, Some(&strides)) }.unwrap()
}

fn wide(tensor: &Tensor) -> Vec<f64> {
    common::values(tensor).into_iter().map(f64::from).collect()
}

/// The relative L2 error is that of fp32.
#[track_caller]
fn assert_close(got: &[f64], want: &[f64]) {
    assert_eq!(got.len(), want.len());
    let miss: f64 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
    let error = (miss / want.iter().map(|want| want * want).sum::<f64>()).sqrt();
    assert!(error < 1e-5, "the error is {error:e}");
}
