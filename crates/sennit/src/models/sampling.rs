//! How a sequence's tokens are chosen.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use super::Model;
use super::files::{self, Object};
use crate::ops::sample::settings::{Settings, out_of_range};
use crate::ops::sample::{MAX_DRAWN_VOCABULARY, mixed};
use crate::{Error, Result, error::ensure};

/// The settings of [`sample`](crate::ops::sample) for one sequence. The default is greedy, with all else off.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 takes the likeliest token. `None` is 1 if `top_k`, `top_p`, `min_p` or `seed` is given, and else 0.
    pub temperature: Option<f32>,
    /// Only so many of the likeliest tokens are drawn from. 0 keeps all.
    pub top_k: Option<u32>,
    /// Only the likeliest tokens that make up this share are drawn from.
    pub top_p: Option<f32>,
    /// Tokens with less than this share of the largest probability go.
    pub min_p: Option<f32>,
    /// Above 1 it holds back every token that the text has, the prompt included.
    pub repetition_penalty: f32,
    /// Is taken from the logit of every token that was generated.
    pub presence_penalty: f32,
    /// The model's end tokens are not chosen before so many others.
    pub min_new_tokens: u32,
    /// A draw depends only on this and its position. `None` takes a new one for each sequence.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self::GREEDY
    }
}

impl Sampling {
    /// The likeliest token each time.
    pub const GREEDY: Self = Self {
        temperature: None,
        top_k: None,
        top_p: None,
        min_p: None,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        min_new_tokens: 0,
        seed: None,
    };

    /// What the folder's `generation_config.json` recommends, and else transformers' defaults.
    pub(super) fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("generation_config.json");
        let entries = files::read_json_if_present(&path)?;
        let config = Object::new(&path, &entries);
        let number = |key| config.read(key, "a number", |it| it.as_f64().map(|x| x as f32));
        let top_k = config.read("top_k", "a whole number", |it| it.as_i64())?;
        let sampling = Self {
            temperature: number("temperature")?.or(Some(1.0)),
            top_k: top_k.unwrap_or(50).try_into().ok(),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            repetition_penalty: number("repetition_penalty")?.unwrap_or(1.0),
            presence_penalty: number("presence_penalty")?.unwrap_or(0.0),
            ..Self::GREEDY
        };
        sampling.check().map(|()| sampling).map_err(|error| files::broken(&path, error))
    }

    /// The temperature that applies.
    pub(super) fn temperature(&self) -> f32 {
        let draws = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some() || self.seed.is_some();
        self.temperature.unwrap_or(if draws { 1.0 } else { 0.0 })
    }

    fn check(&self) -> Result<()> {
        let (temperature, top_p, min_p) = (self.temperature(), self.top_p.unwrap_or(1.0), self.min_p.unwrap_or(0.0));
        let Self { repetition_penalty: repetition, presence_penalty: presence, .. } = *self;
        let fault = Settings { temperature, top_p, min_p, repetition, presence }.fault(0);
        fault.map_or(Ok(()), |fault| Err(Error::Value(out_of_range(&fault, ""))))
    }

    /// Checked, and with a temperature and a seed.
    pub(super) fn settled(&self, model: &Model) -> Result<Self> {
        self.check()?;
        let (temperature, vocabulary) = (self.temperature(), model.config().vocab_size);
        ensure!(
            temperature == 0.0 || vocabulary <= MAX_DRAWN_VOCABULARY,
            "the vocabulary has {vocabulary} tokens, but sampling takes at most 2^20: generate greedily"
        );
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Ok(Self { temperature: Some(temperature), seed: Some(seed), ..*self })
    }

    /// The same for a sequence's fork of this number. Its seed is far from those of other prompts and forks.
    pub(super) fn of_fork(&self, number: u64) -> Self {
        Self { seed: self.seed.map(|seed| mixed(mixed(!seed).wrapping_add(number))), ..*self }
    }

    pub(super) fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0
    }
}
