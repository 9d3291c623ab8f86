//! Stands in for cuBLASLt.

use std::slice;

use sennit::hook::Gemm;
use sennit::{DType, bf16, f16};

/// # Safety
/// The matrices are alive on the host.
pub(crate) unsafe fn run(gemm: &Gemm) {
    // SAFETY: the caller's promise, and each arm names the elements' type.
    unsafe {
        match gemm.dtype {
            DType::BF16 => multiply(gemm, bf16::to_f32, bf16::from_f32),
            DType::F16 => multiply(gemm, f16::to_f32, f16::from_f32),
            _ => multiply(gemm, |x: f32| x, |x| x),
        }
    }
}

unsafe fn multiply<T: Copy>(gemm: &Gemm, widen: impl Fn(T) -> f32, narrow: impl Fn(f32) -> T) {
    let [tokens, rows, columns] = gemm.sizes;
    // SAFETY: the caller's promise.
    let (x, weight, out) = unsafe {
        (
            slice::from_raw_parts(gemm.x.as_ptr::<T>(), tokens * columns),
            slice::from_raw_parts(gemm.weight.as_ptr::<T>(), rows * columns),
            slice::from_raw_parts_mut(gemm.out.as_ptr::<T>(), tokens * rows),
        )
    };
    for (x, out) in x.chunks(columns).zip(out.chunks_mut(rows)) {
        for (row, out) in weight.chunks(columns).zip(out) {
            *out = narrow(x.iter().zip(row).map(|(&x, &w)| widen(x) * widen(w)).sum());
        }
    }
}
