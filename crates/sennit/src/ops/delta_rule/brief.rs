//! Launches the kernels for the brief sequences of a packed batch, which both GPU routes then leave out.
//!
//! A chunk's record on the tape holds a whole state, however few its tokens are. These sequences need none, so the tape
//! of a batch with many of them follows its tokens. The kernels run after the route's.

use super::call::{BackwardCall, Call, ForwardCall, Shape};
use super::portable::{self, GatePartials};
use super::recurrence::recurrence;
use crate::device::{Kernel, Launch};
use crate::kernels::delta_rule::brief::{
    BRIEF_FIXED_BYTES, BRIEF_KEY_TABLES, BRIEF_PAIR_BYTES, BRIEF_THREADS, BRIEF_TOKEN_BYTES, BRIEF_TOKENS,
    BRIEF_VALUE_TABLES, BriefParams, UNROLLED_TOKENS,
};
use crate::kernels::{
    GDN_BRIEF_BACKWARD, GDN_BRIEF_BACKWARD_8, GDN_BRIEF_FORWARD, GDN_BRIEF_FORWARD_8, KDA_BRIEF_BACKWARD,
    KDA_BRIEF_FORWARD, KDA_BRIEF_FORWARD_8,
};
use crate::ops::params::{dense_array, token_rows};
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// With fewer sequences the launches cost more than the chunks, and with a longer mean the kernels themselves do.
const FEWEST_SEQUENCES: usize = 64;
const LONGEST_MEAN: usize = 16;

/// Each launch takes sequences of up to so many tokens, with so many blocks for each SM.
const LAUNCHES: [(i32, usize); 3] = [(UNROLLED_TOKENS, 24), (16, 6), (BRIEF_TOKENS, 3)];

/// For [`Shape::brief_tokens`], of a call that starts from no state.
pub(super) fn tokens(shape: &Shape) -> usize {
    let pays = shape.packed && shape.sequences >= FEWEST_SEQUENCES && shape.tokens <= LONGEST_MEAN * shape.sequences;
    if pays && portable::chunked::serves(shape) { BRIEF_TOKENS as usize } else { 0 }
}

/// How many blocks share each key head's sequences.
fn turns(shape: &Shape, gpu: &DeviceProperties, depth: usize) -> usize {
    (depth * gpu.multiprocessors / shape.key_heads).clamp(1, shape.sequences)
}

/// The launches use it in turn.
struct Scratch {
    tables: DevicePtr,
    key_sums: DevicePtr,
    partials: GatePartials,
}

impl Scratch {
    fn carve(arena: &mut Arena, shape: &Shape, gpu: &DeviceProperties, states: bool, backward: bool) -> Self {
        let rows = LAUNCHES.iter().map(|&(most, depth)| most as usize * turns(shape, gpu, depth));
        let rows = rows.max().unwrap_or(0) * shape.key_heads;
        let columns = BRIEF_KEY_TABLES as usize * shape.key_size + BRIEF_VALUE_TABLES as usize * shape.value_size;
        let width = if shape.scalar_gate { BRIEF_TOKENS as usize } else { shape.key_size };
        let extra_rows = turns(shape, gpu, LAUNCHES[0].1);
        let mut take = |wanted, floats| if wanted { arena.take::<f32>(floats) } else { DevicePtr::NULL };
        Self {
            tables: take(states, rows * columns),
            key_sums: take(backward, rows * 2 * shape.key_size),
            partials: GatePartials {
                data: take(backward, extra_rows * shape.value_heads * 2 * width),
                width,
                extra_rows,
            },
        }
    }
}

/// `states` is whether the pass reads or writes any. It starts where the route's workspace does.
pub(super) fn workspace_bytes(shape: &Shape, gpu: Option<&DeviceProperties>, states: bool, backward: bool) -> usize {
    let gpu = gpu.filter(|_| shape.brief_tokens > 0);
    gpu.map_or(0, |gpu| Arena::measure(|arena| Scratch::carve(arena, shape, gpu, states, backward)))
}

