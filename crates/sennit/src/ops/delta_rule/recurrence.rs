//! Describes a call's inputs and options to the GPU kernels of every route.

use super::call::{Beta, Call, Gate};
use crate::kernels::delta_rule::recurrence::{BOUNDED_GATE, GIVEN_GATE, Recurrence, UNBOUNDED_GATE};
use crate::ops::params::{dense_array, token_rows};

pub(super) fn recurrence(call: &Call) -> Recurrence {
    let Call { shape, rule, .. } = call;
    let (gate, lower_bound) = match rule.gate {
        Gate::Given => (GIVEN_GATE, 0.0),
        Gate::Unbounded => (UNBOUNDED_GATE, 0.0),
        Gate::Bounded(bound) => (BOUNDED_GATE, bound),
    };
    Recurrence {
        q: token_rows(&call.q),
        k: token_rows(&call.k),
        v: token_rows(&call.v),
        g: token_rows(&call.g),
        beta: token_rows(&call.beta),
        a_log: dense_array(&call.a_log),
        dt_bias: dense_array(&call.dt_bias),
        tokens: shape.tokens as i32,
        sequences: shape.sequences as i32,
        key_heads: shape.key_heads as i32,
        value_heads: shape.value_heads as i32,
        group: shape.group() as i32,
        key_size: shape.key_size as i32,
        value_size: shape.value_size as i32,
        normalize: rule.normalize.into(),
        gate,
        lower_bound,
        beta_ceiling: match rule.beta {
            Beta::Given => 0.0,
            Beta::Sigmoid => 1.0,
            Beta::DoubledSigmoid => 2.0,
        },
        scale: rule.scale,
    }
}
