//! Finds cuBLASLt, which comes with the CUDA toolkit and with torch, but not with the driver.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, iter};

use libloading::Library;
use libloading::os::unix;

use crate::{Error, Result};

/// The newer first.
const NAMES: [&str; 2] = ["libcublasLt.so.13", "libcublasLt.so.12"];
/// Under `site-packages`: NVIDIA's wheels for CUDA 13 and 12, and torch builds that bring their own copy.
const IN_PACKAGES: [&str; 3] = ["nvidia/cu13/lib", "nvidia/cublas/lib", "torch/lib"];

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// It is there once [`load`] has succeeded.
pub(super) fn library() -> Option<&'static Library> {
    LIBRARY.get()
}

/// Takes the copy that the process already has, such as torch's, or else the newest version that it finds.
pub(super) fn load() -> Result<()> {
    // SAFETY: this opens NVIDIA's library, whose initialisers ask nothing of us.
    let open = |path: PathBuf, flags| unsafe { unix::Library::open(Some(path), libc::RTLD_LAZY | flags) }.ok();
    let search = |name| {
        // With no folder, the system's loader looks for it.
        iter::once(PathBuf::new()).chain(folders()).find_map(|folder| open(folder.join(name), libc::RTLD_LOCAL))
    };
    let loaded = NAMES.into_iter().find_map(|name| open(name.into(), libc::RTLD_NOLOAD));
    if let Some(found) = loaded.or_else(|| NAMES.into_iter().find_map(search)) {
        LIBRARY.get_or_init(|| found.into());
        return Ok(());
    }
    Err(Error::Runtime(format!(
        "projections on a GPU need cuBLASLt, but neither {} nor {} was found: run `pip install nvidia-cublas` in the \
         active Python environment, set CUDA_HOME to a CUDA toolkit, or add the library's folder to LD_LIBRARY_PATH",
        NAMES[0], NAMES[1]
    )))
}

/// Where to look if the system's loader does not know the library.
fn folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
    let programs = variable("PATH").map_or_else(Vec::new, |path| env::split_paths(&path).collect());
    let prefixes: Vec<PathBuf> = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(|name| variable(name).map(PathBuf::from))
        .chain(programs.iter().filter(|folder| folder.is_absolute()).filter_map(|folder| Some(folder.parent()?.into())))
        .chain(["/usr/local/cuda".into()])
        .collect();
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let packages = packages_in_use(&maps).into_iter().chain(prefixes.iter().flat_map(|prefix| packages_under(prefix)));
    let wheels = packages.flat_map(|packages| IN_PACKAGES.map(|folder| packages.join(folder)));
    wheels.chain(prefixes.iter().flat_map(|prefix| ["lib64", "lib"].map(|folder| prefix.join(folder)))).collect()
}

fn is_packages(folder: &Path) -> bool {
    folder.ends_with("site-packages") || folder.ends_with("dist-packages")
}

/// The package folders from which this process has loaded code.
fn packages_in_use(maps: &str) -> Vec<PathBuf> {
    let files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let mut found: Vec<PathBuf> =
        files.filter_map(|file| Some(file.ancestors().find(|up| is_packages(up))?.into())).collect();
    found.dedup();
    found
}

fn packages_under(prefix: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let pythons = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|folder| python.path().join(folder))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packages_of_a_running_python_are_found() {
        let maps = "7f00-7f01 r-xp 0 08:01 7 /my env/lib/python3.12/site-packages/sennit/_native.abi3.so\n\
                    7f01-7f02 rw-p 0 00:00 0 [heap]\n7f02-7f03 r-xp 0 08:01 9 /usr/lib/libc.so.6";
        assert_eq!(packages_in_use(maps), [Path::new("/my env/lib/python3.12/site-packages")]);
    }
}
