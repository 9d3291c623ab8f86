//! The kinds of keys that several families read, and their limits.

use serde_json::{Value, json};

use crate::Result;
use crate::models::files::Object;
use crate::models::module::NormKind;

pub(super) const MAX_LAYERS: usize = 1 << 10;
pub(in crate::models) const MAX_WIDTH: usize = 1 << 16;
pub(super) const MAX_INTERMEDIATE: usize = 1 << 18;
pub(super) const MAX_HEADS: usize = 1 << 10;
pub(super) const MAX_EXPERTS: usize = 1 << 12;
const MAX_HEAD_SIZE: usize = 256;

pub(super) const FULL: &str = "full_attention";
pub(super) const LINEAR: &str = "linear_attention";

impl Object<'_> {
    /// A key that has two names. The first wins, as in transformers.
    pub(super) fn either<'k>(&self, first: &'k str, second: &'k str) -> &'k str {
        if self.get(first).is_some() { first } else { second }
    }

    pub(super) fn only_silu(&self, key: &str) -> Result<()> {
        self.allow(key, &[json!("silu"), json!("swish")], "silu")
    }

    pub(super) fn norms(&self, key: &str, default: f64) -> Result<NormKind> {
        Ok(NormKind { eps: self.number(key, 0.0..=1.0)?.unwrap_or(default) as f32, zero_centered: false })
    }

    pub(super) fn layer_count(&self) -> Result<usize> {
        self.size("num_hidden_layers", None, MAX_LAYERS)
    }

    /// A list with one of `names` for each layer.
    pub(super) fn each_layer(&self, key: &str, names: [&'static str; 2]) -> Result<Option<Vec<&'static str>>> {
        let count = self.layer_count()?;
        let expected = format!("num_hidden_layers ({count}) names, each {:?} or {:?}", names[0], names[1]);
        let named = |name: &Value| names.into_iter().find(|known| name == known);
        self.read(key, expected, |list| list.as_array().filter(|list| list.len() == count)?.iter().map(named).collect())
    }

    pub(super) fn numbers_of_layers(&self, key: &str) -> Result<Option<Vec<u64>>> {
        self.read(key, "a list of layers' numbers", |list| list.as_array()?.iter().map(Value::as_u64).collect())
    }

    /// A whole number that may be 0.
    pub(super) fn count(&self, key: &str, default: u64) -> Result<u64> {
        Ok(self.read(key, "a whole number", Value::as_u64)?.unwrap_or(default))
    }

    pub(super) fn multiple_of_8(&self, key: &str, default: usize, most: usize) -> Result<usize> {
        match self.size(key, Some(default), MAX_WIDTH)? {
            size if (1..=most).contains(&size) && size.is_multiple_of(8) => Ok(size),
            _ => Err(self.unsupported(key, format_args!("multiples of 8 up to {most}"))),
        }
    }

    pub(super) fn head_size(&self, key: &str, default: usize) -> Result<usize> {
        self.multiple_of_8(key, default, MAX_HEAD_SIZE)
    }

    pub(super) fn conv_width(&self, key: &str) -> Result<usize> {
        match self.size(key, Some(4), MAX_WIDTH)? {
            width @ 2..=4 => Ok(width),
            _ => Err(self.unsupported(key, "widths from 2 to 4")),
        }
    }

    /// The count of shared heads, and of those that share them. Each is given by its key and its default.
    pub(super) fn head_counts(&self, few: (&str, Option<usize>), many: (&str, Option<usize>)) -> Result<[usize; 2]> {
        let (shared, sharing) = (self.size(few.0, few.1, MAX_HEADS)?, self.size(many.0, many.1, MAX_HEADS)?);
        if !sharing.is_multiple_of(shared) {
            return Err(self.invalid(many.0, format_args!("a multiple of {}, which is {shared}", few.0)));
        }
        Ok([shared, sharing])
    }
}
