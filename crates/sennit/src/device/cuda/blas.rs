//! Matrix products by cuBLASLt.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::{ffi::c_void, mem::MaybeUninit, ptr};

use super::blas_library;
use super::blas_sys::{self as lt, Status, Wish, cudaDataType};
use super::modules::RelaxedCapture;
use super::sys::CUstream;
use crate::device::gemm::{Gemm, GemmShape, Matrix};
use crate::{DType, Error, Result};

/// Past this many, all are dropped. A model needs a few dozen for each length.
const MOST_PLANS: usize = 8192;

/// A shape, and the alignment in bytes of the rows or columns of each matrix, up to the 16 that kernels ask for.
type Key = (GemmShape, [u32; 3]);

/// One GPU's handle, which is made on first use and never destroyed, and its recent plans.
#[derive(Default)]
pub(super) struct Blas {
    handle: Mutex<Option<usize>>,
    plans: Mutex<HashMap<Key, Arc<Plan>>>,
}

/// The descriptors of a product and the kernel for it, which take longer to find than to launch.
struct Plan {
    handle: lt::Handle,
    product: Owned<lt::Product>,
    layouts: [Owned<lt::Layout>; 3],
    best: lt::Suggestion,
}

// SAFETY: any thread may use the handle, and nothing writes a plan's descriptors once it is made.
unsafe impl Send for Plan {}
// SAFETY: likewise.
unsafe impl Sync for Plan {}

/// A descriptor, and the function that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Status);

impl<T> Owned<*mut T> {
    fn new(create: impl FnOnce(&mut *mut T) -> Status, destroy: unsafe fn(*mut T) -> Status) -> Result<Self, Status> {
        let mut descriptor = ptr::null_mut();
        check(create(&mut descriptor)).map(|()| Self(descriptor, destroy))
    }
}

impl<T: Copy> Drop for Owned<T> {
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
        let mut known = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = *known {
            return Ok(ptr::with_exposed_provenance_mut(handle));
        }
        blas_library::load()?;
        let _capture = RelaxedCapture::begin()?;
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one handle.
        check(unsafe { lt::cublasLtCreate(&mut handle) }).map_err(|status| failure(status, "starting"))?;
        *known = Some(handle.expose_provenance());
        Ok(handle)
    }

    /// The GPU's context is current, here and below.
    fn plan(&self, gemm: &Gemm) -> Result<Arc<Plan>> {
        let alignments = std::array::from_fn(|i| {
            let pitch = gemm.shape.matrices[i].pitch * gemm.shape.dtype.size();
            1 << (gemm.addresses[i].address() | pitch as u64 | 16).trailing_zeros()
        });
        self.plan_for((gemm.shape, alignments))
    }

    /// Nearby counts of tokens share a kernel, since the library takes as long to choose one as to launch twenty.
    fn plan_for(&self, key @ (shape, alignments): Key) -> Result<Arc<Plan>> {
        let plans = || self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = plans().get(&key) {
            return Ok(plan.clone());
        }
        let near = Some(with_round_tokens(shape)).filter(|near| *near != shape);
        let offered = near.and_then(|near| self.plan_for((near, alignments)).ok()).map(|plan| plan.best.algo);
        let plan = Plan::new(self.handle()?, &shape, alignments, offered).map_err(|status| refusal(status, &shape))?;
        let (plan, mut plans) = (Arc::new(plan), plans());
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        plans.insert(key, plan.clone());
        Ok(plan)
    }

    pub(super) fn workspace_bytes(&self, gemm: &Gemm) -> Result<usize> {
        Ok(self.plan(gemm)?.best.workspaceSize)
    }

    /// # Safety
    /// As for `Driver::gemm`.
    pub(super) unsafe fn gemm(&self, stream: CUstream, gemm: &Gemm) -> Result<()> {
        let Plan { handle, product, layouts: [a_layout, b_layout, out_layout], best } = &*self.plan(gemm)?;
        let ([a, b, out], [alpha, beta]) = (gemm.addresses, &gemm.scales);
        // SAFETY: the descriptors are alive, and the caller vouches for the memory.
        let status = unsafe {
            lt::cublasLtMatmul(
                *handle,
                product.0,
                bytes_of(alpha).0,
                b.as_ptr(),
                b_layout.0,
                a.as_ptr(),
                a_layout.0,
                bytes_of(beta).0,
                out.as_ptr(),
                out_layout.0,
                out.as_ptr(),
                out_layout.0,
                &best.algo,
                gemm.workspace.as_ptr(),
                best.workspaceSize,
                stream.cast(),
            )
        };
        check(status).map_err(|status| refusal(status, &gemm.shape))
    }
}

