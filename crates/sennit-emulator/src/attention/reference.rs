//! Attention in float64, one query at a time.

use super::data::{Data, mark_unused};
use super::{Batch, Case};
use crate::array::{Array, Results};

/// The tokens of one sequence, counted through the first dimensions of q and of k.
struct Sequence {
    queries: Vec<usize>,
    keys: Vec<usize>,
}

/// The results of these names.
pub fn results(case: &Case, data: &Data, names: impl Iterator<Item = &'static str>) -> Results {
    let names: Vec<_> = names.collect();
    let (mut k, mut v) = (data.k.clone(), data.v.clone());
    let sequences = match case.batch {
        Batch::Dense(batch, queries, keys) => (0..batch)
            .map(|b| Sequence {
                queries: (b * queries..).take(queries).collect(),
                keys: (b * keys..).take(keys).collect(),
            })
            .collect(),
        Batch::Packed(..) => {
            let tokens = |offsets: &Option<Array>| -> Vec<Vec<usize>> {
                let offsets = &offsets.as_ref().expect("a packed case has offsets").values;
                offsets.windows(2).map(|pair| (pair[0] as usize..pair[1] as usize).collect()).collect()
            };
            let pairs = tokens(&data.cu_seqlens_q).into_iter().zip(tokens(&data.cu_seqlens_k));
            pairs.map(|(queries, keys)| Sequence { queries, keys }).collect()
        }
        Batch::Cached(_) => append(data, [&mut k, &mut v]),
    };
    let [o, lse, dq, dk, dv, d_sinks] = attend(case, data, [&k, &v], &sequences, names.contains(&"dv"));
    mark_unused(&mut k);
    mark_unused(&mut v);
    let like = |model: &Array, values: Vec<f64>| Array::new(model.dtype, &model.shape, |i| values[i] as f32);
    let all = [
        ("o", like(&data.d_o, o)),
        ("lse", Array::new(data.q.dtype, &[lse.len()], |i| lse[i] as f32)),
        ("dq", like(&data.q, dq)),
        ("dk", like(&k, dk)),
        ("dv", like(&v, dv)),
        ("d_sinks", Array::new(data.q.dtype, &[d_sinks.len()], |i| d_sinks[i] as f32)),
        ("k_cache", k),
        ("v_cache", v),
    ];
    all.into_iter().filter(|(name, _)| names.contains(name)).collect()
}

/// Stores the new keys and values, and finds each sequence's slots.
fn append(data: &Data, mut caches: [&mut Array; 2]) -> Vec<Sequence> {
    let (&[batch, queries, ..], &[_, slots, ..]) = (&data.q.shape[..], &data.k.shape[..]) else { unreachable!() };
    let at = |indices: &Option<Array>, i: usize| indices.as_ref().map(|indices| indices.values[i] as i64);
    let pages = data.block_table.as_ref().map_or(1, |table| table.shape[1]);
    let (room, new) = (pages * slots, data.new.as_ref().map_or(0, |[k, _]| k.shape[1]));
    let sequence = |b: usize| {
        let queries = (b * queries..).take(queries).collect();
        let entry = at(&data.cache_batch_idx, b).unwrap_or(b as i64);
        let filled = at(&data.cache_seqlens, b).map_or(room, |count| count as usize);
        if entry < 0 || filled == 0 && at(&data.block_table, b * pages).is_some_and(|page| page < 0) {
            return Sequence { queries, keys: Vec::new() };
        }
        let token = |slot: usize| {
            at(&data.block_table, b * pages + slot / slots).unwrap_or(entry) as usize * slots + slot % slots
        };
        let end = filled + new;
        for (cache, source) in caches.iter_mut().zip(data.new.iter().flatten()) {
            let width = source.shape[2] * source.shape[3];
            for (slot, row) in (filled..end).zip(source.values.chunks(width).skip(b * new)) {
                cache.values[token(slot) * width..][..width].copy_from_slice(row);
            }
        }
        let start = at(&data.cache_leftpad, b).unwrap_or(0) as usize;
        Sequence { queries, keys: (start..end).map(token).collect() }
    };
    (0..batch).map(sequence).collect()
}

