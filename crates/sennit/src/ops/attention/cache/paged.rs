//! A packed batch whose keys lie in pages. Their offsets become the counts that a cache has.

use super::super::call::{Cache, Call, Filled, ForwardCall, Rule, Shape};
use super::super::offsets::Packed;
use crate::device::Launch;
use crate::kernels::CACHE_COUNT;
use crate::kernels::attention::cache::{APPEND_THREADS, CacheCountParams};
use crate::op::stage::Staging;
use crate::tensor::RawView;
use crate::{DType, Device, Result, Stream, TensorSpec};

pub(in super::super) struct Paged {
    offsets: RawView,
    counts: RawView,
}

impl Paged {
    /// Of all sequences together, which may share pages.
    pub const MOST_KEYS: usize = i32::MAX as usize;

    /// `offsets` are dense int32, and not empty.
    pub fn stage(staging: &mut Staging<'_>, offsets: RawView, cache: &mut Cache) -> Self {
        let counts = staging.scratch(TensorSpec::of(DType::I32, &[offsets.shape()[0] - 1]));
        cache.filled = Filled::Given(counts);
        Self { offsets, counts }
    }

    /// # Safety
    /// Both tensors are alive on the stream's device, and there is a sequence.
    pub unsafe fn count(&self, stream: &Stream) -> Result<()> {
        let (offsets, counts, sequences) = (self.offsets.ptr, self.counts.ptr, self.counts.shape()[0]);
        if stream.device() != Device::Cpu {
            let (params, threads) =
                (CacheCountParams { offsets, counts, sequences: sequences as i32 }, APPEND_THREADS as usize);
            // SAFETY: the caller's promise, and there is one offset more than there are counts.
            return unsafe {
                stream.launch(&CACHE_COUNT, Launch::linear(sequences.div_ceil(threads), threads, 0), &params)
            };
        }
        for i in 0..sequences {
            // SAFETY: likewise, and staging aligned both.
            unsafe {
                let [start, end] = offsets.as_ptr::<i32>().add(i).cast::<[i32; 2]>().read();
                counts.as_ptr::<i32>().add(i).write(end - start);
            }
        }
        Ok(())
    }

    /// Checks both sides' offsets after the pass. The route has held each sequence's keys to its pages.
    ///
    /// # Safety
    /// The call keeps the promises of [`super::super::call`].
    pub unsafe fn check(&self, stream: &Stream, call: &Call, out: &ForwardCall) -> Result<()> {
        let shape = &Shape { keys: Self::MOST_KEYS, ..call.shape };
        let rule = &Rule { longest: [call.rule.longest[0], Self::MOST_KEYS], ..call.rule };
        let packed = Packed { shape, rule, offsets: [call.cu_seqlens_q, Some(self.offsets)], results: out.results() };
        // SAFETY: the caller's promise.
        unsafe { packed.check(stream) }
    }
}
