//! The values of the probes in `probes/group_level.cuh`.

use sennit::hook::Swizzle;
use sennit::{DType, bf16, f16};

use crate::probe::{Matrix, Probe, halves, map, sums, words};

pub fn probes() -> Vec<Probe> {
    let (a, b) = (Matrix::random(64, 64, 7), Matrix::random(16, 256, 8));
    let input = [a.swizzled(), b.swizzled(), a.row_major()].concat();
    let to_fp16 = |bits| f16::from_f32(bf16::from_bits(bits).to_f32()).to_bits();
    let in_fp16 = words(&halves(&input).into_iter().map(to_fp16).collect::<Vec<_>>());
    let mut probes = Vec::new();
    for width in [80, 192, 256] {
        let want = sums([64, width, 16], |m, n, k| a.at(m, k) * b.at(k, n));
        probes.push(Probe::new("probe_wgmma_widths", 128, &[width as i32, 0, 1], input.clone(), want.clone()));
        probes.push(Probe::new("probe_wgmma_widths", 128, &[width as i32, 1, 0], in_fp16.clone(), want));
    }
    let terms = |times: f32| (1..=8).map(move |i| (times * i as f32).to_bits());
    probes.push(Probe::new(
        "probe_atomics",
        128,
        &[],
        terms(1.5).collect(),
        terms(6.0).chain([4, 1, 1, 1, 1]).collect(),
    ));
    probes.push(added_boxes());
    probes
}

/// Most of the sums need rounding.
fn added_boxes() -> Probe {
    let mut rng = fastrand::Rng::with_seed(3);
    let terms: Vec<bf16> = (0..1024).map(|_| bf16::from_f32(rng.f32() * 8.0 - 3.0)).collect();
    let added = (0..512).map(|i| bf16::from_f32(terms[i].to_f32() + terms[512 + i].to_f32()).to_bits());
    let input = words(&terms.iter().map(|term| term.to_bits()).collect::<Vec<_>>());
    let spec = map(DType::BF16, [64, 1, 8, 1], 128, [64, 1, 8, 1], Swizzle::None);
    Probe { map: Some(spec), ..Probe::new("probe_tma_add", 32, &[], input, words(&added.collect::<Vec<_>>())) }
}
