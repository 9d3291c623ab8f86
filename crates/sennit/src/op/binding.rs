//! Runs any operation for another language, which passes arguments by position and allocates the results.

use super::{Backward, Field, Op, Plan, Rule, Signature, Tensors, Work};
use crate::tensor::RawView;
use crate::{Choice, DType, DevicePtr, Error, Result, Route, Stream, TensorSpec, View};

/// An argument that is no tensor, of the [`Kind`](super::Kind) of the same name.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Setting {
    Flag(bool),
    Number(f32),
    Integer(i64),
    Size(usize),
    Numbers([f32; 2]),
    Integers([i64; 2]),
    DType(DType),
}

/// The other language's side of one call. Positions count through the signature's arguments, and then what comes in.
///
/// # Safety
/// Every view and workspace is valid as [`View::from_raw`] demands until the pass returns, and may be written if its
/// field is. What is new has the spec that was asked for, and overlaps nothing. A backward's tape is that of a forward
/// with the same arguments and route.
pub unsafe trait Host {
    /// Whether the argument was left out.
    fn is_absent(&self, position: usize) -> bool;

    /// It is `None` only if its field is optional.
    fn tensor(&mut self, position: usize) -> Result<Option<View<'static>>>;

    /// It is of its field's kind.
    fn setting(&mut self, position: usize) -> Result<Setting>;

    /// Whether this result or gradient is wanted. One that is not optional always is.
    fn wants(&mut self, field: &Field) -> Result<bool>;

    /// Memory for what is wanted, and whether it is new. If so, it has the order of axes of the argument at `model`.
    fn output(&mut self, field: &Field, spec: TensorSpec, model: Option<usize>) -> Result<(View<'static>, bool)>;

    /// New, dense scratch memory.
    fn workspace(&mut self, spec: TensorSpec) -> Result<DevicePtr>;

    /// Runs the pass. Nothing was written before.
    fn queue(&mut self, choice: Choice, pass: &(dyn Fn() -> Result<()> + Sync)) -> Result<()>;
}

type Pass = fn(&mut Call<'_>) -> Result<()>;

/// One form of an operation, without its types.
#[derive(Debug, Clone, Copy)]
pub struct Operation {
    /// Builds the signature, which a binding keeps.
    pub signature: fn() -> Signature,
    /// Plans the call, and queues its forward.
    pub forward: Pass,
    /// The same for the backward.
    pub backward: Option<Pass>,
}

impl Operation {
    pub(crate) const fn new(signature: fn() -> Signature, forward: Pass) -> Self {
        Self { signature, forward, backward: None }
    }
}

/// One pass of an [`Operation`].
pub struct Call<'a> {
    stream: &'a Stream,
    signature: &'a Signature,
    host: &'a mut dyn Host,
    next: usize,
    /// The route to take: that of the forward, in a backward.
    pub forced: Option<Route>,
    /// Whether new gradients that may be fp32 are.
    pub widen: bool,
}

impl<'a> Call<'a> {
    /// `signature` is that of the operation which it is given to.
    pub fn new(stream: &'a Stream, signature: &'a Signature, host: &'a mut dyn Host) -> Self {
        Self { stream, signature, host, next: 0, forced: None, widen: false }
    }

    pub(crate) fn stream(&self) -> &'a Stream {
        self.stream
    }

    pub(crate) fn route(&self) -> Option<Route> {
        self.forced
    }

    pub(super) fn skip(&mut self, count: usize) {
        self.next += count;
    }

    pub(super) fn skip_if_absent(&mut self) -> bool {
        let is_absent = self.host.is_absent(self.next);
        self.skip(is_absent.into());
        is_absent
    }

    #[inline(always)]
    pub(crate) fn next_tensor(&mut self) -> Result<Option<RawView>> {
        self.skip(1);
        Ok(self.host.tensor(self.next - 1)?.map(|view| view.raw))
    }

    pub(super) fn next_setting(&mut self) -> Result<Setting> {
        self.skip(1);
        self.host.setting(self.next - 1)
    }

    /// The position of an input whose order of axes is worth following.
    fn model(&self, inputs: &impl Tensors, name: &str) -> Option<usize> {
        inputs.find(name).filter(|view| !view.is_dense()).and_then(|_| self.signature.position(name))
    }

    pub(crate) fn forward<O: Op>(&mut self, plan: &Plan<'_, O>) -> Result<()> {
        let (mut fields, mut fresh) = (O::OUTPUTS.iter().enumerate(), 0);
        let outputs = O::Outputs::build(|| {
            let Some((index, field)) = fields.next() else { return Ok(None) };
            if let Some(position) = self.signature.position(field.name) {
                return Ok(self.host.tensor(position)?.map(|view| view.raw));
            }
            if field.optional && !self.host.wants(field)? {
                return Ok(None);
            }
            let model = if let Rule::Same(input) = field.rule { self.model(&plan.inputs, input) } else { None };
            let (view, is_new) = self.host.output(field, plan.spec_of(field)?, model)?;
            fresh |= u32::from(is_new) << index;
            Ok(Some(view.raw))
        })?;
        plan.run_forward(&outputs, fresh, Work::hosted(self.stream, self.host, plan.choice()))
    }

    pub(crate) fn backward<O: Backward>(&mut self, plan: &Plan<'_, O>) -> Result<()> {
        self.next = self.signature.arguments.len();
        let is_taped = O::OUTPUTS.iter().any(|output| output.rule == Rule::Tape);
        let missing = || Error::Value("the backward needs the forward's tape".into());
        let tape = is_taped.then(|| self.next_tensor()?.ok_or_else(missing)).transpose()?;
        let end = self.signature.arguments.len() + self.signature.incoming.len();
        let incoming = O::Incoming::build(|| if self.next < end { self.next_tensor() } else { Ok(None) })?;
        let (mut fields, mut fresh) = (O::Gradients::FIELDS.iter().enumerate(), 0);
        let gradients = O::Gradients::build(|| {
            let Some((index, field)) = fields.next() else { return Ok(None) };
            let Some(spec) = plan.gradient_spec(field, self.widen)? else { return Ok(None) };
            if !self.host.wants(field)? {
                return Ok(None);
            }
            let input = field.source().filter(|_| O::GRADIENTS_IN_ORDER);
            let model = input.and_then(|input| self.model(&plan.inputs, input));
            let (view, is_new) = self.host.output(field, spec, model)?;
            fresh |= u32::from(is_new) << index;
            Ok(Some(view.raw))
        })?;
        let work = Work::hosted(self.stream, self.host, plan.choice());
        // SAFETY: a host vouches for the tape.
        unsafe { plan.run_backward(tape.as_ref(), &incoming, &gradients, fresh, work) }
    }
}
