//! The decoder's tensors in a Hugging Face folder, in one file or in shards.
//!
//! A tensor's name is its key without the modules that only wrap others, such as `layers.0.mlp.up_proj.weight`.
//! Where families or versions call one module differently, it has one of those names.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::files::{self, Object, brief, broken};
use super::shard::{Shard, Stored};
use crate::Result;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The modules of the decoder. A key of any other, such as the vision tower, is passed over.
const MODULES: [&str; 4] = ["embed_tokens.", "layers.", "norm.", "lm_head."];
/// Those of transformers, PEFT, data parallelism, `torch.compile`, FSDP and activation checkpointing.
const WRAPPERS: [&str; 9] = [
    "model",
    "backbone",
    "forget_gate",
    "language_model",
    "base_model",
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
];
/// A module's name in a key, and ours for it.
const SYNONYMS: [(&str, &str); 6] = [
    ("embeddings", "embed_tokens"),
    ("norm_f", "norm"),
    ("block_sparse_moe", "mlp"),
    ("w1", "gate_proj"),
    ("w3", "up_proj"),
    ("w2", "down_proj"),
];
/// Old checkpoints of Llama have it. transformers computes it anew, as we do.
const FREQUENCIES: &str = "rotary_emb.inv_freq";

pub(super) struct Checkpoint {
    /// The file that says which tensors there are.
    listing: PathBuf,
    shards: Vec<Shard>,
    /// The shard and the key of each name. The shard has that key.
    homes: BTreeMap<String, (usize, String)>,
}

impl Checkpoint {
    /// Reads the headers of the files that hold the decoder. As in transformers, a single file wins over an index.
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let listing = [SINGLE, INDEX].map(|name| folder.join(name)).into_iter().find(|path| files::is_present(path));
        let listing = listing.ok_or_else(|| broken(folder, format_args!("there is neither {SINGLE} nor {INDEX}")))?;
        let mut checkpoint = Self { listing, shards: Vec::new(), homes: BTreeMap::new() };
        if checkpoint.listing.ends_with(SINGLE) {
            let shard = Shard::open(checkpoint.listing.clone())?;
            shard.keys().iter().try_for_each(|key| checkpoint.add(key, 0))?;
            checkpoint.shards.push(shard);
        } else {
            checkpoint.open_shards(folder)?;
        }
        Ok(checkpoint)
    }

    fn open_shards(&mut self, folder: &Path) -> Result<()> {
        let (index, entries) = (self.listing.clone(), files::read_json(&self.listing)?);
        let top = Object::new(&index, &entries);
        let map = top.object("weight_map")?.ok_or_else(|| top.invalid("weight_map", "an object"))?;
        let mut places = BTreeMap::new();
        for key in map.entries.keys().filter(|key| name_of(key).is_some()) {
            let file = map.text(key)?.map(Path::new).filter(|file| stays_inside(file));
            let file = file.ok_or_else(|| map.invalid(key, "the name of a file inside the folder"))?;
            let place = *places.entry(file).or_insert(self.shards.len());
            if place == self.shards.len() {
                let path = folder.join(file);
                if !path.is_file() {
                    return Err(map.invalid(key, "a file that is in the folder"));
                }
                self.shards.push(Shard::open(path)?);
            }
            if self.shards[place].get(key).is_none() {
                return Err(self.shards[place].broken(key, format_args!("is missing, though {INDEX} puts it here")));
            }
            self.add(key, place)?;
        }
        Ok(())
    }

    fn add(&mut self, key: &str, place: usize) -> Result<()> {
        match name_of(key).and_then(|name| self.homes.insert(name, (place, key.into()))) {
            Some((_, other)) => {
                Err(broken(&self.listing, format_args!("{} and {} name the same tensor", brief(other), brief(key))))
            }
            None => Ok(()),
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.homes.contains_key(name)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.homes.keys().map(String::as_str)
    }

    pub(super) fn get(&self, name: &str) -> Result<Stored<'_>> {
        let found = self.homes.get(name).and_then(|(place, key)| self.shards[*place].get(key));
        found.ok_or_else(|| broken(&self.listing, format_args!("{} is missing", self.likely_key(name))))
    }

    /// The key that a missing tensor would have, to judge by the layers'.
    fn likely_key(&self, name: &str) -> String {
        let prefix = self.homes.values().find_map(|(_, key)| key.split_once("layers."));
        let prefix = if name.starts_with("lm_head.") { "" } else { prefix.map_or("model.", |(prefix, _)| prefix) };
        brief(format_args!("{prefix}{name}"))
    }

    /// Fails unless this is a float tensor of this shape.
    pub(super) fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        let stored = self.get(name)?;
        stored.dtype()?;
        if stored.shape() != shape {
            let found = brief(format_args!("{:?}", stored.shape()));
            return Err(stored.broken(format_args!("has shape {found}, but config.json implies {shape:?}")));
        }
        Ok(())
    }
}

/// `None` for a tensor that is not the decoder's.
pub(super) fn name_of(key: &str) -> Option<String> {
    let ours = |part| SYNONYMS.iter().find(|pair| pair.0 == part).map_or(part, |pair| pair.1);
    let name = key.split('.').filter(|part| !WRAPPERS.contains(part)).map(ours).collect::<Vec<_>>().join(".");
    (MODULES.iter().any(|module| name.starts_with(module)) && !name.ends_with(FREQUENCIES)).then_some(name)
}

fn stays_inside(file: &Path) -> bool {
    file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
