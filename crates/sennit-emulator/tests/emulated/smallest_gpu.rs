//! Every launch fits the GPUs with the least shared memory. No kernel runs, so the sizes can be the largest.

#[path = "../../../sennit/examples/sweep/calls.rs"]
mod calls;

use calls::{Case, FUNCTIONS};
use sennit::DType;
use sennit_emulator::Emulator;

#[test]
fn every_function_fits_at_every_size() {
    let stream = &Emulator::smallest_and_idle();
    for (name, function) in FUNCTIONS {
        let widest = if name.starts_with("attention") { 512 } else { 256 };
        for size in (16..=widest).step_by(16).chain([8, 40]) {
            for dtype in [DType::BF16, DType::F16, DType::F32] {
                let tokens = if name.ends_with("decode") { 2 } else { 130 };
                let outcome = function(Case { stream, dtype, tokens, size }, &mut |call| call());
                outcome.unwrap_or_else(|error| panic!("{name}, {dtype}, size {size}: {error}"));
            }
        }
    }
}
