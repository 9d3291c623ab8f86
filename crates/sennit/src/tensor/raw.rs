//! Shapes and strides, without ownership and without the heap.

use std::{fmt, ops::Range};

use super::{DType, DevicePtr};
use crate::{Device, Error, Result};

/// The most dimensions that a tensor has.
pub(crate) const MAX_RANK: usize = 5;

/// The most bytes that a tensor holds or spans, 256 TiB. Sums of a few thousand such sizes cannot overflow.
const MAX_BYTES: u64 = 1 << 48;

/// The shape and dtype of a tensor, such as one that a plan asks its caller to allocate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TensorSpec {
    dtype: DType,
    rank: u8,
    shape: [usize; MAX_RANK],
}

impl TensorSpec {
    /// Fails for more than 5 dimensions or 2^48 bytes.
    #[inline]
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        if Self::is_within_limits(dtype, shape) { Ok(Self::of(dtype, shape)) } else { Err(Self::refusal(dtype, shape)) }
    }

    #[inline]
    fn is_within_limits(dtype: DType, shape: &[usize]) -> bool {
        let bytes = shape.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size.max(1) as u64));
        shape.len() <= MAX_RANK && bytes <= MAX_BYTES
    }

    #[cold]
    fn refusal(dtype: DType, shape: &[usize]) -> Error {
        Error::Value(match shape.len() {
            ..=MAX_RANK => format!("shape {shape:?} of {dtype} is too large: the limit is 2^48 bytes"),
            rank => format!("shape {shape:?} has {rank} dimensions: expected at most {MAX_RANK}"),
        })
    }

    /// For a shape that is known to be within the limits.
    #[inline]
    pub(crate) fn of(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, rank: shape.len() as u8, shape: std::array::from_fn(|i| shape.get(i).copied().unwrap_or(1)) }
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank as usize]
    }

    /// The number of elements.
    #[inline]
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes that the elements take when dense.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    pub(crate) fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }
}

impl fmt::Debug for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape())
    }
}

/// Where a tensor's elements are. It borrows nothing, so whoever follows `ptr` must know that the memory is alive.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RawView {
    /// The element whose indices are all 0. It is aligned to the element's size, except in a caller's view.
    pub(crate) ptr: DevicePtr,
    pub(crate) device: Device,
    spec: TensorSpec,
    strides: [i64; MAX_RANK],
}

impl RawView {
    /// Row-major with no gaps.
    #[inline]
    pub(crate) fn dense(device: Device, ptr: DevicePtr, spec: TensorSpec) -> Self {
        let mut strides = [1; MAX_RANK];
        for i in (1..MAX_RANK).rev() {
            strides[i - 1] = strides[i] * spec.shape[i].max(1) as i64;
        }
        Self { ptr, device, spec, strides }
    }

    /// A dimension of size 1 gets the stride that it would have if dense, whatever `strides` says.
    #[inline]
    pub(crate) fn strided(device: Device, ptr: DevicePtr, spec: TensorSpec, strides: &[i64]) -> Result<Self> {
        Self::checked(device, ptr, spec.dtype, spec.shape(), strides)
            .ok_or_else(|| Self::refusal(spec.dtype, spec.shape(), strides))
    }

    /// The same from a shape, with `None` past the limits. Every tensor of every call passes here, so it is one loop.
    #[inline(always)]
    pub(crate) fn checked(
        device: Device,
        ptr: DevicePtr,
        dtype: DType,
        shape: &[usize],
        given: &[i64],
    ) -> Option<Self> {
        if shape.len() > MAX_RANK || given.len() != shape.len() {
            return None;
        }
        let is_empty = shape.iter().min() == Some(&0);
        let (mut sizes, mut strides, mut pitch, mut span) = ([1; MAX_RANK], [1; MAX_RANK], 1u64, 0u64);
        for i in (0..shape.len()).rev() {
            sizes[i] = shape[i];
            strides[i] = if sizes[i] > 1 && !is_empty { given[i] } else { pitch as i64 };
            let steps = sizes[i].max(1) as u64;
            span = span.saturating_add(strides[i].unsigned_abs().saturating_mul(steps - 1));
            pitch = pitch.saturating_mul(steps);
        }
        let spec = TensorSpec { dtype, rank: shape.len() as u8, shape: sizes };
        (pitch.max(span).saturating_mul(dtype.size() as u64) <= MAX_BYTES).then_some(Self {
            ptr,
            device,
            spec,
            strides,
        })
    }

    /// Why [`Self::checked`] gave nothing.
    #[cold]
    pub(crate) fn refusal(dtype: DType, shape: &[usize], strides: &[i64]) -> Error {
        if !TensorSpec::is_within_limits(dtype, shape) {
            TensorSpec::refusal(dtype, shape)
        } else if strides.len() != shape.len() {
            Error::Value(format!("strides {strides:?} do not match shape {shape:?}"))
        } else {
            Error::Value(format!("shape {shape:?} with strides {strides:?} spans more than the limit of 2^48 bytes"))
        }
    }

    #[inline]
    pub(crate) fn spec(&self) -> TensorSpec {
        self.spec
    }

