//! Copies and fills tensors of any strides, alignment and float dtype, on either kind of device.

use half::{bf16, f16};

use super::{DType, DevicePtr, MAX_RANK, RawView};
use crate::device::Launch;
use crate::kernels::tensor::{COPY_RUN_LENGTH, COPY_RUNS, COPY_THREADS, CopyParams};
use crate::kernels::{TENSOR_COPY, TENSOR_COPY_RUNS};
use crate::{Result, Stream, View, ViewMut, error::ensure};

/// Where the elements come from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Source {
    /// A tensor of the target's shape. It has a float dtype if the target has, and else the target's dtype.
    View(RawView),
    /// The same float everywhere.
    Constant(f32),
}

impl Source {
    pub(crate) const ZERO: Self = Self::Constant(0.0);

    pub(crate) fn or_zero(view: Option<RawView>) -> Self {
        view.map_or(Self::ZERO, Self::View)
    }
}

impl ViewMut<'_> {
    /// Queues a copy of a tensor of floats or indices with the same shape and dtype, in any strides.
    #[doc(hidden)]
    pub fn copy_from(&mut self, stream: &Stream, source: View<'_>) -> Result<()> {
        let (from, to) = (source.raw, self.raw);
        let fits =
            from.spec() == to.spec() && to.dtype().size() > 1 && [from.device, to.device] == [stream.device(); 2];
        ensure!(fits && !to.overlaps(&from) && !to.overlaps_itself(), "{source:?} cannot be copied to {self:?}");
        // SAFETY: both are borrowed, and passed those checks.
        unsafe { copy(stream, Source::View(from), to) }
    }
}

/// Writes every element of `target`. Floats pass through fp32.
///
/// # Safety
/// Both are alive on the stream's device, and `target` may be written and overlaps neither the source nor itself.
pub(crate) unsafe fn copy(stream: &Stream, source: Source, target: RawView) -> Result<()> {
    if target.spec().elements() == 0 {
        return Ok(());
    }
    if matches!(source, Source::Constant(0.0)) && target.is_dense() {
        // SAFETY: a dense view is these bytes, and zero has no bit set in any dtype.
        return unsafe { stream.zero(target.ptr, target.spec().bytes()) };
    }
    debug_assert_ne!(target.dtype(), DType::U8, "the kernel knows floats and indices");
    let params = describe(source, target);
    let Some(gpu) = stream.properties() else {
        let source_dtype = if let Source::View(view) = source { view.dtype() } else { DType::F32 };
        // SAFETY: the caller's promise.
        unsafe { copy_on_host(&params, source_dtype, target.dtype()) };
        return Ok(());
    };
    if let Some(runs) = in_runs(&params) {
        let blocks = (runs.rows as usize).div_ceil((COPY_RUNS * COPY_THREADS) as usize);
        // SAFETY: the runs are the elements of the two views.
        return unsafe { stream.launch(&TENSOR_COPY_RUNS, Launch::linear(blocks, COPY_THREADS as usize, 0), &runs) };
    }
    // A warp takes a row, unless rows are much shorter or much longer than that.
    let (length, threads) = (params.sizes[MAX_RANK - 1] as usize, COPY_THREADS as usize);
    let across = if length > 4 * threads { threads } else { length.next_power_of_two().min(32) };
    let down = threads / across;
    let blocks = (params.rows as usize).div_ceil(down).min(32 * gpu.multiprocessors);
    let launch = Launch { grid: [blocks, 1, 1], block: [across, down, 1], shared_bytes: 0 };
    // SAFETY: the kernel touches the elements of the two views and nothing else.
    unsafe { stream.launch(&TENSOR_COPY, launch, &params) }
}

fn describe(source: Source, target: RawView) -> CopyParams {
    let mut params = CopyParams {
        target: target.ptr,
        target_dtype: target.dtype().tag(),
        sizes: [1; MAX_RANK],
        misaligned: !target.is_aligned(),
        ..CopyParams::default()
    };
    let first = MAX_RANK - target.shape().len();
    params.sizes[first..].iter_mut().zip(target.shape()).for_each(|(size, &given)| *size = given as i64);
    params.rows = params.sizes[..MAX_RANK - 1].iter().product();
    params.target_strides[first..].copy_from_slice(target.strides());
    match source {
        Source::Constant(value) => params.fill = value,
        Source::View(view) => {
            debug_assert_eq!(view.shape(), target.shape());
            (params.source, params.source_dtype) = (view.ptr, view.dtype().tag());
            params.source_strides[first..].copy_from_slice(view.strides());
            params.misaligned |= !view.is_aligned();
        }
    }
    params
}

