//! The values of the probes in `probes/warp_level.cuh`.

use sennit::f16;
use sennit_emulator::Emulator;

use crate::probe::{Matrix, Probe, random_words, sums, words};

pub fn probes() -> Vec<Probe> {
    let mut probes = math();
    let (a, b) = (Matrix::random(16, 16, 5), Matrix::random(8, 16, 6));
    let image = |x: &Matrix, rows: usize| {
        words(&(0..rows * 16).map(|i| f16::from_f32(x.at(i / 16, i % 16)).to_bits()).collect::<Vec<_>>())
    };
    let want = sums([16, 8, 17], |m, n, k| if k == 16 { 1.0 } else { a.at(m, k) * b.at(n, k) });
    probes.push(Probe::new("probe_mma_fp16", 32, &[], [image(&a, 16), image(&b, 8)].concat(), want));
    probes.extend([async_copy(0), copy_arrival()]);
    probes
}

fn math() -> Vec<Probe> {
    let probe = |function: i32, tolerance: f32, inputs: &[u32], expected: &dyn Fn(u32, u32) -> u32| {
        let expected: Vec<u32> = inputs.chunks(2).map(|pair| expected(pair[0], pair[1])).collect();
        Probe { tolerance, ..Probe::new("probe_more_math", expected.len(), &[function], inputs.to_vec(), expected) }
    };
    let float = f32::from_bits;
    let random = random_words(1000);
    let inputs = |change: &dyn Fn(u32) -> f32, edges: &[f32]| -> Vec<u32> {
        random.iter().map(|&word| change(word)).chain(edges.iter().flat_map(|&x| [x; 2])).map(f32::to_bits).collect()
    };
    let signed = inputs(&|w| w.cast_signed() as f32 / 5e8, &[0.0, 1e-6, 100.0, f32::NEG_INFINITY]);
    let positive = inputs(&|w| 2.0 + w as f32 / 1e6, &[0.0, 1e-40, 1e-30, f32::INFINITY]);
    let to_round =
        inputs(&|w| float((w & 0x8fff_ffff) + 0x3200_0000), &[1.0 + 1.0 / 2048.0, -0.0, 65519.0, 65520.0, f32::NAN]);
    let narrow = |x: u32| if float(x).is_nan() { 0x7fff } else { u32::from(f16::from_f32(float(x)).to_bits()) };
    let widen = |x: f16| if x.is_nan() { 0x7fff_ffff } else { x.to_f32().to_bits() };
    vec![
        probe(0, 1.0 / 2048.0, &signed, &|a, _| float(a).tanh().to_bits()),
        probe(1, 2e-6, &positive, &|a, _| if float(a).is_subnormal() { 0.0 } else { float(a) }.log2().to_bits()),
        probe(2, 0.0, &to_round, &|a, b| narrow(a) | narrow(b) << 16),
        probe(3, 0.0, &random, &|a, _| widen(f16::from_bits(a as u16))),
        probe(4, 0.0, &random, &|a, _| widen(f16::from_bits((a >> 16) as u16))),
    ]
}

fn copy_arrival() -> Probe {
    let input = random_words(256);
    let expected = input[128..].iter().rev().copied().collect();
    Probe::new("probe_copy_arrival", 64, &[], input, expected)
}

fn async_copy(fault: i32) -> Probe {
    let input = random_words(1024);
    let landed = |at: usize| if (at % 256 / 4).is_multiple_of(3) { 0 } else { input[512 + at] };
    let expected = (0..512).map(|i| landed(i ^ 255)).collect();
    Probe::new("probe_async_copy", 64, &[fault], input, expected)
}

#[test]
fn a_copy_in_flight_is_off_limits() {
    for (fault, words) in [(1, "race at shared offset"), (2, "has not waited for the copy"), (3, "asynchronous copy")] {
        for seed in 0..3 {
            let report = async_copy(fault).run(&Emulator::h100(seed)).expect_err("a fault").to_string();
            assert!(report.contains(words), "expected {words:?} in: {report}");
        }
    }
}
