//! The forward, over whole sequences or a cache.

use super::super::call::{Call, ForwardCall, Shape};
use super::super::portable;
use super::decode::Decode;
use super::launcher::{Launcher, result_rows};
use super::passes::{Pass, Side};
use super::scratch::ForwardScratch;
use super::{has_too_many, keys};
use crate::kernels::attention::cache::CacheSlots;
use crate::kernels::attention::hopper::{PassParams, TileTable, UNBOUNDED};
use crate::ops::params::dense_array;
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Error, Result, Stream};

/// With smaller boxes the copy engine falls behind the products.
const FAST_BOX_ROWS: usize = 8;
/// The portable forward has at least this share of the tuned one's rate, and can split the keys to keep it.
const PORTABLE_RATE: f32 = 0.55;
/// With no more keys than this, splitting them gains nothing.
const FEW_KEYS: usize = 1024;

/// Its rows have the same bits whichever kernels run.
pub(in super::super) struct Forward {
    shape: Shape,
    decode: Option<Decode>,
}

impl Forward {
    /// For queries that see at most `reach` keys between them.
    pub fn new(shape: &Shape, reach: usize) -> Self {
        Self { shape: *shape, decode: portable::has_few_rows(shape).then(|| Decode::new(shape, reach)) }
    }

    /// Whether it can take this call, which has a key and meets [`super::why_untuned`] but for its number of keys.
    pub fn fits(call: &Call) -> bool {
        let shape = &call.shape;
        !has_too_many(shape, shape.queries, shape.heads) && shape.keys < UNBOUNDED as usize && keys::are_mappable(call)
    }

    /// Whether it is faster over a cache than the portable forward.
    pub fn is_faster(shape: &Shape, gpu: &DeviceProperties, reach: usize, page_size: Option<usize>) -> bool {
        let pass = Pass::forward(shape);
        // A packed sequence ends in half a tile on average, and is never split.
        let items =
            if shape.packed { pass.items(shape) - (shape.sequences / 2 + 1) * shape.heads } else { pass.items(shape) };
        let all_rows = if reach > FEW_KEYS && !shape.packed { items.max(gpu.multiprocessors) } else { items };
        let used = (shape.batch * shape.queries * shape.heads) as f32 / (all_rows * pass.rows) as f32;
        !portable::has_few_rows(shape) && used > PORTABLE_RATE && keys::box_rows(pass.step, page_size) >= FAST_BOX_ROWS
    }

    /// What a call gets that must keep these kernels' bits, and that they do not [`Self::fits`].
    pub fn refusal() -> Error {
        let limits = "under 2^29 keys in a sequence, and k and v within 2^31 times the common divisor of their strides";
        Error::NotImplemented(format!("batch_invariant needs {limits}"))
    }

    /// Whether it can check the indices of a cache that gets no new keys, given room for the verdicts.
    pub fn judges(&self) -> bool {
        self.decode.is_some()
    }

    pub fn workspace_bytes(&self) -> usize {
        match &self.decode {
            Some(decode) => decode.workspace_bytes(),
            None => Arena::measure(|arena| ForwardScratch::carve(arena, &self.shape)),
        }
    }

    /// # Safety
    /// The call keeps the promises of [`super::super::call`], has this plan's shape and [`Self::fits`]. `slots`
    /// describes its keys, with the new ones stored. Its verdicts have been found, unless this `judges`.
    pub unsafe fn run(
        &self,
        stream: &Stream,
        gpu: &DeviceProperties,
        call: &Call,
        slots: CacheSlots,
        out: &ForwardCall,
    ) -> Result<()> {
        let (launcher, shape) = (Launcher { stream, gpu, call }, &self.shape);
        let pass = Pass::forward(shape);
        let (walked, places) = keys::describe(stream, call, slots, pass.step)?;
        let params = |table| PassParams {
            walked,
            places,
            results: [result_rows(&out.o); 2],
            sinks: dense_array(&call.sinks),
            lse: RawView::ptr_or_null(&out.lse),
            ..launcher.params(&pass, table)
        };
        if let Some(decode) = &self.decode {
            // SAFETY: the caller's promises.
            return unsafe { decode.run(&launcher, params(TileTable::default()), out.workspace) };
        }
        let ForwardScratch { tickets, table } = ForwardScratch::carve(&mut Arena::new(out.workspace), shape);
        // With one tile for each head of a dense batch, all items are alike.
        let needs_tickets = pass.items(shape) > gpu.multiprocessors && (shape.packed || shape.queries > pass.rows);
        let params = PassParams {
            kept: launcher.maps(&pass, Side::Queries, None)?,
            tickets: if needs_tickets { tickets } else { DevicePtr::NULL },
            ..params(table)
        };
        // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape.
        unsafe {
            if shape.packed {
                launcher.list_tiles(&[table], tickets, out.results())?;
            } else if needs_tickets {
                stream.zero(tickets, size_of::<i32>())?;
            }
            launcher.run(&pass, &params, shape.packed || !needs_tickets)
        }
    }
}

/// A decode step is bound by memory. Unless its bits must be those of a prefill, it splits the keys over the SMs.
fn splits_keys(shape: &Shape) -> bool {
    portable::has_few_rows(shape) && !shape.invariant
}

pub(in super::super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    match splits_keys(shape) {
        true => portable::forward_workspace_bytes(shape, gpu),
        false => Forward::new(shape, shape.keys).workspace_bytes(),
    }
}

/// # Safety
/// The call keeps the promises of [`super::super::call`].
pub(in super::super) unsafe fn forward(
    stream: &Stream,
    gpu: &DeviceProperties,
    call: &Call,
    out: &ForwardCall,
) -> Result<()> {
    let shape = &call.shape;
    // SAFETY: the caller's promises. The portable forward needs a workspace only to split the keys.
    unsafe {
        if !splits_keys(shape) && Forward::fits(call) {
            let slots = portable::full_cache(call);
            let slots = CacheSlots { sequences: if shape.packed { 0 } else { shape.batch as i32 }, ..slots };
            return Forward::new(shape, shape.keys).run(stream, gpu, call, slots, out);
        }
        if shape.invariant {
            return Err(Forward::refusal());
        }
        portable::forward(stream, gpu, call, out).and_then(|()| call.packed(out.results()).check(stream))
    }
}
