//! Projections, with the norm before them and the small step after them, and the residual stream that they end in.
//!
//! | tokens | on a GPU |
//! |---|---|
//! | up to 16 | [`few`] |
//! | up to 256, on an H100 in bf16 | [`many`] |
//! | more, fp32, or odd sizes; and the CPU | [`library`] |
//!
//! These two may split a product that ends in the stream. It then waits in parts until the next norm. In batch-invariant
//! mode nothing is split, and [`chain`] chooses.
//!
//! The unsafe functions ask for the promises of [`super::pass`].

mod chain;
mod few;
mod fused;
mod library;
mod many;

use super::{Linear, Norm, Pass};
use crate::kernels::decoder::product::{
    FINISH_ADDED, FINISH_GATED, FINISH_PARTS, FINISH_PLAIN, FINISH_SQUARED, MOST_SIBLINGS,
};
use crate::ops::layer::{Combine, combine};
use crate::tensor::RawView;
use crate::{DType, Result, TensorSpec};
use fused::Kernels;
pub(super) use library::staged;

/// What a projection multiplies. Rows are `[T, width]` with any pitch.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    /// The norm of the residual stream.
    Stream(&'a Norm<'a>),
    Rows(RawView),
    Normed(RawView, &'a Norm<'a>),
}

/// What becomes of the products. Only `Plain` has a result for each.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Finish {
    Plain = FINISH_PLAIN as isize,
    /// It is added to the result.
    Added = FINISH_ADDED as isize,
    /// `silu(first) second`.
    Gated = FINISH_GATED as isize,
    /// `relu(first)^2`.
    Squared = FINISH_SQUARED as isize,
    /// The result is fp32 `[splits, T, rows]`, whose sum is the product. Only for the fused kernels.
    Parts = FINISH_PARTS as isize,
}

/// The residual stream is `x` plus the first `splits` of `parts`.
#[derive(Clone, Copy)]
pub(super) struct Residual {
    x: RawView,
    parts: RawView,
    splits: usize,
}

impl Residual {
    pub fn new(x: RawView) -> Self {
        Self { x, parts: x, splits: 0 }
    }
}

