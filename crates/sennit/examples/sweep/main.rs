//! Times the Rust functions by the wall clock, allocations included, on the first GPU or else on the CPU.
//!
//! Each call waits for the device, as a simple program's would. `python -m sennit bench` checks the results.

mod calls;

use std::time::Instant;

use calls::{Case, FUNCTIONS};
use sennit::{DType, Device, Result, Stream};

const REPEATS: usize = 5;

fn main() -> Result<()> {
    let stream = &Stream::new(Device::Cuda(0)).unwrap_or_else(|error| {
        eprintln!("running on the CPU: {error}");
        Stream::cpu()
    });
    let cases = [(DType::BF16, 1, 128), (DType::BF16, 1000, 96), (DType::F16, 1000, 128), (DType::BF16, 4096, 128)];
    let headings = cases.map(|(dtype, tokens, size)| format!("{tokens} x {size}, {dtype}"));
    println!("| µs on {} | {} |\n|---|{}", stream.device(), headings.join(" | "), "---:|".repeat(cases.len()));
    for (name, function) in FUNCTIONS {
        print!("| {name} |");
        for (dtype, tokens, size) in cases {
            function(Case { stream, dtype, tokens, size }, &mut |call| {
                let mut times = [0.0; REPEATS];
                for time in &mut times {
                    let start = Instant::now();
                    call().and_then(|()| stream.synchronize())?;
                    *time = start.elapsed().as_secs_f64();
                }
                times.sort_by(f64::total_cmp);
                print!(" {:.0} |", 1e6 * times[REPEATS / 2]);
                Ok(())
            })?;
        }
        println!();
    }
    Ok(())
}
