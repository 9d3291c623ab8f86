//! Checks tensors against their declared rules and shapes, and gives results their shapes.

use super::{Dim, Field, Rule, Tensors, check};
use crate::tensor::{MAX_RANK, RawView};
use crate::{DType, Error, Result, TensorSpec, error::ensure};

/// The most names in capitals that one operation's inputs have.
const MOST_SIZES: usize = 12;

/// The sizes that a call's inputs show, each with the place of the input that showed it first.
#[derive(Debug, Clone, Default)]
pub(super) struct Sizes {
    keys: [u32; MOST_SIZES],
    values: [usize; MOST_SIZES],
    shown_by: [u8; MOST_SIZES],
    count: usize,
    /// The place of an input, and how many of its dimensions `..` stands for.
    leading: Option<(u8, u8)>,
}

/// Whether the dimensions start with `..`, and the others.
fn split(dims: &[Dim]) -> (bool, &[Dim]) {
    match dims {
        [first, rest @ ..] if first.is_leading() => (true, rest),
        _ => (false, dims),
    }
}

impl Sizes {
    fn place(&self, dim: Dim) -> Option<usize> {
        self.keys[..self.count].iter().position(|&key| key == dim.key)
    }

    /// Takes the sizes that input `index` is the first to show. Returns true if it has also seen all other sizes in
    /// capitals agree.
    pub(super) fn bind(&mut self, index: usize, dims: &[Dim], shape: &[usize]) -> bool {
        let (has_leading, dims) = split(dims);
        let Some(extra) = shape.len().checked_sub(dims.len()).filter(|&extra| has_leading || extra == 0) else {
            return false;
        };
        let mut agrees = !has_leading || self.leading.get_or_insert((index as u8, extra as u8)).0 == index as u8;
        for (&dim, &size) in dims.iter().zip(&shape[extra..]).filter(|(dim, _)| !dim.is_derived) {
            if let Some(at) = self.place(dim) {
                agrees &= self.values[at] == size;
            } else {
                (self.keys[self.count], self.values[self.count], self.shown_by[self.count]) =
                    (dim.key, size, index as u8);
                self.count += 1;
            }
        }
        agrees
    }
}

/// What is known of a call's sizes. `derived` gives those in lower case.
pub(super) struct Shapes<'s, I, D> {
    pub sizes: &'s Sizes,
    pub inputs: &'s I,
    pub derived: D,
}

impl<I: Tensors, D: Fn(&str) -> Option<usize>> Shapes<'_, I, D> {
    fn size(&self, dim: Dim) -> Option<usize> {
        if dim.is_derived { (self.derived)(dim.name) } else { self.sizes.place(dim).map(|at| self.sizes.values[at]) }
    }

    fn leading(&self) -> Option<&[usize]> {
        let (index, count) = self.sizes.leading?;
        Some(&self.inputs.views().nth(index.into())??.shape()[..count.into()])
    }

    /// With `agrees`, the shape is known to be right.
    #[inline]
    pub(super) fn check(&self, field: &Field, view: &RawView, agrees: bool) -> Result<()> {
        let (name, dtype) = (field.label, view.dtype());
        match field.rule {
            Rule::Float | Rule::Activation => check::float(name, view)?,
            Rule::Updated => {
                check::float(name, view)?;
                ensure!(view.is_aligned(), "{name} is updated in place, so it must be aligned to its elements");
            }
            Rule::Index | Rule::Uploaded => {
                ensure!(matches!(dtype, DType::I32 | DType::I64), "{name} has dtype {dtype}: expected int32 or int64");
            }
            Rule::Same(input) => return check::spec((name, Some(view)), self.input(input)?.spec()),
            Rule::F32 | Rule::I32 | Rule::Like(_) => {
                let expected = self.dtype(field)?;
                ensure!(dtype == expected, "{name} has dtype {dtype}: expected {expected}");
            }
            _ => {}
        }
        field.dims.filter(|_| !agrees).map_or(Ok(()), |dims| self.check_shape(name, dims, view.shape()))
    }

    fn check_shape(&self, name: &str, dims: &[Dim], shape: &[usize]) -> Result<()> {
        let (has_leading, named) = split(dims);
        let fits = shape.len().checked_sub(named.len()).is_some_and(|extra| {
            let (front, back) = shape.split_at(extra);
            (if has_leading { self.leading().is_none_or(|leading| leading == front) } else { extra == 0 })
                && named.iter().zip(back).all(|(&dim, &size)| self.size(dim).is_none_or(|expected| expected == size))
        });
        if fits { Ok(()) } else { Err(self.refusal(name, dims, shape)) }
    }

    #[cold]
    fn refusal(&self, name: &str, dims: &[Dim], shape: &[usize]) -> Error {
        let (has_leading, named) = split(dims);
        let mut expected = match self.leading().filter(|_| has_leading) {
            Some(leading) => leading.iter().map(usize::to_string).collect(),
            None => Vec::from_iter(has_leading.then(|| "...".to_owned())),
        };
        expected.extend(named.iter().map(|&dim| self.size(dim).map_or(dim.name.to_owned(), |size| size.to_string())));
        let comparable = has_leading || shape.len() == named.len();
        let cause = named.iter().rev().zip(shape.iter().rev()).filter(|_| comparable).find_map(|(&dim, &size)| {
            let at = self.sizes.place(dim).filter(|&at| self.sizes.values[at] != size)?;
            let other = I::FIELDS[usize::from(self.sizes.shown_by[at])].label;
            Some(format!(", but {other} has {} = {}", dim.name, self.sizes.values[at]))
        });
        let (cause, expected) = (cause.unwrap_or_default(), expected.join(", "));
        Error::Value(format!("{name} has shape {shape:?}{cause}: expected [{expected}]"))
    }

    fn input(&self, name: &str) -> Result<&RawView> {
        self.inputs.find(name).ok_or_else(|| Error::Value(format!("{name} is needed, but is not given")))
    }

    fn dtype(&self, field: &Field) -> Result<DType> {
        match field.rule {
            Rule::F32 => Ok(DType::F32),
            Rule::I32 => Ok(DType::I32),
            Rule::Tape => Ok(DType::U8),
            Rule::Like(input) => Ok(self.input(input)?.dtype()),
            _ => Err(undetermined(field)),
        }
    }

    /// The spec of a result.
    pub(super) fn spec(&self, field: &Field) -> Result<TensorSpec> {
        if let Rule::Same(input) = field.rule {
            return Ok(self.input(input)?.spec());
        }
        let (has_leading, named) = split(field.dims.ok_or_else(|| undetermined(field))?);
        let leading = self.leading().filter(|_| has_leading).unwrap_or_default();
        let mut shape = [0; 2 * MAX_RANK];
        shape[..leading.len()].copy_from_slice(leading);
        for (size, &dim) in shape[leading.len()..].iter_mut().zip(named) {
            *size = self.size(dim).ok_or_else(|| undetermined(field))?;
        }
        TensorSpec::new(self.dtype(field)?, &shape[..leading.len() + named.len()])
    }
}

fn undetermined(field: &Field) -> Error {
    Error::Value(format!("the inputs do not determine the shape and dtype of {}", field.label))
}
