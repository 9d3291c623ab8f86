//! Tensors that own their memory.

use super::{DType, DevicePtr, Element, RawView, TensorSpec, View, ViewMut};
use crate::{Device, Error, Result, Stream, error::ensure};

/// A dense, row-major tensor that owns its memory, on the host or on a GPU.
///
/// GPU memory is allocated and freed in the order of the tensor's [`Stream`], so neither waits for the device.
#[derive(Debug)]
pub struct Tensor {
    raw: RawView,
    stream: Stream,
}

impl Tensor {
    /// A tensor for an operation to fill. Until then its values are unspecified.
    pub fn empty(stream: &Stream, spec: TensorSpec) -> Result<Self> {
        let ptr = stream.allocate(spec.bytes())?;
        Ok(Self { raw: RawView::dense(stream.device(), ptr, spec), stream: stream.clone() })
    }

    /// A tensor of zeros.
    pub fn zeros(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let tensor = Self::empty(stream, TensorSpec::new(dtype, shape)?)?;
        // SAFETY: the bytes are those just allocated.
        unsafe { stream.zero(tensor.ptr(), tensor.spec().bytes()) }?;
        Ok(tensor)
    }

    /// Copies row-major host data to the stream's device.
    pub fn from_slice<T: Element>(stream: &Stream, data: &[T], shape: &[usize]) -> Result<Self> {
        let tensor = Self::empty(stream, View::from_slice(data, shape)?.spec())?;
        // SAFETY: an `Element` has no padding, and the tensor was allocated with as many bytes as `data` has.
        unsafe { stream.upload(tensor.ptr(), std::slice::from_raw_parts(data.as_ptr().cast(), size_of_val(data))) }?;
        Ok(tensor)
    }

    /// Waits for the tensor's stream, and copies the elements to the host.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(self.dtype() == T::DTYPE, "the tensor has dtype {}, but was read as {}", self.dtype(), T::DTYPE);
        let spec = self.spec();
        let mut data = Vec::new();
        data.try_reserve_exact(spec.elements())
            .map_err(|_| Error::Memory(format!("out of host memory for a copy of {spec:?}")))?;
        data.resize(spec.elements(), T::default());
        // SAFETY: `data` has as many bytes as the tensor, and every bit pattern is an `Element`.
        unsafe {
            let bytes = std::slice::from_raw_parts_mut(data.as_mut_ptr().cast(), spec.bytes());
            self.stream.download(bytes, self.ptr())
        }?;
        Ok(data)
    }

    /// A copy on the same stream.
    pub fn try_clone(&self) -> Result<Self> {
        let clone = Self::empty(&self.stream, self.spec())?;
        // SAFETY: these are the bytes of two tensors, one of them new.
        unsafe { self.stream.copy_bytes(clone.ptr(), self.ptr(), self.spec().bytes()) }?;
        Ok(clone)
    }

    /// Waits for the tensor's stream, and gives a copy on the CPU.
    pub fn to_cpu(&self) -> Result<Self> {
        let clone = Self::empty(&Stream::cpu(), self.spec())?;
        // SAFETY: the new tensor has as many bytes as this one, and the host's are zeroed.
        unsafe {
            let bytes = std::slice::from_raw_parts_mut(clone.ptr().as_ptr(), self.spec().bytes());
            self.stream.download(bytes, self.ptr())
        }?;
        Ok(clone)
    }

    /// Lends the elements for reading.
    pub fn view(&self) -> View<'_> {
        View::new(self.raw)
    }

    /// Lends the elements for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(self.raw)
    }

    /// The stream on which it was allocated and will be freed.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Where the elements live.
    pub fn device(&self) -> Device {
        self.raw.device
    }

    /// The address of the first element, a multiple of 256.
    pub fn ptr(&self) -> DevicePtr {
        self.raw.ptr
    }

    /// The shape and dtype.
    pub fn spec(&self) -> TensorSpec {
        self.raw.spec()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.raw.dtype()
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.raw.shape()
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: `empty` allocated these bytes on this stream, and no view outlives the tensor.
        unsafe { self.stream.free(self.ptr(), self.spec().bytes()) }
    }
}