/// The tokens are the size along which no matrix is dense. Many are rounded up to whole tiles.
fn with_round_tokens(mut shape: GemmShape) -> GemmShape {
    let axis = match shape.matrices.map(|matrix| matrix.by_columns) {
        [false, ..] => 0,
        [true, false, _] => 2,
        _ => return shape,
    };
    if shape.sizes[axis] > 256 {
        shape.sizes[axis] = shape.sizes[axis].next_multiple_of(128);
    }
    shape
}

fn refusal(status: Status, GemmShape { sizes: [rows, columns, depth], dtype, .. }: &GemmShape) -> Error {
    failure(status, format_args!("multiplying [{rows}, {depth}] by [{depth}, {columns}] in {dtype}"))
}

fn bytes_of<T>(value: &T) -> (*const c_void, usize) {
    (ptr::from_ref(value).cast(), size_of::<T>())
}

impl Plan {
    /// cuBLASLt is column-major, so to it this is `out^T = b^T a^T`. It takes the `offered` kernel if that can do the product.
    fn new(
        handle: lt::Handle,
        shape: &GemmShape,
        [for_a, for_b, for_out]: [u32; 3],
        offered: Option<lt::Algorithm>,
    ) -> Result<Self, Status> {
        const SPLIT_SUMS_IN_FP32: u32 = lt::ReductionScheme::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        /// This compute type never rounds to TF32.
        const IN_FP32: lt::ComputeType = lt::ComputeType::CUBLAS_COMPUTE_32F;
        let ([rows, columns, depth], [a, b, out]) = (shape.sizes, shape.matrices);
        let dtype = match shape.dtype {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            DType::F16 => cudaDataType::CUDA_R_16F,
            _ => cudaDataType::CUDA_R_32F,
        };
        // SAFETY: the descriptors are alive, each attribute has its documented type, and a suggestion is read only once
        // it is written.
        unsafe {
            let layout = |Matrix { pitch, by_columns }, rows: usize, columns: usize| {
                let (height, width) = if by_columns { (rows, columns) } else { (columns, rows) };
                Owned::new(
                    |it| lt::cublasLtMatrixLayoutCreate(it, dtype, height as u64, width as u64, pitch as i64),
                    lt::cublasLtMatrixLayoutDestroy,
                )
            };
            let layouts = [layout(a, rows, depth)?, layout(b, depth, columns)?, layout(out, rows, columns)?];
            let product = Owned::new(
                |it| lt::cublasLtMatmulDescCreate(it, IN_FP32, cudaDataType::CUDA_R_32F),
                lt::cublasLtMatmulDescDestroy,
            )?;
            let transpose = |attribute, matrix: Matrix| {
                let operation = i32::from(matrix.by_columns);
                let (value, size) = bytes_of(&operation);
                check(lt::cublasLtMatmulDescSetAttribute(product.0, attribute, value, size))
            };
            transpose(lt::ProductAttribute::CUBLASLT_MATMUL_DESC_TRANSA, b)?;
            transpose(lt::ProductAttribute::CUBLASLT_MATMUL_DESC_TRANSB, a)?;

            let (mut best, [a, b, out]) = (MaybeUninit::<lt::Suggestion>::zeroed(), layouts.each_ref().map(|it| it.0));
            if let Some(algo) = offered
                && check(lt::cublasLtMatmulAlgoCheck(handle, product.0, b, a, out, out, &algo, best.as_mut_ptr()))
                    .is_ok()
                && let best = (lt::Suggestion { algo, ..best.assume_init() })
                && check(best.state).is_ok()
                && best.workspaceSize <= shape.workspace_limit
            {
                return Ok(Self { handle, product, layouts, best });
            }

            let wishes = Owned::new(|it| lt::cublasLtMatmulPreferenceCreate(it), lt::cublasLtMatmulPreferenceDestroy)?;
            let wish =
                |wish, (value, size)| check(lt::cublasLtMatmulPreferenceSetAttribute(wishes.0, wish, value, size));
            wish(Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, bytes_of(&(shape.workspace_limit as u64)))?;
            wish(Wish::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, bytes_of(&SPLIT_SUMS_IN_FP32))?;
            wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, bytes_of(&for_b))?;
            wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, bytes_of(&for_a))?;
            wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, bytes_of(&for_out))?;
            wish(Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, bytes_of(&for_out))?;

            let (suggestion, mut found) = (best.as_mut_ptr(), 0);
            check(lt::cublasLtMatmulAlgoGetHeuristic(
                handle, product.0, b, a, out, out, wishes.0, 1, suggestion, &mut found,
            ))?;
            let best = (found > 0).then(|| best.assume_init()).ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED)?;
            check(best.state).map(|()| Self { handle, product, layouts, best })
        }
    }
}
