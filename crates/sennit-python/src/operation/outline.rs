//! Tensors that are only a dtype and a shape, so that a compiler can plan a call before it has any memory.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::op::{Call, Field, Host, Kind, Output, Rule, Value};
use sennit::{Choice, Device, DevicePtr, Stream, TensorSpec, View};

use super::{Operation, setting};
use crate::caller::Object;
use crate::dlpack::DTYPES;
use crate::error::{Error, Result};
use crate::mode;

/// Every element of every outline. Plans read offsets and ids that are on the host, and zeros are valid ones.
static ZERO: u64 = 0;

/// Answers a forward until it asks for its tape.
struct Outlines {
    device: Device,
    tape_bytes: Option<usize>,
}

fn stop<T>() -> sennit::Result<T> {
    Err(sennit::Error::Value("this operation has no tape".into()))
}

impl Outlines {
    fn view(&self, spec: TensorSpec) -> sennit::Result<View<'static>> {
        let (zero, shape) = (DevicePtr::from_host(&ZERO), spec.shape());
        // SAFETY: with strides of 0 every element is `ZERO`, which only a plan on the host reads.
        unsafe { View::from_raw(self.device, zero, spec.dtype(), shape, Some(&vec![0; shape.len()])) }
    }

    fn argument(&self, (field, object): (&Field, Object<'_>)) -> Result<Value> {
        if field.optional && object.is_none() {
            return Ok(Value::Absent);
        } else if !matches!(field.kind, Kind::Read | Kind::Written) {
            return setting::read(field, &object);
        }
        let (name, shape): (String, Vec<usize>) = object.extract()?;
        let known = DTYPES.into_iter().find(|(dtype, _)| dtype.name() == name);
        let (dtype, _) = known.ok_or_else(|| Error::value(format!("no operation takes the dtype {name}")))?;
        Ok(Value::Tensor(self.view(TensorSpec::new(dtype, &shape)?)?))
    }
}

// SAFETY: it runs no pass, so nothing is written, and only a plan reads an outline.
unsafe impl Host for Outlines {
    fn allocate(
        &mut self,
        output: Option<&Output>,
        spec: TensorSpec,
        _: Option<usize>,
    ) -> sennit::Result<View<'static>> {
        self.tape_bytes = output.filter(|output| output.field.rule == Rule::Tape).map(|_| spec.bytes());
        if self.tape_bytes.is_some() { stop() } else { self.view(spec) }
    }

    fn queue(&mut self, _: Choice, _: &(dyn Fn() -> sennit::Result<()> + Sync)) -> sennit::Result<()> {
        stop()
    }
}

pub fn tape_bytes(operation: &Operation, gpu: Option<u32>, arguments: &Bound<'_, PyTuple>) -> Result<usize> {
    let (signature, device) = (&operation.signature, gpu.map_or(Device::Cpu, Device::Cuda));
    let mut host = Outlines { device, tape_bytes: None };
    let stream = Stream::new(device)?.batch_invariant(mode::is_on(arguments.py())?);
    let given = signature.arguments.iter().zip(arguments).map(|argument| host.argument(argument));
    let wanted = signature.outputs.iter().map(|output| Ok(Value::Flag(output.field.rule == Rule::Tape)));
    let values = given.chain(wanted).collect::<Result<Vec<_>>>()?;
    // SAFETY: as for the host.
    let outcome = (operation.form.forward)(&mut unsafe { Call::new(&stream, signature, &values, &mut host) });
    Ok(host.tape_bytes.map_or_else(|| outcome.map(|()| 0), Ok)?)
}
