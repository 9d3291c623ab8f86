//! What a caller passes and gets. Start from a constructor and set fields, as later releases may add more.

use crate::op::{Field, Owned, Slot, Tensors, field, tensors};
use crate::tensor::RawView;
use crate::{Result, Route, Tensor, View, ViewMut};

/// Queries, keys and values, on one device, in one dtype (bf16, fp16 or fp32) and with any strides.
///
/// H is the query heads and Hk the key heads, which divide H. The head sizes D and Dv are multiples of 8 up to 256.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Inputs<'a> {
    /// `[B, Tq, H, D]`, or `[Nq, H, D]` if packed.
    pub q: View<'a>,
    /// `[B, Tk, Hk, D]`, or `[Nk, Hk, D]` if packed.
    pub k: View<'a>,
    /// `[B, Tk, Hk, Dv]`, or `[Nk, Hk, Dv]` if packed.
    pub v: View<'a>,
    /// Where the sequences of a packed batch lie.
    pub packing: Option<Packing<'a>>,
}

impl<'a> Inputs<'a> {
    /// A batch whose sequences have the same length.
    pub fn new(q: View<'a>, k: View<'a>, v: View<'a>) -> Self {
        Self { q, k, v, packing: None }
    }

    /// Sequences of any lengths, one after another.
    pub fn packed(q: View<'a>, k: View<'a>, v: View<'a>, packing: Packing<'a>) -> Self {
        Self { q, k, v, packing: Some(packing) }
    }
}

impl Tensors for Inputs<'_> {
    const FIELDS: &'static [Field] = &[
        field!(q: View),
        field!(k: View),
        field!(v: View),
        field!(cu_seqlens_q: Option<View> = I32),
        field!(cu_seqlens_k: Option<View> = I32),
    ];

    fn views(&self) -> impl Iterator<Item = Option<&RawView>> + Clone {
        let offsets = self.packing.as_ref().map(|packing| (&packing.cu_seqlens_q.raw, &packing.cu_seqlens_k.raw));
        let (of_q, of_k) = offsets.unzip();
        [self.q.get(), self.k.get(), self.v.get(), of_q, of_k].into_iter()
    }

    /// Tensors say nothing of the longest sequence, so its bounds are the loosest.
    fn build(mut next: impl FnMut() -> Result<Option<RawView>>) -> Result<Self> {
        let (q, k, v) = (Slot::filled(next()?), Slot::filled(next()?), Slot::filled(next()?));
        let offsets = next()?.map(View::new).zip(next()?.map(View::new));
        Ok(Self { q, k, v, packing: offsets.map(|(of_q, of_k)| Packing::new(of_q, of_k, usize::MAX, usize::MAX)) })
    }
}

/// Sequence n owns the rows from offset n up to offset n + 1. Offsets start at 0 and never decrease.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Packing<'a> {
    /// S + 1 int32 offsets into q.
    pub cu_seqlens_q: View<'a>,
    /// S + 1 int32 offsets into k and v.
    pub cu_seqlens_k: View<'a>,
    /// At least the most queries that a sequence has.
    pub max_seqlen_q: usize,
    /// At least the most keys that a sequence has.
    pub max_seqlen_k: usize,
}

impl<'a> Packing<'a> {
    /// The offsets, and the bounds on the lengths.
    pub fn new(cu_seqlens_q: View<'a>, cu_seqlens_k: View<'a>, max_seqlen_q: usize, max_seqlen_k: usize) -> Self {
        Self { cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k }
    }
}

/// The scores and the mask. By default every query sees every key of its sequence.
///
/// Masks are aligned at the end: of Lq queries and Lk keys, query i stands at `p = i + Lk - Lq`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Multiplies the scores. `None` means `D^-0.5`.
    pub softmax_scale: Option<f32>,
    /// Hides the keys after p, whatever `window_right` says.
    pub causal: bool,
    /// Hides the keys before `p - window_left`.
    pub window_left: Option<usize>,
    /// Hides the keys after `p + window_right`.
    pub window_right: Option<usize>,
    /// A score s becomes `softcap tanh(s / softcap)`. It must be positive.
    pub softcap: Option<f32>,
    /// The backward gives the same bits every time, as the forward always does.
    pub deterministic: bool,
    /// The route to take, or else fail. `None` leaves it to `SENNIT_ROUTE` and then to the plan.
    pub route: Option<Route>,
}