/// Returns o, lse, dq, dk, dv and the sinks' gradient.
fn attend(case: &Case, data: &Data, [k, v]: [&Array; 2], sequences: &[Sequence], backward: bool) -> [Vec<f64>; 6] {
    let (heads, key_size, value_size) = (case.key_heads * case.group, case.key_size, case.value_size);
    let scale = case.scale.map_or((key_size as f64).powf(-0.5), f64::from);
    let (left, right) = (case.window.0, if case.causal { Some(0) } else { case.window.1 });
    let tokens = data.q.shape[data.q.shape.len() - 3];
    let [mut o, mut dq, mut dk, mut dv] = [&data.d_o, &data.q, k, v].map(|array| vec![0.0; array.values.len()]);
    let sink = |head: usize| data.sinks.as_ref().map(|sinks| f64::from(sinks.values[head]));
    let mut lse =
        Vec::from_iter((0..data.q.values.len() / key_size).map(|i| sink(i / tokens % heads).unwrap_or(f64::INFINITY)));
    let mut d_sinks = vec![0.0; heads];

    for (n, Sequence { queries, keys }) in sequences.iter().enumerate() {
        for (i, head) in (0..queries.len()).flat_map(|i| (0..heads).map(move |head| (i, head))) {
            let place = (i + keys.len()) as i64 - queries.len() as i64;
            let reaches = |side: Option<usize>, distance: i64| side.is_none_or(|side| distance <= side as i64);
            let seen = (0..keys.len()).filter(|&j| reaches(left, place - j as i64) && reaches(right, j as i64 - place));
            let slope = data.slopes.as_ref().map_or(0.0, |slopes| f64::from(slopes.values[n * heads + head]));
            let (seen, biases): (Vec<_>, Vec<_>) = seen
                .map(|j| (keys[j] * case.key_heads + head / case.group, -slope * (place - j as i64).abs() as f64))
                .unzip();
            if seen.is_empty() {
                continue;
            }
            let own = queries[i] * heads + head;
            let (q, d_o) = (row(&data.q, own), row(&data.d_o, own));
            let capped = |s: f64| case.softcap.map(f64::from).map_or(s, |cap| cap * (s / cap).tanh());
            let scores: Vec<_> =
                seen.iter().zip(&biases).map(|(&key, bias)| capped(scale * dot(q, row(k, key))) + bias).collect();
            let peak = scores.iter().copied().chain(sink(head)).fold(f64::NEG_INFINITY, f64::max);
            let total = peak + scores.iter().copied().chain(sink(head)).map(|s| (s - peak).exp()).sum::<f64>().ln();
            lse[(queries[i] / tokens * heads + head) * tokens + queries[i] % tokens] = total;
            for (&key, s) in seen.iter().zip(&scores) {
                add(&mut o, own, (s - total).exp(), row(v, key));
            }
            if !backward {
                continue;
            }
            let delta: f64 = o[own * value_size..].iter().zip(d_o).map(|(x, &y)| x * f64::from(y)).sum();
            d_sinks[head] -= sink(head).map_or(0.0, |sink| (sink - total).exp() * delta);
            for ((&key, s), bias) in seen.iter().zip(&scores).zip(&biases) {
                let slope = case.softcap.map_or(1.0, |cap| 1.0 - ((s - bias) / f64::from(cap)).powi(2));
                let weight = (s - total).exp();
                let d_product = weight * (dot(d_o, row(v, key)) - delta) * slope * scale;
                add(&mut dq, own, d_product, row(k, key));
                add(&mut dk, key, d_product, q);
                add(&mut dv, key, weight, d_o);
            }
        }
    }
    [o, lse, dq, dk, dv, d_sinks]
}

fn row(array: &Array, index: usize) -> &[f32] {
    let size = array.shape[array.shape.len() - 1];
    &array.values[index * size..][..size]
}

fn dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum()
}

/// Adds a multiple of `values` to row `index` of `sums`.
fn add(sums: &mut [f64], index: usize, factor: f64, values: &[f32]) {
    sums[index * values.len()..].iter_mut().zip(values).for_each(|(sum, &x)| *sum += factor * f64::from(x));
}
