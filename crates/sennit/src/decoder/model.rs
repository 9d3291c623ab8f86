//! The description of a whole model.

use super::caches::Pools;
use super::checks::{self, within};
use super::product::Finish;
use super::{Block, CacheSpec, Linear, Norm, Pass, Setting};
use crate::tensor::RawView;
use crate::{DType, Device, Result, Route, Stream, TensorSpec, View, ViewMut, error::ensure};

/// An embedding, blocks, a last norm and a head. Making one only checks the weights, and touches no device.
///
/// Every weight is dense, and on a GPU aligned to 16 bytes.
#[derive(Debug, Clone)]
pub struct Decoder<'a> {
    embedding: View<'a>,
    blocks: Vec<Block<'a>>,
    norm: Norm<'a>,
    head: Linear<'a>,
    /// Outside batch-invariant mode, and in it.
    caches: [Vec<CacheSpec>; 2],
    /// The route to take, or else fail. `None` leaves it to `SENNIT_ROUTE` and then to each step.
    pub route: Option<Route>,
}

impl<'a> Decoder<'a> {
    /// The `embedding`, `[vocabulary, hidden]`, sets the device and the dtype: bf16, fp16 or fp32.
    pub fn new(embedding: View<'a>, blocks: Vec<Block<'a>>, norm: Norm<'a>, head: Linear<'a>) -> Result<Self> {
        let [_, hidden] = checks::matrix("embedding", &embedding.raw)?;
        let model = Setting { device: embedding.device(), dtype: embedding.dtype(), hidden };
        let mut caches = [Vec::new(), Vec::new()];
        for (block, Block { norm, mixer }) in blocks.iter().enumerate() {
            let checked = norm.check("norm", &model, hidden).and_then(|()| mixer.get().check(&model));
            within(format_args!("block {block}"), checked)?;
            let (usual, more) = (mixer.get().caches(model.dtype), mixer.get().invariant_caches(model.dtype));
            let describe = |&(name, kind, spec): &_| CacheSpec { block, name, kind, spec };
            caches[0].extend(usual.iter().map(describe));
            caches[1].extend(usual.iter().chain(&more).map(describe));
        }
        norm.check("the last norm", &model, hidden)?;
        head.check("head", &model, head.rows(), hidden)?;
        Ok(Self { embedding, blocks, norm, head, caches, route: None })
    }

    /// The dtype of the matrices, activations and logits.
    pub fn dtype(&self) -> DType {
        self.embedding.dtype()
    }

    /// Where the weights are.
    pub fn device(&self) -> Device {
        self.embedding.device()
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.embedding.shape()[1]
    }

    /// The number of a token's logits.
    pub fn vocabulary(&self) -> usize {
        self.head.rows()
    }

    /// The table of embeddings.
    pub fn embedding(&self) -> View<'a> {
        self.embedding
    }

    /// In the order in which they run.
    pub fn blocks(&self) -> &[Block<'a>] {
        &self.blocks
    }

    /// The last norm.
    pub fn norm(&self) -> Norm<'a> {
        self.norm
    }

    /// The projection to logits.
    pub fn head(&self) -> Linear<'a> {
        self.head
    }

    /// The caches of all blocks. A pass takes a pool for each, in this order.
    pub fn caches(&self) -> &[CacheSpec] {
        &self.caches[0]
    }

    /// Those that passes on this stream take. A [batch-invariant](Stream::batch_invariant) one has more, and its pools
    /// serve no other.
    pub fn caches_on(&self, stream: &Stream) -> &[CacheSpec] {
        &self.caches[usize::from(stream.is_batch_invariant())]
    }

    pub(super) fn pass<'s>(&self, op: &'static str, stream: &'s Stream, tokens: usize) -> Result<Pass<'s>> {
        let (own, other) = (self.device(), stream.device());
        ensure!(own == other, "the decoder's weights are on {own}, but the stream is on {other}");
        let mut pass = Pass::new(op, stream, self.dtype(), tokens, self.route)?;
        // An operation that has no tuned kernel for these sizes is no reason to fail.
        pass.forced = self.route.filter(|&route| route != Route::Hopper);
        Ok(pass)
    }

    pub(super) fn check_logits(&self, logits: &ViewMut<'_>, rows: usize) -> Result<()> {
        checks::dense("logits", &logits.raw, TensorSpec::new(self.dtype(), &[rows, self.vocabulary()])?)
    }

    /// # Safety
    /// The promises of [`super::pass`], and the pass has its batch and its residual stream.
    pub(super) unsafe fn run_blocks(&self, pass: &mut Pass<'_>, pools: &Pools) -> Result<()> {
        let caches = self.caches_on(pass.stream);
        self.blocks.iter().enumerate().try_for_each(|(index, Block { norm, mixer })| {
            let [first, end] = [index, index + 1].map(|at| caches.partition_point(|cache| cache.block < at));
            // SAFETY: the caller's promises, and the weights passed the checks.
            pass.scoped(|pass| unsafe { mixer.get().run(pass, norm, &pools.views[first..end]) })
        })
    }

    /// # Safety
    /// The promises of [`super::pass`].
    pub(super) unsafe fn run_head(&self, pass: &mut Pass<'_>, logits: RawView) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe {
            let (x, norm) = pass.resolve(super::Input::Stream(&self.norm))?;
            pass.multiply(x, norm, &[&self.head], &[logits], Finish::Plain)
        }
    }
}
