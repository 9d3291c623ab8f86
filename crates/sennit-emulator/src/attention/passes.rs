//! Runs a case through the public API.

use sennit::ops::attention::{
    BackwardInputs, CachePlan, CacheSeqlens, ForwardOutputs, GradientOutputs, Inputs, KvCache, Options, Packing, Plan,
    Rotary,
};
use sennit::{DType, Error, Result, Stream, Tensor, TensorSpec, ViewMut};

use super::data::{Data, mark_unused};
use super::{Batch, Cache, Case, Pass};
use crate::array::{Array, Results, download, empty_like, view};

/// `faults` gets what the kernels of each pass report.
pub fn run(case: &Case, data: &Data, stream: &Stream, options: &Options, faults: &mut Vec<Error>) -> Result<Results> {
    if let Batch::Cached(cache) = &case.batch {
        return run_cached(case, cache, data, stream, options, faults);
    }
    let (q, k, v) = (data.q.upload(stream)?, data.k.upload(stream)?, data.v.upload(stream)?);
    let offsets = (optional(&data.cu_seqlens_q, stream)?, optional(&data.cu_seqlens_k, stream)?);
    let mut inputs = Inputs::new(q.view(), k.view(), v.view());
    inputs.packing = view(&offsets.0)
        .zip(view(&offsets.1))
        .map(|(of_q, of_k)| Packing::new(of_q, of_k, data.max_seqlen_q, data.max_seqlen_k));
    let (sinks, slopes) = (optional(&data.sinks, stream)?, optional(&data.slopes, stream)?);
    let seed = Array::new(DType::I32, &[1], |_| 7.0).upload(stream)?;
    (inputs.learnable_sink, inputs.alibi_slopes, inputs.dropout_seed) =
        (view(&sinks), view(&slopes), Some(seed.view()));
    let plan = Plan::new(stream, &inputs, options)?;
    let (o, lse) = fill(case, stream, [plan.o_spec(), plan.lse_spec()], |outputs| plan.forward(outputs, None))?;
    faults.extend(stream.synchronize().err());
    let mut gradients = [None, None, None, None];
    if matches!(case.pass, Pass::Training | Pass::Recompute) {
        let d_o = data.d_o.upload(stream)?;
        gradients = empty_like(stream, [Some(inputs.q), Some(inputs.k), Some(inputs.v), inputs.learnable_sink])?;
        let mut wanted = GradientOutputs::default();
        [wanted.q, wanted.k, wanted.v, wanted.learnable_sink] =
            gradients.each_mut().map(|d| d.as_mut().map(Tensor::view_mut));
        plan.backward(BackwardInputs::new(o.view(), view(&lse), d_o.view()), &mut wanted, None)?;
        faults.extend(stream.synchronize().err());
    }
    download(["o", "lse", "dq", "dk", "dv", "d_sinks"].into_iter().zip([Some(o), lse].into_iter().chain(gradients)))
}

