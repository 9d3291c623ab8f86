//! cuBLASLt's types, and the functions of it that we call.

use std::ffi::{c_int, c_void};

use cudarc::cublaslt::sys as bindings;
pub(super) use cudarc::cublaslt::sys::{
    cublasComputeType_t as ComputeType, cublasLtHandle_t as Handle, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Product, cublasLtMatmulDescAttributes_t as ProductAttribute,
    cublasLtMatmulHeuristicResult_t as Suggestion, cublasLtMatmulPreference_t as Wishes,
    cublasLtMatmulPreferenceAttributes_t as Wish, cublasLtMatrixLayout_t as Layout,
    cublasLtReductionScheme_t as ReductionScheme, cublasStatus_t as Status, cudaDataType, cudaStream_t,
};

use super::blas_library::library;
use super::functions::functions;

functions! {
    in library, like bindings, else Status::CUBLAS_STATUS_NOT_INITIALIZED => Status;

    fn cublasLtCreate(handle: *mut Handle);
    fn cublasLtMatrixLayoutCreate(layout: *mut Layout, dtype: cudaDataType, rows: u64, columns: u64, pitch: i64);
    fn cublasLtMatrixLayoutDestroy(layout: Layout);
    fn cublasLtMatmulDescCreate(product: *mut Product, compute: ComputeType, scale: cudaDataType);
    fn cublasLtMatmulDescSetAttribute(product: Product, attribute: ProductAttribute, value: *const c_void, bytes: usize);
    fn cublasLtMatmulDescDestroy(product: Product);
    fn cublasLtMatmulPreferenceCreate(wishes: *mut Wishes);
    fn cublasLtMatmulPreferenceSetAttribute(wishes: Wishes, wish: Wish, value: *const c_void, bytes: usize);
    fn cublasLtMatmulPreferenceDestroy(wishes: Wishes);
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: Handle, product: Product, a: Layout, b: Layout, c: Layout, d: Layout, wishes: Wishes, wanted: c_int,
        suggestions: *mut Suggestion, found: *mut c_int,
    );
    fn cublasLtMatmulAlgoCheck(
        handle: Handle, product: Product, a: Layout, b: Layout, c: Layout, d: Layout, algorithm: *const Algorithm,
        result: *mut Suggestion,
    );
    fn cublasLtMatmul(
        handle: Handle, product: Product, alpha: *const c_void, a: *const c_void, a_layout: Layout, b: *const c_void,
        b_layout: Layout, beta: *const c_void, c: *const c_void, c_layout: Layout, d: *mut c_void, d_layout: Layout,
        algorithm: *const Algorithm, workspace: *mut c_void, workspace_bytes: usize, stream: cudaStream_t,
    );
}
