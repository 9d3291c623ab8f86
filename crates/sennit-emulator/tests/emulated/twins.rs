//! Each twin gives the values that the PTX manual promises, and those that a real GPU gives.

use sennit::hook::{Swizzle, TensorMapSpec};
use sennit::{DType, Device, Result, Stream, bf16, f16};
use sennit_emulator::Emulator;

use crate::probe::{MODULE, Matrix, Probe, halves, map, random_words, sums, words};

#[test]
fn probes_give_the_expected_values() {
    for seed in 0..3 {
        check_all(|probe| Ok(probe.mismatch(&probe.run(&Emulator::h100(seed))?, &probe.expected)));
    }
}

#[test]
#[ignore = "needs an H100"]
fn probes_give_the_same_values_on_a_gpu() {
    assert!(!MODULE.image.is_empty(), "the probes were not compiled for a GPU: build with NVCC set");
    let gpu = Stream::new(Device::Cuda(0)).expect("a GPU");
    assert_eq!(gpu.properties().map(|gpu| gpu.compute_capability), Some((9, 0)), "the probes need an H100 or H200");
    check_all(|probe| Ok(probe.mismatch(&probe.run(&gpu)?, &probe.run(&Emulator::h100(0))?)));
}

fn check_all(mismatch: impl Fn(&Probe) -> Result<Option<String>>) {
    let mut probes: Vec<Probe> =
        [math(), exchanges(), matrices(), products(), copies()].into_iter().flatten().collect();
    probes.extend(crate::warp_level::probes());
    probes.extend(crate::group_level::probes());
    let failure = |probe: &Probe| {
        let report = mismatch(probe).unwrap_or_else(|error| Some(error.to_string()))?;
        Some(format!("{}: {report}", probe.name))
    };
    let failures: Vec<String> = probes.iter().filter_map(failure).collect();
    println!("{} of {} probes agree", probes.len() - failures.len(), probes.len());
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn math() -> Vec<Probe> {
    let probe = |function: i32, inputs: &[[u32; 3]], expected: &dyn Fn([u32; 3]) -> u32| {
        let expected = inputs.iter().copied().map(expected).collect();
        let probe = Probe::new("probe_math", inputs.len(), &[function], inputs.concat(), expected);
        Probe { tolerance: if function < 3 { 2e-6 } else { 0.0 }, ..probe }
    };
    let float = f32::from_bits;
    let random: Vec<[u32; 3]> = random_words(3 * 500).chunks(3).map(|w| [w[0], w[1], w[2]]).collect();
    let each = |change: &dyn Fn(u32) -> u32| random.iter().map(|w| w.map(change)).collect::<Vec<_>>();
    let with = |mut inputs: Vec<[u32; 3]>, edges: &[f32]| {
        inputs.extend(edges.iter().map(|x| [x.to_bits(); 3]));
        inputs
    };

    // Subnormals count as zero, going in and coming out.
    let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    let positive = with(each(&|w| (2.0 + w as f32 / 1e8).to_bits()), &[0.0, 1e-40, f32::INFINITY]);
    let signed = with(each(&|w| (w.cast_signed() as f32 / 2e7).to_bits()), &[-130.0, 130.0, f32::NEG_INFINITY]);
    let special = |function, inputs: &[[u32; 3]], f: fn(f32) -> f32| {
        probe(function, inputs, &|[a, ..]| flush(f(flush(float(a)))).to_bits())
    };

    // Ties, subnormal results, overflow and NaN.
    let edges =
        [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 1.0 + 1.0 / 2048.0, 1e-40, -0.0, 65519.0, 65520.0, f32::MAX, f32::NAN];
    let to_round = with(each(&|w| (w & 0x8fff_ffff) + 0x3200_0000), &edges);
    let to_bf16 = |x: f32| if x.is_nan() { 0x7fff } else { u32::from(bf16::from_f32(x).to_bits()) };
    let to_fp16 = |x: f32| if x.is_nan() { 0x7fff } else { u32::from(f16::from_f32(x).to_bits()) };
    let from_fp16 = |x: f16| if x.is_nan() { 0x7fff_ffff } else { x.to_f32().to_bits() };

    // Sizes from 1/2 to 2, so that a * b + c is exact in fp32.
    let pairs = each(&|w| w & 0x80ff_80ff | 0x3f00_3f00);
    let fma = |w: [u32; 3]| {
        let half = |[a, b, c]: [u32; 3]| to_bf16(float(a) * float(b) + float(c));
        half(w.map(|x| x << 16)) | half(w.map(|x| x & 0xffff_0000)) << 16
    };
    let permute = |[a, b, selector]: [u32; 3]| {
        let bytes = [a.to_le_bytes(), b.to_le_bytes()].concat();
        u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[(selector >> shift & 7) as usize]))
    };
    vec![
        special(0, &signed, f32::exp2),
        special(1, &signed, f32::recip),
        special(2, &positive, |x| x.sqrt().recip()),
        probe(3, &random.iter().map(|&[a, b, c]| [a, b, c & 0x7777]).collect::<Vec<_>>(), &permute),
        probe(4, &to_round, &|[a, b, _]| to_bf16(float(a)) | to_bf16(float(b)) << 16),
        probe(5, &pairs, &fma),
        // The product is a tie, which a tiny addend breaks either way.
        probe(5, &[[0x3f88_3f88, 0x3f88_3f88, 0xa180_2180]], &|_| 0x3f90_3f91),
        probe(6, &pairs, &|[a, b, _]| fma([a, b, 0])),
        probe(7, &to_round, &|[a, ..]| to_fp16(float(a))),
        probe(8, &random, &|[a, ..]| from_fp16(f16::from_bits(a as u16))),
        probe(9, &random, &|[a, ..]| a << 16),
        probe(10, &random, &|[a, ..]| a & 0xffff_0000),
    ]
}

