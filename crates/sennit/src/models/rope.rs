//! What `config.json` says of the rotary positions. Each value has several places, which rank as in transformers.

use std::ops::RangeInclusive;

use super::files::Object;
use crate::Result;
use crate::layers::{Rope, Yarn};

const POSITIVE: RangeInclusive<f64> = 1e-6..=1e12;

pub(super) fn parse(text: &Object<'_>, head_dim: usize) -> Result<Rope> {
    let older = text.object("rope_scaling")?.filter(|object| !object.entries.is_empty());
    let inner = older.or(text.object("rope_parameters")?);
    let holder = |key| inner.as_ref().filter(|inner| inner.has(key)).unwrap_or(text);

    let key = "rope_theta";
    let theta = holder(key).number_or(key, 1.001..=1e30, 1e4)? as f32;
    let key = "partial_rotary_factor";
    let share = match holder(key) {
        // Only here does a null mean something: it lifts the default.
        outer if std::ptr::eq(outer, text) && text.has(key) => text.number(key, 0.0..=1.0)?.unwrap_or(1.0),
        holder => holder.number_or(key, 0.0..=1.0, 0.25)?,
    };
    let width = (head_dim as f64 * share) as usize;
    if !width.is_multiple_of(2) {
        return Err(holder(key).unsupported(key, format_args!("factors that rotate an even part of {head_dim}")));
    }
    Ok(Rope { width, theta, yarn: inner.map_or(Ok(None), |inner| scaling(text, &inner))? })
}

fn scaling(text: &Object<'_>, inner: &Object<'_>) -> Result<Option<Yarn>> {
    if let Some(key) = inner.entries.keys().find(|key| key.ends_with("_attention")) {
        return Err(inner.unsupported(key, "one set of rotary parameters for all layers"));
    }
    let key = if inner.get("rope_type").is_some() { "rope_type" } else { "type" };
    match inner.text(key)? {
        None | Some("default") => Ok(None),
        Some("yarn") => yarn(text, inner).map(Some),
        Some(_) => Err(inner.unsupported(key, "default and yarn")),
    }
}

fn yarn(text: &Object<'_>, inner: &Object<'_>) -> Result<Yarn> {
    let positions = || text.number_or("max_position_embeddings", POSITIVE, 32768.0);
    let key = "original_max_position_embeddings";
    let original_positions = if text.has(key) { text } else { inner }.number_or(key, POSITIVE, positions()?)?;
    let factor = match inner.number("factor", POSITIVE)? {
        Some(factor) => factor,
        None if inner.has("factor") => positions()? / original_positions,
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
