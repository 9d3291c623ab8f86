//! The one class through which Python reaches every operation.

mod outline;
mod request;
pub mod setting;

use pyo3::exceptions::{PyNotImplementedError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyString, PyTuple};
use sennit::op::{self, Field, Kind, Output, Rule, Signature};

use self::request::{Request, Side, Values};
use crate::caller::{Caller, Object};
use crate::error::{Result, guard};
use crate::mode;
use crate::replay::{self, Frame};
use crate::torch::Torch;

/// One form of an operation. Its arguments come as a tuple, in the order of its signature.
#[pyclass(frozen, module = "sennit._native")]
pub struct Operation {
    form: op::Operation,
    signature: Signature,
    /// The argument whose library and device are the call's: x, or else the first that is read.
    #[pyo3(get)]
    first: usize,
    tensors: Vec<usize>,
    has_activations: bool,
    results: usize,
    /// The names of the outputs.
    keys: Vec<Py<PyString>>,
}

/// Every declared operation.
#[pyfunction]
pub fn operations(py: Python<'_>) -> Vec<Operation> {
    Vec::from_iter(sennit::ops::ALL.concat().into_iter().map(|form| {
        let signature = form.signature();
        let arguments = || signature.arguments.iter().enumerate();
        let read = arguments().find(|(_, field)| field.kind == Kind::Read);
        Operation {
            first: arguments().find(|(_, field)| field.name == "x").or(read).map_or(0, |(position, _)| position),
            tensors: arguments()
                .filter(|(_, f)| matches!(f.kind, Kind::Read | Kind::Written))
                .map(|(i, _)| i)
                .collect(),
            has_activations: arguments().any(|(_, field)| field.rule == Rule::Activation),
            keys: signature.outputs.iter().map(|output| PyString::intern(py, output.field.name).unbind()).collect(),
            results: returned(&signature.outputs).count(),
            form,
            signature,
        }
    }))
}

fn described<'py>(py: Python<'py>, fields: &[Field]) -> PyResult<Vec<Bound<'py, PyTuple>>> {
    let describe = |field: &Field| {
        let (kind, rule) = (format!("{:?}", field.kind), format!("{:?}", field.rule));
        let dims = field.dims.map(|dims| PyTuple::new(py, dims.iter().map(|dim| dim.name))).transpose()?;
        let rule = rule.split('(').next();
        (field.name, field.label, kind, field.optional, rule, field.source(), dims, field.when).into_pyobject(py)
    };
    fields.iter().map(describe).collect()
}

fn returned(outputs: &[Output]) -> impl Iterator<Item = Field> {
    outputs.iter().filter(|output| output.returned.is_some()).map(|output| output.field)
}

fn require_length(what: &str, given: &Bound<'_, PyTuple>, expected: usize) -> PyResult<()> {
    match (given.len(), expected) {
        (given, expected) if given == expected => Ok(()),
        (given, expected) => Err(PyTypeError::new_err(format!("got {given} {what}: expected {expected}"))),
    }
}

impl Operation {
    fn caller<'py>(&self, arguments: &Bound<'py, PyTuple>, frame: Option<&Frame<'py>>) -> Result<Caller<'py>> {
        require_length("arguments", arguments, self.signature.arguments.len())?;
        Caller::within(self.signature.arguments[self.first].label, &*arguments.get_borrowed_item(self.first)?, frame)
    }

    /// Sets `unlent` if it fails because an argument cannot be read, which is before anything is written.
    fn run_forward<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        buffers: Option<&Bound<'py, PyDict>>,
        name: Option<&str>,
        frame: Option<&Frame<'py>>,
        unlent: &mut bool,
    ) -> Result<Bound<'py, PyTuple>> {
        guard(|| {
            *unlent = true;
            let (caller, signature, mut values) = (self.caller(arguments, frame)?, &self.signature, Values::new());
            let mut request = Request::new(&caller, arguments, Side::Forward(buffers), name, self.results);
            request.read(&signature.arguments, arguments, &mut values)?;
            *unlent = false;
            if let Some(buffers) = buffers {
                for (output, key) in signature.outputs.iter().zip(&self.keys) {
                    values.push(request.ask(output, buffers.get_item(key)?.as_ref())?);
                }
            }
            // SAFETY: the request keeps the views valid, and what is written was lent for writing.
            let mut call = unsafe { op::Call::new(caller.stream(), signature, &values, &mut request) };
            let outcome = (self.form.forward)(&mut call);
            request.finish(outcome)
        })
    }
}

