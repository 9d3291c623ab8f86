//! One token's update of states in place, into the caller's buffers.

use super::call::UpdateCall;
use super::sizes::{self, MAX_COUNT};
use super::{Options, cpu, decode};
use crate::op::check::{self, Named, raw};
use crate::op::choose::{self, Forced};
use crate::op::stage::{Need, Staging};
use crate::tensor::RawView;
use crate::{Choice, Device, Error, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

const MAX_CHANNELS: usize = 1 << 24;

/// One token for each of b rows. Every tensor has a float dtype of its own, and any strides.
///
/// Mamba-2 has one `dt`, `a`, `d` and `dt_bias` for each head: give them stride 0 along P and N, which is fastest.
/// Mamba-1 has no heads: leave the H or G dimension out of every tensor, the state too.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct UpdateInputs<'a> {
    /// `[b, H, P]`.
    pub x: View<'a>,
    /// The step before its bias and activation, `[b, H, P]`.
    pub dt: View<'a>,
    /// The log decay for a step of 1, `[H, P, N]`.
    pub a: View<'a>,
    /// `[b, G, N]`.
    pub b: View<'a>,
    /// `[b, G, N]`.
    pub c: View<'a>,
    /// The weight of x in the output, `[H, P]`.
    pub d: Option<View<'a>>,
    /// The output's gate, `[b, H, P]`.
    pub z: Option<View<'a>>,
    /// `[H, P]`.
    pub dt_bias: Option<View<'a>>,
    /// The slot of each row: b distinct int32 or int64 indices, where a negative one marks padding, whose output is 0.
    /// Without it row i has slot i.
    pub state_batch_indices: Option<View<'a>>,
}

impl<'a> UpdateInputs<'a> {
    /// The five tensors that every update needs.
    pub fn new(x: View<'a>, dt: View<'a>, a: View<'a>, b: View<'a>, c: View<'a>) -> Self {
        Self { x, dt, a, b, c, d: None, z: None, dt_bias: None, state_batch_indices: None }
    }

    fn named(&self) -> [Named<'_>; 9] {
        [
            ("x", Some(&self.x.raw)),
            ("dt", Some(&self.dt.raw)),
            ("A", Some(&self.a.raw)),
            ("B", Some(&self.b.raw)),
            ("C", Some(&self.c.raw)),
            ("D", raw(&self.d)),
            ("z", raw(&self.z)),
            ("dt_bias", raw(&self.dt_bias)),
            ("state_batch_indices", raw(&self.state_batch_indices)),
        ]
    }
}

/// What an [`UpdatePlan`] writes.
#[derive(Debug)]
#[non_exhaustive]
pub struct UpdateOutputs<'a> {
    /// `[slots, H, P, N]`, updated in place in its own float dtype and strides.
    pub state: ViewMut<'a>,
    /// The output, as [`UpdatePlan::out_spec`] says.
    pub out: ViewMut<'a>,
}

impl<'a> UpdateOutputs<'a> {
    /// The states and the output.
    pub fn new(state: ViewMut<'a>, out: ViewMut<'a>) -> Self {
        Self { state, out }
    }
}

/// Checked inputs and the route that will advance states by one token: for decode. There is no backward.
///
/// A step on a GPU is one launch, and allocates nothing on either side.
#[derive(Debug, Clone)]
pub struct UpdatePlan<'a> {
    stream: &'a Stream,
    inputs: UpdateInputs<'a>,
    /// b, H, P and N.
    sizes: [usize; 4],
    groups: usize,
    softplus: bool,
    choice: Choice,
}

