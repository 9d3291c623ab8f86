//! Compiles `kernels/` with nvcc, and writes `kernels.rs`: the embedded modules, their kernels and their parameters.

mod architectures;
mod expression;
mod generate;
mod nvcc;
mod params;
mod sources;

use std::{env, fs, path::PathBuf, process::ExitCode};

use nvcc::{Job, Nvcc};
use sources::Sources;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

/// Reads an environment variable, and asks cargo to build again when it changes.
fn setting(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let sources = Sources::read(PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("kernels"))?;
    let headers = params::parse(&sources)?;
    let modules = sources.modules()?;

    let mut images = Vec::new();
    if env::var_os("CARGO_FEATURE_CUDA").is_some() {
        let nvcc = Nvcc::find()?;
        println!("cargo::rustc-env=SENNIT_NVCC={}", nvcc.path.display());
        println!("cargo::rustc-env=SENNIT_CUDA_MAJOR={}", nvcc.major);

        let (layouts, layout_checks) = (out.join("layouts.cu"), generate::layout_checks(&headers));
        fs::write(&layouts, &layout_checks)?;
        let mut jobs: Vec<Job> = modules.iter().map(|module| Job::module(&sources, module)).collect();
        jobs.push(Job::check(&sources, layouts, &layout_checks));
        let cache = setting("SENNIT_BUILD_CACHE").unwrap_or_else(|| out.clone());
        images = nvcc.compile_all(&jobs, &sources.root, &cache)?;
    }
    Ok(fs::write(out.join("kernels.rs"), generate::rust(&headers, &modules, &images)?)?)
}
