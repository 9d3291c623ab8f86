//! Python's side of one pass: it lends the arguments, allocates the outputs, and runs the pass without the GIL.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyTuple};
use sennit::op::{Field, Host, Kind, Rule, Setting, Signature};
use sennit::{Choice, DevicePtr, Route, TensorSpec, View};

use super::{Pending, setting};
use crate::caller::{Caller, Object};
use crate::dlpack::Borrowed;
use crate::error::Result;
use crate::trace;

/// More than any pass returns.
const MOST_OUTPUTS: usize = 16;

/// Which outputs Python asks for.
#[derive(Clone, Copy)]
pub enum Wanted<'a, 'py> {
    Results(Option<&'a Bound<'py, PyDict>>),
    Gradients {
        incoming: &'a Bound<'py, PyTuple>,
        wanted: &'a Bound<'py, PyTuple>,
        again: Option<&'a Object<'py>>,
        route: Option<Route>,
    },
}

pub struct Request<'a, 'py> {
    caller: &'a Caller<'py>,
    signature: &'a Signature,
    arguments: &'a Bound<'py, PyTuple>,
    wanted: Wanted<'a, 'py>,
    name: Option<&'a str>,
    /// Set if a tensor could not be lent, which is known before anything is written.
    unlent: &'a mut bool,
    /// In the order of the signature's results or gradients.
    outputs: [Option<Object<'py>>; MOST_OUTPUTS],
    /// The user's tensors that are written.
    written: [Option<Object<'py>>; MOST_OUTPUTS],
    /// Both allocators free in stream order, so it may be dropped as soon as the work is queued.
    workspace: Option<Borrowed<'py>>,
    /// What keeps memory alive that neither the arguments nor the outputs do. A usual call of torch's has none.
    held: Vec<Borrowed<'py>>,
    /// New outputs that go to the buffers, once the pass has run.
    extra: Vec<(&'static str, Object<'py>)>,
    route: Option<Route>,
    pending: Pending,
}

impl<'a, 'py> Request<'a, 'py> {
    pub fn new(
        caller: &'a Caller<'py>,
        signature: &'a Signature,
        arguments: &'a Bound<'py, PyTuple>,
        wanted: Wanted<'a, 'py>,
        name: Option<&'a str>,
        unlent: &'a mut bool,
    ) -> Self {
        Self {
            caller,
            signature,
            arguments,
            wanted,
            name,
            unlent,
            outputs: Default::default(),
            written: Default::default(),
            workspace: None,
            held: Vec::new(),
            extra: Vec::new(),
            route: None,
            pending: Pending::default(),
        }
    }

    /// Returns the results or the gradients of a pass that ended with `outcome`.
    pub fn finish(&mut self, outcome: sennit::Result<()>) -> Result<Bound<'py, PyTuple>> {
        self.pending.release(outcome)?;
        let py = self.arguments.py();
        self.written.iter().map_while(Option::as_ref).try_for_each(|tensor| self.caller.mark_written(tensor))?;
        if let Wanted::Results(Some(buffers)) = self.wanted {
            self.extra.iter().try_for_each(|(name, tensor)| buffers.set_item(name, tensor))?;
            buffers.set_item(intern!(py, "route"), self.route.map(Route::name))?;
        }
        Ok(PyTuple::new(py, &self.outputs[..self.returned().len()])?)
    }

    fn returned(&self) -> &'a [Field] {
        match self.wanted {
            Wanted::Results(_) => &self.signature.results,
            Wanted::Gradients { .. } => &self.signature.gradients,
        }
    }

    fn place(&self, output: &Field) -> Option<usize> {
        self.returned().iter().position(|field| field.name == output.name)
    }

