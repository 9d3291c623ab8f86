//! Compiles the runtime, every kernel and the probes for the host, and links them into the crate.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::Mutex;
use std::{env, fs, thread};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const KERNELS: &str = "../../kernels";
const COMMON_FLAGS: &str =
    "-std=c++17 -fPIE -g1 -fno-strict-aliasing -ffp-contract=off -fno-working-directory -Iinclude";
/// Fortified `longjmp` and shadow stacks both refuse to switch stacks.
const RUNTIME_FLAGS: &str = "-O3 -Wall -U_FORTIFY_SOURCE -fcf-protection=none";
/// Every load and store calls a hook in `runtime/memory.cpp`. Registers keep their own place on the stack, as a wgmma
/// uses them after it returns. Modules share no symbols, as on a GPU. Warnings are left to nvcc.
const KERNEL_FLAGS: &str = "-O1 -fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0 \
     -fstack-reuse=none -fno-weak -fno-exceptions -w";
const NVCC_FLAGS: &str = "--fatbin -std=c++17 -O3 -gencode=arch=compute_90a,code=sm_90a";

fn main() -> Result<()> {
    for folder in ["include", "runtime", "probes", KERNELS] {
        println!("cargo::rerun-if-changed={folder}");
    }
    println!("cargo::rerun-if-env-changed=CXX");
    println!("cargo::rerun-if-env-changed=NVCC");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    println!("cargo::rerun-if-env-changed=SENNIT_BUILD_CACHE");
    let cache = env::var_os("SENNIT_BUILD_CACHE").filter(|path| !path.is_empty()).map_or(out.clone(), PathBuf::from);
    fs::create_dir_all(&cache)?;

    let mut jobs = Vec::from_iter(files("runtime".as_ref(), "cpp")?.into_iter().map(|source| (source, RUNTIME_FLAGS)));
    for folder in [KERNELS, "probes"] {
        jobs.extend(files(folder.as_ref(), "cu")?.into_iter().map(|source| (source, KERNEL_FLAGS)));
    }
    let objects = compile_all(&jobs, &cache)?;
    let library = out.join("libemulated.a");
    if library.exists() {
        fs::remove_file(&library)?;
    }
    run(Command::new("ar").arg("crs").arg(library).args(&objects))?;
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-link-lib=static:+whole-archive=emulated");
    println!("cargo::rustc-link-lib=stdc++");
    compile_probes_for_gpu(&out)
}

/// Writes `probes.fatbin`, which is empty unless the `cuda` feature is on and `NVCC` is set.
fn compile_probes_for_gpu(out: &Path) -> Result<()> {
    let fatbin = out.join("probes.fatbin");
    let Some(nvcc) = env::var_os("CARGO_FEATURE_CUDA").and(env::var_os("NVCC")).filter(|path| !path.is_empty()) else {
        return Ok(fs::write(fatbin, [])?);
    };
    let mut command = Command::new(nvcc);
    command.args(NVCC_FLAGS.split_whitespace()).args(["-I", KERNELS, "probes/probes.cu", "-o"]);
    let sources = [files(&Path::new(KERNELS).join("primitives"), "cuh")?, files("probes".as_ref(), "cuh")?].concat();
    let texts: std::io::Result<Vec<_>> = sources.iter().chain([&"probes/probes.cu".into()]).map(fs::read).collect();
    let cached = out.join(format!("{}.fatbin", digest((texts?, format!("{command:?}")))));
    if !cached.exists() {
        run(command.arg(&fatbin))?;
        fs::rename(&fatbin, &cached)?;
    }
    fs::copy(cached, fatbin)?;
    Ok(())
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path, extension)?);
        } else if path.extension().is_some_and(|e| e == extension) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// Compiles each source with its flags, on as many threads as cargo allows.
fn compile_all(jobs: &[(PathBuf, &str)], cache: &Path) -> Result<Vec<PathBuf>> {
    let pending = Mutex::new(jobs.iter());
    let next = || pending.lock().ok()?.next();
    let work = || std::iter::from_fn(next).map(|(source, flags)| compile(source, flags, cache)).collect();
    let threads = env::var("NUM_JOBS")?.parse()?;
    let mut objects = Vec::new();
    thread::scope(|scope| -> Result<()> {
        for worker in Vec::from_iter((0..threads).map(|_| scope.spawn(work))) {
            let compiled: Result<Vec<_>> = worker.join().map_err(|_| "a compiling thread panicked")?;
            objects.extend(compiled?);
        }
        Ok(())
    })?;
    objects.sort();
    Ok(objects)
}

/// Returns the object file, which is named for the preprocessed source, so that only what changed is compiled.
fn compile(source: &Path, flags: &str, cache: &Path) -> Result<PathBuf> {
    let compiler = || {
        let mut command = Command::new(env::var_os("CXX").unwrap_or("g++".into()));
        command.args(COMMON_FLAGS.split_whitespace()).args(flags.split_whitespace()).args(["-I", KERNELS]);
        command
    };
    let text = register_kernels(&run(compiler().args(["-E", "-x", "c++"]).arg(source))?)
        .ok_or_else(|| format!("{}: cannot read the declaration after SENNIT_KERNEL", source.display()))?;
    let object = cache.join(format!("{}.o", digest((&text, format!("{:?}", compiler())))));
    if !object.exists() {
        // Other builds may share the cache.
        let [unit, partial] = ["ii", "partial"].map(|kind| object.with_extension(format!("{}.{kind}", process::id())));
        fs::write(&unit, text)?;
        run(compiler().arg("-c").arg(&unit).arg("-o").arg(&partial))?;
        fs::rename(partial, &object)?;
        fs::remove_file(unit)?;
    }
    Ok(object)
}

/// Rewrites `sennit_kernel_marker(bounds) name(parameter)` as a function that is registered under its name. All that it
/// calls is inlined, so that one return address gives a report the whole chain of source lines.
fn register_kernels(text: &str) -> Option<String> {
    let mut parts = text.split("sennit_kernel_marker(");
    let mut result = parts.next()?.to_owned();
    for part in parts {
        let (bounds, name) = part[..part.find("(const ")?].rsplit_once(')')?;
        let rest = &part[bounds.len() + 1..];
        let (name, declaration) = (name.trim(), rest[..=rest.find(')')?].replace('\n', " "));
        result += &format!(
            "static void {declaration}; static emulator::Registration registered_{name}(\"{name}\", {bounds}, {name}); \
             __attribute__((flatten)) static void {rest}"
        );
    }
    Some(result)
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("cannot run {:?}: {error}", command.get_program()))?;
    let report = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        eprintln!("{report}");
        return Err(format!("{command:?} failed").into());
    }
    report.lines().for_each(|line| println!("cargo::warning={line}"));
    Ok(String::from_utf8(output.stdout)?)
}
