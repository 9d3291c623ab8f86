//! Either delta rule, on the sequences' slots of a pool.

use super::delta::in_heads;
use crate::decoder::open::{self, Packed};
use crate::decoder::{CacheKind, Pass};
use crate::ops::delta_rule::{ChunkPlan, ForwardOutputs, Inputs, Options, RecurrentOutputs, RecurrentPlan, StatePool};
use crate::tensor::RawView;
use crate::{DType, Result, TensorSpec, View, ViewMut};

/// The open chunk of inputs with these widths.
pub(super) fn open_caches(dtype: DType, widths: [usize; 3]) -> Vec<(&'static str, CacheKind, TensorSpec)> {
    ["open_qkv", "open_g", "open_beta"]
        .into_iter()
        .zip(widths)
        .map(|(name, width)| open::cache(name, dtype, width))
        .collect()
}

impl Pass<'_> {
    /// `tokens` are the convolved q, k and v, the gate and beta, each `[T, width]`. `describe` makes the operation's
    /// inputs `[1, T, ..]` of any such. `caches` are the block's, and `out` is a dense `[T, HV, V]`.
    ///
    /// # Safety
    /// The promises of [`crate::decoder::pass`].
    pub(super) unsafe fn delta_rule<'w>(
        &mut self,
        tokens: [RawView; 3],
        describe: impl Fn([RawView; 3]) -> Inputs<'w>,
        options: &Options,
        caches: &[RawView],
        out: RawView,
    ) -> Result<()> {
        let (options, batch, heads) = (Options { route: self.forced, ..*options }, self.batch, out.shape()[1]);
        if self.segments.is_none() && !self.is_invariant() {
            let mut inputs = describe(tokens);
            let views =
                [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter().chain(&mut inputs.g).chain(&mut inputs.beta);
            views.for_each(|view| view.raw = view.raw.with_axes_exchanged(0, 1));
            let plan = RecurrentPlan::new(self.stream, &inputs, &options)?;
            let mut outputs = RecurrentOutputs::new(ViewMut::new(out.with_unit_dimension(1)));
            outputs.pool = Some(StatePool::new(ViewMut::new(caches[0]), View::new(batch.slots)));
            return self.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace));
        }
        let scan = |pass: &mut Self, tokens, Packed { offsets, before, after, out }| {
            let mut inputs = describe(tokens);
            (inputs.initial_state, inputs.cu_seqlens) = (Some(View::new(before)), offsets.map(View::new));
            let plan = ChunkPlan::new(pass.stream, &inputs, &options)?;
            let mut outputs = ForwardOutputs::new(ViewMut::new(in_heads(out, heads).with_unit_dimension(0)));
            outputs.final_state = Some(ViewMut::new(after));
            pass.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| plan.forward(&mut outputs, workspace))
        };
        // SAFETY: the caller's promises.
        unsafe { self.scan(tokens, caches, out.reshaped(&[self.tokens, heads * out.shape()[2]]), scan) }
    }
}
