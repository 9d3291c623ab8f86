//! The borrowed weights that every block is made of.

use super::checks::{self, within};
use crate::kernels::decoder::NormWeight;
use crate::op::check;
use crate::ops::params::dense_array;
use crate::{DType, Device, Result, TensorSpec, View};

const MAX_RANK: usize = 1 << 10;

/// What a model's weights must agree with.
pub(crate) struct Setting {
    pub device: Device,
    pub dtype: DType,
    pub hidden: usize,
}

impl Setting {
    /// A weight of this shape that has a dtype of its own.
    pub fn vector(&self, name: &'static str, view: &View<'_>, shape: &[usize]) -> Result<()> {
        check::devices(&[(name, Some(&view.raw))], self.device)?;
        checks::vector(name, &view.raw, shape)
    }

    /// A weight of this shape in the model's dtype.
    pub fn matrix(&self, name: &'static str, view: &View<'_>, shape: &[usize]) -> Result<()> {
        check::devices(&[(name, Some(&view.raw))], self.device)?;
        checks::aligned(name, &view.raw, TensorSpec::new(self.dtype, shape)?)
    }
}

/// `x weight / sqrt(mean(x^2) + eps)`.
#[derive(Debug, Clone, Copy)]
pub struct Norm<'a> {
    /// `[width]`, in bf16, fp16 or fp32.
    pub weight: View<'a>,
    /// Added to the mean square.
    pub eps: f32,
    /// Whether it multiplies by `1 + weight`.
    pub zero_centered: bool,
}

impl Norm<'_> {
    pub(crate) fn check(&self, name: &'static str, model: &Setting, width: usize) -> Result<()> {
        model.vector(name, &self.weight, &[width])?;
        within(name, checks::eps(self.eps))
    }

    pub(crate) fn describe(norm: Option<&Self>) -> NormWeight {
        norm.map_or_else(NormWeight::default, |norm| NormWeight {
            weight: dense_array(&Some(norm.weight.raw)),
            offset: norm.zero_centered.into(),
            eps: norm.eps,
        })
    }
}

/// An adapter that adds `scale b (a x)`. Each matrix is bf16, fp16 or fp32, and is rounded to the model's dtype.
#[derive(Debug, Clone, Copy)]
pub struct Lora<'a> {
    /// `[rank, in]`.
    pub a: View<'a>,
    /// `[out, rank]`.
    pub b: View<'a>,
    /// Usually `alpha / rank`.
    pub scale: f32,
}

impl Lora<'_> {
    pub(crate) fn rank(&self) -> usize {
        leading(&self.a)
    }
}

/// `weight x + bias`, and an adapter's term.
#[derive(Debug, Clone, Copy)]
pub struct Linear<'a> {
    /// `[out, in]`, in the model's dtype.
    pub weight: View<'a>,
    /// `[out]`, in bf16, fp16 or fp32.
    pub bias: Option<View<'a>>,
    /// It is never merged.
    pub lora: Option<Lora<'a>>,
}

impl<'a> Linear<'a> {
    /// The weight alone.
    pub fn new(weight: View<'a>) -> Self {
        Self { weight, bias: None, lora: None }
    }

    /// The width of its result.
    pub(crate) fn rows(&self) -> usize {
        leading(&self.weight)
    }

    pub(crate) fn check(&self, name: &'static str, model: &Setting, rows: usize, columns: usize) -> Result<()> {
        checks::matrix(name, &self.weight.raw)?;
        model.matrix(name, &self.weight, &[rows, columns])?;
        let lora = |lora: &Lora<'_>| {
            checks::size("the adapter's rank", lora.rank(), MAX_RANK)?;
            model.vector("the adapter's a", &lora.a, &[lora.rank(), columns])?;
            model.vector("the adapter's b", &lora.b, &[rows, lora.rank()])
        };
        within(name, self.bias.iter().try_for_each(|bias| model.vector("the bias", bias, &[rows])))?;
        within(name, self.lora.iter().try_for_each(lora))
    }
}

/// The first size of a view that may not have been checked yet.
pub(super) fn leading(view: &View<'_>) -> usize {
    view.shape().first().copied().unwrap_or(1)
}
