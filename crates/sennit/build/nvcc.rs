//! Finds nvcc and runs it, in parallel and only for what changed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, process, process::Command, thread};

use crate::architectures::portable_target;
use crate::sources::{Module, Sources};
use crate::{Result, setting};

/// Where NVIDIA's wheels put the compiler, under site-packages.
const IN_WHEEL: &str = "nvidia/cu13/bin/nvcc";

const REMEDIES: &str = "\
sennit needs nvcc to compile its GPU kernels, and found none. No GPU is needed. Do one of these:
  - install NVIDIA's wheels into a folder of their own, since torch pins other versions of some:
      pip install --target cuda nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88 \\
          nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85
      export NVCC=$PWD/cuda/nvidia/cu13/bin/nvcc
  - set NVCC to the compiler of a CUDA toolkit, or put it on PATH
  - build for the CPU alone, without the cargo feature `cuda` (--no-default-features)";

const COMMON_FLAGS: [&str; 4] = ["--fatbin", "-std=c++17", "-O3", "-Xfatbin=-compress-all"];
const HOPPER_TARGET: &str = "-gencode=arch=compute_90a,code=sm_90a";

/// One run of nvcc.
pub struct Job {
    source: PathBuf,
    /// Whether it is for Hopper alone.
    tuned: bool,
    /// A hash of the source and all that it includes.
    contents: u64,
}

impl Job {
    pub fn module(sources: &Sources, module: &Module) -> Self {
        let path = format!("{}.cu", module.name);
        let tuned = module.name.split('/').rev().skip(1).any(|folder| folder == "hopper");
        Self { tuned, ..Self::check(sources, sources.root.join(&path), &sources.files[&path]) }
    }

    /// A file that is compiled for its assertions.
    pub fn check(sources: &Sources, source: PathBuf, text: &str) -> Self {
        let included: Vec<_> = sources.includes(text).into_iter().map(|path| &sources.files[path]).collect();
        Self { source, tuned: false, contents: hash((text, included)) }
    }
}

pub struct Nvcc {
    pub path: PathBuf,
    /// The major version of its CUDA release.
    pub major: u32,
    /// The flag that names the GPUs of the portable modules.
    portable_target: String,
    /// A hash of its version and of the flags that it takes from the environment.
    identity: u64,
}

impl Nvcc {
    /// From `$NVCC`, else from NVIDIA's wheels, else from a toolkit.
    pub fn find() -> Result<Self> {
        let path = setting("NVCC").or_else(beside_path).or_else(in_python).or_else(in_toolkit).ok_or(REMEDIES)?;
        let shown = path.display();
        let output = Command::new(&path).arg("--version").output();
        let output = output.map_err(|error| format!("cannot run {shown}: {error}\n{REMEDIES}"))?;
        let version = String::from_utf8_lossy(&output.stdout);
        let major = version.split_once("release ").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
        let major = major.filter(|&major| major >= 12);
        let major = major.ok_or_else(|| format!("{shown} is not nvcc of CUDA 12 or later.\n{REMEDIES}"))?;
        let identity = hash((&version, ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"].map(setting)));
        let known = Command::new(&path).arg("--list-gpu-code").output()?.stdout;
        let chosen = setting("SENNIT_ARCHITECTURES");
        let chosen = chosen.as_ref().map(|list| list.to_string_lossy());
        let portable_target = portable_target(&String::from_utf8_lossy(&known), chosen.as_deref())?;
        Ok(Self { path, major, portable_target, identity })
    }

    fn target(&self, job: &Job) -> &str {
        if job.tuned { HOPPER_TARGET } else { &self.portable_target }
    }

    /// Returns each job's fatbin.
    pub fn compile_all(&self, jobs: &[Job], include: &Path, cache: &Path) -> Result<Vec<PathBuf>> {
        fs::create_dir_all(cache)?;
        let cache = cache.canonicalize()?;
        let fatbin = |job: &Job| {
            let key = hash((self.identity, COMMON_FLAGS, self.target(job), job.contents));
            cache.join(format!("{}-{key:016x}.fatbin", job.source.file_stem().unwrap_or_default().display()))
        };
        let next = AtomicUsize::new(0);
        let work = || -> Result<()> {
            while let Some(job) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
                if !fatbin(job).exists() {
                    self.compile(job, include, &fatbin(job))?;
                }
            }
            Ok(())
        };
        let workers: usize = env::var("NUM_JOBS")?.parse()?;
        thread::scope(|scope| {
            let workers: Vec<_> = (0..workers.min(jobs.len())).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a build thread panicked")?)
        })?;
        Ok(jobs.iter().map(fatbin).collect())
    }

    fn compile(&self, job: &Job, include: &Path, fatbin: &Path) -> Result<()> {
        // A fatbin appears whole or not at all, even if the build is interrupted or shares its cache.
        let partial = fatbin.with_extension(format!("{}.partial", process::id()));
        let mut command = Command::new(&self.path);
        command
            .args(COMMON_FLAGS)
            .arg(self.target(job))
            .arg("-I")
            .arg(include)
            .arg("-o")
            .arg(&partial)
            .arg(&job.source);
        let output = command.output()?;
        let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            return Err(format!("nvcc failed ({}):\n{command:?}\n{report}", output.status).into());
        }
        for line in report.lines().filter(|line| !line.trim().is_empty()) {
            println!("cargo::warning={line}");
        }
        Ok(fs::rename(partial, fatbin)?)
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn search_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect()
}

/// In an environment whose `bin` is on PATH, as that of an isolated build is.
fn beside_path() -> Option<PathBuf> {
    let libraries = search_path().into_iter().filter_map(|bin| fs::read_dir(bin.parent()?.join("lib")).ok());
    let folders =
        libraries.flatten().flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    folders.map(|entry| entry.path().join("site-packages").join(IN_WHEEL)).find(|path| path.is_file())
}

/// Wherever the active Python imports from.
fn in_python() -> Option<PathBuf> {
    let chosen = env::var_os("PYO3_PYTHON").map(PathBuf::from);
    let active = env::var_os("VIRTUAL_ENV").map(|root| Path::new(&root).join("bin/python"));
    chosen.into_iter().chain(active).chain(["python3".into(), "python".into()]).find_map(|python| {
        let output = Command::new(python).args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output().ok()?;
        let folders = String::from_utf8(output.stdout).ok()?;
        folders.lines().map(|folder| Path::new(folder).join(IN_WHEEL)).find(|path| path.is_file())
    })
}

fn in_toolkit() -> Option<PathBuf> {
    let homes = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(|home| Path::new(&home).join("bin"));
    let folders = homes.chain(search_path()).chain(["/usr/local/cuda/bin".into()]);
    folders.map(|folder| folder.join("nvcc")).find(|path| path.is_file())
}
