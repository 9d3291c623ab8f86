//! Stands in for cuBLASLt.

use sennit::hook::{Gemm, Matrix};
use sennit::{DType, bf16, f16};

/// # Safety
/// The matrices are alive on the host.
pub(crate) unsafe fn run(gemm: &Gemm) {
    // SAFETY: the caller's promise, and each arm names the elements' type.
    unsafe {
        match gemm.shape.dtype {
            DType::BF16 => multiply(gemm, bf16::to_f32, bf16::from_f32),
            DType::F16 => multiply(gemm, f16::to_f32, f16::from_f32),
            _ => multiply(gemm, |x: f32| x, |x| x),
        }
    }
}

/// The place of an element.
pub(crate) fn index(Matrix { pitch, by_columns }: Matrix, row: usize, column: usize) -> usize {
    if by_columns { column * pitch + row } else { row * pitch + column }
}

unsafe fn multiply<T: Copy>(gemm: &Gemm, widen: impl Fn(T) -> f32, narrow: impl Fn(f32) -> T) {
    let ([rows, columns, depth], [alpha, beta]) = (gemm.shape.sizes, gemm.scales);
    let at = |i: usize, row, column| {
        gemm.addresses[i].as_ptr::<T>().wrapping_add(index(gemm.shape.matrices[i], row, column))
    };
    // SAFETY: the caller's promise.
    let read = |i, row, column| widen(unsafe { at(i, row, column).read() });
    for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
        let sum: f32 = (0..depth).map(|k| read(0, row, k) * read(1, k, column)).sum();
        let before = if beta == 0.0 { 0.0 } else { beta * read(2, row, column) };
        // SAFETY: the caller's promise.
        unsafe { at(2, row, column).write(narrow(alpha * sum + before)) };
    }
}
