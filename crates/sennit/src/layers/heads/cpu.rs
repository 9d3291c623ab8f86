//! Two copies, and the public rotation with a table of angles.

use super::Heads;
use crate::ops::layer::{RotaryInputs, RotaryOptions, RotaryOutputs, RotaryPlan};
use crate::tensor::{Source, copy};
use crate::{Result, Route, Stream, View, ViewMut};

pub(super) unsafe fn forward(stream: &Stream, heads: &Heads<'_>, past: usize) -> Result<()> {
    let ([tokens, .., size], rope) = (heads.sizes(), heads.rope);
    for (half, split) in [(0..size, heads.q_split), (size..2 * size, heads.gate_split)] {
        // SAFETY: the caller's promise.
        unsafe { copy(stream, Source::View(heads.q_full.narrowed(2, half)), split) }?;
    }
    let (frequencies, magnitude) = (Vec::from_iter(rope.frequencies()), rope.magnitude());
    let (mut sin, mut cos) = (Vec::new(), Vec::new());
    for position in past..past + tokens {
        let turns = frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos());
        let (sines, cosines): (Vec<_>, Vec<_>) = turns.map(|(sin, cos)| (sin * magnitude, cos * magnitude)).unzip();
        sin.extend(sines.repeat(2));
        cos.extend(cosines.repeat(2));
    }
    let table = |values| View::from_slice(values, &[1, tokens, rope.width]);
    let [q, k, q_out, k_out] =
        [heads.q_split, heads.k, heads.q_norm.out, heads.k_norm.out].map(|view| view.with_unit_dimension(0));
    let mut inputs = RotaryInputs::new(View::new(q), View::new(k), table(&cos)?, table(&sin)?);
    [inputs.q_weight, inputs.k_weight] = [heads.q_norm, heads.k_norm].map(|norm| Some(View::new(norm.weight)));
    let options =
        RotaryOptions { heads_first: false, eps: heads.q_norm.eps, zero_centered: true, route: Some(Route::Cpu) };
    let mut outputs = RotaryOutputs::new(ViewMut::new(q_out), ViewMut::new(k_out));
    RotaryPlan::new(stream, &inputs, &options)?.forward(&mut outputs, None)
}