fn run_cached(
    case: &Case,
    cache: &Cache,
    data: &Data,
    stream: &Stream,
    options: &Options,
    faults: &mut Vec<Error>,
) -> Result<Results> {
    let rows = [&[cache.filled.len() * cache.queries], &data.q.shape[2..]].concat();
    let q = Array { shape: if cache.packed { rows } else { data.q.shape.clone() }, ..data.q.clone() };
    let (q, margin) = (q.upload(stream)?, usize::from(!cache.aligned));
    let (mut k, mut v) = (widened(&data.k, margin).upload(stream)?, widened(&data.v, margin).upload(stream)?);
    let (k_cache, v_cache) = (narrowed(&mut k, margin)?, narrowed(&mut v, margin)?);
    let new = data.new.iter().flatten().map(|array| array.upload(stream)).collect::<Result<Vec<_>>>()?;
    let [seqlens, batch_idx, leftpad, block_table] =
        [&data.cache_seqlens, &data.cache_batch_idx, &data.cache_leftpad, &data.block_table]
            .map(|array| optional(array, stream));
    let (seqlens, batch_idx, leftpad, block_table) = (seqlens?, batch_idx?, leftpad?, block_table?);

    let (sinks, slopes) = (optional(&data.sinks, stream)?, optional(&data.slopes, stream)?);
    let angles = data.angles.iter().flatten().map(|array| array.upload(stream)).collect::<Result<Vec<_>>>()?;
    let offsets = |of: &dyn Fn(usize) -> usize| {
        Array::new(DType::I32, &[cache.filled.len() + 1], |n| of(n) as f32).upload(stream)
    };
    let (of_q, of_k) = (offsets(&|n| n * cache.queries)?, offsets(&|n| cache.filled[..n].iter().sum())?);

    let mut given = match &new[..] {
        [k, v] => KvCache::append(k_cache, v_cache, k.view(), v.view()),
        _ => KvCache::read(k_cache.view(), v_cache.view()),
    };
    given.seqlens = match &data.cache_seqlens {
        _ if cache.packed => None,
        Some(counts) if cache.uniform => Some(CacheSeqlens::Each(counts.values[0] as usize)),
        _ => view(&seqlens).map(CacheSeqlens::Given),
    };
    (given.batch_idx, given.leftpad, given.block_table) = (view(&batch_idx), view(&leftpad), view(&block_table));
    (given.num_splits, given.learnable_sink, given.alibi_slopes) = (cache.splits, view(&sinks), view(&slopes));
    given.rotary = cache.rotary.map(|(_, interleaved)| Rotary::new(angles[0].view(), angles[1].view(), interleaved));
    given.packing = cache.packed.then(|| Packing::new(of_q.view(), of_k.view(), cache.queries, usize::MAX));
    let mut plan = CachePlan::new(stream, q.view(), given, options)?;
    let (o, lse) = fill(case, stream, [plan.o_spec(), plan.lse_spec()], |outputs| plan.run(outputs, None))?;
    faults.extend(stream.synchronize().err());

    let mut results = download([("o", Some(o)), ("lse", lse)])?;
    for (name, tensor, like) in [("k_cache", k, &data.k), ("v_cache", v, &data.v)] {
        let wide = Array::download(&tensor)?.values;
        let values = wide.chunks(like.shape[3] + margin).flat_map(|row| &row[margin..]).copied().collect();
        let mut array = Array { values, ..like.clone() };
        mark_unused(&mut array);
        results.push((name, array));
    }
    Ok(results)
}

/// Runs a forward into a new output, and a new log-sum-exp if the case wants one.
fn fill(
    case: &Case,
    stream: &Stream,
    [o, lse]: [TensorSpec; 2],
    forward: impl FnOnce(&mut ForwardOutputs<'_>) -> Result<()>,
) -> Result<(Tensor, Option<Tensor>)> {
    let mut o = Tensor::empty(stream, o)?;
    let mut lse =
        matches!(case.pass, Pass::Training | Pass::Forward).then(|| Tensor::empty(stream, lse)).transpose()?;
    forward(&mut ForwardOutputs::new(o.view_mut(), lse.as_mut().map(Tensor::view_mut)))?;
    Ok((o, lse))
}

fn optional(array: &Option<Array>, stream: &Stream) -> Result<Option<Tensor>> {
    array.as_ref().map(|array| array.upload(stream)).transpose()
}

/// A cache with `margin` NaNs before each row.
fn widened(cache: &Array, margin: usize) -> Array {
    let (size, mut shape) = (cache.shape[3], cache.shape.clone());
    shape[3] += margin;
    Array::new(cache.dtype, &shape, |i| match (i / shape[3], i % shape[3]) {
        (_, column) if column < margin => f32::NAN,
        (row, column) => cache.values[row * size + column - margin],
    })
}

/// The cache within a tensor that was [`widened`].
fn narrowed(tensor: &mut Tensor, margin: usize) -> Result<ViewMut<'_>> {
    let (view, mut shape) = (tensor.view(), tensor.shape().to_vec());
    shape[3] -= margin;
    let start = view.ptr().add_bytes(margin * view.dtype().size());
    // SAFETY: these are some of the tensor's elements, and the result borrows it.
    unsafe { ViewMut::from_raw(view.device(), start, view.dtype(), &shape, Some(view.strides())) }
}
