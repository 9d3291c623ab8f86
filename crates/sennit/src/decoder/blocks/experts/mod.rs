//! A mixture of experts.

mod chosen;
mod router;

pub use router::Router;

use super::{Mix, Mlp};
use crate::decoder::{Input, Linear, Norm, Pass, Setting, checks};
use crate::ops::experts::{ExpertsInputs, ExpertsOptions, ExpertsOutputs, ExpertsPlan};
use crate::tensor::RawView;
use crate::{Error, Result, Route, View, ViewMut};
use chosen::Mixture;

/// The weighted sum of a token's chosen experts, and a shared one. Each of the N routed experts maps L channels to L,
/// where L is E unless they are `latent`.
#[derive(Debug, Clone, Copy)]
pub struct Experts<'a> {
    /// It reads the normed stream.
    pub router: Router<'a>,
    /// `[N, 2 I, L]` with the gate's rows first, for SwiGLU, or `[N, I, L]` for the squared ReLU.
    pub up: View<'a>,
    /// `[N, L, I]`.
    pub down: View<'a>,
    /// The expert that every token has.
    pub shared: Option<Mlp<'a>>,
    /// `[1, E]`. Its sigmoid multiplies the shared expert's result.
    pub shared_gate: Option<Linear<'a>>,
    /// `[L, E]` before the routed experts, and `[E, L]` after their sum.
    pub latent: Option<[Linear<'a>; 2]>,
}

impl Mix for Experts<'_> {
    fn check(&self, model: &Setting) -> Result<()> {
        let count = self.router.check(model)?;
        let io = self.latent.map_or(model.hidden, |[down, _]| down.rows());
        let &[_, _, width] = self.down.shape() else {
            return Err(Error::Value(format!(
                "down has shape {:?}: expected [{count}, {io}, width]",
                self.down.shape()
            )));
        };
        checks::size("the experts' width", width, checks::MAX_SIZE)?;
        model.matrix("down", &self.down, &[count, io, width])?;
        model.matrix("up", &self.up, &[count, if self.is_gated() { 2 * width } else { width }, io])?;
        if let Some([down, up]) = &self.latent {
            down.check("the first latent projection", model, io, model.hidden)?;
            up.check("the second latent projection", model, model.hidden, io)?;
        }
        checks::within("the shared expert", self.shared.iter().try_for_each(|shared| shared.check(model)))?;
        self.shared_gate.iter().try_for_each(|gate| gate.check("shared_gate", model, 1, model.hidden))
    }

    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, _: &[RawView]) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe {
            let x = pass.materialize(Input::Stream(norm))?;
            let (logits, shared_gate) = self.router.logits(pass, x, self.shared_gate.as_ref())?;
            let mut shared = None;
            if let Some(Mlp { gate, up, down }) = &self.shared {
                let active = pass.activate(Input::Rows(x), gate.as_ref(), up)?;
                shared = Some(pass.project(Input::Rows(active), [down])?[0]);
            }
            let routed = match &self.latent {
                None => self.routed(pass, x, logits)?,
                Some([down, up]) => {
                    let [narrow] = pass.project(Input::Rows(x), [down])?;
                    let sum = self.routed(pass, narrow, logits)?.sum(pass)?;
                    Mixture::whole(pass.project(Input::Rows(sum), [up])?[0])
                }
            };
            routed.add(pass, shared, shared_gate)
        }
    }
}

impl Experts<'_> {
    fn is_gated(&self) -> bool {
        self.up.shape().get(1) != self.down.shape().get(2)
    }

    unsafe fn routed(&self, pass: &mut Pass<'_>, x: RawView, logits: RawView) -> Result<Mixture> {
        // SAFETY: the caller's promises.
        let [weights, index] = unsafe { self.router.choose(pass, logits) }?;
        if chosen::fits(pass, self) {
            // SAFETY: the caller's promises.
            let parts = unsafe { chosen::multiply(pass, self, x, index) }?;
            return Ok(Mixture { parts, weights: Some(weights) });
        }
        let out = pass.rows(x.shape()[1]);
        // The CPU's plan reads the indices, and needs no workspace.
        if pass.is_real() || pass.route != Route::Cpu {
            let inputs = ExpertsInputs::new(View::new(x), View::new(weights), self.up, self.down, View::new(index));
            let options = ExpertsOptions { relu2: !self.is_gated(), gated: self.is_gated(), route: pass.forced };
            let (plan, mut outputs) =
                (ExpertsPlan::new(pass.stream, &inputs, &options)?, ExpertsOutputs::new(ViewMut::new(out)));
            pass.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| plan.forward(&mut outputs, workspace))?;
        }
        Ok(Mixture::whole(out))
    }
}
