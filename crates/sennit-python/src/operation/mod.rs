//! The one class through which Python reaches every operation.

mod outline;
mod request;
pub mod setting;

use pyo3::exceptions::{PyNotImplementedError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyTuple};
use sennit::op::{self, Field, Kind, Rule, Signature};

use self::request::{Request, Wanted};
use crate::caller::{Caller, Object};
use crate::error::{Result, guard};
use crate::torch::Torch;

/// One form of an operation. Its arguments come as a tuple, in the order of its signature.
#[pyclass(frozen, module = "sennit._native")]
pub struct Operation {
    passes: op::Operation,
    signature: Signature,
    /// The argument whose library and device are the call's: x, or else the first that is read.
    #[pyo3(get)]
    first: usize,
    tensors: Vec<usize>,
    has_activations: bool,
}

/// Every declared operation.
#[pyfunction]
pub fn operations() -> Vec<Operation> {
    Vec::from_iter(sennit::ops::ALL.iter().map(|&passes| {
        let signature = (passes.signature)();
        let arguments = || signature.arguments.iter().enumerate();
        let read = arguments().find(|(_, field)| field.kind == Kind::Read).map(|(position, _)| position);
        Operation {
            first: signature.position("x").or(read).unwrap_or(0),
            tensors: arguments()
                .filter(|(_, f)| matches!(f.kind, Kind::Read | Kind::Written))
                .map(|(i, _)| i)
                .collect(),
            has_activations: arguments().any(|(_, field)| field.rule == Rule::Activation),
            passes,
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

fn require_length(what: &str, given: &Bound<'_, PyTuple>, fields: &[Field]) -> PyResult<()> {
    match (given.len(), fields.len()) {
        (given, expected) if given == expected => Ok(()),
        (given, expected) => Err(PyTypeError::new_err(format!("got {given} {what}: expected {expected}"))),
    }
}

impl Operation {
    fn caller<'py>(&self, arguments: &Bound<'py, PyTuple>) -> Result<Caller<'py>> {
        require_length("arguments", arguments, &self.signature.arguments)?;
        Caller::of(self.signature.arguments[self.first].label, &*arguments.get_borrowed_item(self.first)?)
    }

    /// Sets `unlent` if it fails because an argument is no tensor that can be lent.
    fn run_forward<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        buffers: Option<&Bound<'py, PyDict>>,
        name: Option<&str>,
        unlent: &mut bool,
    ) -> Result<Bound<'py, PyTuple>> {
        guard(|| {
            let caller = self.caller(arguments).inspect_err(|_| *unlent = true)?;
            let mut request = Request::new(&caller, &self.signature, arguments, Wanted::Results(buffers), name, unlent);
            let outcome = (self.passes.forward)(&mut op::Call::new(caller.stream(), &self.signature, &mut request));
            request.finish(outcome)
        })
    }
}

#[pymethods]
impl Operation {
    /// The operator's name and the function's, whether gradients follow their inputs' order of axes, and then the
    /// fields of the arguments, the results, what comes in to a backward, and the gradients.
    fn signature<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let Signature { operator, function, arguments, results, incoming, gradients, gradients_in_order } =
            &self.signature;
        let [arguments, results, incoming, gradients] =
            [arguments, results, incoming, gradients].map(|f| described(py, f));
        (operator, function, gradients_in_order, arguments?, results?, incoming?, gradients?).into_pyobject(py)
    }

    /// [`Self::forward`] for a call that torch has no part in, beyond its memory. Any other writes nothing and returns
    /// a flag: true if it has only usual tensors and wants a gradient, and false if it may be traced or autocast, or has
    /// buffers or other tensors to look into.
    #[pyo3(signature = (arguments, buffers, /))]
    fn plain<'py>(&self, arguments: &Bound<'py, PyTuple>, buffers: Option<&Bound<'py, PyDict>>) -> Result<Object<'py>> {
        let (py, mut unlent) = (arguments.py(), false);
        let Some(torch) = Torch::get(py)? else {
            return self.run_forward(arguments, buffers, None, &mut unlent).map(Bound::into_any);
        };
        let declined = |only_autograd| Ok(PyBool::new(py, only_autograd).to_owned().into_any());
        let first = arguments.get_borrowed_item(self.first)?;
        let is_torchs = torch.owns(&first);
        if is_torchs && (torch.may_be_tracing(py)? || self.has_activations && torch.has_autocast(py)?) {
            return declined(false);
        }
        let tensors = || self.tensors.iter().filter_map(|&position| arguments.get_item(position).ok());
        if torch.wants_gradient(py, tensors().chain(buffers.into_iter().flat_map(|all| all.iter().map(|(_, x)| x))))? {
            let are_usual =
                is_torchs && buffers.is_none() && tensors().all(|x| x.is_none() || torch.has_plain_type(&x));
            return declined(are_usual && !first.getattr(intern!(py, "is_meta"))?.is_truthy()?);
        }
        match self.run_forward(arguments, buffers, None, &mut unlent) {
            Err(_) if is_torchs && unlent => declined(false),
            results => results.map(Bound::into_any),
        }
    }

    /// Returns the results, with `None` for those that were not asked for.
    ///
    /// `buffers` asks for any output by its name, with a tensor to fill or `...` for a new one. It gets each such
    /// tensor, and the route under "route". `name` replaces the function's in a trace.
    #[pyo3(signature = (arguments, buffers = None, name = None))]
    fn forward<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        buffers: Option<&Bound<'py, PyDict>>,
        name: Option<&str>,
    ) -> Result<Bound<'py, PyTuple>> {
        self.run_forward(arguments, buffers, name, &mut false)
    }

    /// Returns the gradients. For each one `wanted` has a tensor to fill, true for a new one, or false.
    ///
    /// A tape must be that of a forward with these arguments, and `route` that forward's, unless a forward would still
    /// take it. With `widen`, new gradients that may be fp32 are. `again` receives the forward's result, if the
    /// operation declares that.
    #[pyo3(signature = (arguments, incoming, wanted, route = None, name = None, widen = false, again = None))]
    #[allow(clippy::too_many_arguments)]
    fn backward<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        incoming: &Bound<'py, PyTuple>,
        wanted: &Bound<'py, PyTuple>,
        route: Option<&str>,
        name: Option<&str>,
        widen: bool,
        again: Option<&Object<'py>>,
    ) -> Result<Bound<'py, PyTuple>> {
        guard(|| {
            let (signature, unlent) = (&self.signature, &mut false);
            let none = || PyNotImplementedError::new_err(format!("{} has no backward", signature.function));
            let (backward, route) = (self.passes.backward.ok_or_else(none)?, route.map(str::parse).transpose()?);
            require_length("incoming tensors", incoming, &signature.incoming)?;
            require_length("requests for gradients", wanted, &signature.gradients)?;
            let (caller, wanted) = (self.caller(arguments)?, Wanted::Gradients { incoming, wanted, again, route });
            let mut request = Request::new(&caller, signature, arguments, wanted, name, unlent);
            let mut call = op::Call::new(caller.stream(), signature, &mut request);
            (call.forced, call.widen) = (route, widen);
            let outcome = backward(&mut call);
            request.finish(outcome)
        })
    }

    /// The size of the tape on that GPU, or with `None` on the host. Each tensor is given as a dtype's name and a shape.
    fn tape_bytes(&self, gpu: Option<u32>, arguments: &Bound<'_, PyTuple>) -> Result<usize> {
        require_length("arguments", arguments, &self.signature.arguments)?;
        guard(|| outline::tape_bytes(self, gpu, arguments))
    }
}

/// Keeps a Python exception while sennit's own error unwinds the pass.
#[derive(Default)]
struct Pending(Option<crate::error::Error>);

impl Pending {
    fn hold<T>(&mut self, result: Result<T>) -> sennit::Result<T> {
        result.map_err(|error| {
            self.0 = Some(error);
            sennit::Error::Runtime(String::new())
        })
    }

    fn release(&mut self, outcome: sennit::Result<()>) -> Result<()> {
        outcome.map_err(|error| self.0.take().unwrap_or_else(|| error.into()))
    }
}

fn is_absent(arguments: &Bound<'_, PyTuple>, position: usize) -> bool {
    arguments.get_borrowed_item(position).is_ok_and(|object| Object::is_none(&object))
}
