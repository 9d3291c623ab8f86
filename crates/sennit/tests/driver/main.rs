//! How sennit uses the CUDA driver. Each test runs again in a child process that loads `fake_cuda.cpp` as its libcuda,
//! and the parent reads the fake's log.
#![cfg(all(feature = "cuda", target_os = "linux"))]

mod libraries;

use std::{env, fs, path::Path, process::Command, ptr, sync::Once, thread};

use sennit::ops::delta_rule::{self, Inputs, Options, OutputGradients, RecurrentOutputs, RecurrentPlan, StatePool};
use sennit::ops::layer::{ConvOptions, ConvUpdateInputs, conv_update};
use sennit::{DType, Device, Error, Mark, Result, Route, Stream, Tensor};

const GPU: Device = Device::Cuda(0);
const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/fake-cuda");

fn is_child() -> bool {
    env::var_os("FAKE_CUDA_VERSION").is_some()
}

/// Builds a library that calls itself `name`, as each of `files` under [`FOLDER`].
fn compile(source: &str, name: &str, files: &[&str]) {
    for file in files.iter().map(|file| Path::new(FOLDER).join(file)) {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        let mut nvcc = Command::new(env!("SENNIT_NVCC"));
        nvcc.args(["-shared", "-Xcompiler=-fPIC", "-cudart=none", "-cudadevrt=none", "--no-device-link", "-ldl"]);
        nvcc.arg(format!("-Xlinker=-soname={name}")).arg("-o").arg(file).arg(Path::new("tests/driver").join(source));
        assert!(nvcc.status().unwrap().success());
    }
}

/// In the child, runs `scenario` and returns `None`. In the parent, returns the child's log.
fn with_fake(variables: &[(&str, &str)], scenario: fn() -> Result<()>) -> Option<String> {
    if is_child() {
        scenario().unwrap();
        return None;
    }
    static BUILD: Once = Once::new();
    BUILD.call_once(|| compile("fake_cuda.cpp", "libcuda.so.1", &["libcuda.so.1"]));
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).env_remove("SENNIT_ROUTE");
    child.env("LD_LIBRARY_PATH", FOLDER).env("FAKE_CUDA_VERSION", "13000").envs(variables.iter().copied());
    let output = child.output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{log}");
    assert_eq!(log.matches("push").count(), log.matches("pop").count(), "the thread's context was not restored");
    assert_eq!(log.matches("allocate").count(), log.matches("free").count(), "memory leaked");
    Some(log)
}

fn borrowed_stream() -> Result<Stream> {
    // SAFETY: the fake takes any number as a stream.
    unsafe { Stream::from_raw(GPU, ptr::without_provenance_mut(7)) }
}

/// Three steps, between two marks in the log.
fn decode_thrice() -> Result<()> {
    let stream = borrowed_stream()?;
    let rows = || Tensor::zeros(&stream, DType::BF16, &[2, 1, 4, 128]);
    let (x, mut o, beta) = (rows()?, rows()?, Tensor::zeros(&stream, DType::F32, &[2, 1, 4])?);
    let mut states = Tensor::zeros(&stream, DType::F32, &[2, 4, 128, 128])?;
    eprintln!("mark");
    for _ in 0..3 {
        let inputs = Inputs::new(x.view(), x.view(), x.view(), x.view(), beta.view());
        let mut outputs = RecurrentOutputs::new(o.view_mut());
        outputs.pool = Some(StatePool::new(states.view_mut(), None));
        RecurrentPlan::new(&stream, &inputs, &Options::fused(None))?.run(&mut outputs, None)?;
    }
    eprintln!("mark");
    Ok(())
}

#[test]
fn a_decode_step_is_one_launch_on_the_borrowed_stream() {
    let Some(log) = with_fake(&[], decode_thrice) else { return };
    let steps = log.split("mark\n").nth(1).unwrap().lines().filter(|&line| line != "push" && line != "pop");
    let calls: Vec<_> = steps.map(|line| if line.starts_with("load") { "load" } else { &line[..11] }).collect();
    assert_eq!(calls, ["load", "launch on 7", "launch on 7", "launch on 7"]);
}

/// Launches the copy kernel, and then a decode step.
fn fill_beta() -> Result<()> {
    let stream = Stream::new(GPU)?;
    let x = Tensor::zeros(&stream, DType::BF16, &[1, 1, 1, 8])?;
    delta_rule::recurrent(&stream, &Inputs::new(x.view(), x.view(), x.view(), None, None), &Options::default())
        .map(drop)
}

#[test]
fn a_folder_of_fatbins_replaces_modules() {
    const REPLACEMENTS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/replacements");
    fs::create_dir_all(Path::new(REPLACEMENTS).join("tensor")).unwrap();
    let header_alone = [0xba55_ed50u64, 0].map(u64::to_le_bytes).concat();
    fs::write(Path::new(REPLACEMENTS).join("tensor/copy.fatbin"), header_alone).unwrap();
    let Some(log) = with_fake(&[("SENNIT_KERNEL_DIR", REPLACEMENTS)], fill_beta) else { return };
    assert_eq!((log.matches("load").count(), log.matches("load 16 bytes").count()), (2, 1), "{log}");
}