/// The same copy as `kernels/tensor/runs.cu` takes it, if it can. Dimensions without a gap between them are joined.
fn in_runs(p: &CopyParams) -> Option<CopyParams> {
    const LAST: usize = MAX_RANK - 1;
    let run = i64::from(COPY_RUN_LENGTH);
    let has_runs = |ptr: DevicePtr, dtype: i32, strides: &[i64; MAX_RANK]| {
        [DType::BF16, DType::F16, DType::F32].map(DType::tag).contains(&dtype)
            && ptr != DevicePtr::NULL
            && ptr.is_aligned_to(16)
            && strides[LAST] == 1
            && strides[..LAST].iter().all(|stride| stride % run == 0)
    };
    let count = p.rows * p.sizes[LAST] / run;
    let fits = p.sizes[LAST] % run == 0
        && count <= i32::MAX.into()
        && has_runs(p.source, p.source_dtype, &p.source_strides)
        && has_runs(p.target, p.target_dtype, &p.target_strides);
    fits.then(|| {
        let mut runs = CopyParams { rows: count, ..*p };
        runs.sizes[LAST] /= run;
        let mut inner = LAST;
        for d in (0..LAST).rev() {
            runs.source_strides[d] /= run;
            runs.target_strides[d] /= run;
            let adjoins = |strides: &[i64; MAX_RANK]| strides[d] == strides[inner] * runs.sizes[inner];
            if adjoins(&runs.source_strides) && adjoins(&runs.target_strides) {
                runs.sizes[inner] *= std::mem::replace(&mut runs.sizes[d], 1);
            } else {
                inner = d;
            }
        }
        runs
    })
}

/// The twin of `kernels/tensor/copy.cu`.
///
/// # Safety
/// As for [`copy`], whose views `p` describes.
unsafe fn copy_on_host(p: &CopyParams, source_dtype: DType, target_dtype: DType) {
    const LAST: usize = MAX_RANK - 1;
    let at = |base: DevicePtr, index: i64, dtype: DType| base.add_bytes((index * dtype.size() as i64) as usize);
    for row in 0..p.rows {
        let (mut from, mut to, mut rest) = (0, 0, row);
        for d in (0..LAST).rev() {
            from += rest % p.sizes[d] * p.source_strides[d];
            to += rest % p.sizes[d] * p.target_strides[d];
            rest /= p.sizes[d];
        }
        for i in 0..p.sizes[LAST] {
            let source = at(p.source, from + i * p.source_strides[LAST], source_dtype);
            let target = at(p.target, to + i * p.target_strides[LAST], target_dtype);
            // SAFETY: both are elements of their views, and no access here needs alignment.
            unsafe {
                if p.source == DevicePtr::NULL {
                    store(target, target_dtype, p.fill);
                } else if source_dtype == target_dtype {
                    target.as_ptr::<u8>().copy_from_nonoverlapping(source.as_ptr(), target_dtype.size());
                } else {
                    store(target, target_dtype, load(source, source_dtype));
                }
            }
        }
    }
}

/// # Safety
/// A float of this dtype is at `ptr`.
unsafe fn load(ptr: DevicePtr, dtype: DType) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F16 => ptr.as_ptr::<f16>().read_unaligned().to_f32(),
            DType::BF16 => ptr.as_ptr::<bf16>().read_unaligned().to_f32(),
            DType::F64 => ptr.as_ptr::<f64>().read_unaligned() as f32,
            _ => ptr.as_ptr::<f32>().read_unaligned(),
        }
    }
}

/// # Safety
/// A float of this dtype may be written at `ptr`.
unsafe fn store(ptr: DevicePtr, dtype: DType, value: f32) {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::F16 => ptr.as_ptr::<f16>().write_unaligned(f16::from_f32(value)),
            DType::BF16 => ptr.as_ptr::<bf16>().write_unaligned(bf16::from_f32(value)),
            DType::F64 => ptr.as_ptr::<f64>().write_unaligned(value.into()),
            _ => ptr.as_ptr::<f32>().write_unaligned(value),
        }
    }
}
