//! How a sequence's tokens are chosen.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use super::files::{self, Object};
use crate::ops::sample::settings::{Settings, out_of_range};
use crate::{Error, Result};

/// The settings of [`sample`](crate::ops::sample) for one sequence. The default is greedy, with all else off.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Only so many of the likeliest tokens are drawn from. 0 keeps all.
    pub top_k: u32,
    /// Only the likeliest tokens that make up this share are drawn from.
    pub top_p: f32,
    /// Tokens with less than this share of the largest probability go.
    pub min_p: f32,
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
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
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
        let number =
            |key, usual| Ok::<_, Error>(config.read(key, "a number", |it| it.as_f64())?.map_or(usual, |x| x as f32));
        let top_k = config.read("top_k", "a whole number", |it| it.as_i64())?;
        let sampling = Self {
            temperature: number("temperature", 1.0)?,
            top_k: top_k.unwrap_or(50).try_into().unwrap_or(0),
            top_p: number("top_p", 1.0)?,
            min_p: number("min_p", 0.0)?,
            repetition_penalty: number("repetition_penalty", 1.0)?,
            presence_penalty: number("presence_penalty", 0.0)?,
            ..Self::GREEDY
        };
        sampling.check().map(|()| sampling).map_err(|error| files::broken(&path, error))
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, repetition_penalty: repetition, presence_penalty: presence, .. } = *self;
        let fault = Settings { temperature, top_p, min_p, repetition, presence }.fault(0);
        fault.map_or(Ok(()), |fault| Err(Error::Value(out_of_range(&fault, ""))))
    }

    /// Checked, and with a seed.
    pub(super) fn settled(&self) -> Result<Self> {
        self.check()?;
        Ok(Self { seed: self.seed.or_else(|| Some(RandomState::new().hash_one(()))), ..*self })
    }

    pub(super) fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0
    }
}
