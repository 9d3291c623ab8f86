//! Every test that runs kernels in the emulator. They share one program, so that it can tell which kernels never ran.

mod decode;
mod harness;
mod hopper;
mod portable;
mod staging;
