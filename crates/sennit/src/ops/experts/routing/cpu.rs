//! A task takes some tokens. `kernels/experts/routing/routing.cu` gives the formulas.

use std::cmp::Ordering;

use super::{Pass, RoutingOptions};
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::math::{exp, sigmoid};
use crate::ops::cpu::pieces;
use crate::tensor::{HostView, RawView};

const TASK_TOKENS: usize = 64;

/// NaN is the largest.
fn descending(a: f32, b: f32) -> Ordering {
    b.partial_cmp(&a).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan()))
}

/// The `count` best of `among`, in order.
fn best(keys: &[f32], among: impl IntoIterator<Item = usize>, count: usize) -> Vec<usize> {
    let (mut places, order) =
        (Vec::from_iter(among), |&a: &usize, &b: &usize| descending(keys[a], keys[b]).then(a.cmp(&b)));
    places.select_nth_unstable_by(count - 1, order);
    places.truncate(count);
    places.sort_unstable_by(order);
    places
}

fn choose(keys: &[f32], options: &RoutingOptions) -> Vec<usize> {
    if options.top_groups == options.groups {
        return best(keys, 0..keys.len(), options.top_k);
    }
    let size = keys.len() / options.groups;
    let scores = Vec::from_iter(keys.chunks(size).map(|group| best(group, 0..size, 2).iter().map(|&i| group[i]).sum()));
    let groups = best(&scores, 0..options.groups, options.top_groups);
    best(keys, groups.iter().flat_map(|group| group * size..(group + 1) * size), options.top_k)
}

/// Each expert's value and slope.
fn values_of(logits: &[f32], options: &RoutingOptions) -> Vec<(f32, f32)> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let power = |x: f32| (exp(x - largest), exp(x - largest));
    logits.iter().map(|&x| if options.sigmoid { sigmoid(x) } else { power(x) }).collect()
}

fn total_of(values: &[(f32, f32)], chosen: impl Iterator<Item = usize>, options: &RoutingOptions) -> f32 {
    match options {
        RoutingOptions { normalize: true, .. } => chosen.map(|i| f64::from(values[i].0)).sum::<f64>() as f32 + 1e-20,
        RoutingOptions { sigmoid: true, .. } => 1.0,
        _ => values.iter().map(|&(value, _)| f64::from(value)).sum::<f64>() as f32,
    }
}

pub(super) unsafe fn run(pass: &Pass) -> Result<()> {
    let (options, experts, top_k) = (&pass.options, pass.experts, pass.options.top_k);
    let row = |view: RawView, token: usize, len: usize| {
        // SAFETY: the caller's promises, and each token has one task.
        unsafe { HostView::new(view) }.flat().part(token * len..(token + 1) * len)
    };
    let mut bias = vec![0.0; experts];
    pass.bias.into_iter().for_each(|view| row(view, 0, experts).read(&mut bias));

    let forward = |token: usize, keys: &mut [f32], values: &[(f32, f32)]| {
        if options.sigmoid {
            keys.iter_mut().zip(values).zip(&bias).for_each(|((key, (value, _)), bias)| *key = value + bias);
        }
        let chosen = choose(keys, options);
        let total = total_of(values, chosen.iter().copied(), options);
        for (k, expert) in chosen.into_iter().enumerate() {
            row(pass.weights, token, top_k).set(k, values[expert].0 / total * options.scale);
            // SAFETY: the index is dense int64, and this is one of the token's own.
            unsafe { pass.index.ptr.as_ptr::<i64>().add(token * top_k + k).write(expert as i64) };
        }
    };
    let backward = |token: usize, gradients: &mut [f32], values: &[(f32, f32)]| {
        let (index, incoming) = (row(pass.index, token, top_k), row(pass.weights, token, top_k));
        let mut d_weights = vec![None; experts];
        for k in 0..top_k {
            d_weights.get_mut(index.index(k) as usize).into_iter().for_each(|own| *own = Some(incoming.get(k)));
        }
        let total = total_of(values, (0..experts).filter(|&i| d_weights[i].is_some()), options);
        let pull =
            values.iter().zip(&d_weights).filter_map(|((value, _), &own)| Some(value * own?)).sum::<f32>() / total;
        for ((gradient, (_, slope)), own) in gradients.iter_mut().zip(values).zip(d_weights) {
            let in_total = if options.normalize { own.is_some() } else { !options.sigmoid };
            let net = if in_total { Some(own.unwrap_or(0.0) - pull) } else { own };
            *gradient = net.map_or(0.0, |net| slope / total * options.scale * net);
        }
    };
    let tasks = pieces(0..pass.tokens, TASK_TOKENS);
    let count = tasks.len();
    pool::for_each(
        tasks,
        count,
        || vec![0.0; experts],
        |buffer, tokens| {
            for token in tokens {
                row(pass.logits, token, experts).read(buffer);
                let values = values_of(buffer, options);
                match pass.d_logits {
                    Some(d_logits) => {
                        backward(token, buffer, &values);
                        row(d_logits, token, experts).write(buffer);
                    }
                    None => forward(token, buffer, &values),
                }
            }
        },
    )
}