    pub(crate) fn dtype(&self) -> DType {
        self.spec.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        self.spec.shape()
    }

    /// In elements. They may be zero or negative.
    pub(crate) fn strides(&self) -> &[i64] {
        &self.strides[..self.spec.rank as usize]
    }

    /// The address of a view that may be absent, for a kernel that tests it against null.
    pub(crate) fn ptr_or_null(view: &Option<Self>) -> DevicePtr {
        view.map_or(DevicePtr::NULL, |view| view.ptr)
    }

    /// The same elements with the last two dimensions exchanged. A single row gets the pitch of a dense one.
    pub(crate) fn transposed(self) -> Self {
        let last = self.spec.rank as usize - 1;
        let mut view = self.with_axes_exchanged(last - 1, last);
        if view.spec.shape[last - 1] == 1 {
            view.strides[last - 1] = view.spec.shape[last].max(1) as i64;
        }
        view
    }

    pub(crate) fn with_axes_exchanged(mut self, a: usize, b: usize) -> Self {
        self.spec.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    /// The same elements with a dimension of size 1 before dimension `at`. The rank is below the limit.
    pub(crate) fn with_unit_dimension(mut self, at: usize) -> Self {
        let stride = self.spec.shape[at..].iter().map(|&size| size.max(1) as i64).product();
        self.spec.shape.copy_within(at..MAX_RANK - 1, at + 1);
        self.strides.copy_within(at..MAX_RANK - 1, at + 1);
        (self.spec.shape[at], self.strides[at]) = (1, stride);
        self.spec.rank += 1;
        self
    }

    /// `[..., M]` as `[rows, M]`, if its rows are evenly spaced.
    pub(crate) fn as_matrix(&self) -> Option<Self> {
        let (last, mut rows, mut pitch) = (self.shape().len() - 1, 1, None);
        for (&size, &stride) in self.shape()[..last].iter().zip(self.strides()).rev().filter(|&(&size, _)| size != 1) {
            if rows > 0 && stride != *pitch.get_or_insert(stride) * rows as i64 {
                return None;
            }
            rows *= size;
        }
        let spec = TensorSpec::of(self.dtype(), &[rows, self.shape()[last]]);
        Self::strided(self.device, self.ptr, spec, &[pitch.unwrap_or(0), self.strides()[last]]).ok()
    }

    /// `[..., H, M]` as `[batch, H, M]`, if its batches are evenly spaced. A vector has one row.
    pub(crate) fn as_stack(&self) -> Option<Self> {
        let rank = self.shape().len();
        if rank <= 3 {
            return Some((rank..3).fold(*self, |view, _| view.with_unit_dimension(0)));
        }
        let mut firsts = *self;
        firsts.spec = TensorSpec::of(self.dtype(), &self.shape()[..rank - 1]);
        let (firsts, last) = (firsts.as_matrix()?, rank - 1);
        let spec = TensorSpec::of(self.dtype(), &[firsts.shape()[0], self.shape()[last - 1], self.shape()[last]]);
        Self::strided(self.device, self.ptr, spec, &[firsts.strides[0], self.strides[last - 1], self.strides[last]])
            .ok()
    }

    /// A dense view in another shape of as many elements.
    pub(crate) fn reshaped(self, shape: &[usize]) -> Self {
        Self::dense(self.device, self.ptr, TensorSpec::of(self.dtype(), shape))
    }

    /// A vector as a matrix with rows of this length, which divides its own.
    pub(crate) fn in_rows_of(self, length: usize) -> Self {
        let mut rows = self.reshaped(&[self.shape()[0] / length, length]);
        rows.strides[..2].copy_from_slice(&[self.strides[0] * length as i64, self.strides[0]]);
        rows
    }

    /// The elements whose index along `axis` is in `range`, which lies within that dimension.
    pub(crate) fn narrowed(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape()[axis]);
        self.ptr = self.ptr.add_bytes((range.start as i64 * self.strides[axis] * self.dtype().size() as i64) as usize);
        self.spec.shape[axis] = range.len();
        self
    }

    /// Whether its address is a multiple of its element's size.
    pub(crate) fn is_aligned(&self) -> bool {
        self.ptr.is_aligned_to(self.dtype().size())
    }

    /// Whether it is row-major with no gaps.
    pub(crate) fn is_dense(&self) -> bool {
        let mut expected = 1;
        self.spec.elements() == 0
            || self.shape().iter().zip(self.strides()).rev().all(|(&size, &stride)| {
                let fits = size == 1 || stride == expected;
                expected *= size as i64;
                fits
            })
    }

    /// The addresses from its lowest byte to just past its highest.
    pub(crate) fn extent(&self) -> Range<u64> {
        let (mut low, mut high) = (self.ptr.address(), self.ptr.address());
        if self.spec.elements() == 0 {
            return low..high;
        }
        let element = self.dtype().size() as u64;
        for (&size, &stride) in self.shape().iter().zip(self.strides()) {
            let reach = (size as u64 - 1) * stride.unsigned_abs() * element;
            if stride < 0 {
                low = low.saturating_sub(reach);
            } else {
                high = high.saturating_add(reach);
            }
        }
        low..high.saturating_add(element)
    }
}