fn params(call: &Call, states: &[Option<RawView>]) -> BriefParams {
    BriefParams {
        inputs: recurrence(call),
        offsets: dense_array(&call.cu_seqlens),
        values_first: (portable::state_strides(&call.shape, states).0 == 1).into(),
        ..Default::default()
    }
}

/// # Safety
/// As for [`Stream::launch`], with a scratch that was carved for this shape.
unsafe fn launch(
    stream: &Stream,
    gpu: &DeviceProperties,
    shape: &Shape,
    [unrolled, rolled]: [&'static Kernel<BriefParams>; 2],
    mut params: BriefParams,
) -> Result<()> {
    for (most, depth) in LAUNCHES {
        let bytes = BRIEF_FIXED_BYTES + most * (BRIEF_TOKEN_BYTES + most * BRIEF_PAIR_BYTES);
        let grid = [turns(shape, gpu, depth), shape.key_heads, 1];
        params.most = most;
        let kernel = if most == UNROLLED_TOKENS { unrolled } else { rolled };
        // SAFETY: the caller's promises, and the kernel clamps the offsets.
        unsafe {
            stream.launch(kernel, Launch { grid, ..Launch::linear(1, BRIEF_THREADS as usize, bytes as usize) }, &params)
        }?;
        params.fewest = most + 1;
    }
    Ok(())
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(stream: &Stream, call: &Call, out: &ForwardCall) -> Result<()> {
    let shape = &call.shape;
    let Some(gpu) = stream.properties().filter(|_| shape.brief_tokens > 0) else { return Ok(()) };
    let scratch = Scratch::carve(&mut Arena::new(out.workspace), shape, gpu, out.final_state.is_some(), false);
    let params = BriefParams {
        result: out.o.ptr,
        beta_active: RawView::ptr_or_null(&out.beta_active),
        last_state: RawView::ptr_or_null(&out.final_state),
        tables: scratch.tables,
        ..params(call, &[out.final_state])
    };
    let kernels = if shape.scalar_gate {
        [&GDN_BRIEF_FORWARD_8, &GDN_BRIEF_FORWARD]
    } else {
        [&KDA_BRIEF_FORWARD_8, &KDA_BRIEF_FORWARD]
    };
    // SAFETY: the caller's promises.
    unsafe { launch(stream, gpu, shape, kernels, params) }
}

/// # Safety
/// As for [`forward`]. The route has written dA_log and ddt_bias of the other sequences.
pub(super) unsafe fn backward(stream: &Stream, call: &Call, out: &BackwardCall) -> Result<()> {
    let (shape, states) = (&call.shape, [out.d_final_state, out.d_initial_state]);
    let Some(gpu) = stream.properties().filter(|_| shape.brief_tokens > 0) else { return Ok(()) };
    let Scratch { tables, key_sums, partials } =
        Scratch::carve(&mut Arena::new(out.workspace), shape, gpu, states.iter().any(Option::is_some), true);
    let sums_gates = portable::wants_gate_sums(out);
    let params = BriefParams {
        result: out.dv.ptr,
        d_final_state: RawView::ptr_or_null(&out.d_final_state),
        last_state: RawView::ptr_or_null(&out.d_initial_state),
        tables,
        d_o: token_rows(&out.d_o),
        dq: out.dq.ptr,
        dk: out.dk.ptr,
        dg: dense_array(&Some(out.dg)),
        d_beta: dense_array(&Some(out.d_beta)),
        key_sums,
        gate_partials: if sums_gates { partials.data } else { DevicePtr::NULL },
        ..params(call, &states)
    };
    let kernels =
        if shape.scalar_gate { [&GDN_BRIEF_BACKWARD_8, &GDN_BRIEF_BACKWARD] } else { [&KDA_BRIEF_BACKWARD; 2] };
    // SAFETY: the caller's promises, and the partials start as zeros.
    unsafe {
        if sums_gates {
            stream.zero(
                partials.data,
                partials.extra_rows * shape.value_heads * partials.width * size_of::<[f32; 2]>(),
            )?;
        }
        launch(stream, gpu, shape, kernels, params)?;
        portable::sum_gates(stream, call, out, DevicePtr::NULL, partials)
    }
}
