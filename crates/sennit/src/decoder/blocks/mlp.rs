//! The dense MLP.

use super::Mix;
use crate::Result;
use crate::decoder::{Input, Linear, Norm, Pass, Setting};
use crate::tensor::RawView;

/// `down(silu(gate(x)) up(x))`, or `down(relu(up(x))^2)` without a gate.
#[derive(Debug, Clone, Copy)]
pub struct Mlp<'a> {
    /// `[I, E]`.
    pub gate: Option<Linear<'a>>,
    /// `[I, E]`.
    pub up: Linear<'a>,
    /// `[E, I]`.
    pub down: Linear<'a>,
}

impl Mix for Mlp<'_> {
    fn check(&self, model: &Setting) -> Result<()> {
        let width = self.up.rows();
        self.up.check("up", model, width, model.hidden)?;
        self.gate.iter().try_for_each(|gate| gate.check("gate", model, width, model.hidden))?;
        self.down.check("down", model, model.hidden, width)
    }

    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, _: &[RawView]) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe {
            let active = pass.activate(Input::Stream(norm), self.gate.as_ref(), &self.up)?;
            pass.add(active, &self.down)
        }
    }
}