#[test]
fn a_truncated_fatbin_never_reaches_the_driver() {
    const REPLACEMENTS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/truncated");
    let refused = || {
        let error = fill_beta().unwrap_err();
        assert!(error.to_string().contains("copy.fatbin is not a whole fatbin"), "{error}");
        Ok(())
    };
    fs::create_dir_all(Path::new(REPLACEMENTS).join("tensor")).unwrap();
    let header_alone = [0xba55_ed50u64, 1 << 30].map(u64::to_le_bytes).concat();
    fs::write(Path::new(REPLACEMENTS).join("tensor/copy.fatbin"), header_alone).unwrap();
    let Some(log) = with_fake(&[("SENNIT_KERNEL_DIR", REPLACEMENTS)], refused) else { return };
    assert!(!log.contains("load"), "{log}");
}

#[test]
fn training_never_waits_for_the_gpu() {
    let train = || {
        let stream = borrowed_stream()?;
        // Packed, grouped and long enough to be cut, which takes every kernel of the hopper route.
        let rows = |heads| Tensor::zeros(&stream, DType::BF16, &[1, 2200, heads, 128]);
        let (k, v) = (rows(1)?, rows(2)?);
        let (a_log, offsets) = (Tensor::zeros(&stream, DType::F32, &[2])?, Tensor::zeros(&stream, DType::I32, &[3])?);
        let mut inputs = Inputs::new(k.view(), k.view(), v.view(), v.view(), None);
        (inputs.a_log, inputs.cu_seqlens) = (Some(a_log.view()), Some(offsets.view()));
        for route in [Route::Portable, Route::Hopper] {
            let mut options = Options::fused(Some(-5.0));
            options.route = Some(route);
            let (_, context) = delta_rule::training_forward(&stream, &inputs, &options)?;
            delta_rule::training_backward(&context, &OutputGradients::new(v.view(), None))?;
        }
        Ok(())
    };
    let Some(log) = with_fake(&[], train) else { return };
    for kernel in ["kda_portable_gradients", "kda_hopper_chain", "kda_hopper_backward"] {
        assert!(log.contains(&format!("launch on 7: {kernel}\n")), "{log}");
    }
    assert!(!log.contains("launch on 0") && !log.contains("synchronize"), "{log}");
}

#[test]
fn memory_and_streams_reach_the_driver() {
    let scenario = || {
        let stream = Stream::new(GPU)?;
        assert_eq!((Device::gpus()?, Device::driver_version()?), (vec![GPU], (13, 0)));
        assert_eq!(stream.properties().map(|gpu| (&*gpu.name, gpu.multiprocessors)), Some(("Fake", 132)));
        assert_eq!(Tensor::from_slice(&stream, &[1i64, 2], &[2])?.try_clone()?.to_vec::<i64>()?, [1, 2]);
        assert!(Tensor::zeros(&stream, DType::U8, &[0])?.to_vec::<u8>()?.is_empty());
        assert!(matches!(Tensor::zeros(&stream, DType::U8, &[1 << 31]), Err(Error::Memory(_))));
        assert!(Stream::new(Device::Cuda(1)).unwrap_err().to_string().contains("no cuda:1"));
        let mark = Mark::new(&stream)?.expect("the stream is not captured");
        assert_eq!([mark.is_reached(), mark.is_reached()], [false, true]);
        borrowed_stream()?.wait_for(&stream)
    };
    let Some(log) = with_fake(&[], scenario) else { return };
    assert!(log.contains("record on 0\nwait on 7\n"), "{log}");
}

#[test]
fn synchronize_waits_only_for_a_gpu_that_was_used() {
    let scenario = || {
        let stream = Stream::new(GPU)?;
        sennit::synchronize()?;
        let zeros = || Tensor::zeros(&stream, DType::F32, &[1, 4, 4]);
        let (x, weight) = (zeros()?, Tensor::zeros(&stream, DType::F32, &[4, 4])?);
        let inputs = ConvUpdateInputs::new(x.view(), weight.view());
        conv_update(&stream, &inputs, &ConvOptions::default(), zeros()?.view_mut())?;
        sennit::synchronize()
    };
    let Some(log) = with_fake(&[], scenario) else { return };
    assert_eq!(log.matches("synchronize all").count(), 1, "{log}");
}

#[test]
fn an_old_driver_is_told_to_update() {
    with_fake(&[("FAKE_CUDA_VERSION", "11080")], || {
        let message = Stream::new(GPU).unwrap_err().to_string();
        assert!(message.contains("CUDA 11.8") && message.contains("update the driver"), "{message}");
        Ok(())
    });
}
