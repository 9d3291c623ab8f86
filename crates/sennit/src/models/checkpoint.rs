//! The tensors of a Hugging Face folder, in one file or in shards.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::files::{self, Object, brief, broken};
use super::shard::Shard;
use crate::{DType, Result, Stream, ViewMut};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) struct Checkpoint {
    /// The file that says which tensors there are.
    listing: PathBuf,
    shards: Vec<Shard>,
    /// The shard of each key. The shard has it.
    homes: BTreeMap<String, usize>,
}

impl Checkpoint {
    /// Reads the headers of the files that hold `wanted` keys. As in transformers, a single file wins over an index.
    pub(super) fn open(folder: &Path, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let [single, index] = [SINGLE, INDEX].map(|name| folder.join(name));
        if single.symlink_metadata().is_ok() {
            let shard = Shard::open(single.clone())?;
            let homes = shard.tensors.keys().filter(|key| wanted(key)).map(|key| (key.clone(), 0)).collect();
            Ok(Self { listing: single, shards: vec![shard], homes })
        } else if index.symlink_metadata().is_ok() {
            Self::open_shards(folder, index, wanted)
        } else {
            Err(broken(folder, format_args!("there is neither {SINGLE} nor {INDEX}")))
        }
    }

    fn open_shards(folder: &Path, index: PathBuf, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let entries = files::read_json(&index)?;
        let top = Object::new(&index, &entries);
        let map = top.object("weight_map")?.ok_or_else(|| top.invalid("weight_map", "an object"))?;
        let (mut shards, mut homes, mut places) = (Vec::<Shard>::new(), BTreeMap::new(), BTreeMap::new());
        for key in map.entries.keys().filter(|key| wanted(key)) {
            let name = map.text(key)?.map(Path::new).filter(|name| stays_inside(name));
            let name = name.ok_or_else(|| map.invalid(key, "the name of a file inside the folder"))?;
            let place = *places.entry(name).or_insert(shards.len());
            if place == shards.len() {
                let path = folder.join(name);
                if !path.is_file() {
                    return Err(map.invalid(key, "a file that is in the folder"));
                }
                shards.push(Shard::open(path)?);
            }
            if !shards[place].tensors.contains_key(key) {
                return Err(shards[place].broken(key, format_args!("is missing, though {INDEX} puts it here")));
            }
            homes.insert(key.clone(), place);
        }
        Ok(Self { listing: index, shards, homes })
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.homes.contains_key(key)
    }

    pub(super) fn keys_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.homes
            .range(prefix.to_owned()..)
            .map(|(key, _)| key.as_str())
            .take_while(move |key| key.starts_with(prefix))
    }

    /// The file that holds a tensor.
    pub(super) fn home(&self, key: &str) -> Result<&Shard> {
        let place = self.homes.get(key).ok_or_else(|| broken(&self.listing, format_args!("{key} is missing")))?;
        Ok(&self.shards[*place])
    }

    /// The stored dtype of a float tensor that must have this shape.
    pub(super) fn check(&self, key: &str, shape: &[usize]) -> Result<DType> {
        let shard = self.home(key)?;
        let (dtype, found) = (shard.dtype(key)?, &shard.tensors[key].shape);
        if found != shape {
            let found = brief(format_args!("{found:?}"));
            return Err(shard.broken(key, format_args!("has shape {found}, but config.json implies {shape:?}")));
        }
        Ok(dtype)
    }

    /// Fills a dense tensor that has as many elements as the stored one.
    pub(super) fn read(&self, key: &str, stream: &Stream, target: ViewMut<'_>) -> Result<()> {
        self.home(key)?.read(key, stream, target)
    }
}

fn stays_inside(name: &Path) -> bool {
    name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