impl Pass<'_> {
    /// Takes room for a residual stream, which the caller fills.
    pub(super) fn start_stream(&mut self, width: usize) -> RawView {
        let (x, most) = (self.rows(width), fused::most_splits(self, width));
        self.residual =
            Residual { x, parts: self.take(TensorSpec::of(DType::F32, &[most, self.tokens, width])), splits: 0 };
        x
    }

    /// Each linear's result, `[T, rows]`.
    pub(crate) unsafe fn project<const N: usize>(
        &mut self,
        input: Input<'_>,
        linears: [&Linear<'_>; N],
    ) -> Result<[RawView; N]> {
        let outs = linears.map(|linear| self.rows(linear.rows()));
        // SAFETY: the caller's promise.
        self.scoped(|pass| unsafe {
            let (x, norm) = pass.resolve(input)?;
            let mut launches = linears.chunks(MOST_SIBLINGS as usize).zip(outs.chunks(MOST_SIBLINGS as usize));
            launches.try_for_each(|(linears, outs)| pass.multiply(x, norm, linears, outs, Finish::Plain))
        })?;
        Ok(outs)
    }

    /// `silu(gate) up`, or `relu(up)^2`.
    pub(crate) unsafe fn activate(
        &mut self,
        input: Input<'_>,
        gate: Option<&Linear<'_>>,
        up: &Linear<'_>,
    ) -> Result<RawView> {
        let out = self.rows(up.rows());
        // SAFETY: the caller's promise.
        self.scoped(|pass| unsafe {
            let (x, norm) = pass.resolve(input)?;
            match gate {
                Some(gate) => pass.multiply(x, norm, &[gate, up], &[out], Finish::Gated),
                None => pass.multiply(x, norm, &[up], &[out], Finish::Squared),
            }
        })?;
        Ok(out)
    }

    /// Adds the projection of `rows` to the residual stream.
    pub(crate) unsafe fn add(&mut self, rows: RawView, linear: &Linear<'_>) -> Result<()> {
        let Residual { x, parts, .. } = self.residual;
        // SAFETY: the caller's promise.
        self.scoped(|pass| unsafe {
            pass.settle()?;
            let is_refused = pass.is_invariant() && linear.lora.is_some() && !chain::serves(pass, &rows, &[linear]);
            if Kernels::of(pass, &rows, &[linear], &[parts]).is_none() || parts.shape()[0] == 0 || is_refused {
                return pass.multiply(rows, None, &[linear], &[x], Finish::Added);
            }
            let splits = fused::splits(linear, parts.shape()[0]);
            pass.residual.splits = splits;
            pass.multiply(rows, None, &[linear], &[parts.narrowed(0, 0..splits)], Finish::Parts)
        })
    }

    /// The residual stream, whole, for a kernel that adds to it.
    pub(super) unsafe fn settled(&mut self) -> Result<RawView> {
        // SAFETY: the caller's promise.
        unsafe { self.settle() }.map(|()| self.residual.x)
    }

    pub(crate) unsafe fn accumulate(&self, rows: RawView, sum: RawView) -> Result<()> {
        if !self.is_real() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { combine(self.stream, self.route, Combine::Add, [sum, rows, sum]) }
    }

    /// The input with its norm applied.
    pub(crate) unsafe fn materialize(&mut self, input: Input<'_>) -> Result<RawView> {
        // SAFETY: the caller's promise.
        unsafe { self.resolve(input).and_then(|(x, norm)| self.normed(x, norm)) }
    }

    unsafe fn normed(&mut self, x: RawView, norm: Option<&Norm<'_>>) -> Result<RawView> {
        let Some(norm) = norm else { return Ok(x) };
        let out = self.take(x.spec());
        // SAFETY: the caller's promise.
        unsafe { self.normalize(x, norm, out) }.map(|()| out)
    }

    /// Writes the norm of x to the dense `out`.
    pub(crate) unsafe fn normalize(&mut self, x: RawView, norm: &Norm<'_>, out: RawView) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match fused::can_settle(self, &x) {
                true => fused::settle(self, Residual::new(x), Some((norm, out))),
                false => library::normalize(self, x, norm, out),
            }
        }
    }

    /// Adds the parts that wait to the residual stream.
    pub(super) unsafe fn settle(&mut self) -> Result<()> {
        let residual = self.residual;
        self.residual.splits = 0;
        // SAFETY: the caller's promise.
        if residual.splits > 0 { unsafe { fused::settle(self, residual, None) } } else { Ok(()) }
    }

    /// The input's rows, and the norm that they still need.
    pub(super) unsafe fn resolve<'n>(&mut self, input: Input<'n>) -> Result<(RawView, Option<&'n Norm<'n>>)> {
        let residual = self.residual;
        match input {
            Input::Rows(x) => Ok((x, None)),
            Input::Normed(x, norm) => Ok((x, Some(norm))),
            Input::Stream(norm) if residual.splits == 0 => Ok((residual.x, Some(norm))),
            Input::Stream(norm) => {
                let out = self.take(residual.x.spec());
                self.residual.splits = 0;
                // SAFETY: the caller's promise.
                unsafe { fused::settle(self, residual, Some((norm, out))) }.map(|()| (out, None))
            }
        }
    }

    /// Multiplies x, or its norm, by up to eight weights. The results are dense.
    pub(crate) unsafe fn multiply(
        &mut self,
        x: RawView,
        norm: Option<&Norm<'_>>,
        linears: &[&Linear<'_>],
        outs: &[RawView],
        finish: Finish,
    ) -> Result<()> {
        if self.is_invariant() {
            // SAFETY: the caller's promise.
            return unsafe { chain::multiply(self, x, norm, linears, outs, finish) };
        }
        let kernels = Kernels::of(self, &x, linears, outs).filter(|&it| it == Kernels::Few || finish != Finish::Added);
        // The norm's scale comes after the product, so x times its factors must not overflow.
        let folded = norm.filter(|_| kernels == Some(Kernels::Few) && self.dtype == DType::BF16 && few::can_norm(&x));
        // SAFETY: the caller's promise.
        unsafe {
            let x = self.normed(x, norm.filter(|_| folded.is_none()))?;
            let Some(kernels) = kernels else { return library::multiply(self, x, linears, outs, finish) };
            let splits = if finish == Finish::Parts { outs[0].shape()[0] } else { 1 };
            let product =
                fused::shrink(self, fused::product(self, x, folded, linears, outs, (finish, splits)), linears)?;
            match kernels {
                Kernels::Few => few::launch(self, product, linears, splits),
                Kernels::Many => many::launch(self, product, linears, splits),
            }
        }
    }
}
