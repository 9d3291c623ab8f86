//! How a family names its tensors. Its description runs twice: first to list them, and then on their copies.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::decoder::{Convolution, Linear, Norm};
use crate::tensor::RawView;
use crate::{DType, Device, DevicePtr, Result, Tensor, TensorSpec, View};

/// A tensor of the model, under the name that transformers' module has for it.
pub(super) struct Wanted {
    pub name: String,
    pub shape: Vec<usize>,
    /// Whether it has the model's dtype. The rest are small and stay in fp32, which loses nothing that a file holds.
    pub is_matrix: bool,
    pub pieces: Option<Pieces>,
}

impl Wanted {
    pub fn spec(&self, dtype: DType) -> Result<TensorSpec> {
        TensorSpec::new(if self.is_matrix { dtype } else { DType::F32 }, &self.shape)
    }
}

/// The tensors that a checkpoint may store in the place of one. End to end, they are its elements.
pub(super) struct Pieces {
    pub module: String,
    /// With a count, each of that many numbered modules has the names.
    pub count: Option<usize>,
    pub names: &'static [&'static str],
    pub shape: Vec<usize>,
}

impl Pieces {
    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.count.unwrap_or(1)).flat_map(move |index| {
            let number = self.count.map_or(String::new(), |_| format!("{index}."));
            self.names.iter().map(move |name| format!("{}{number}{name}", self.module))
        })
    }
}

/// The owner of all that a description borrows. Its views are valid while it lives, and null for a tensor that it lacks.
#[derive(Default)]
pub(super) struct Source {
    pub tensors: BTreeMap<String, Tensor>,
    /// Those that it lacked.
    pub wanted: RefCell<Vec<Wanted>>,
    /// Values on the host that follow from the config.
    pub constants: RefCell<Vec<Vec<f32>>>,
}

/// One of transformers' modules.
#[derive(Clone)]
pub(super) struct Module<'a> {
    source: &'a Source,
    /// Its name, with a dot after it.
    prefix: String,
    /// The width of the residual stream.
    pub hidden: usize,
}

impl<'a> Module<'a> {
    pub fn new(source: &'a Source, hidden: usize) -> Self {
        Self { source, prefix: String::new(), hidden }
    }

    pub fn child(&self, name: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    pub fn layer(&self, index: usize) -> Self {
        self.child(format_args!("layers.{index}"))
    }

    fn get(&self, name: &str, shape: &[usize], is_matrix: bool, pieces: Option<Pieces>) -> Result<View<'static>> {
        let name = format!("{}{name}", self.prefix);
        if let Some(tensor) = self.source.tensors.get(&name) {
            return Ok(View::new(tensor.view().raw));
        }
        self.source.wanted.borrow_mut().push(Wanted { name, shape: shape.into(), is_matrix, pieces });
        Ok(View::new(RawView::dense(Device::Cpu, DevicePtr::NULL, TensorSpec::new(DType::F32, shape)?)))
    }

    /// A parameter in fp32.
    pub fn small(&self, name: &str, shape: &[usize]) -> Result<View<'static>> {
        self.get(name, shape, false, None)
    }

    /// A parameter in the model's dtype.
    pub fn matrix(&self, name: &str, shape: [usize; 2]) -> Result<View<'static>> {
        self.get(name, &shape, true, None)
    }

    /// `[experts, rows, columns]`, or else for each expert the matrices `names`, which share the rows.
    pub fn stacked(&self, name: &str, shape: [usize; 3], names: &'static [&'static str]) -> Result<View<'static>> {
        let (module, piece) = (self.prefix.clone(), vec![shape[1] / names.len(), shape[2]]);
        self.get(name, &shape, true, Some(Pieces { module, count: Some(shape[0]), names, shape: piece }))
    }

    pub fn constant(&self, values: Vec<f32>) -> Result<View<'static>> {
        let view = View::new(View::from_slice(&values, &[values.len()])?.raw);
        self.source.constants.borrow_mut().push(values);
        Ok(view)
    }

    /// The shape is `[out, in]`.
    pub fn linear(&self, name: &str, shape: [usize; 2], bias: bool) -> Result<Linear<'static>> {
        let module = self.child(name);
        let (weight, bias) = (module.matrix("weight", shape)?, bias.then(|| module.small("bias", &shape[..1])));
        Ok(Linear { bias: bias.transpose()?, ..Linear::new(weight) })
    }

    pub fn norm(&self, name: &str, width: usize, NormKind { eps, zero_centered }: NormKind) -> Result<Norm<'static>> {
        Ok(Norm { weight: self.child(name).small("weight", &[width])?, eps, zero_centered })
    }

    /// The module `conv1d`. A checkpoint may have the filters `names` instead, which share the channels.
    pub fn convolution(
        &self,
        [channels, width]: [usize; 2],
        bias: bool,
        names: Option<&'static [&'static str]>,
    ) -> Result<Convolution<'static>> {
        let pieces = names.map(|names| Pieces {
            module: self.prefix.clone(),
            count: None,
            names,
            shape: vec![channels / names.len(), 1, width],
        });
        Ok(Convolution {
            weight: self.get("conv1d.weight", &[channels, 1, width], false, pieces)?,
            bias: bias.then(|| self.small("conv1d.bias", &[channels])).transpose()?,
        })
    }
}

/// What a family's norms have in common.
#[derive(Clone, Copy)]
pub(super) struct NormKind {
    pub eps: f32,
    pub zero_centered: bool,
}