    /// The view stays valid while `self` lives, if `object` does.
    fn lend(&mut self, memory: Borrowed<'py>, object: &Object<'py>) -> View<'static> {
        // SAFETY: its owner is `object`, or else is held here.
        let view = unsafe { memory.unbounded_view() };
        if !memory.owner().is(object) {
            self.held.push(memory);
        }
        view
    }

    fn lend_for_writing(&mut self, name: &str, object: &Object<'py>) -> Result<View<'static>> {
        let memory = self.caller.writable(name, object)?;
        *self.written.iter_mut().find(|place| place.is_none()).expect("there is room") = Some(object.clone());
        Ok(self.lend(memory, object))
    }

    fn argument(&mut self, position: usize) -> Result<Option<View<'static>>> {
        let (field, object) = match (self.wanted, position.checked_sub(self.signature.arguments.len())) {
            (Wanted::Gradients { incoming, .. }, Some(i)) => {
                (&self.signature.incoming[i], incoming.get_borrowed_item(i)?)
            }
            _ => (&self.signature.arguments[position], self.arguments.get_borrowed_item(position)?),
        };
        let memory = match field.kind {
            _ if field.optional && object.is_none() => return Ok(None),
            Kind::Written => return self.lend_for_writing(field.label, &object).map(Some),
            _ if field.rule == Rule::Uploaded => self.caller.uploaded_input(field.label, &object)?,
            _ => self.caller.input(field.label, &object)?,
        };
        Ok(Some(self.lend(memory, &object)))
    }

    fn read_setting(&self, position: usize) -> Result<Setting> {
        let field = &self.signature.arguments[position];
        let object = self.arguments.get_borrowed_item(position)?;
        let setting = match object.cast_exact::<PyBool>() {
            Ok(flag) if field.kind == Kind::Flag => Setting::Flag(flag.is_true()),
            _ => setting::read(field, &object)?,
        };
        match setting {
            Setting::Flag(false) if field.name == "deterministic" => Ok(Setting::Flag(self.caller.is_deterministic()?)),
            setting => Ok(setting),
        }
    }

    /// What Python says of an output by itself: a tensor, `...`, a flag or nothing.
    fn request(&self, field: &Field) -> PyResult<Option<Object<'py>>> {
        match self.wanted {
            Wanted::Results(buffers) => buffers.map_or(Ok(None), |buffers| buffers.get_item(field.name)),
            Wanted::Gradients { again, .. } if matches!(field.rule, Rule::Again(_)) => Ok(again.cloned()),
            Wanted::Gradients { wanted, .. } => self.place(field).map(|place| wanted.get_item(place)).transpose(),
        }
    }

    fn is_wanted(&self, field: &Field) -> Result<bool> {
        if let Some(request) = self.request(field)? {
            return Ok(!request.is(PyBool::new(request.py(), false)));
        }
        let Some(position) = self.place(field).and(field.when).and_then(|when| self.signature.position(when)) else {
            return Ok(false);
        };
        let asking = self.arguments.get_borrowed_item(position)?;
        Ok(if self.signature.arguments[position].kind == Kind::Flag { asking.is_truthy()? } else { !asking.is_none() })
    }

    fn provide(&mut self, field: &Field, spec: TensorSpec, model: Option<usize>) -> Result<(View<'static>, bool)> {
        let (py, request, place) = (self.arguments.py(), self.request(field)?, self.place(field));
        let is_tensor =
            |request: &&Object<'py>| !request.is(py.Ellipsis()) && !request.is_exact_instance_of::<PyBool>();
        let (object, view, is_new) = if let Some(given) = request.as_ref().filter(is_tensor) {
            let name = match self.wanted {
                Wanted::Gradients { .. } if place.is_some() => &format!("d{}", field.source().unwrap_or_default()),
                _ => field.label,
            };
            (given.clone(), self.lend_for_writing(name, given)?, false)
        } else {
            let model = model.map(|position| self.arguments.get_item(position)).transpose()?;
            let (object, memory) = self.caller.new_tensor(field.label, spec, model.as_ref())?;
            let view = self.lend(memory, &object);
            if place.is_none() || request.is_some() && matches!(self.wanted, Wanted::Results(_)) {
                self.extra.push((field.name, object.clone()));
            }
            (object, view, true)
        };
        if let Some(place) = place {
            self.outputs[place] = Some(object);
        }
        Ok((view, is_new))
    }

    fn run(&mut self, choice: Choice, pass: &(dyn Fn() -> sennit::Result<()> + Sync)) -> Result<()> {
        let py = self.arguments.py();
        let (suffix, choice) = match self.wanted {
            Wanted::Results(_) => ("", choice),
            Wanted::Gradients { route: Some(route), .. } if route == choice.route => {
                let mut followed = choice;
                (followed.reason, followed.fell_back) = ("the forward took this route", false);
                ("_backward", followed)
            }
            Wanted::Gradients { .. } => ("_backward", choice),
        };
        self.route = Some(choice.route);
        trace::run(py, format_args!("{}{suffix}", self.name.unwrap_or(choice.op)), choice, pass)
    }
}

// SAFETY: each view's owner is an argument, an output or held here, and what is written was lent for writing. Autograd,
// the operators and the training context pass the tape, arguments and route of one forward, and refuse any of those
// tensors that torch saw modified since.
unsafe impl Host for Request<'_, '_> {
    fn is_absent(&self, position: usize) -> bool {
        super::is_absent(self.arguments, position)
    }

    fn tensor(&mut self, position: usize) -> sennit::Result<Option<View<'static>>> {
        if let Some(field) = self.signature.arguments.get(position)
            && let Ok(object) = self.arguments.get_borrowed_item(position)
        {
            if field.optional && object.is_none() {
                return Ok(None);
            }
            if field.kind == Kind::Read
                && !matches!(field.rule, Rule::Uploaded)
                // SAFETY: the arguments outlive the pass.
                && let Some(view) = unsafe { self.caller.plain_view(&object) }
            {
                return Ok(Some(view));
            }
        }
        let view = self.argument(position);
        *self.unlent = view.is_err();
        self.pending.hold(view)
    }

    fn setting(&mut self, position: usize) -> sennit::Result<Setting> {
        self.pending.hold(self.read_setting(position))
    }

    fn wants(&mut self, field: &Field) -> sennit::Result<bool> {
        self.pending.hold(self.is_wanted(field))
    }

    fn output(
        &mut self,
        field: &Field,
        spec: TensorSpec,
        model: Option<usize>,
    ) -> sennit::Result<(View<'static>, bool)> {
        let output = self.provide(field, spec, model);
        self.pending.hold(output)
    }

    fn workspace(&mut self, spec: TensorSpec) -> sennit::Result<DevicePtr> {
        let (_, memory) = self.pending.hold(self.caller.new_tensor("workspace", spec, None))?;
        Ok(self.workspace.insert(memory).view().ptr())
    }

    fn queue(&mut self, choice: Choice, pass: &(dyn Fn() -> sennit::Result<()> + Sync)) -> sennit::Result<()> {
        let outcome = self.run(choice, pass);
        self.pending.hold(outcome)
    }
}