impl Options {
    /// A causal mask, and nothing else.
    pub fn causal() -> Self {
        Self { causal: true, ..Self::default() }
    }
}

/// The results of a forward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct Forward {
    /// The output: q's shape and dtype, with v's head size.
    pub o: Tensor,
    /// The log-sum-exp: fp32 `[B, H, Tq]`, or `[H, Nq]` if packed.
    pub lse: Tensor,
    /// The route that ran.
    pub route: Route,
}

tensors! {
    /// Where the backward writes the gradients that are wanted. Each has its input's shape and dtype.
    #[derive(Default)]
    #[allow(missing_docs)]
    pub struct GradientOutputs {
        q: Option<ViewMut<'a>> = GradientOf(q), k: Option<ViewMut<'a>> = GradientOf(k),
        v: Option<ViewMut<'a>> = GradientOf(v),
    }
}

/// The gradients of q, k and v, each in its input's shape and dtype.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct FlashAttentionGrads {
    pub grad_q: Tensor,
    pub grad_k: Tensor,
    pub grad_v: Tensor,
}

impl Owned for FlashAttentionGrads {
    fn collect(mut next: impl FnMut() -> Option<Tensor>) -> Self {
        let mut next = || next().expect("no input is optional");
        Self { grad_q: next(), grad_k: next(), grad_v: next() }
    }
}

/// How many slots of each sequence are filled before the call.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum CacheSeqlens<'a> {
    /// The same for all.
    Each(usize),
    /// B int32 counts.
    Given(View<'a>),
}

/// Cached keys and values, and how the sequences find theirs.
///
/// The caches are `[Bc, Tmax, Hk, D]` and `[Bc, Tmax, Hk, Dv]`, or with a `block_table` pages of P slots,
/// `[pages, P, Hk, D or Dv]`. They have q's dtype and a last stride of 1, and are never copied.
#[derive(Debug)]
#[non_exhaustive]
pub struct KvCache<'a> {
    /// They were lent for writing if there are `new` keys.
    pub(super) caches: [View<'a>; 2],
    pub(super) new: Option<[View<'a>; 2]>,
    /// `None` means that all slots are filled.
    pub seqlens: Option<CacheSeqlens<'a>>,
    /// B int32 indices: the row of the caches that each sequence uses. Without it sequence b uses row b.
    /// A negative one marks padding, which stores nothing and sees no key.
    pub batch_idx: Option<View<'a>>,
    /// B int32 slots, at which each sequence's keys start.
    pub leftpad: Option<View<'a>>,
    /// int32 `[B, max_pages]`: slot t of sequence b is slot `t % P` of page `block_table[b, t / P]`.
    pub block_table: Option<View<'a>>,
    /// The most parts into which a GPU splits the keys. 0 leaves it to the route. It changes rounding only.
    pub num_splits: usize,
}

impl<'a> KvCache<'a> {
    /// Caches that the call only reads.
    pub fn read(k_cache: View<'a>, v_cache: View<'a>) -> Self {
        let caches = [k_cache, v_cache];
        Self { caches, new: None, seqlens: None, batch_idx: None, leftpad: None, block_table: None, num_splits: 0 }
    }

    /// Caches in which the call first stores `k` and `v`, `[B, Tnew, Hk, D or Dv]`, after the filled slots. Set
    /// [`Self::seqlens`], and advance it after the call.
    pub fn append(k_cache: ViewMut<'a>, v_cache: ViewMut<'a>, k: View<'a>, v: View<'a>) -> Self {
        Self { new: Some([k, v]), ..Self::read(View::new(k_cache.raw), View::new(v_cache.raw)) }
    }
}
