//! What `config.json` says of the rotary positions. Each value has several places, which rank as in transformers.

use std::f32::consts::TAU;
use std::ops::RangeInclusive;

use super::files::Object;
use super::module::Module;
use crate::Result;
use crate::decoder::Rotary;
use crate::layers::{Rope, Yarn};

const POSITIVE: RangeInclusive<f64> = 1e-6..=1e12;
const SHARE: &str = "partial_rotary_factor";

pub(super) struct Positions {
    pub rope: Rope,
    pub stretch: Option<Stretch>,
}

/// The ways to lengthen a context other than YaRN. Both divide frequencies by a factor.
#[derive(Clone, Copy)]
pub(super) enum Stretch {
    Linear(f32),
    /// Pairs that make fewer than `low` turns in the original context are slowed, those with more than `high` are not, and
    /// those in between are blended.
    Llama3 {
        factor: f32,
        original_positions: f32,
        low: f32,
        high: f32,
    },
}

impl Positions {
    /// For a family that rotates a part of each head, by default a quarter.
    pub fn of_part(text: &Object<'_>, head_dim: usize) -> Result<Self> {
        let holder = holder(text, SHARE)?;
        let share = match std::ptr::eq(holder.entries, text.entries) && text.has(SHARE) {
            // Only here does a null mean something: it lifts the default.
            true => text.number(SHARE, 0.0..=1.0)?.unwrap_or(1.0),
            false => holder.number_or(SHARE, 0.0..=1.0, 0.25)?,
        };
        let width = (head_dim as f64 * share) as usize;
        if !width.is_multiple_of(2) {
            return Err(holder.unsupported(SHARE, format_args!("factors that rotate an even part of {head_dim}")));
        }
        Self::read(text, width, 32768.0)
    }

    /// `longest` is the default of `max_position_embeddings`.
    pub fn of_whole_heads(text: &Object<'_>, head_dim: usize, longest: f64) -> Result<Self> {
        let (positions, holder) = (Self::read(text, head_dim, longest)?, holder(text, SHARE)?);
        // Of such a family, transformers reads the share only for scaled positions.
        let is_scaled = positions.rope.yarn.is_some() || positions.stretch.is_some();
        if is_scaled && holder.get(SHARE).is_some_and(|share| share.as_f64() != Some(1.0)) {
            return Err(holder.unsupported(SHARE, "rotations of whole heads in this family"));
        }
        Ok(positions)
    }

    fn read(text: &Object<'_>, width: usize, longest: f64) -> Result<Self> {
        let theta = holder(text, "rope_theta")?.number_or("rope_theta", 1.001..=1e30, 1e4)? as f32;
        let mut positions = Self { rope: Rope { width, theta, yarn: None }, stretch: None };
        let Some(inner) = parameters(text)? else { return Ok(positions) };
        if let Some(key) = inner.entries.keys().find(|key| key.ends_with("_attention")) {
            return Err(inner.unsupported(key, "one set of rotary parameters for all layers"));
        }
        // The context that the model was trained on, and the one that it claims.
        let contexts = || -> Result<_> {
            let (key, longest) =
                ("original_max_position_embeddings", text.number_or("max_position_embeddings", POSITIVE, longest)?);
            Ok([if text.has(key) { text } else { &inner }.number_or(key, POSITIVE, longest)?, longest])
        };
        let needed =
            |key| inner.number(key, POSITIVE)?.map(|it| it as f32).ok_or_else(|| inner.invalid(key, "a number"));
        let key = if inner.get("rope_type").is_some() { "rope_type" } else { "type" };
        match inner.text(key)? {
            None | Some("default") => {}
            Some("yarn") => positions.rope.yarn = Some(yarn(&inner, contexts()?)?),
            Some("linear") => positions.stretch = Some(Stretch::Linear(needed("factor")?)),
            Some("llama3") => {
                let (factor, low, high) = (needed("factor")?, needed("low_freq_factor")?, needed("high_freq_factor")?);
                positions.stretch =
                    Some(Stretch::Llama3 { factor, original_positions: contexts()?[0] as f32, low, high });
            }
            Some(_) => return Err(inner.unsupported(key, "default, linear, llama3 and yarn")),
        }
        Ok(positions)
    }

    /// `None` if nothing rotates.
    pub fn rotary(&self, model: &Module<'_>) -> Result<Option<Rotary<'static>>> {
        let table = self.rope.frequencies().map(|it| self.stretch.map_or(it, |stretch| stretch.of(it)));
        let inv_freq = (self.rope.width > 0).then(|| model.constant(table.collect())).transpose()?;
        Ok(inv_freq.map(|inv_freq| Rotary { inv_freq, scale: self.rope.magnitude() }))
    }
}

impl Stretch {
    fn of(self, frequency: f32) -> f32 {
        match self {
            Self::Linear(factor) => frequency / factor,
            Self::Llama3 { factor, original_positions, low, high } => match original_positions / (TAU / frequency) {
                turns if turns < low => frequency / factor,
                turns if turns >= high => frequency,
                turns => {
                    let kept = (turns - low) / (high - low);
                    (1.0 - kept) * frequency / factor + kept * frequency
                }
            },
        }
    }
}

fn parameters<'a>(text: &Object<'a>) -> Result<Option<Object<'a>>> {
    let older = text.object("rope_scaling")?.filter(|object| !object.entries.is_empty());
    Ok(older.or(text.object("rope_parameters")?))
}

/// The object whose value for a key counts.
fn holder<'a>(text: &Object<'a>, key: &str) -> Result<Object<'a>> {
    Ok(parameters(text)?.filter(|inner| inner.has(key)).unwrap_or_else(|| text.clone()))
}

fn yarn(inner: &Object<'_>, [original_positions, positions]: [f64; 2]) -> Result<Yarn> {
    let factor = match inner.number("factor", POSITIVE)? {
        Some(factor) => factor,
        None if inner.has("factor") => positions / original_positions,
        None => return Err(inner.invalid("factor", "the number by which YaRN lengthens the context")),
    };
    let unless_zero = |key| inner.number(key, 0.0..=*POSITIVE.end()).map(|found| found.filter(|&number| number != 0.0));
    let growth = |rate: f64| 1.0 + 0.1 * rate * factor.ln().max(0.0);
    let implied = match (unless_zero("mscale")?, unless_zero("mscale_all_dim")?) {
        (Some(rate), Some(rate_of_all)) => growth(rate) / growth(rate_of_all),
        _ => growth(1.0),
    };
    Ok(Yarn {
        factor,
        original_positions,
        beta_fast: unless_zero("beta_fast")?.unwrap_or(32.0),
        beta_slow: unless_zero("beta_slow")?.unwrap_or(1.0),
        truncate: !inner.has("truncate") || inner.flag("truncate")?,
        attention_factor: inner.number("attention_factor", POSITIVE)?.unwrap_or(implied),
    })
}
