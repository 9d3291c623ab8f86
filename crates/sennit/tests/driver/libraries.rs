//! Which libcuda and cuBLASLt are used, when a process has loaded some and its path offers others.

use std::{mem, sync::Once};

use libloading::Library;
use sennit::layers::Head;
use sennit::{DType, Result, Stream, Tensor};

use super::{FOLDER, GPU, compile, is_child, with_fake};

/// Runs `scenario` with only these folders on the path, and returns the log.
fn with_path(folders: &[&str], scenario: fn() -> Result<()>) -> Option<String> {
    static BUILD: Once = Once::new();
    if !is_child() {
        BUILD.call_once(|| {
            compile("stub_cuda.cpp", "libcuda.so.1", &["stubs/libcuda.so", "linked-stubs/libcuda.so.1"]);
            compile("fake_blas.cpp", "libcublasLt.so.11", &["cuda-11/libcublasLt.so"]);
            compile("fake_blas.cpp", "libcublasLt.so.12", &["cuda-12/libcublasLt.so.12"]);
            compile("fake_blas.cpp", "libcublasLt.so.13", &["cuda-13/libcublasLt.so.13"]);
        });
    }
    let path = Vec::from_iter(folders.iter().map(|folder| format!("{FOLDER}/{folder}"))).join(":");
    with_fake(&[("LD_LIBRARY_PATH", &path)], scenario)
}

/// As torch does, from a folder that is not on the path.
fn load(file: &str) {
    // SAFETY: the fakes' initialisers ask nothing of us.
    mem::forget(unsafe { Library::new(format!("{FOLDER}/{file}")) }.unwrap());
}

fn project() -> Result<()> {
    let stream = Stream::new(GPU)?;
    let zeros = |shape: &[usize]| Tensor::zeros(&stream, DType::BF16, shape);
    // Rows of 7 are left to cuBLASLt.
    let (x, norm) = (zeros(&[7, 7])?, zeros(&[7])?);
    let head = Head { norm: norm.view(), lm_head: x.view(), eps: 1.0 };
    head.forward(&stream, x.view(), &mut zeros(&[7, 7])?.view_mut(), None)
}

fn assert_product_by(log: Option<String>, file: &str) {
    assert!(log.as_ref().is_none_or(|log| log.contains(&format!("product by {FOLDER}/{file}\n"))), "{log:?}");
}

#[test]
fn the_loaded_libraries_win_over_any_on_the_path() {
    let log = with_path(&["stubs", "linked-stubs", "cuda-11", "cuda-13"], || {
        load("libcuda.so.1");
        load("cuda-12/libcublasLt.so.12");
        project()
    });
    assert_product_by(log, "cuda-12/libcublasLt.so.12");
}

#[test]
fn with_none_loaded_a_stub_and_old_toolkits_are_passed_over() {
    let log = with_path(&["stubs", "cuda-11", "cuda-12", "cuda-13", "."], project);
    assert_product_by(log, "cuda-13/libcublasLt.so.13");
}

#[test]
fn a_stub_under_the_drivers_name_is_called_one() {
    with_path(&["linked-stubs", "."], || {
        let message = Stream::new(GPU).unwrap_err().to_string();
        assert!(message.contains("stub") && message.contains("LD_LIBRARY_PATH"), "{message}");
        Ok(())
    });
}
