//! Runs any operation for another language, which passes arguments by position and allocates the results.

use super::{Backward, Op, Output, Plan, Rule, Signature, Tensors, Work};
use crate::tensor::RawView;
use crate::{Choice, DType, Result, Route, Stream, TensorSpec, View};

/// An argument, of the [`Kind`](super::Kind) of the same name.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Value {
    Absent,
    Tensor(View<'static>),
    Flag(bool),
    Number(f32),
    Integer(i64),
    Size(usize),
    Numbers([f32; 2]),
    Integers([i64; 2]),
    DType(DType),
}

impl Value {
    fn tensor(&self) -> Option<&RawView> {
        if let Self::Tensor(view) = self { Some(&view.raw) } else { None }
    }
}

/// The other language's side of one call.
///
/// # Safety
/// What it allocates has the spec that was asked for, overlaps nothing, and lives until the pass returns.
pub unsafe trait Host {
    /// An output, or else the workspace. It has no gaps, and the order of axes of the argument at `model`.
    fn allocate(&mut self, output: Option<&Output>, spec: TensorSpec, model: Option<usize>) -> Result<View<'static>>;

    /// Runs the pass. Nothing was written before.
    fn queue(&mut self, choice: Choice, pass: &(dyn Fn() -> Result<()> + Sync)) -> Result<()>;
}

/// One pass of an [`Operation`](super::Operation).
pub struct Call<'a> {
    stream: &'a Stream,
    signature: &'a Signature,
    values: &'a [Value],
    host: &'a mut dyn Host,
    next: usize,
    /// The route to take: that of the forward, in a backward.
    pub forced: Option<Route>,
    /// Whether new gradients that may be fp32 are.
    pub widen: bool,
}

impl<'a> Call<'a> {
    /// `values` are the signature's arguments, and in a backward then what comes in. A request for each output may
    /// follow: a tensor to fill, a flag that says whether it is wanted, or nothing, which leaves that to the arguments.
    ///
    /// # Safety
    /// Every view is valid as [`View::from_raw`] demands until the pass returns, and may be written if its field is. A
    /// backward's tape is that of a forward with the same arguments and route.
    pub unsafe fn new(
        stream: &'a Stream,
        signature: &'a Signature,
        values: &'a [Value],
        host: &'a mut dyn Host,
    ) -> Self {
        Self { stream, signature, values, host, next: 0, forced: None, widen: false }
    }

    pub(crate) fn stream(&self) -> &'a Stream {
        self.stream
    }

    pub(crate) fn route(&self) -> Option<Route> {
        self.forced
    }

    /// The next `count` values, whose first is returned.
    #[inline(always)]
    pub(super) fn take(&mut self, count: usize) -> &'a Value {
        self.next += count;
        self.values.get(self.next - count).unwrap_or(&Value::Absent)
    }

    #[inline(always)]
    pub(crate) fn next_tensor(&mut self) -> Result<Option<RawView>> {
        Ok(self.take(1).tensor().copied())
    }

    /// The outputs that are wanted, and a bit for each that is new. Their requests come next.
    fn outputs<T: Tensors>(
        &mut self,
        outputs: &[Output],
        spec: impl Fn(&Output) -> Result<Option<TensorSpec>>,
    ) -> Result<(T, u32)> {
        let (values, mut outputs, mut fresh) = (self.values, outputs.iter().enumerate(), 0);
        let tensors = T::build(|| {
            let Some((index, output)) = outputs.next() else { return Ok(None) };
            let is_wanted = match (output.argument, self.take(1)) {
                (Some(position), _) => return Ok(values[position].tensor().copied()),
                (_, Value::Tensor(given)) => return Ok(Some(given.raw)),
                _ if !output.field.optional => true,
                (_, Value::Flag(is_wanted)) => *is_wanted,
                _ => output.asked_by.is_some_and(|by| !matches!(values[by], Value::Absent | Value::Flag(false))),
            };
            let Some(spec) = (if is_wanted { spec(output)? } else { None }) else { return Ok(None) };
            let model = output.model.filter(|&position| values[position].tensor().is_some_and(|view| !view.is_dense()));
            fresh |= 1 << index;
            Ok(Some(self.host.allocate(Some(output), spec, model)?.raw))
        })?;
        Ok((tensors, fresh))
    }

    pub(crate) fn forward<O: Op>(&mut self, plan: fn(&mut Self) -> Result<Plan<'a, O>>) -> Result<()> {
        // A plan and its outputs are large, so they are used where they were made.
        let plan = plan(self);
        let (plan, signature) = (plan.as_ref().map_err(Clone::clone)?, self.signature);
        self.next = signature.arguments.len();
        let outputs = self.outputs(&signature.outputs, |output| plan.spec_of(&output.field).map(Some));
        let (outputs, fresh) = outputs.as_ref().map_err(Clone::clone)?;
        plan.run_forward(outputs, *fresh, Work::hosted(self.stream, self.host, plan.choice()))
    }

    pub(crate) fn backward<O: Backward>(&mut self, plan: fn(&mut Self) -> Result<Plan<'a, O>>) -> Result<()> {
        let (plan, signature) = (plan(self)?, self.signature);
        self.next = signature.arguments.len();
        let end = self.next + signature.incoming.len();
        let tape = if signature.incoming[0].rule == Rule::Tape { self.take(1).tensor() } else { None };
        let incoming = O::Incoming::build(|| if self.next < end { self.next_tensor() } else { Ok(None) })?;
        let widen = self.widen;
        let (gradients, fresh) =
            &self.outputs(&signature.gradients, |output| plan.gradient_spec(&output.field, widen))?;
        let work = Work::hosted(self.stream, self.host, plan.choice());
        // SAFETY: whoever made the call vouches for the tape.
        unsafe { plan.run_backward(tape, &incoming, gradients, *fresh, work) }
    }
}
