//! Python's side of one pass: it lends the arguments, allocates the outputs, and runs the pass without the GIL.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyTuple};
use sennit::op::{Field, Host, Kind, Output, Rule, Value};
use sennit::{Choice, Route, TensorSpec, View};
use smallvec::SmallVec;

use super::setting;
use crate::caller::{Caller, Object};
use crate::dlpack::Borrowed;
use crate::error::{Error, Result};
use crate::{mode, trace};

/// What [`sennit::op::Call::new`] takes. No usual call has more than fit the stack.
pub type Values = SmallVec<[Value; 32]>;

#[derive(Clone, Copy)]
pub enum Side<'a, 'py> {
    /// With the buffers.
    Forward(Option<&'a Bound<'py, PyDict>>),
    /// With the forward's route.
    Backward(Option<Route>),
}

pub struct Request<'a, 'py> {
    caller: &'a Caller<'py>,
    arguments: &'a Bound<'py, PyTuple>,
    side: Side<'a, 'py>,
    name: Option<&'a str>,
    returned: SmallVec<[Option<Object<'py>>; 12]>,
    /// The user's tensors that are written.
    written: SmallVec<[Object<'py>; 4]>,
    /// What keeps memory alive that neither the arguments nor the results do. Allocators free in stream order, so it
    /// may be dropped as soon as the work is queued.
    held: SmallVec<[Object<'py>; 4]>,
    /// A Python exception, while sennit's own error unwinds the pass.
    pending: Option<Error>,
}

impl<'a, 'py> Request<'a, 'py> {
    #[inline]
    pub fn new(
        caller: &'a Caller<'py>,
        arguments: &'a Bound<'py, PyTuple>,
        side: Side<'a, 'py>,
        name: Option<&'a str>,
        results: usize,
    ) -> Self {
        let (returned, written, held) = (smallvec::smallvec![None; results], SmallVec::new(), SmallVec::new());
        Self { caller, arguments, side, name, returned, written, held, pending: None }
    }

    /// Adds the values of these objects. Their views stay valid while `self` and the objects live.
    pub fn read(&mut self, fields: &[Field], objects: &Bound<'py, PyTuple>, values: &mut Values) -> Result<()> {
        for (field, object) in fields.iter().zip(objects.iter_borrowed()) {
            match field.kind {
                _ if field.optional && object.is_none() => values.push(Value::Absent),
                Kind::Written => values.push(self.lend_for_writing(field.label, &object)?),
                Kind::Read if matches!(field.rule, Rule::Uploaded) => {
                    values.push(Value::Tensor(self.lend(self.caller.uploaded_input(field.label, &object)?)));
                }
                // SAFETY: the view is used only while the object lives.
                Kind::Read => match unsafe { self.caller.plain_view(&object) } {
                    Some(view) => values.push(Value::Tensor(view)),
                    None => values.push(Value::Tensor(self.lend(self.caller.input(field.label, &object)?))),
                },
                Kind::Flag => {
                    let is_set =
                        object.cast_exact::<PyBool>().map_or_else(|_| object.is_truthy(), |it| Ok(it.is_true()))?;
                    values
                        .push(Value::Flag(is_set || field.name == "deterministic" && self.caller.is_deterministic()?));
                }
                _ => values.push(setting::read(field, &object)?),
            }
        }
        Ok(())
    }

    /// What Python says of an output: nothing, a flag, `...` for a new tensor, or a tensor to fill.
    pub fn ask(&mut self, output: &Output, request: Option<&Object<'py>>) -> Result<Value> {
        let Some(given) = request.filter(|_| output.argument.is_none()) else { return Ok(Value::Absent) };
        if given.is_exact_instance_of::<PyBool>() || given.is(given.py().Ellipsis()) {
            return Ok(Value::Flag(given.is_truthy()?));
        }
        let Some(place) = output.returned else { return self.lend_for_writing(output.field.label, given) };
        self.returned[place] = Some(given.clone());
        match (self.side, output.field.source()) {
            (Side::Backward(_), Some(input)) => self.lend_for_writing(format_args!("d{input}"), given),
            _ => self.lend_for_writing(output.field.label, given),
        }
    }

    /// Returns the results or the gradients of a pass that ended with `outcome`.
    pub fn finish(&mut self, outcome: sennit::Result<()>) -> Result<Bound<'py, PyTuple>> {
        outcome.map_err(|error| self.pending.take().unwrap_or_else(|| error.into()))?;
        self.written.iter().try_for_each(|tensor| self.caller.mark_written(tensor))?;
        Ok(PyTuple::new(self.arguments.py(), self.returned.drain(..))?)
    }

    #[inline(always)]
    fn lend(&mut self, memory: Borrowed<'py>) -> View<'static> {
        // SAFETY: its owner is held here.
        let (view, owner) = unsafe { memory.into_parts() };
        self.held.push(owner);
        view
    }

    fn lend_for_writing(&mut self, name: impl std::fmt::Display, object: &Object<'py>) -> Result<Value> {
        self.written.push(object.clone());
        // SAFETY: the object is held here.
        let view = unsafe { self.caller.plain_view(object) };
        let lend = || Ok(self.lend(self.caller.writable(&name.to_string(), object)?));
        view.map_or_else(lend, Ok).map(Value::Tensor)
    }

    #[inline(always)]
    fn new_tensor(&mut self, output: Option<&Output>, spec: TensorSpec, model: Option<usize>) -> Result<View<'static>> {
        let (name, model) =
            (output.map_or("workspace", |it| it.field.label), model.map(|at| self.arguments.get_item(at)));
        let (object, memory) = self.caller.new_tensor(name, spec, model.transpose()?.as_ref())?;
        if let (Some(output), Side::Forward(Some(buffers))) = (output, self.side)
            && (output.returned.is_none() || buffers.contains(output.field.name)?)
        {
            buffers.set_item(output.field.name, &object)?;
        }
        if let Some(place) = output.and_then(|output| output.returned) {
            self.returned[place] = Some(object);
        }
        Ok(self.lend(memory))
    }

    fn run(&self, mut choice: Choice, pass: &(dyn Fn() -> sennit::Result<()> + Sync)) -> Result<()> {
        let py = self.arguments.py();
        match self.side {
            Side::Forward(Some(buffers)) => {
                let route = mode::marked(py, choice.route, self.caller.stream().is_batch_invariant());
                buffers.set_item(intern!(py, "route"), route)?;
            }
            Side::Backward(Some(route)) if route == choice.route => {
                (choice.reason, choice.fell_back) = ("the forward took this route", false);
            }
            _ => {}
        }
        let suffix = if matches!(self.side, Side::Backward(_)) { "_backward" } else { "" };
        trace::run(py, format_args!("{}{suffix}", self.name.unwrap_or(choice.op)), choice, pass)
    }

    #[cold]
    fn hold(&mut self, error: Error) -> sennit::Error {
        self.pending = Some(error);
        sennit::Error::Runtime(String::new())
    }
}

// SAFETY: the caller's library allocates each tensor from its spec, and its owner is held here.
unsafe impl Host for Request<'_, '_> {
    fn allocate(
        &mut self,
        output: Option<&Output>,
        spec: TensorSpec,
        model: Option<usize>,
    ) -> sennit::Result<View<'static>> {
        self.new_tensor(output, spec, model).map_err(|error| self.hold(error))
    }

    fn queue(&mut self, choice: Choice, pass: &(dyn Fn() -> sennit::Result<()> + Sync)) -> sennit::Result<()> {
        self.run(choice, pass).map_err(|error| self.hold(error))
    }
}
