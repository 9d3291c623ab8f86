//! What comes before the first layer and after the last.

use super::halves;
use crate::decoder::product::Finish;
use crate::decoder::{Linear, checks};
use crate::kernels::faults::Fault;
use crate::op::check;
use crate::ops::layer::embed;
use crate::ops::layer::greedy::{self, Greedy};
use crate::{DType, Error, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

/// Copies the rows of `table`, `[vocabulary, E]`, that the int32 `ids`, `[T]`, name to `out`, `[T, E]`.
///
/// An id outside the table is an error. A GPU writes NaN for it, and the next call on that device returns the error.
pub fn embed(stream: &Stream, table: View<'_>, ids: View<'_>, out: &mut ViewMut<'_>) -> Result<()> {
    let read = [("table", Some(&table.raw)), ("ids", Some(&ids.raw))];
    check::devices(&read, stream.device())?;
    let ([vocabulary, width], tokens) = (checks::matrix("table", &table.raw)?, ids.spec().elements());
    checks::tokens(tokens)?;
    checks::dense("ids", &ids.raw, TensorSpec::of(DType::I32, &[tokens]))?;
    checks::dense("out", &out.raw, TensorSpec::new(table.dtype(), &[tokens, width])?)?;
    check::writable(&[("out", Some(&out.raw))], &[&read], stream.device())?;
    for (index, value) in (0..).zip(check::host_indices(&ids)) {
        let fault = Fault { index, value, high: vocabulary as i64, ..Fault::default() };
        ensure!((0..fault.high).contains(&value), "{}", embed::explain(&fault));
    }
    stream.raise_fault()?;
    // SAFETY: the views are borrowed, and passed the checks.
    unsafe { embed::forward(stream, table.raw, &ids, out.raw) }
}

/// The last norm and the projection to the vocabulary.
#[derive(Debug, Clone, Copy)]
pub struct Head<'a> {
    /// `[E]`.
    pub norm: View<'a>,
    /// `[vocabulary, E]`, which may be the embedding table.
    pub lm_head: View<'a>,
    /// Added to the mean square.
    pub eps: f32,
}

impl Head<'_> {
    /// Queues `logits = lm_head(N(x, norm))` for x, `[T, E]`. The logits are `[T, vocabulary]` in the same dtype.
    ///
    /// Without a large enough `workspace`, such as a [`Scratch`](super::Scratch)'s, it allocates one in stream order.
    pub fn forward(
        &self,
        stream: &Stream,
        x: View<'_>,
        logits: &mut ViewMut<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        let read = [("x", Some(&x.raw)), ("norm", Some(&self.norm.raw)), ("lm_head", Some(&self.lm_head.raw))];
        check::devices(&read, stream.device())?;
        let ([vocabulary, width], dtype) = (checks::matrix("lm_head", &self.lm_head.raw)?, self.lm_head.dtype());
        checks::vector("norm", &self.norm.raw, &[width])?;
        checks::eps(self.eps)?;
        let pass = halves::pass(stream, dtype, checks::input(&x.raw, dtype, width)?, None)?;
        checks::dense("logits", &logits.raw, TensorSpec::new(dtype, &[pass.tokens, vocabulary])?)?;
        let written = [("logits", Some(&logits.raw)), ("workspace", check::raw(&workspace))];
        check::writable(&written, &[&read], stream.device())?;
        if pass.tokens == 0 {
            return Ok(());
        }
        let (norm, head) = (halves::norm(self.norm, self.eps), Linear::new(self.lm_head));
        // SAFETY: the views are borrowed, and passed the checks.
        pass.run(workspace, |pass| unsafe { pass.multiply(x.raw, Some(&norm), &[&head], &[logits.raw], Finish::Plain) })
    }
}

/// Writes the index of the largest of one token's `logits` to `token`, and adds 1 to `position`. Both are int32 `[1]`.
///
/// As in torch, the first of equal logits wins, and NaN counts as the largest.
pub fn greedy(
    stream: &Stream,
    logits: View<'_>,
    token: &mut ViewMut<'_>,
    position: Option<&mut ViewMut<'_>>,
) -> Result<()> {
    choose(stream, logits, token, position, false)
}

/// Like [`greedy`], but the token is -1 if a logit is NaN or the largest is infinite.
pub fn greedy_if_finite(
    stream: &Stream,
    logits: View<'_>,
    token: &mut ViewMut<'_>,
    position: Option<&mut ViewMut<'_>>,
) -> Result<()> {
    choose(stream, logits, token, position, true)
}

fn choose(
    stream: &Stream,
    logits: View<'_>,
    token: &mut ViewMut<'_>,
    position: Option<&mut ViewMut<'_>>,
    only_finite: bool,
) -> Result<()> {
    let (&[count @ 1..=checks::MAX_SIZE] | &[1, count @ 1..=checks::MAX_SIZE]) = logits.shape() else {
        let shape = logits.shape();
        return Err(Error::Value(format!("logits has shape {shape:?}: expected [V] or [1, V], with V from 1 to 2^24")));
    };
    let (read, position) = ([("logits", Some(&logits.raw))], position.map(|view| view.raw));
    check::devices(&read, stream.device())?;
    checks::dtype("logits", logits.dtype())?;
    checks::dense("logits", &logits.raw, logits.spec())?;
    let counter = TensorSpec::of(DType::I32, &[1]);
    checks::dense("token", &token.raw, counter)?;
    position.map_or(Ok(()), |position| checks::dense("position", &position, counter))?;
    check::writable(&[("token", Some(&token.raw)), ("position", position.as_ref())], &[&read], stream.device())?;
    let logits = logits.raw.reshaped(&[count]);
    // SAFETY: the views are borrowed, and passed the checks.
    unsafe { greedy::forward(stream, Greedy { logits, token: token.raw, position, only_finite }) }
}
