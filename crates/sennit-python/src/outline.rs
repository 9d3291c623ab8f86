//! Tensors that are only a dtype and a shape, so that a compiler can plan a call before it has any memory.

use pyo3::prelude::*;
use sennit::{Device, DevicePtr, Stream, View};

use crate::dlpack::DTYPES;
use crate::error::{Error, Result};

/// Every element of every outline. Plans read offsets and ids that are on the host, and zeros are valid ones.
static ZERO: u64 = 0;

/// A dtype's name and a shape.
#[derive(FromPyObject)]
pub struct Outline(String, Vec<usize>);

impl Outline {
    fn view(&self, device: Device) -> Result<View<'static>> {
        let Self(name, shape) = self;
        let known = DTYPES.into_iter().find(|(dtype, _)| dtype.name() == name);
        let (dtype, _) = known.ok_or_else(|| Error::value(format!("no operation takes the dtype {name}")))?;
        let zero = DevicePtr::from_host(std::ptr::from_ref(&ZERO).cast_mut());
        // SAFETY: with strides of 0 every element is `ZERO`, which only a plan on the host reads. No pass is run.
        Ok(unsafe { View::from_raw(device, zero, dtype, shape, Some(&vec![0; shape.len()])) }?)
    }
}

/// The default stream of a GPU, or with `None` the host, and the outlines as views on it.
pub fn views<const N: usize>(
    gpu: Option<u32>,
    outlines: &[Option<Outline>; N],
) -> Result<(Stream, [Option<View<'static>>; N])> {
    let stream = Stream::new(gpu.map_or(Device::Cpu, Device::Cuda))?;
    let mut views = [None; N];
    for (view, outline) in views.iter_mut().zip(outlines) {
        *view = outline.as_ref().map(|outline| outline.view(stream.device())).transpose()?;
    }
    Ok((stream, views))
}
