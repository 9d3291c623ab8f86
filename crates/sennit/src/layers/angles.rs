//! The angles of rotary positions, with the roundings that the models trained with.

use std::f64::consts::TAU;

use crate::{Result, error::ensure};

/// YaRN, which lengthens a model's context by slowing the pairs that turn least. The names are transformers'.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Yarn {
    /// The slowest pairs' frequencies are divided by this.
    pub factor: f64,
    /// The context that the model was trained on.
    pub original_positions: f64,
    /// A pair that makes at least this many turns within that context keeps its frequency.
    pub beta_fast: f64,
    /// One that makes at most this many is slowed by the whole factor. Those in between are blended.
    pub beta_slow: f64,
    /// Whether the blend starts and ends at whole pairs.
    pub truncate: bool,
    /// Multiplies every feature that rotates.
    pub attention_factor: f64,
}

/// How the first `width` features of a head rotate. Feature i pairs with feature `i + width / 2`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rope {
    pub width: usize,
    pub theta: f32,
    pub yarn: Option<Yarn>,
}

impl Yarn {
    /// The share of a pair's own frequency in its blend.
    fn kept(&self, pair: usize, width: usize, theta: f32) -> f32 {
        let pair_with =
            |turns: f64| width as f64 * (self.original_positions / (turns * TAU)).ln() / (2.0 * f64::from(theta).ln());
        let (low, high) = (pair_with(self.beta_fast), pair_with(self.beta_slow));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(width as f64 - 1.0));
        let span = if low == high { 1e-3 } else { high - low };
        1.0 - ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0)
    }
}

impl Rope {
    pub fn check_yarn(&self) -> Result<()> {
        let Some(yarn) = self.yarn else { return Ok(()) };
        let numbers = [yarn.factor, yarn.original_positions, yarn.beta_fast, yarn.beta_slow, yarn.attention_factor];
        let positive = numbers.iter().all(|number| number.is_finite() && *number > 0.0);
        ensure!(positive, "yarn is {yarn:?}: expected positive numbers");
        ensure!(self.theta > 1.0, "rope_theta is {}: YaRN needs more than 1", self.theta);
        Ok(())
    }

    /// The angle by which each pair turns from one position to the next.
    pub fn frequencies(self) -> impl Iterator<Item = f32> {
        (0..self.width / 2).map(move |pair| {
            let exponent = (2 * pair) as f32 / self.width as f32;
            let period = f64::from(self.theta).powf(exponent.into()) as f32;
            self.yarn.map_or(1.0 / period, |yarn| {
                let kept = yarn.kept(pair, self.width, self.theta);
                1.0 / (yarn.factor as f32 * period) * (1.0 - kept) + 1.0 / period * kept
            })
        })
    }

    /// The factor of every sine and cosine.
    pub fn magnitude(&self) -> f32 {
        self.yarn.map_or(1.0, |yarn| yarn.attention_factor as f32)
    }
}
