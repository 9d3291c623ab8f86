//! Matrix products by cuBLASLt.

use std::sync::{Mutex, PoisonError};
use std::{ffi::c_void, ptr};

use cudarc::cublaslt::result::{self as lt, CublasError};
use cudarc::cublaslt::sys::{self, cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType};
use cudarc::driver::sys::CUstream;

use super::blas_library;
use crate::device::Gemm;
use crate::{DType, DevicePtr, Error, Result};

/// One GPU's handle. It is made on first use and never destroyed.
#[derive(Default)]
pub(super) struct Blas(Mutex<Option<usize>>);

/// A descriptor, and the function that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Result<(), CublasError>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and queued work keeps no reference to it.
        _ = unsafe { self.1(self.0) };
    }
}

fn failure(CublasError(status): CublasError, doing: impl std::fmt::Display) -> Error {
    let message = format!("cuBLASLt failed while {doing}: {status:?}");
    match status {
        sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Error::Memory(message),
        _ => Error::Runtime(message),
    }
}

impl Blas {
    fn handle(&self) -> Result<sys::cublasLtHandle_t> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = *known {
            return Ok(ptr::with_exposed_provenance_mut(handle));
        }
        blas_library::load()?;
        let handle = lt::create_handle().map_err(|error| failure(error, "starting"))?;
        *known = Some(handle.expose_provenance());
        Ok(handle)
    }

    /// # Safety
    /// As for `Driver::gemm`, and the GPU's context is current.
    pub(super) unsafe fn gemm(&self, stream: CUstream, gemm: &Gemm) -> Result<()> {
        let [tokens, rows, columns] = gemm.sizes;
        // SAFETY: the caller's promise.
        unsafe { multiply(self.handle()?, stream, gemm) }.map_err(|error| {
            failure(error, format_args!("projecting {tokens} tokens with a {} weight [{rows}, {columns}]", gemm.dtype))
        })
    }
}

fn bytes_of<T>(value: &T) -> (*const c_void, usize) {
    (ptr::from_ref(value).cast(), size_of::<T>())
}

/// cuBLASLt is column-major, so to it this is `out^T = (weight^T)^T x^T`.
unsafe fn multiply(handle: sys::cublasLtHandle_t, stream: CUstream, gemm: &Gemm) -> Result<(), CublasError> {
    const TRANSPOSE: i32 = 1;
    const SPLIT_SUMS_IN_FP32: u32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    let [tokens, rows, columns] = gemm.sizes;
    let dtype = match gemm.dtype {
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        DType::F16 => cudaDataType::CUDA_R_16F,
        _ => cudaDataType::CUDA_R_32F,
    };
    let layout = |height: usize, width: usize| {
        lt::create_matrix_layout(dtype, height as u64, width as u64, height as i64)
            .map(|layout| Owned(layout, lt::destroy_matrix_layout))
    };
    let (weight, x, out) = (layout(columns, rows)?, layout(columns, tokens)?, layout(rows, tokens)?);
    // This compute type never rounds to TF32.
    let product = lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F)?;
    let product = Owned(product, lt::destroy_matmul_desc);
    let wishes = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
    let alignment = |ptr: DevicePtr, pitch: usize| {
        1u32 << (ptr.address() | (pitch * gemm.dtype.size()) as u64 | 256).trailing_zeros()
    };

    // SAFETY: the descriptors are alive, each attribute has its documented type, and the caller vouches for the memory.
    unsafe {
        let (value, size) = bytes_of(&TRANSPOSE);
        lt::set_matmul_desc_attribute(
            product.0,
            sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA,
            value,
            size,
        )?;
        let wish = |attribute, (value, size)| lt::set_matmul_pref_attribute(wishes.0, attribute, value, size);
        wish(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, bytes_of(&(Gemm::WORKSPACE_BYTES as u64)))?;
        wish(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, bytes_of(&SPLIT_SUMS_IN_FP32))?;
        wish(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, bytes_of(&alignment(gemm.weight, columns)))?;
        wish(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, bytes_of(&alignment(gemm.x, columns)))?;
        wish(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, bytes_of(&alignment(gemm.out, rows)))?;
        wish(Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, bytes_of(&alignment(gemm.out, rows)))?;
        let found = lt::get_matmul_algo_heuristic(handle, product.0, weight.0, x.0, out.0, out.0, wishes.0)?;
        lt::matmul(
            handle,
            product.0,
            bytes_of(&1.0f32).0,
            bytes_of(&0.0f32).0,
            gemm.weight.as_ptr(),
            weight.0,
            gemm.x.as_ptr(),
            x.0,
            gemm.out.as_ptr(),
            out.0,
            gemm.out.as_ptr(),
            out.0,
            &found.algo,
            gemm.workspace.as_ptr(),
            Gemm::WORKSPACE_BYTES,
            stream.cast(),
        )
    }
}
