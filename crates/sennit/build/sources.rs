//! The files under `kernels/`, what they include and which kernels they declare.

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, path::PathBuf};

use crate::Result;

/// Every `.cu` and `.cuh` file, by its path from the root.
pub struct Sources {
    pub root: PathBuf,
    pub files: BTreeMap<String, String>,
}

/// One `.cu` file.
pub struct Module {
    /// Its path without the extension.
    pub name: String,
    pub kernels: Vec<Kernel>,
}

pub struct Kernel {
    pub name: String,
    /// The name of its parameter struct.
    pub params: String,
}

impl Sources {
    pub fn read(root: PathBuf) -> Result<Self> {
        let mut files = BTreeMap::new();
        let mut folders = vec![root.clone()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder).map_err(|error| format!("cannot read {}: {error}", folder.display()))? {
                let path = entry?.path();
                if path.is_dir() {
                    folders.push(path);
                } else if path.extension().is_some_and(|extension| extension == "cu" || extension == "cuh") {
                    let name = path.strip_prefix(&root)?.to_string_lossy().replace('\\', "/");
                    files.insert(name, fs::read_to_string(&path)?);
                }
            }
        }
        Ok(Self { root, files })
    }

    /// The files that `text` includes, directly or not.
    pub fn includes<'a>(&'a self, text: &'a str) -> BTreeSet<&'a str> {
        let mut found = BTreeSet::new();
        let mut pending = vec![text];
        while let Some(text) = pending.pop() {
            for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()) {
                // An include that is not by its path from the root counts as every file that it could mean.
                for (path, text) in self.files.iter().filter(|(path, _)| path.ends_with(name.trim_start_matches("../")))
                {
                    if found.insert(path.as_str()) {
                        pending.push(text);
                    }
                }
            }
        }
        found
    }

    pub fn modules(&self) -> Result<Vec<Module>> {
        let units = self.files.iter().filter_map(|(path, text)| Some((path.strip_suffix(".cu")?, text)));
        units
            .map(|(name, text)| {
                let code: String = without_comments(text).split_whitespace().collect();
                let kernels: Option<Vec<_>> = code.split("SENNIT_KERNEL(").skip(1).map(declaration).collect();
                let kernels = kernels.filter(|kernels| !kernels.is_empty()).ok_or_else(|| {
                    format!(
                        "kernels/{name}.cu must declare each kernel, outside any macro, as \
                         `SENNIT_KERNEL(threads, min_blocks) name(SENNIT_PARAMS(Type) p)`"
                    )
                })?;
                Ok(Module { name: name.into(), kernels })
            })
            .collect()
    }
}

/// Reads `threads,min_blocks)name(SENNIT_PARAMS(Type)`, from which spaces were removed.
fn declaration(code: &str) -> Option<Kernel> {
    let (before, after) = code.split_once("(SENNIT_PARAMS(")?;
    let name = before.rsplit(')').next()?;
    let params = after.split(')').next()?.rsplit("::").next()?;
    (is_identifier(name) && is_identifier(params)).then(|| Kernel { name: name.into(), params: params.into() })
}

pub fn is_identifier(word: &str) -> bool {
    !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn without_comments(text: &str) -> String {
    text.lines().flat_map(|line| [line.split("//").next().unwrap_or_default(), "\n"]).collect()
}
