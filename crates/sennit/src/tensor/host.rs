//! Reading and writing host tensors of any float dtype and strides, one fp32 row at a time.

use std::{ops::Range, slice};

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{DType, DevicePtr, RawView};

/// A tensor that the CPU route may touch. Every access is checked against its shape.
#[derive(Clone, Copy)]
pub(crate) struct HostView(RawView);

impl HostView {
    /// # Safety
    /// While the result or anything made from it is used, the elements are alive on the host and aligned, only
    /// writable ones are written, and no thread writes an element that another is using.
    pub(crate) unsafe fn new(view: RawView) -> Self {
        Self(view)
    }

    pub(crate) fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Whether neighbours are closer along the last dimension but one than along the last.
    pub(crate) fn is_column_major(&self) -> bool {
        matches!(self.0.strides(), [.., down, across] if down.abs() < across.abs())
    }

    /// The same elements with the last two dimensions exchanged.
    pub(crate) fn transposed(self) -> Self {
        Self(self.0.transposed())
    }

    /// All elements of a dense tensor.
    pub(crate) fn flat(self) -> HostRow {
        assert!(self.0.is_dense());
        HostRow { ptr: self.0.ptr, dtype: self.0.dtype(), len: self.0.spec().elements(), stride: 1 }
    }

    /// A dense tensor of bf16 as words, if it is not empty and its rows are whole words. Nothing writes it meanwhile.
    pub(crate) fn bf16_pairs(&self) -> Option<&[u32]> {
        let (view, words) = (&self.0, self.0.spec().elements() / 2);
        let has_words = view.ptr.is_aligned_to(4) && view.shape().last()?.is_multiple_of(2) && words > 0;
        // SAFETY: the elements are alive, and these are exactly their bytes.
        (view.dtype() == DType::BF16 && view.is_dense() && has_words)
            .then(|| unsafe { slice::from_raw_parts(view.ptr.as_ptr(), words) })
    }

    /// The elements along the last dimension, given the indices of all the others.
    #[inline]
    pub(crate) fn row(&self, index: &[usize]) -> HostRow {
        let (shape, strides, dtype) = (self.0.shape(), self.0.strides(), self.0.dtype());
        assert_eq!(index.len() + 1, shape.len());
        let mut offset = 0;
        for ((&i, &size), &stride) in index.iter().zip(shape).zip(strides) {
            assert!(i < size);
            offset += i as isize * stride as isize;
        }
        let ptr = self.0.ptr.add_bytes((offset * dtype.size() as isize) as usize);
        HostRow { ptr, dtype, len: shape[index.len()], stride: strides[index.len()] as isize }
    }
}

/// Evenly spaced elements of a [`HostView`], under the same promises.
#[derive(Clone, Copy)]
pub(crate) struct HostRow {
    ptr: DevicePtr,
    dtype: DType,
    len: usize,
    stride: isize,
}

impl HostRow {
    #[inline]
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let bytes = range.start as isize * self.stride * self.dtype.size() as isize;
        Self { ptr: self.ptr.add_bytes(bytes as usize), len: range.len(), ..self }
    }

    /// Element `i` of a row of int32 or int64.
    pub(crate) fn index(self, i: usize) -> i64 {
        let ptr = self.part(i..i + 1).ptr;
        match self.dtype {
            // SAFETY: the element is in the row and has this type.
            DType::I32 => unsafe { ptr.as_ptr::<i32>().read() }.into(),
            // SAFETY: likewise.
            DType::I64 => unsafe { ptr.as_ptr::<i64>().read() },
            dtype => unreachable!("indices of {dtype} passed the checks"),
        }
    }

    pub(crate) fn get(self, i: usize) -> f32 {
        let mut value = [0.0];
        self.part(i..i + 1).read(&mut value);
        value[0]
    }

    pub(crate) fn set(self, i: usize, value: f32) {
        self.part(i..i + 1).write(&[value]);
    }

    /// Fills the start of `values` with the row, and the rest with zeros.
    pub(crate) fn read(self, values: &mut [f32]) {
        let (values, rest) = values.split_at_mut(self.len);
        rest.fill(0.0);
        // SAFETY: each arm names the row's element type, and `values` is as long as the row.
        vectorized(
            #[inline(always)]
            || unsafe {
                match self.dtype {
                    DType::F16 if self.stride == 1 => {
                        slice::from_raw_parts(self.ptr.as_ptr::<f16>(), self.len).convert_to_f32_slice(values);
                    }
                    DType::F16 => self.gather(values, f16::to_f32),
                    DType::BF16 => self.gather(values, |x: u16| f32::from_bits(u32::from(x) << 16)),
                    DType::F32 => self.gather(values, |x: f32| x),
                    DType::F64 => self.gather(values, |x: f64| x as f32),
                    dtype => unreachable!("floats of {dtype} passed the checks"),
                }
            },
        );
    }

    /// Fills the row from the start of `values`, rounding to nearest.
    pub(crate) fn write(self, values: &[f32]) {
        let values = &values[..self.len];
        // SAFETY: each arm names the row's element type, and `values` is as long as the row.
        vectorized(
            #[inline(always)]
            || unsafe {
                match self.dtype {
                    DType::F16 if self.stride == 1 => {
                        slice::from_raw_parts_mut(self.ptr.as_ptr::<f16>(), self.len).convert_from_f32_slice(values);
                    }
                    DType::F16 => self.scatter(values, f16::from_f32),
                    DType::BF16 => self.scatter(values, bf16::from_f32),
                    DType::F32 => self.scatter(values, |x| x),
                    DType::F64 => self.scatter(values, f64::from),
                    dtype => unreachable!("floats of {dtype} passed the checks"),
                }
            },
        );
    }

    /// # Safety
    /// `T` has the layout of an element, and `values` is no longer than the row.
    #[inline(always)]
    unsafe fn gather<T>(self, values: &mut [f32], convert: impl Fn(T) -> f32) {
        for (i, value) in values.iter_mut().enumerate() {
            // SAFETY: element `i` is in the row.
            *value = convert(unsafe { self.ptr.as_ptr::<T>().offset(i as isize * self.stride).read() });
        }
    }

    /// # Safety
    /// As for [`Self::gather`].
    #[inline(always)]
    unsafe fn scatter<T>(self, values: &[f32], convert: impl Fn(f32) -> T) {
        for (i, value) in values.iter().enumerate() {
            // SAFETY: element `i` is in the row.
            unsafe { self.ptr.as_ptr::<T>().offset(i as isize * self.stride).write(convert(*value)) };
        }
    }
}

/// Compiles `work` for each instruction set, and runs the best that this processor has.
#[inline(always)]
pub(crate) fn vectorized(work: impl FnOnce()) {
    pulp::Arch::new().dispatch(work);
}
