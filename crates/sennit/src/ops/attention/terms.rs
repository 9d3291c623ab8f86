//! The tensors that add to the scores or thin out the weights: sinks, ALiBi's slopes and dropout's seed.

use super::call::{Call, Shape};
use crate::op::check::{self, raw};
use crate::op::stage::{Need, Staging};
use crate::op::tensors;
use crate::tensor::RawView;
use crate::{Error, Result, View, error::ensure};

tensors! {
    #[derive(Clone, Copy)]
    pub(super) struct Terms {;
        learnable_sink: Option<View<'a>> = Float, alibi_slopes: Option<View<'a>> = F32,
        dropout_seed: Option<View<'a>> = Index,
    }
}

impl Terms<'_> {
    /// Notes in `shape` which of them the call has.
    pub fn check(&self, shape: &mut Shape, dropout_p: f32) -> Result<()> {
        let Shape { sequences, heads, .. } = *shape;
        if let Some(sink) = raw(&self.learnable_sink) {
            check::shape("learnable_sink", sink, &[heads], format_args!("q has {heads} heads"))?;
        }
        if let Some(given) = self.alibi_slopes.as_ref().map(View::shape) {
            ensure!(
                given == [heads] || given == [sequences, heads],
                "alibi_slopes has shape {given:?}: expected [{heads}] or [{sequences}, {heads}]"
            );
        }
        (shape.biased, shape.drops) = (self.alibi_slopes.is_some(), dropout_p != 0.0);
        if !shape.drops {
            return Ok(());
        }
        ensure!((0.0..1.0).contains(&dropout_p), "dropout_p is {dropout_p}: expected 0 or more, and less than 1");
        let absent = || Error::Value(format!("dropout_p is {dropout_p}, but dropout_seed is not given"));
        check::shape("dropout_seed", raw(&self.dropout_seed).ok_or_else(absent)?, &[1], "it is one number")
    }

    /// Adds them to a call.
    pub fn stage(&self, staging: &mut Staging<'_>, call: &mut Call) {
        let mut flat = |view: Option<&RawView>| view.map(|&view| staging.input(view, Need::Flat));
        call.sinks = flat(raw(&self.learnable_sink));
        call.slopes = flat(raw(&self.alibi_slopes));
        call.seed = flat(raw(&self.dropout_seed).filter(|_| call.shape.drops));
    }
}
