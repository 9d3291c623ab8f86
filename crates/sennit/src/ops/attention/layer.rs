//! Attention as a struct that knows its width and its heads.

use super::problem::{Layout, Problem, check_heads};
use super::{BackwardInputs, FlashAttentionGrads, Inputs, Options, Plan};
use crate::{Result, Route, Stream, Tensor, View, error::ensure};

/// Multi-head attention with the scale `D^-0.5`, where `D = dim / num_heads`. It holds no weights, and keeps nothing
/// between calls.
///
/// q, k and v are each `[B, T, dim]` or `[B, T, H, D]`. In the second form k and v may have fewer heads than q. The
/// work is queued on q's stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FlashAttention {
    dim: usize,
    num_heads: usize,
    causal: bool,
}

impl FlashAttention {
    /// Fails unless `dim / num_heads` is 1 to 512.
    pub fn new(dim: usize, num_heads: usize, causal: bool) -> Result<Self> {
        ensure!(
            num_heads > 0 && dim.is_multiple_of(num_heads),
            "dim is {dim} and num_heads is {num_heads}: expected num_heads to divide dim"
        );
        check_heads("dim / num_heads", num_heads, dim / num_heads)?;
        Ok(Self { dim, num_heads, causal })
    }

    /// The width of all heads together.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The number of query heads.
    pub fn num_heads(&self) -> usize {
        self.num_heads
    }

    /// Whether a query sees only the keys up to its own place.
    pub fn causal(&self) -> bool {
        self.causal
    }

    /// Returns a tensor shaped like q.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.plan(q.stream(), q.view(), k.view(), v.view())?.results(["out"]).map(|[output]| output)
    }

    /// It computes the log-sum-exp again, so it needs no earlier call. It gives the same bits every time.
    pub fn backward(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        output: &Tensor,
        grad_output: &Tensor,
    ) -> Result<FlashAttentionGrads> {
        let plan = self.plan(q.stream(), q.view(), k.view(), v.view())?;
        plan.gradients(&BackwardInputs::new(output.view(), None, grad_output.view()))
    }

    /// The same two passes for borrowed tensors and the caller's buffers.
    pub fn plan<'a>(&self, stream: &'a Stream, q: View<'a>, k: View<'a>, v: View<'a>) -> Result<Plan<'a>> {
        self.plan_on(None, stream, &Inputs::new(q, k, v))
    }

    pub(super) fn plan_on<'a>(
        &self,
        route: Option<Route>,
        stream: &'a Stream,
        inputs: &Inputs<'a>,
    ) -> Result<Plan<'a>> {
        let (dim, heads, size) = (self.dim, self.num_heads, self.dim / self.num_heads);
        for (name, view) in [("q", &inputs.q), ("k", &inputs.k), ("v", &inputs.v)] {
            let fits = match *view.shape() {
                [_, _, width] => width == dim,
                [_, _, given_heads, given_size] => given_size == size && (name != "q" || given_heads == heads),
                _ => false,
            };
            ensure!(fits, "{name} has shape {:?}: expected [B, T, {dim}] or [B, T, {heads}, {size}]", view.shape());
        }
        let options = Options { causal: self.causal, deterministic: true, ..Options::default() };
        Plan::checked_by(stream, inputs, route, || Problem::check(stream, Layout::Merged(size), inputs, &options))
    }
}
