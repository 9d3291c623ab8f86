//! Compiles the runtime, every kernel and the probes for the host, and links them into the crate.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, process::Command};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const KERNELS: &str = "../../kernels";
const COMMON_FLAGS: &str = "-std=c++17 -fPIE -g1 -fno-strict-aliasing -ffp-contract=off -Iinclude";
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

    let mut objects = Vec::new();
    for source in files("runtime".as_ref(), "cpp")? {
        objects.push(compile(&source, RUNTIME_FLAGS, &out)?);
    }
    for source in [files(KERNELS.as_ref(), "cu")?, files("probes".as_ref(), "cu")?].concat() {
        objects.push(compile(&source, KERNEL_FLAGS, &out)?);
    }
    for stale in [files(&out, "o")?, files(&out, "a")?].concat().iter().filter(|file| !objects.contains(file)) {
        fs::remove_file(stale)?;
    }
    run(Command::new("ar").arg("crs").arg(out.join("libemulated.a")).args(&objects))?;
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

/// Returns the object file, which is named for the preprocessed source, so that only what changed is compiled.
fn compile(source: &Path, flags: &str, out: &Path) -> Result<PathBuf> {
    let compiler = || {
        let mut command = Command::new(env::var_os("CXX").unwrap_or("g++".into()));
        command.args(COMMON_FLAGS.split_whitespace()).args(flags.split_whitespace()).args(["-I", KERNELS]);
        command
    };
    let text = register_kernels(&run(compiler().args(["-E", "-x", "c++"]).arg(source))?)
        .ok_or_else(|| format!("{}: cannot read the declaration after SENNIT_KERNEL", source.display()))?;
    let object = out.join(format!("{}.o", digest((&text, format!("{:?}", compiler())))));
    if !object.exists() {
        let (unit, partial) = (out.join("unit.ii"), out.join("partial.o"));
        fs::write(&unit, text)?;
        run(compiler().arg("-c").arg(unit).arg("-o").arg(&partial))?;
        fs::rename(partial, &object)?;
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
