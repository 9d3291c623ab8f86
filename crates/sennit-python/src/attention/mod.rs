//! Softmax attention's three passes. Each borrows, plans, allocates, and runs without the GIL.

mod arguments;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use sennit::TensorSpec;
use sennit::ops::attention::{BackwardInputs, CachePlan, CacheSeqlens, ForwardOutputs, GradientOutputs, KvCache};

use self::arguments::Tensors;
use crate::caller::{Caller, Object, Output};
use crate::dlpack::Borrowed;
use crate::error::{Error, Result, guard};
use crate::trace;

/// Returns the output, the log-sum-exp if it is wanted, and the route.
#[pyfunction]
pub fn attention_forward<'py>(
    op: &str,
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    wants_lse: bool,
) -> Result<(Object<'py>, Option<Object<'py>>, &'static str)> {
    guard(|| {
        let (caller, tensors) = Tensors::borrow(inputs)?;
        let plan = tensors.plan(op, caller.stream(), options, None)?;
        let (mut o, mut lse) = allocate(&caller, plan.o_spec(), wants_lse.then(|| plan.lse_spec()))?;

        let mut outputs = ForwardOutputs::new(o.view_mut()?, Output::optional_view_mut(&mut lse)?);
        let bytes = plan.forward_workspace_bytes(&outputs)?;
        caller.run(plan.choice(), bytes, |workspace| plan.forward(&mut outputs, workspace))?;
        Ok((o.finish()?, Output::optional_finish(lse)?, plan.choice().route.name()))
    })
}

/// Returns dq, dk and dv, where `requests` has `...` and not `None`. `given` is the output, the log-sum-exp or `None`,
/// and the output's gradient. `route` is the forward's, if it is to be followed.
#[pyfunction]
pub fn attention_backward<'py>(
    op: &str,
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    given: [Object<'py>; 3],
    requests: [Object<'py>; 3],
    route: Option<&str>,
) -> Result<Bound<'py, PyTuple>> {
    guard(|| {
        let py = inputs.py();
        let (caller, tensors) = Tensors::borrow(inputs)?;
        let route = route.map(str::parse).transpose()?;
        let plan = tensors.plan(op, caller.stream(), options, route)?;
        let (o, d_o) = (caller.input("output", &given[0])?, caller.input("grad_output", &given[2])?);
        let lse = caller.optional_input("softmax_lse", &given[1])?;
        let given = BackwardInputs::new(o.view(), Borrowed::optional_view(&lse), d_o.view());

        let like = |name, request: &Object<'py>, input: &Borrowed<'py>| {
            (!request.is_none()).then(|| caller.allocate(name, input.view().spec())).transpose()
        };
        let [of_q, of_k, of_v] = &requests;
        let mut results = [like("dq", of_q, &tensors.q)?, like("dk", of_k, &tensors.k)?, like("dv", of_v, &tensors.v)?];
        let [dq, dk, dv] = results.each_mut().map(Output::optional_view_mut);
        let mut gradients = GradientOutputs::default();
        (gradients.q, gradients.k, gradients.v) = (dq?, dk?, dv?);
        let mut workspace = caller.workspace(plan.backward_workspace_bytes(&given, &gradients)?)?;
        let workspace = Output::optional_view_mut(&mut workspace)?;

        let pass = || plan.backward(&given, &mut gradients, workspace);
        match route.filter(|&route| route == plan.choice().route) {
            Some(route) => trace::run_backward(py, op, route, pass)?,
            None => trace::run(py, op, plan.choice(), pass)?,
        }
        let [dq, dk, dv] = results.map(Output::optional_finish);
        Ok((dq?, dk?, dv?).into_pyobject(py)?)
    })
}