impl<'a> UpdatePlan<'a> {
    /// Checks the inputs and picks the route. [`Options::dt_limit`] does not count.
    pub fn new(stream: &'a Stream, inputs: &UpdateInputs<'a>, options: &Options) -> Result<Self> {
        let UpdateInputs { x, dt, a, b, c, d, z, dt_bias, state_batch_indices } = inputs;
        check::devices(&inputs.named(), stream.device())?;
        let (batch, heads, head_size, groups, state_size) = match (x.shape(), b.shape()) {
            (&[batch, heads, size], &[_, groups, state_size]) => (batch, heads, size, groups, state_size),
            (&[batch, size], &[_, state_size]) => (batch, 1, size, 1, state_size),
            (x, b) => {
                return Err(Error::Value(format!(
                    "x has shape {x:?} and B {b:?}: expected [batch, heads, head size] and [batch, groups, state size], \
                     or both without their second dimension"
                )));
            }
        };
        sizes::heads([heads, head_size], [groups, state_size], MAX_CHANNELS / heads.max(1))?;
        ensure!(batch <= MAX_COUNT, "x has a batch of {batch}: the limit is 2^24");
        let skipped = 3 - x.shape().len();
        check::float("x", &x.raw)?;
        check::float("B", &b.raw)?;
        ensure!(b.shape()[0] == batch, "B has shape {:?}, but x has a batch of {batch}", b.shape());
        sizes::floats("C", Some(c), b.shape(), "it must match B")?;
        sizes::floats("dt", Some(dt), x.shape(), "it must match x")?;
        sizes::floats("z", z.as_ref(), x.shape(), "it must match x")?;
        sizes::floats("A", Some(a), &[heads, head_size, state_size][skipped..], "it must match one state")?;
        sizes::floats("D", d.as_ref(), &x.shape()[1..], "it must match one row of x")?;
        sizes::floats("dt_bias", dt_bias.as_ref(), &x.shape()[1..], "it must match one row of x")?;
        if let Some(indices) = state_batch_indices {
            check::indices("state_batch_indices", &indices.raw)?;
            check::shape("state_batch_indices", &indices.raw, &[batch], "it holds a slot for each row of x")?;
        }
        let choice = choose::route("selective_state_update", stream.properties(), Forced::read(options.route)?, None)?;
        let sizes = [batch, heads, head_size, state_size];
        Ok(Self { stream, inputs: *inputs, sizes, groups, softplus: options.dt_softplus, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The output: x's shape and dtype.
    pub fn out_spec(&self) -> TensorSpec {
        self.inputs.x.spec()
    }

    /// The workspace that [`Self::run`] needs for these outputs. It is 0 unless a tensor is not aligned to its
    /// elements, or the output or the indices have gaps.
    pub fn workspace_bytes(&self, outputs: &UpdateOutputs<'_>) -> Result<usize> {
        self.check_shapes(outputs)?;
        Ok(Staging::measure(self.stream, |staging| self.stage(staging, outputs)))
    }

    /// Queues the step. A `workspace` is any dense tensor with enough bytes; without one, it allocates what it needs.
    pub fn run(&self, outputs: &mut UpdateOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check_shapes(outputs)?;
        let (stream, UpdateOutputs { state, out }) = (self.stream, &*outputs);
        let written = [("state", Some(&state.raw)), ("out", Some(&out.raw)), ("workspace", raw(&workspace))];
        check::writable(&written, &[&self.inputs.named()], stream.device())?;
        if let Some(indices) = &self.inputs.state_batch_indices {
            check::slots("state_batch_indices", indices, "state", state.shape()[0])?;
        }
        let describe = |staging: &mut Staging<'_>| self.stage(staging, outputs);
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            Staging::run(stream, workspace, describe, |call| match stream.device() {
                _ if call.batch == 0 => Ok(()),
                Device::Cuda(_) => decode::update(stream, call),
                Device::Cpu => cpu::update(call),
            })
        }
    }

    fn has_heads(&self) -> bool {
        self.inputs.x.shape().len() == 3
    }

    fn check_shapes(&self, UpdateOutputs { state, out }: &UpdateOutputs<'_>) -> Result<()> {
        let [batch, heads, head_size, state_size] = self.sizes;
        let given = state.shape().first().copied().unwrap_or(batch);
        let slots = if self.inputs.state_batch_indices.is_some() { given } else { given.max(batch) };
        let expected: &[_] =
            if self.has_heads() { &[slots, heads, head_size, state_size] } else { &[slots, head_size, state_size] };
        let (x, b) = (self.inputs.x.shape(), self.inputs.b.shape());
        check::float("state", &state.raw)?;
        check::shape("state", &state.raw, expected, format_args!("x has shape {x:?} and B {b:?}"))?;
        ensure!(state.raw.is_aligned(), "state is updated in place, so it must be aligned to its elements");
        check::spec(("out", Some(&out.raw)), self.out_spec())
    }

    fn stage(&self, staging: &mut Staging<'_>, outputs: &UpdateOutputs<'_>) -> UpdateCall {
        let ([batch, heads, head_size, state_size], inputs) = (self.sizes, &self.inputs);
        let with_heads = |view: RawView, at| if self.has_heads() { view } else { view.with_unit_dimension(at) };
        let mut input = |view: &View<'_>, at| staging.input(with_heads(view.raw, at), Need::Any);
        UpdateCall {
            batch,
            heads,
            head_size,
            groups: self.groups,
            state_size,
            softplus: self.softplus,
            state: with_heads(outputs.state.raw, 1),
            x: input(&inputs.x, 1),
            dt: input(&inputs.dt, 1),
            a: input(&inputs.a, 0),
            b: input(&inputs.b, 1),
            c: input(&inputs.c, 1),
            d: inputs.d.as_ref().map(|d| input(d, 0)),
            z: inputs.z.as_ref().map(|z| input(z, 1)),
            dt_bias: inputs.dt_bias.as_ref().map(|bias| input(bias, 0)),
            slots: inputs.state_batch_indices.as_ref().map(|view| staging.input(view.raw, Need::Flat)),
            out: staging.output(with_heads(outputs.out.raw, 1), Need::Flat),
        }
    }
}
