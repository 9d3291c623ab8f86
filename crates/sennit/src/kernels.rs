//! What the build script makes of `kernels/`: a static for each kernel, named in capitals, and a module for each
//! folder with a `params.cuh`, which holds its structs and constants.
// Only whole models launch the runner's kernel.
#![cfg_attr(not(feature = "models"), allow(dead_code))]

use crate::device::{Kernel, Module};

include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
