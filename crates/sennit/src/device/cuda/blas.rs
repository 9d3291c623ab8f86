//! Matrix products by cuBLASLt.

use std::sync::{Mutex, PoisonError};
use std::{ffi::c_void, mem::MaybeUninit, ptr};

use super::blas_library;
use super::blas_sys::{self as lt, Status, Wish, cudaDataType};
use super::sys::CUstream;
use crate::device::Gemm;
use crate::{DType, DevicePtr, Error, Result};

/// One GPU's handle. It is made on first use and never destroyed.
#[derive(Default)]
pub(super) struct Blas(Mutex<Option<usize>>);

/// A descriptor, and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Status);

impl<T> Owned<T> {
    fn new(create: impl FnOnce(&mut *mut T) -> Status, destroy: unsafe fn(*mut T) -> Status) -> Result<Self, Status> {
        let mut descriptor = ptr::null_mut();
        check(create(&mut descriptor)).map(|()| Self(descriptor, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours, and queued work keeps no reference to it.
        unsafe { self.1(self.0) };
    }
}

fn check(status: Status) -> Result<(), Status> {
    if status == Status::CUBLAS_STATUS_SUCCESS { Ok(()) } else { Err(status) }
}

fn failure(status: Status, doing: impl std::fmt::Display) -> Error {
    let message = format!("cuBLASLt failed while {doing}: {status:?}");
    match status {
        Status::CUBLAS_STATUS_ALLOC_FAILED => Error::Memory(message),
        _ => Error::Runtime(message),
    }
}

impl Blas {
    fn handle(&self) -> Result<lt::Handle> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = *known {
            return Ok(ptr::with_exposed_provenance_mut(handle));
        }
        blas_library::load()?;
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one handle.
        check(unsafe { lt::cublasLtCreate(&mut handle) }).map_err(|status| failure(status, "starting"))?;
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
unsafe fn multiply(handle: lt::Handle, stream: CUstream, gemm: &Gemm) -> Result<(), Status> {
    const TRANSPOSE: i32 = 1;
    const SPLIT_SUMS_IN_FP32: u32 = lt::ReductionScheme::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    /// This compute type never rounds to TF32.
    const IN_FP32: lt::ComputeType = lt::ComputeType::CUBLAS_COMPUTE_32F;
    let [tokens, rows, columns] = gemm.sizes;
    let dtype = match gemm.dtype {
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        DType::F16 => cudaDataType::CUDA_R_16F,
        _ => cudaDataType::CUDA_R_32F,
    };
    let alignment = |ptr: DevicePtr, pitch: usize| {
        1u32 << (ptr.address() | (pitch * gemm.dtype.size()) as u64 | 256).trailing_zeros()
    };

    // SAFETY: the descriptors are alive, each attribute has its documented type, a suggestion is read only once it is
    // written, and the caller vouches for the memory.
    unsafe {
        let layout = |height: usize, width: usize| {
            Owned::new(
                |it| lt::cublasLtMatrixLayoutCreate(it, dtype, height as u64, width as u64, height as i64),
                lt::cublasLtMatrixLayoutDestroy,
            )
        };
        let (weight, x, out) = (layout(columns, rows)?, layout(columns, tokens)?, layout(rows, tokens)?);
        let product = Owned::new(
            |it| lt::cublasLtMatmulDescCreate(it, IN_FP32, cudaDataType::CUDA_R_32F),
            lt::cublasLtMatmulDescDestroy,
        )?;
        let (attribute, (value, size)) = (lt::ProductAttribute::CUBLASLT_MATMUL_DESC_TRANSA, bytes_of(&TRANSPOSE));
        check(lt::cublasLtMatmulDescSetAttribute(product.0, attribute, value, size))?;

        let wishes = Owned::new(|it| lt::cublasLtMatmulPreferenceCreate(it), lt::cublasLtMatmulPreferenceDestroy)?;
        let wish = |wish, (value, size)| check(lt::cublasLtMatmulPreferenceSetAttribute(wishes.0, wish, value, size));
        wish(Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, bytes_of(&(Gemm::WORKSPACE_BYTES as u64)))?;
        wish(Wish::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, bytes_of(&SPLIT_SUMS_IN_FP32))?;
        wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, bytes_of(&alignment(gemm.weight, columns)))?;
        wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, bytes_of(&alignment(gemm.x, columns)))?;
        wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, bytes_of(&alignment(gemm.out, rows)))?;
        wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, bytes_of(&alignment(gemm.out, rows)))?;

        let (mut best, mut found) = (MaybeUninit::zeroed(), 0);
        check(lt::cublasLtMatmulAlgoGetHeuristic(
            handle,
            product.0,
            weight.0,
            x.0,
            out.0,
            out.0,
            wishes.0,
            1,
            best.as_mut_ptr(),
            &mut found,
        ))?;
        let best = (found > 0).then(|| best.assume_init()).ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED)?;
        check(best.state)?;
        check(lt::cublasLtMatmul(
            handle,
            product.0,
            bytes_of(&1.0f32).0,
            gemm.weight.as_ptr(),
            weight.0,
            gemm.x.as_ptr(),
            x.0,
            bytes_of(&0.0f32).0,
            gemm.out.as_ptr(),
            out.0,
            gemm.out.as_ptr(),
            out.0,
            &best.algo,
            gemm.workspace.as_ptr(),
            Gemm::WORKSPACE_BYTES,
            stream.cast(),
        ))
    }
}
