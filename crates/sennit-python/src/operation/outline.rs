//! Tensors that are only a dtype and a shape, so that a compiler can plan a call before it has any memory.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::op::{Call, Field, Host, Rule, Setting, Signature};
use sennit::{Choice, Device, DevicePtr, Stream, TensorSpec, View};

use super::{Operation, Pending, setting};
use crate::dlpack::DTYPES;
use crate::error::{Error, Result};

/// Every element of every outline. Plans read offsets and ids that are on the host, and zeros are valid ones.
static ZERO: u64 = 0;

/// Answers a forward until it asks for its tape.
struct Outlines<'a, 'py> {
    signature: &'a Signature,
    arguments: &'a Bound<'py, PyTuple>,
    device: Device,
    pending: Pending,
    tape_bytes: Option<usize>,
}

fn stop<T>() -> sennit::Result<T> {
    Err(sennit::Error::Value("this operation has no tape".into()))
}

impl Outlines<'_, '_> {
    fn view(&self, spec: TensorSpec) -> sennit::Result<View<'static>> {
        let (zero, shape) = (DevicePtr::from_host(&ZERO), spec.shape());
        // SAFETY: with strides of 0 every element is `ZERO`, which only a plan on the host reads.
        unsafe { View::from_raw(self.device, zero, spec.dtype(), shape, Some(&vec![0; shape.len()])) }
    }

    fn argument(&self, position: usize) -> Result<Option<View<'static>>> {
        let object = self.arguments.get_item(position)?;
        if object.is_none() && self.signature.arguments[position].optional {
            return Ok(None);
        }
        let (name, shape): (String, Vec<usize>) = object.extract()?;
        let known = DTYPES.into_iter().find(|(dtype, _)| dtype.name() == name);
        let (dtype, _) = known.ok_or_else(|| Error::value(format!("no operation takes the dtype {name}")))?;
        Ok(Some(self.view(TensorSpec::new(dtype, &shape)?)?))
    }
}

// SAFETY: it gives no workspace and runs no pass, so nothing is written, and only a plan reads an outline.
unsafe impl Host for Outlines<'_, '_> {
    fn is_absent(&self, position: usize) -> bool {
        super::is_absent(self.arguments, position)
    }

    fn tensor(&mut self, position: usize) -> sennit::Result<Option<View<'static>>> {
        self.pending.hold(self.argument(position))
    }

    fn setting(&mut self, position: usize) -> sennit::Result<Setting> {
        let object = self.arguments.get_item(position).map_err(Error::from);
        self.pending.hold(object.and_then(|object| setting::read(&self.signature.arguments[position], &object)))
    }

    fn wants(&mut self, field: &Field) -> sennit::Result<bool> {
        Ok(field.rule == Rule::Tape)
    }

    fn output(&mut self, field: &Field, spec: TensorSpec, _: Option<usize>) -> sennit::Result<(View<'static>, bool)> {
        if field.rule == Rule::Tape {
            self.tape_bytes = Some(spec.bytes());
            return stop();
        }
        Ok((self.view(spec)?, true))
    }

    fn workspace(&mut self, _: TensorSpec) -> sennit::Result<DevicePtr> {
        stop()
    }

    fn queue(&mut self, _: Choice, _: &(dyn Fn() -> sennit::Result<()> + Sync)) -> sennit::Result<()> {
        stop()
    }
}

pub fn tape_bytes(operation: &Operation, gpu: Option<u32>, arguments: &Bound<'_, PyTuple>) -> Result<usize> {
    let (signature, device) = (&operation.signature, gpu.map_or(Device::Cpu, Device::Cuda));
    let mut outlines = Outlines { signature, arguments, device, pending: Pending::default(), tape_bytes: None };
    let outcome = (operation.passes.forward)(&mut Call::new(&Stream::new(device)?, signature, &mut outlines));
    outlines.tape_bytes.map_or_else(|| outlines.pending.release(outcome).map(|()| 0), Ok)
}