#[pymethods]
impl Operation {
    /// The operator's name and the function's, whether gradients follow their inputs' order of axes, and then the
    /// fields of the arguments, the results, what comes in to a backward, and the gradients.
    fn signature<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let op::Operation { operator, function, gradients_in_order, .. } = self.form;
        let Signature { arguments, outputs, incoming, gradients } = &self.signature;
        let [results, gradients] = [outputs, gradients].map(|outputs| Vec::from_iter(returned(outputs)));
        let [arguments, results, incoming, gradients] =
            [arguments, &results, incoming, &gradients].map(|fields| described(py, fields));
        (operator, function, gradients_in_order, arguments?, results?, incoming?, gradients?).into_pyobject(py)
    }

    /// [`Self::forward`] for a call that torch has no part in, beyond its memory. Any other writes nothing and returns
    /// a flag: true if it has only usual tensors and wants a gradient, and false if it may be traced or autocast, or has
    /// buffers or other tensors to look into.
    #[pyo3(signature = (arguments, buffers, /))]
    fn plain<'py>(&self, arguments: &Bound<'py, PyTuple>, buffers: Option<&Bound<'py, PyDict>>) -> Result<Object<'py>> {
        let (py, mut unlent) = (arguments.py(), false);
        let Some(torch) = Torch::get(py)? else {
            return self.run_forward(arguments, buffers, None, None, &mut unlent).map(Bound::into_any);
        };
        let declined = |only_autograd| Ok(PyBool::new(py, only_autograd).to_owned().into_any());
        let first = arguments.get_borrowed_item(self.first)?;
        let is_torchs = torch.owns(&first);
        if is_torchs && torch.may_step_in(&first, self.has_activations) {
            return declined(false);
        }
        let tensors = || self.tensors.iter().filter_map(|&position| arguments.get_item(position).ok());
        if torch.wants_gradient(py, tensors().chain(buffers.into_iter().flat_map(|all| all.iter().map(|(_, x)| x))))? {
            return declined(
                is_torchs && buffers.is_none() && tensors().all(|x| x.is_none() || torch.has_plain_type(&x)),
            );
        }
        match self.run_forward(arguments, buffers, None, None, &mut unlent) {
            Err(_) if is_torchs && unlent => declined(false),
            results => results.map(Bound::into_any),
        }
    }

    /// Returns the results, with `None` for those that were not asked for.
    ///
    /// `buffers` asks for any output by its name, with a tensor to fill or `...` for a new one. It gets each such
    /// tensor, and the route and mode under "route". `name` replaces the function's in a trace.
    #[pyo3(signature = (arguments, buffers = None, name = None, frame = None))]
    fn forward<'py>(
        this: &Bound<'py, Self>,
        arguments: &Bound<'py, PyTuple>,
        buffers: Option<&Bound<'py, PyDict>>,
        name: Option<&str>,
        frame: Option<&Frame<'py>>,
    ) -> Result<Bound<'py, PyTuple>> {
        match replay::observed(this.py(), (this, "forward", arguments, buffers, name)) {
            Some(results) => Ok(results?),
            None => this.get().run_forward(arguments, buffers, name, frame, &mut false),
        }
    }

    /// Returns the gradients. For each one `wanted` has a tensor to fill, true for a new one, or false.
    ///
    /// A tape must be that of a forward with these arguments, and `route` that forward's, unless a forward would still
    /// take it. With `widen`, new gradients that may be fp32 are. `again` receives the forward's result, if the
    /// operation declares that.
    #[pyo3(signature = (arguments, incoming, wanted, route = None, name = None, widen = false, again = None, frame = None))]
    #[allow(clippy::too_many_arguments)]
    fn backward<'py>(
        this: &Bound<'py, Self>,
        arguments: &Bound<'py, PyTuple>,
        incoming: &Bound<'py, PyTuple>,
        wanted: &Bound<'py, PyTuple>,
        route: Option<&str>,
        name: Option<&str>,
        widen: bool,
        again: Option<&Object<'py>>,
        frame: Option<&Frame<'py>>,
    ) -> Result<Bound<'py, PyTuple>> {
        let call = (this, "backward", arguments, incoming, wanted, route, name, widen, again);
        if let Some(gradients) = replay::observed(this.py(), call) {
            return Ok(gradients?);
        }
        let this = this.get();
        guard(|| {
            let none = || PyNotImplementedError::new_err(format!("{} has no backward", this.form.function));
            let backward = this.form.backward.ok_or_else(none)?;
            let (route, is_batch_invariant) = route.map(mode::unmarked).transpose()?.unzip();
            let route = route.flatten();
            let (mut caller, signature, mut values) = (this.caller(arguments, frame)?, &this.signature, Values::new());
            if let Some(is_on) = is_batch_invariant.filter(|&is_on| is_on != caller.stream().is_batch_invariant()) {
                caller.set_mode(is_on);
            }
            require_length("incoming tensors", incoming, signature.incoming.len())?;
            require_length("requests for gradients", wanted, returned(&signature.gradients).count())?;
            let mut request = Request::new(&caller, arguments, Side::Backward(route), name, wanted.len());
            request.read(&signature.arguments, arguments, &mut values)?;
            request.read(&signature.incoming, incoming, &mut values)?;
            for output in &signature.gradients {
                let given = output.returned.map(|place| wanted.get_borrowed_item(place)).transpose()?;
                let again = again.filter(|_| matches!(output.field.rule, Rule::Again(_)));
                values.push(request.ask(output, given.as_deref().or(again))?);
            }
            // SAFETY: as in the forward. Autograd, the operators and the training context pass the tape, arguments and
            // route of one forward, and refuse any of those tensors that torch saw modified since.
            let mut call = unsafe { op::Call::new(caller.stream(), signature, &values, &mut request) };
            (call.forced, call.widen) = (route, widen);
            let outcome = backward(&mut call);
            request.finish(outcome)
        })
    }

    /// The size of the tape on that GPU, or with `None` on the host. Each tensor is given as a dtype's name and a shape.
    fn tape_bytes(&self, gpu: Option<u32>, arguments: &Bound<'_, PyTuple>) -> Result<usize> {
        require_length("arguments", arguments, self.signature.arguments.len())?;
        guard(|| outline::tape_bytes(self, gpu, arguments))
    }
}
