//! A checked scan with its route: stages the tensors of each pass, and hands them over.

use super::call::{BackwardCall, Call, ForwardCall, Shape, SpanRequest, Spans};
use super::problem::{Problem, STATES};
use super::{GradientOutputs, Inputs, OutputGradients, cpu, hopper, portable, sizes, span_table};
use crate::op::check::raw;
use crate::op::choose::Target;
use crate::op::stage::{Need, Staging};
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Stream, ViewMut};

pub(super) struct Scanner<'a> {
    pub stream: &'a Stream,
    pub target: Target<'a>,
    pub inputs: &'a Inputs<'a>,
    pub problem: Problem,
}

/// A forward whose tensors are all as its route needs them.
pub(super) struct StagedForward {
    call: Call,
    out: ForwardCall,
    request: Option<SpanRequest>,
}

/// Whether a forward with a tape is followed by one without, which [aligns](ForwardCall::is_aligned) the chunks.
fn scans_twice(shape: &Shape) -> bool {
    shape.batch_invariant && shape.has_seq_idx
}

impl StagedForward {
    /// Where the route writes its output.
    pub(super) fn out(&self) -> RawView {
        self.out.out
    }

    /// The int32 at which the last span ends. A GPU leaves 0 there after a fault.
    pub(super) fn last_offset(&self) -> DevicePtr {
        self.out.spans.as_ref().map_or(DevicePtr::NULL, |spans| spans.offsets.add_bytes(spans.count * size_of::<i32>()))
    }
}

impl Scanner<'_> {
    pub(super) fn tape_bytes(&self) -> usize {
        let shape = &self.problem.shape;
        match self.target {
            Target::Hopper(gpu) => hopper::tape_bytes(shape, gpu),
            Target::Portable(gpu) => portable::tape_bytes(shape, gpu),
            Target::Cpu => cpu::tape_bytes(shape),
        }
    }

    /// `request` is staged already, and comes with the dtype in which its states were asked for.
    pub(super) fn stage_forward(
        &self,
        staging: &mut Staging<'_>,
        out: RawView,
        final_states: Option<&RawView>,
        tape: Option<DevicePtr>,
        request: Option<(SpanRequest, DType)>,
    ) -> StagedForward {
        let call = self.problem.stage(staging, self.inputs);
        let (shape, taped) = (&call.shape, tape.is_some());
        let spans = shape.spans.zip(request).map(|(count, (request, dtype))| {
            let ids = self.inputs.seq_idx.filter(|_| !matches!(request, SpanRequest::Sequences { .. }));
            Spans {
                count,
                offsets: staging.reserve((count + 1) * size_of::<i32>()),
                ids: ids.map(|ids| staging.input(ids.raw, Need::Flat)),
                destinations: staging.reserve(count * size_of::<DevicePtr>()),
                state_dtype: sizes::stored(dtype),
            }
        });
        let workspace_bytes = |taped| match self.target {
            Target::Hopper(gpu) => hopper::forward_workspace_bytes(shape, gpu, taped),
            Target::Portable(gpu) => portable::forward_workspace_bytes(shape, gpu, taped),
            Target::Cpu => 0,
        };
        let out = ForwardCall {
            out: match self.problem.shape.tokens {
                0 => staging.scratch(call.x.spec()),
                _ => staging.output(out, Need::Dense(shape.dtype)),
            },
            final_states: final_states.map(|view| staging.output(*view, STATES)),
            spans,
            tape,
            workspace: staging.reserve(workspace_bytes(taped).max(workspace_bytes(taped && !scans_twice(shape)))),
        };
        StagedForward { call, out, request: request.map(|(request, _)| request) }
    }

    /// # Safety
    /// The tensors passed their checks, and their staged copies are filled.
    pub(super) unsafe fn forward(&self, StagedForward { call, out, request }: &StagedForward) -> Result<()> {
        let (stream, request) = (self.stream, request.as_ref());
        // SAFETY: staging kept the promises that routes rely on, and `prepare` keeps those of the spans.
        unsafe {
            self.make_ids(call)?;
            let scan = |out: &ForwardCall| match self.target {
                Target::Hopper(gpu) => hopper::forward(stream, gpu, call, out),
                Target::Portable(gpu) => portable::forward(stream, gpu, call, out),
                Target::Cpu => cpu::forward(call, out, request),
            };
            let route = || match out.tape.is_some() && scans_twice(&call.shape) {
                true => scan(out).and_then(|()| scan(&ForwardCall { tape: None, ..*out })),
                false => scan(out),
            };
            if matches!(self.target, Target::Cpu) {
                return route();
            }
            if let Some((request, spans)) = request.zip(out.spans.as_ref()) {
                span_table::prepare(self, &call.shape, request, spans, &out.out)?;
                route()?;
                span_table::finish(stream, &call.shape, request, spans)?;
            } else {
                route()?;
            }
            self.check_on_gpu(call, out, request)
        }
    }

    pub(super) fn stage_backward(
        &self,
        staging: &mut Staging<'_>,
        tape: DevicePtr,
        incoming: &OutputGradients<'_>,
        gradients: &GradientOutputs<'_>,
    ) -> (Call, BackwardCall) {
        let (call, shape) = (self.problem.stage(staging, self.inputs), &self.problem.shape);
        let [da, dd, d_dt_bias] = [&gradients.a, &gradients.d, &gradients.dt_bias]
            .map(|view| raw(view).map(|view| staging.output(*view, Need::Flat)));
        let out = BackwardCall {
            dx: staging.required(&gradients.x, call.x),
            d_dt: staging.required(&gradients.dt, call.dt),
            db: staging.required(&gradients.b, call.b),
            dc: staging.required(&gradients.c, call.c),
            dz: call.z.map(|z| staging.required(&gradients.z, z)),
            da,
            dd,
            d_dt_bias,
            d_initial_states: raw(&gradients.initial_states).map(|view| staging.output(*view, STATES)),
            d_final_states: incoming.final_states.map(|view| staging.input(view.raw, STATES)),
            d_out: match incoming.out {
                Some(view) => staging.input(view.raw, Need::Rows(shape.dtype)),
                None => staging.constant(call.x.spec(), 0.0),
            },
            tape,
            workspace: staging.reserve(match self.target {
                Target::Hopper(gpu) => hopper::backward_workspace_bytes(shape, gpu),
                Target::Portable(gpu) => portable::backward_workspace_bytes(shape, gpu),
                Target::Cpu => cpu::backward_workspace_bytes(shape),
            }),
        };
        (call, out)
    }

    /// # Safety
    /// As for [`Self::forward`], which wrote the tape for the same problem.
    pub(super) unsafe fn backward(&self, (call, out): &(Call, BackwardCall)) -> Result<()> {
        // SAFETY: staging kept the promises that routes rely on, and the caller vouches for the tape.
        unsafe {
            match self.target {
                Target::Hopper(gpu) => hopper::backward(self.stream, gpu, call, out),
                Target::Portable(gpu) => portable::backward(self.stream, gpu, call, out),
                // The other routes keep the sequences on their tapes.
                Target::Cpu => self.make_ids(call).and_then(|()| cpu::backward(call, out)),
            }
        }
    }
}

/// States in which spans leave their results, as a [`SpanRequest`] holds them.
pub(super) fn stage_states(staging: &mut Staging<'_>, states: &ViewMut<'_>) -> RawView {
    staging.output(states.raw, Need::Dense(sizes::stored(states.dtype())))
}
