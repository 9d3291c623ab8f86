//! Borrowed strided views.

use std::marker::PhantomData;

use super::{DType, DevicePtr, Element, RawView, TensorSpec};
use crate::{Device, Result, error::ensure};

/// A tensor that is borrowed for reading. It has any strides, and making or copying one allocates nothing.
#[derive(Debug, Clone, Copy)]
pub struct View<'a> {
    pub(crate) raw: RawView,
    borrow: PhantomData<&'a [u8]>,
}

/// A tensor that is borrowed for writing.
#[derive(Debug)]
pub struct ViewMut<'a> {
    pub(crate) raw: RawView,
    borrow: PhantomData<&'a mut [u8]>,
}

fn over_slice<T: Element>(data: *const T, length: usize, shape: &[usize]) -> Result<RawView> {
    let spec = TensorSpec::new(T::DTYPE, shape)?;
    ensure!(length == spec.elements(), "data has {length} elements, but shape {shape:?} has {}", spec.elements());
    Ok(RawView::dense(Device::Cpu, DevicePtr::from_host(data), spec))
}

macro_rules! shared_methods {
    ($view:ident) => {
        impl $view<'_> {
            /// The caller picks a lifetime for which the memory is borrowed.
            #[inline]
            pub(crate) fn new(raw: RawView) -> Self {
                Self { raw, borrow: PhantomData }
            }

            /// Borrows memory that the caller owns. `strides` are in elements, and `None` means row-major.
            ///
            /// # Safety
            ///
            /// Every element must lie in memory of `device` that stays allocated for the view's lifetime, and on a GPU
            /// until the work that was queued with it has run. For that long nothing else may write the elements, nor
            /// read them if this is a [`ViewMut`]. Overlaps among the arguments of one call are allowed: the call
            /// refuses those that matter.
            #[inline(always)]
            pub unsafe fn from_raw(
                device: Device,
                ptr: DevicePtr,
                dtype: DType,
                shape: &[usize],
                strides: Option<&[i64]>,
            ) -> Result<Self> {
                ensure!(
                    ptr != DevicePtr::NULL || shape.contains(&0),
                    "a tensor of {dtype} {shape:?} has a null address"
                );
                let Some(strides) = strides else {
                    return Ok(Self::new(RawView::dense(device, ptr, TensorSpec::new(dtype, shape)?)));
                };
                match RawView::checked(device, ptr, dtype, shape, strides) {
                    Some(raw) => Ok(Self::new(raw)),
                    None => Err(RawView::refusal(dtype, shape, strides)),
                }
            }

            /// Where the elements live.
            pub fn device(&self) -> Device {
                self.raw.device
            }

            /// The address of the element whose indices are all 0.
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

            /// The distance between neighbours in each dimension, in elements.
            pub fn strides(&self) -> &[i64] {
                self.raw.strides()
            }
        }
    };
}
shared_methods!(View);
shared_methods!(ViewMut);

impl<'a> View<'a> {
    /// Borrows row-major host memory.
    pub fn from_slice<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        over_slice(data.as_ptr(), data.len(), shape).map(Self::new)
    }
}

impl<'a> ViewMut<'a> {
    /// Borrows row-major host memory.
    pub fn from_slice<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        over_slice(data.as_mut_ptr(), data.len(), shape).map(Self::new)
    }

    /// Lends the elements for reading.
    pub fn view(&self) -> View<'_> {
        View::new(self.raw)
    }

    /// Lends the elements for writing, for a shorter time.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(self.raw)
    }
}
