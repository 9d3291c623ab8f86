//! Attention over a cache, on a GPU. It stores the new keys and then runs a forward. Both routes decode with the portable
//! one, since a step waits for memory, whichever instructions multiply.

pub(super) mod indices;
pub(super) mod paged;
pub(super) mod rotary;

use super::cached::Cached;
use super::call::{Cache, Call, Filled, ForwardCall, Shape};
use super::hopper;
use super::portable::{Forward, Splits, check_limits, is_decode};
use crate::device::Launch;
use crate::kernels::attention::cache::{APPEND_THREADS, CacheAppend, CacheAppendParams, CacheSlots, JUDGE_THREADS};
use crate::kernels::{CACHE_APPEND, CACHE_JUDGE};
use crate::op::Declared;
use crate::ops::params::token_rows;
use crate::tensor::{Arena, RawView};
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream};

/// The most new tokens that a decode kernel stores itself. Each costs it a wait for memory, where a launch costs a few.
const FEW_TOKENS: usize = 4;
/// The same where the keys are split, since no block that reads them then has to wait.
const FEW_TOKENS_IN_PARTS: usize = 8;
/// Each block of a decode compares its pages with those that all sequences write. With more, a launch that does so once
/// for each sequence is faster.
const FEW_SEQUENCES: usize = 128;

/// Why a call on a GPU of compute capability 9.0 does not count as tuned. `aligned` is [`Cache::aligned`].
pub(super) fn why_untuned(shape: &Shape, aligned: bool) -> Option<&'static str> {
    if shape.dtype == DType::F32 {
        Some("the tensor cores need bf16 or fp16 inputs")
    } else {
        (!aligned).then_some("the caches' addresses and strides are not positive multiples of 16 bytes")
    }
}

fn added(cache: &Cache) -> usize {
    cache.new.map_or(0, |(keys, _)| keys.shape()[1])
}

/// The kernels that read the cache.
enum Plan {
    NoQueries,
    Portable(Forward),
    Tuned(hopper::Forward),
    /// The call must have the tuned forward's bits, and that cannot take it.
    Refused,
}

impl Plan {
    fn new(gpu: &DeviceProperties, call: &Call, cache: &Cache) -> Self {
        let shape = &call.shape;
        if shape.queries == 0 {
            return Self::NoQueries;
        }
        let (longest, chosen) = match cache.filled {
            Filled::Each(filled) => (filled + added(cache), Splits::Even),
            Filled::Given(_) if shape.packed => (shape.keys, Splits::AtMost(1)),
            Filled::Given(_) => (shape.keys, Splits::ByLength),
        };
        let reach = longest.min(indices::reach(shape, &call.rule));
        let page_size = cache.block_table.map(|_| call.k.shape()[1]);
        if cache.tuned && reach > 0 && (shape.invariant || hopper::Forward::is_faster(shape, gpu, reach, page_size)) {
            if hopper::Forward::fits(call) {
                return Self::Tuned(hopper::Forward::new(shape, reach));
            } else if shape.invariant {
                return Self::Refused;
            }
        }
        let splits = cache.splits.filter(|_| !shape.packed).map_or(chosen, Splits::AtMost);
        let plan = Forward::new(shape, gpu, reach, splits);
        Self::Portable(if cache.tuned { plan.tuned() } else { plan })
    }

    /// Whether the new keys take a launch of their own.
    fn appends_first(&self, shape: &Shape, cache: &Cache) -> bool {
        let few = |plan: &Forward| if plan.is_split() { FEW_TOKENS_IN_PARTS } else { FEW_TOKENS };
        cache.new.is_some() && !matches!(self, Self::Portable(plan) if is_decode(shape) && added(cache) <= few(plan))
    }

    /// Takes the kernels' own workspace, and then the verdicts if the sequences are checked before the keys are stored or
    /// read. Without a row or page that two of them could share, each thread that stores sees a fault by itself, and the
    /// portable forward reports it.
    fn carve_verdicts(&self, arena: &mut Arena, shape: &Shape, cache: &Cache) -> Option<DevicePtr> {
        let may_share = cache.entries.is_some() || cache.block_table.is_some();
        let is_crowded = cache.new.is_some() && cache.block_table.is_some() && shape.sequences > FEW_SEQUENCES;
        let (bytes, is_needed) = match self {
            Self::Portable(plan) => {
                (plan.workspace_bytes(), is_crowded || may_share && self.appends_first(shape, cache))
            }
            Self::Tuned(plan) => (plan.workspace_bytes(), has_indices(cache)),
            Self::NoQueries | Self::Refused => (0, has_indices(cache)),
        };
        arena.take_bytes(bytes);
        is_needed.then(|| arena.take::<i32>(shape.sequences))
    }
}