/// Returns the output, and the log-sum-exp if it is wanted.
///
/// `inputs` are q, the two caches, k and v. `places` are cache_seqlens, cache_batch_idx, cache_leftpad and block_table.
#[pyfunction]
pub fn attention_with_cache<'py>(
    inputs: (Object<'py>, Object<'py>, Object<'py>, Object<'py>, Object<'py>),
    places: (Object<'py>, Object<'py>, Object<'py>, Object<'py>),
    options: &Bound<'py, PyTuple>,
    num_splits: &Object<'py>,
    wants_lse: bool,
) -> Result<(Object<'py>, Option<Object<'py>>)> {
    guard(|| {
        let (py, (q, k_cache, v_cache, k, v)) = (options.py(), &inputs);
        let caller = Caller::of("q", q)?;
        let q = caller.input("q", q)?;
        let new = (caller.optional_input("k", k)?, caller.optional_input("v", v)?);
        let read;
        let mut written = None;
        let mut cache = match &new {
            (None, None) => {
                read = (caller.input("k_cache", k_cache)?, caller.input("v_cache", v_cache)?);
                KvCache::read(read.0.view(), read.1.view())
            }
            (Some(k), Some(v)) => {
                let [k_cache, v_cache] =
                    written.insert([caller.given("k_cache", k_cache)?, caller.given("v_cache", v_cache)?]);
                KvCache::append(k_cache.view_mut()?, v_cache.view_mut()?, k.view(), v.view())
            }
            _ => return Err(Error::value("only one of k and v is given: expected both or neither".into())),
        };

        let (seqlens, counts) = (&places.0, "cache_seqlens");
        let is_tensor = !seqlens.is_instance_of::<PyInt>() && seqlens.hasattr(intern!(py, "__dlpack__"))?;
        let given_counts = is_tensor.then(|| caller.input(counts, seqlens)).transpose()?;
        cache.seqlens = match &given_counts {
            Some(counts) => Some(CacheSeqlens::Given(counts.view())),
            None if seqlens.is_none() => None,
            None => Some(CacheSeqlens::Each(arguments::count(counts, seqlens)?)),
        };
        let batch_idx = caller.optional_input("cache_batch_idx", &places.1)?;
        let leftpad = caller.optional_input("cache_leftpad", &places.2)?;
        let block_table = caller.optional_input("block_table", &places.3)?;
        [cache.batch_idx, cache.leftpad, cache.block_table] =
            [&batch_idx, &leftpad, &block_table].map(Borrowed::optional_view);
        cache.num_splits = arguments::count("num_splits", num_splits)?;

        let mut plan = CachePlan::new(caller.stream(), q.view(), cache, &arguments::options(options)?)?;
        let (mut o, mut lse) = allocate(&caller, plan.o_spec(), wants_lse.then(|| plan.lse_spec()))?;
        let mut outputs = ForwardOutputs::new(o.view_mut()?, Output::optional_view_mut(&mut lse)?);
        let bytes = plan.workspace_bytes(&outputs)?;
        caller.run(plan.choice(), bytes, |workspace| plan.run(&mut outputs, workspace))?;

        for cache in written.into_iter().flatten() {
            cache.finish()?;
        }
        Ok((o.finish()?, Output::optional_finish(lse)?))
    })
}

/// Refuses the fields of a `FlashAttention` that could serve no call.
#[pyfunction]
pub fn attention_check_layer(fields: &Bound<'_, PyTuple>) -> Result<()> {
    guard(|| arguments::layer(fields).map(drop))
}

/// A tensor of shape `[0]` with q's library, device and dtype.
#[pyfunction]
pub fn attention_empty_mask<'py>(q: &Object<'py>) -> Result<Object<'py>> {
    guard(|| {
        let caller = Caller::of("q", q)?;
        let spec = TensorSpec::new(caller.input("q", q)?.view().dtype(), &[0])?;
        Ok(caller.allocate("S_dmask", spec)?.finish()?)
    })
}

fn allocate<'py>(
    caller: &Caller<'py>,
    o: TensorSpec,
    lse: Option<TensorSpec>,
) -> Result<(Output<'py>, Option<Output<'py>>)> {
    Ok((caller.allocate("out", o)?, lse.map(|spec| caller.allocate("softmax_lse", spec)).transpose()?))
}
