//! What a caller passes and gets. Start from a constructor and set fields, as later releases may add more.

use super::terms::Terms;
use crate::op::{Field, Owned, Slot, Tensors, field, tensors};
use crate::tensor::RawView;
use crate::{Result, Route, Tensor, View, ViewMut};

/// Queries, keys and values, on one device, in one dtype (bf16, fp16 or fp32) and with any strides.
///
/// H is the query heads and Hk the key heads, which divide H. The head sizes D and Dv are 1 to 512.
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
    /// `[H]` in any float dtype: one more logit in each query's softmax, which has no value, scale or cap.
    pub learnable_sink: Option<View<'a>>,
    /// fp32 `[H]`, or `[B, H]` with a row for each sequence. A query at p adds `-slope |p - j|` to key j's capped score.
    pub alibi_slopes: Option<View<'a>>,
    /// One int32 or int64, `[1]`, from which [`Options::dropout_p`] makes its mask. The backward needs the forward's.
    pub dropout_seed: Option<View<'a>>,
}

impl<'a> Inputs<'a> {
    /// A batch whose sequences have the same length.
    pub fn new(q: View<'a>, k: View<'a>, v: View<'a>) -> Self {
        Self { q, k, v, packing: None, learnable_sink: None, alibi_slopes: None, dropout_seed: None }
    }

    /// Sequences of any lengths, one after another.
    pub fn packed(q: View<'a>, k: View<'a>, v: View<'a>, packing: Packing<'a>) -> Self {
        Self { packing: Some(packing), ..Self::new(q, k, v) }
    }

    pub(super) fn terms(&self) -> Terms<'a> {
        let Self { learnable_sink, alibi_slopes, dropout_seed, .. } = *self;
        Terms { learnable_sink, alibi_slopes, dropout_seed }
    }
}

impl Tensors for Inputs<'_> {
    const FIELDS: &'static [Field] = &[
        field!(q: View),
        field!(k: View),
        field!(v: View),
        field!(learnable_sink: Option<View> = Float),
        field!(alibi_slopes: Option<View> = F32),
        field!(dropout_seed: Option<View> = Index),
        field!(cu_seqlens_q: Option<View> = I32),
        field!(cu_seqlens_k: Option<View> = I32),
    ];

    fn views(&self) -> impl Iterator<Item = Option<&RawView>> + Clone {
        let offsets = self.packing.as_ref().map(|packing| (&packing.cu_seqlens_q.raw, &packing.cu_seqlens_k.raw));
        let (of_q, of_k) = offsets.unzip();
        let (sink, slopes, seed) = (self.learnable_sink.get(), self.alibi_slopes.get(), self.dropout_seed.get());
        [self.q.get(), self.k.get(), self.v.get(), sink, slopes, seed, of_q, of_k].into_iter()
    }

    /// Tensors say nothing of the longest sequence, so its bounds are the loosest.
    fn build(mut next: impl FnMut() -> Result<Option<RawView>>) -> Result<Self> {
        let (q, k, v) = (Slot::filled(next()?), Slot::filled(next()?), Slot::filled(next()?));
        let [learnable_sink, alibi_slopes, dropout_seed] = [next()?, next()?, next()?].map(Slot::filled);
        let offsets = next()?.map(View::new).zip(next()?.map(View::new));
        let packing = offsets.map(|(of_q, of_k)| Packing::new(of_q, of_k, usize::MAX, usize::MAX));
        Ok(Self { q, k, v, packing, learnable_sink, alibi_slopes, dropout_seed })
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
    /// The share of the weights that is dropped after the softmax. The others are divided by `1 - dropout_p`. It needs
    /// [`Inputs::dropout_seed`].
    pub dropout_p: f32,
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
        v: Option<ViewMut<'a>> = GradientOf(v);
        /// It may also be fp32.
        learnable_sink: Option<ViewMut<'a>> = WideGradientOf(learnable_sink),
    }
}

/// The gradients of q, k and v, each in its input's shape and dtype. A sink's is among the [`GradientOutputs`].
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

/// The angles by which a call with a cache turns its queries and its new keys.
///
/// New key t takes position `seqlens[b] + t`, and is stored turned. Query t takes the same if the call is causal or has a
/// window, and else every query takes `seqlens[b]`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Rotary<'a> {
    /// `[positions, R / 2]` in q's dtype, for the first R features. R is a multiple of 16, and each slot has a position.
    pub cos: View<'a>,
    /// Likewise.
    pub sin: View<'a>,
    /// Whether the pairs of features are `(2i, 2i + 1)`, and not `(i, i + R / 2)`.
    pub interleaved: bool,
}

impl<'a> Rotary<'a> {
    /// The tables, and how features pair up.
    pub fn new(cos: View<'a>, sin: View<'a>, interleaved: bool) -> Self {
        Self { cos, sin, interleaved }
    }
}

/// Cached keys and values, and how the sequences find theirs.
///
/// The caches are `[Bc, Tmax, Hk, D]` and `[Bc, Tmax, Hk, Dv]`, or with a `block_table` pages of P slots,
/// `[pages, P, Hk, D or Dv]`. They have q's dtype and a last stride of 1, and are never copied, so their head
/// sizes are multiples of 8.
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
    /// It needs new keys.
    pub rotary: Option<Rotary<'a>>,
    /// As in [`Inputs`].
    pub learnable_sink: Option<View<'a>>,
    /// As in [`Inputs`].
    pub alibi_slopes: Option<View<'a>>,
    /// Makes q packed, `[Nq, H, D]`. The keys' offsets then give the lengths, in the place of `seqlens`. It needs a
    /// `block_table`, and no new keys.
    pub packing: Option<Packing<'a>>,
}

impl<'a> KvCache<'a> {
    /// Caches that the call only reads.
    pub fn read(k_cache: View<'a>, v_cache: View<'a>) -> Self {
        Self {
            caches: [k_cache, v_cache],
            new: None,
            seqlens: None,
            batch_idx: None,
            leftpad: None,
            block_table: None,
            num_splits: 0,
            rotary: None,
            learnable_sink: None,
            alibi_slopes: None,
            packing: None,
        }
    }

    /// Caches in which the call first stores `k` and `v`, `[B, Tnew, Hk, D or Dv]`, after the filled slots. Set
    /// [`Self::seqlens`], and advance it after the call.
    pub fn append(k_cache: ViewMut<'a>, v_cache: ViewMut<'a>, k: View<'a>, v: View<'a>) -> Self {
        Self { new: Some([k, v]), ..Self::read(View::new(k_cache.raw), View::new(v_cache.raw)) }
    }
}