fn has_indices(cache: &Cache) -> bool {
    let arrays = [&cache.entries, &cache.leftpad, &cache.block_table];
    matches!(cache.filled, Filled::Given(_)) || arrays.iter().any(|array| array.is_some())
}

fn slots(stream: &Stream, call: &Call, cache: &Cache, verdicts: Option<DevicePtr>) -> Result<CacheSlots> {
    let (filled, all_filled) = cache.filled.parts();
    let site = || match call.shape.packed {
        true => stream.fault_site("flash_attn_varlen_func", indices::explain_packed),
        false => stream.fault_site(Cached::FUNCTION, indices::explain),
    };
    let faults = has_indices(cache).then(site).transpose()?;
    Ok(CacheSlots {
        filled,
        entries: RawView::ptr_or_null(&cache.entries),
        leftpad: RawView::ptr_or_null(&cache.leftpad),
        block_table: RawView::ptr_or_null(&cache.block_table),
        verdicts: verdicts.unwrap_or(DevicePtr::NULL),
        faults: faults.unwrap_or_default(),
        pages: cache.block_table.map_or(0, |table| table.shape()[1] as i64),
        all_filled,
        added: added(cache) as i32,
        capacity: call.shape.keys as i32,
        // No index reaches further.
        entry_count: i32::try_from(call.k.shape()[0]).unwrap_or(i32::MAX),
        page_size: call.k.shape()[1] as i32,
        sequences: call.shape.sequences as i32,
        reach: indices::reach(&call.shape, &call.rule) as i32,
        aligned: cache.aligned,
        from_first: call.walks_from_first(),
    })
}

/// The addresses in `call` and `cache` must not be followed.
pub(super) fn workspace_bytes(gpu: &DeviceProperties, call: &Call, cache: &Cache) -> usize {
    Arena::measure(|arena| Plan::new(gpu, call, cache).carve_verdicts(arena, &call.shape, cache))
}

/// # Safety
/// The call keeps the promises of [`super::call`].
pub(super) unsafe fn forward(
    stream: &Stream,
    gpu: &DeviceProperties,
    call: &Call,
    cache: &Cache,
    out: &ForwardCall,
) -> Result<()> {
    let shape = &call.shape;
    check_limits(shape)?;
    let plan = Plan::new(gpu, call, cache);
    if matches!(plan, Plan::Refused) {
        return Err(hopper::Forward::refusal());
    }
    let verdicts = plan.carve_verdicts(&mut Arena::new(out.workspace), shape, cache);
    let slots = slots(stream, call, cache, verdicts)?;
    if verdicts.is_some() && !matches!(&plan, Plan::Tuned(plan) if plan.judges() && cache.new.is_none()) {
        // A long prefill has many pages to compare.
        let threads = JUDGE_THREADS as usize * if added(cache) > 4 * JUDGE_THREADS as usize { 2 } else { 1 };
        // SAFETY: the caller's promises. The kernel reads only the indices, and there is a verdict for each block.
        unsafe { stream.launch(&CACHE_JUDGE, Launch::linear(shape.sequences, threads, 0), &slots) }?;
    }
    let pieces = |size: usize| (size * shape.dtype.size() / 16) as i32;
    let mut append = cache.new.map(|(new_keys, new_values)| CacheAppend {
        new_keys: token_rows(&new_keys),
        new_values: token_rows(&new_values),
        keys: token_rows(&call.k),
        values: token_rows(&call.v),
        key_pieces: pieces(shape.key_size),
        pieces: pieces(shape.key_size + shape.value_size),
    });
    if let Some(append) = append.take_if(|_| plan.appends_first(shape, cache)) {
        let (rows, threads) = (shape.batch * added(cache) * shape.key_heads, APPEND_THREADS as usize);
        let params = CacheAppendParams { append, slots, rows: rows as i64, key_heads: shape.key_heads as i32 };
        let launch = Launch::linear((rows * append.pieces as usize).div_ceil(threads), threads, 0);
        // SAFETY: the caller's promises. The kernel skips slots past the capacity and entries outside the cache.
        unsafe { stream.launch(&CACHE_APPEND, launch, &params) }?;
    }
    // SAFETY: the caller's promises. The limits were checked, and only a portable decode has its append left.
    unsafe {
        match plan {
            Plan::Portable(plan) => plan.run(stream, call, slots, append, out),
            Plan::Tuned(plan) => plan.run(stream, gpu, call, slots, out),
            Plan::NoQueries | Plan::Refused => Ok(()),
        }
    }
}
