//! Arrays on the host, and moving them to and from a device.

use std::f32::consts::TAU;

use fastrand::Rng;
use sennit::{DType, Result, Stream, Tensor, View, bf16, f16};

/// The outputs and gradients of a case, by name.
pub type Results = Vec<(&'static str, Array)>;

/// A tensor on the host. Its values are rounded to `dtype` when it is uploaded.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Array {
    pub fn new(dtype: DType, shape: &[usize], value: impl FnMut(usize) -> f32) -> Self {
        Self { dtype, shape: shape.to_vec(), values: (0..shape.iter().product()).map(value).collect() }
    }

    pub fn normal(rng: &mut Rng, dtype: DType, shape: &[usize], mean: f32, spread: f32) -> Self {
        Self::new(dtype, shape, |_| mean + spread * (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (TAU * rng.f32()).cos())
    }

    pub fn upload(&self, stream: &Stream) -> Result<Tensor> {
        fn converted<T>(values: &[f32], convert: fn(f32) -> T) -> Vec<T> {
            values.iter().copied().map(convert).collect()
        }
        let (values, shape) = (&self.values, &self.shape);
        match self.dtype {
            DType::BF16 => Tensor::from_slice(stream, &converted(values, bf16::from_f32), shape),
            DType::F16 => Tensor::from_slice(stream, &converted(values, f16::from_f32), shape),
            DType::F64 => Tensor::from_slice(stream, &converted(values, f64::from), shape),
            DType::I32 => Tensor::from_slice(stream, &converted(values, |x| x as i32), shape),
            DType::I64 => Tensor::from_slice(stream, &converted(values, |x| x as i64), shape),
            _ => Tensor::from_slice(stream, values, shape),
        }
    }

    pub fn download(tensor: &Tensor) -> Result<Self> {
        let values = match tensor.dtype() {
            DType::BF16 => tensor.to_vec()?.into_iter().map(bf16::to_f32).collect(),
            DType::F16 => tensor.to_vec()?.into_iter().map(f16::to_f32).collect(),
            DType::F64 => tensor.to_vec()?.into_iter().map(|x: f64| x as f32).collect(),
            _ => tensor.to_vec()?,
        };
        Ok(Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), values })
    }
}

pub fn view(tensor: &Option<Tensor>) -> Option<View<'_>> {
    tensor.as_ref().map(Tensor::view)
}

pub fn download(tensors: impl IntoIterator<Item = (&'static str, Option<Tensor>)>) -> Result<Results> {
    tensors
        .into_iter()
        .filter_map(|(name, tensor)| Some(Array::download(&tensor?).map(|array| (name, array))))
        .collect()
}

/// A tensor to fill for each view that is given.
pub fn empty_like<const N: usize>(stream: &Stream, views: [Option<View<'_>>; N]) -> Result<[Option<Tensor>; N]> {
    let mut tensors = [const { None }; N];
    for (tensor, view) in tensors.iter_mut().zip(views) {
        *tensor = view.map(|view| Tensor::empty(stream, view.spec())).transpose()?;
    }
    Ok(tensors)
}