fn exchanges() -> Vec<Probe> {
    let x = random_words(64);
    let shuffled = x.chunks(32).flat_map(|x| {
        let votes = (0..32).map(|l| (x[l] & 1) << l).sum();
        let up = |l: usize| l.checked_sub(3).unwrap_or(l);
        (0..32).flat_map(move |l| [x[x[l] as usize % 32], x[l ^ 5], x[up(l)], votes, x[l ^ 17], !x[l ^ 17]])
    });
    let handed_on = (0..32).map(|l| x[31 - (l ^ 1)]);
    vec![
        Probe::new("probe_shuffles", 64, &[], x.clone(), shuffled.collect()),
        Probe::new("probe_places", 64, &[], x.clone(), x.iter().rev().copied().collect()),
        Probe::new("probe_barriers", 128, &[], x.clone(), handed_on.collect()),
    ]
}

fn matrices() -> Vec<Probe> {
    let input = random_words(128);
    let x = halves(&input);
    // Value i is at row i / 8 % 8 and column i % 8 of matrix i / 64, in registers as in memory.
    let transposed = |i: usize| i / 64 * 64 + i % 8 * 8 + i / 8 % 8;
    let placed = |i: usize| 7 * (i / 8) % 32 * 8 + i % 8;
    let gathered = |from: &dyn Fn(usize) -> usize| words(&(0..256).map(|i| x[from(i)]).collect::<Vec<_>>());
    let scattered = |to: &dyn Fn(usize) -> usize| gathered(&|place| (0..256).position(|i| to(i) == place).unwrap());
    let both = |i| placed(transposed(i));
    let moves = [gathered(&placed), gathered(&both), scattered(&placed), scattered(&both), gathered(&transposed)];
    let mut probes: Vec<Probe> =
        (0..).zip(moves).map(|(form, want)| Probe::new("probe_matrices", 32, &[form], input.clone(), want)).collect();

    let (a, b) = (Matrix::random(16, 16, 1), Matrix::random(8, 16, 2));
    let want = sums([16, 8, 17], |m, n, k| if k == 16 { 1.0 } else { a.at(m, k) * b.at(n, k) });
    probes.push(Probe::new("probe_mma", 32, &[], [a.row_major(), b.row_major()].concat(), want));
    probes
}

fn products() -> Vec<Probe> {
    let (a, b) = (Matrix::random(64, 64, 3), Matrix::random(128, 64, 4));
    let input = |a_outer: bool, b_outer: bool| {
        let image = |x: &Matrix, outer| if outer { x.transposed().swizzled() } else { x.swizzled() };
        [image(&a, a_outer), image(&b, b_outer), a.row_major()].concat()
    };
    let mut probes = Vec::new();
    // (N, the first of B's columns)
    for (width, first) in [(64, 0), (64, 64), (128, 0)] {
        let want = sums([64, width, 64], |m, n, k| a.at(m, k) * b.at(first + n, k) * if k < 48 { 1.0 } else { -1.0 });
        for (a_form, b_outer) in (0..3).flat_map(|a_form| [(a_form, false), (a_form, true)]) {
            let offset = if b_outer { first / 64 * 8192 } else { first * 128 };
            let args = [width as i32, a_form, b_outer.into(), offset as i32];
            probes.push(Probe::new("probe_wgmma", 128, &args, input(a_form == 1, b_outer), want.clone()));
        }
    }
    let steps = (0..4).flat_map(|s| sums([64, 64, 16], |m, n, k| a.at(m, 16 * s + k) * b.at(n, 16 * s + k)));
    probes.push(Probe::new("probe_warpgroups", 384, &[], input(false, false), steps.collect()));
    probes
}

fn copies() -> Vec<Probe> {
    let x = random_words(160);
    let added = (0..).zip(&x).map(|(i, word)| word.wrapping_add(i / 32)).collect();
    let mut probes = vec![Probe::new("probe_pipeline", 64, &[], x, added)];
    for (dtype, row) in [(DType::BF16, 64), (DType::F32, 32)] {
        for (swizzle, box_sizes) in
            [(Swizzle::Bytes128, [row, 1, 24, 1]), (Swizzle::Bytes128, [row, 2, 8, 2]), (Swizzle::None, [24, 2, 5, 2])]
        {
            let spec = map(dtype, [2 * row, 3, 30, 2], 272, box_sizes, swizzle);
            // Inside, off the swizzle's period in shared memory, over the far edges, wholly outside, and below zero.
            let boxes = [([0, 1, 3, 0], 0), ([row as i32, 0, 0, 0], 384), ([2 * row as i32 - 16, 2, 27, 1], 1024)];
            for (corner, offset) in boxes.into_iter().chain([([0, 0, 30, 0], 0), ([-8, -1, -3, 0], 0)]) {
                probes.extend(box_copies(spec, corner, offset));
            }
        }
    }
    // Two dimensions with one stride: the last names a sequence's first row, and the rows before it load as zeros.
    let rows = map(DType::BF16, [64, 2, 30, 30], 128, [64, 1, 24, 1], Swizzle::Bytes128);
    probes.extend(box_copies(TensorMapSpec { stride_bytes: [128, 256, 256], ..rows }, [0, 1, -5, 7], 0));
    probes
}

/// A load of the box, and a store of it unless it starts below zero.
fn box_copies(spec: TensorMapSpec, corner: [i32; 4], offset: usize) -> Vec<Probe> {
    let size = spec.dtype.size();
    let strides = [size, spec.stride_bytes[0], spec.stride_bytes[1], spec.stride_bytes[2]];
    let bytes = spec.box_sizes.iter().product::<usize>() * size;
    let (tensor, shared) = (random_words(strides[3] * spec.sizes[3] / 4), random_words((offset + bytes) / 4));
    let (mut loaded, mut stored) = (vec![0; bytes / 4], vec![0; tensor.len()]);
    for byte in (0..bytes).step_by(4) {
        let index = |axis: usize| byte / size / spec.box_sizes[..axis].iter().product::<usize>() % spec.box_sizes[axis];
        let step = |axis: usize| {
            let at = index(axis).checked_add_signed(corner[axis] as isize).filter(|&at| at < spec.sizes[axis])?;
            Some(at * strides[axis])
        };
        let Some(global) = (0..4).map(step).sum::<Option<usize>>() else { continue };
        let place = if spec.swizzle == Swizzle::None { byte } else { byte ^ ((offset + byte) / 128 % 8 * 16) };
        loaded[place / 4] = tensor[global / 4];
        stored[global / 4] = shared[(offset + place) / 4];
    }
    let args = [&corner[..], &[bytes as i32, offset as i32]].concat();
    let probe = |kernel, input, expected| {
        let probe = Probe::new(kernel, 64, &args, input, expected);
        let name = format!("{} {} {:?} {:?}", probe.name, spec.dtype, spec.box_sizes, spec.swizzle);
        Probe { name, map: Some(spec), ..probe }
    };
    let mut probes = vec![probe("probe_tma_load", tensor, loaded)];
    probes.extend(corner.iter().all(|&at| at >= 0).then(|| probe("probe_tma_store", shared, stored)));
    probes
}
