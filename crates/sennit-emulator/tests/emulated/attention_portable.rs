//! Attention's portable route against float64.

use sennit::DType::{BF16, F16, F32};
use sennit::Route::Portable;
use sennit_emulator::attention::{Batch, Case, Data, Pass};

fn small() -> Case {
    Case { key_size: 16, value_size: 24, ..Case::default() }
}

#[test]
fn every_dtype_and_size_trains() {
    for dtype in [BF16, F16, F32] {
        for (key_size, value_size) in [(64, 40), (72, 128), (256, 136)] {
            let case = Case { dtype, key_size, value_size, causal: true, ..Case::default() };
            Case { batch: Batch::Dense(1, 37, 70), ..case }.check(Portable);
        }
    }
}

#[test]
fn every_tiling_crosses_its_tiles() {
    for (dtype, key_size, value_size, tokens) in
        [(BF16, 64, 64, 200), (BF16, 128, 128, 140), (BF16, 192, 128, 70), (F16, 8, 256, 70), (F32, 40, 8, 131)]
    {
        Case { dtype, key_size, value_size, batch: Batch::Dense(1, tokens, tokens), ..small() }.check(Portable);
    }
}

#[test]
fn grouped_heads_train_in_a_batch() {
    Case { batch: Batch::Dense(2, 50, 45), key_heads: 2, group: 3, causal: true, ..small() }.check(Portable);
    Case { batch: Batch::Dense(1, 2, 9), group: 130, key_size: 8, value_size: 8, ..small() }.check(Portable);
}

#[test]
fn masks_align_at_the_bottom_right() {
    for (queries, keys, window) in [
        (200, 60, (None, Some(0))),
        (40, 230, (Some(70), Some(0))),
        (140, 170, (Some(17), Some(90))),
        (170, 140, (Some(5), None)),
    ] {
        Case { batch: Batch::Dense(1, queries, keys), window, ..small() }.check(Portable);
    }
    // With one key to a row dq and dk are 0, and have no relative error.
    Case { pass: Pass::Forward, batch: Batch::Dense(1, 150, 150), window: (Some(0), Some(0)), ..small() }
        .check(Portable);
}

#[test]
fn packed_sequences_keep_to_themselves() {
    const LENGTHS: &[(usize, usize)] = &[(0, 0), (65, 63), (0, 5), (7, 0), (1, 1), (3, 129), (64, 64), (0, 0)];
    let case = Case { batch: Batch::Packed(LENGTHS, 5), group: 2, ..small() };
    case.check(Portable);
    Case { causal: true, key_heads: 2, group: 1, ..case }.check(Portable);
    Case { batch: Batch::Packed(&[(33, 17), (5, 20)], 70), key_size: 136, ..case }.check(Portable);
}

#[test]
fn scores_are_capped_and_scaled() {
    for dtype in [BF16, F32] {
        let case = Case { dtype, batch: Batch::Dense(1, 40, 70), causal: true, ..small() };
        Case { softcap: Some(1.5), ..case }.check(Portable);
        Case { softcap: Some(3e38), scale: Some(-0.2), ..case }.check(Portable);
        Case { scale: Some(-0.2), ..case }.check(Portable);
        Case { scale: Some(0.0), ..case }.check(Portable);
    }
}

#[test]
fn sharp_rows_rescale_their_sums() {
    Case { dtype: F32, batch: Batch::Dense(1, 33, 200), spread: 8.0, ..small() }.check(Portable);
    Case { pass: Pass::Forward, batch: Batch::Dense(1, 33, 300), spread: 100.0, ..small() }.check(Portable);
}

#[test]
fn a_few_queries_split_their_keys() {
    Case { pass: Pass::Recompute, batch: Batch::Dense(2, 2, 400), group: 2, causal: true, ..small() }.check(Portable);
}

/// The fewest keys that the fused backward takes, and a partial tile of them.
fn fused() -> Case {
    Case { batch: Batch::Dense(1, 37, 1030), key_size: 72, value_size: 88, multiprocessors: 2, ..Case::default() }
}

#[test]
fn the_fused_backward_trains_grouped_heads_in_a_batch() {
    Case { batch: Batch::Dense(2, 35, 1030), group: 2, causal: true, ..fused() }.check(Portable);
    Case { dtype: F16, key_size: 128, value_size: 128, key_heads: 2, batch: Batch::Dense(1, 9, 1030), ..fused() }
        .check(Portable);
}

#[test]
fn the_fused_backward_keeps_packed_sequences_apart() {
    Case { batch: Batch::Packed(&[(3, 2900), (5, 0), (150, 140)], 40), causal: true, ..fused() }.check(Portable);
}

#[test]
fn the_fused_backward_gives_no_weight_to_keys_past_the_end() {
    // Every score is near -140, so a key of zeros would weigh e^140.
    Case { batch: Batch::Dense(1, 5, 1030), scale: Some(0.25), ..fused() }.check_with(Portable, |data| {
        let leading = |values: &mut [f32], value| values.iter_mut().step_by(72).for_each(|x| *x = value);
        leading(&mut data.q.values, -1120.0);
        leading(&mut data.k.values, 0.5);
    });
}

#[test]
fn only_a_deterministic_backward_ignores_the_order_of_blocks() {
    let case = Case { batch: Batch::Dense(1, 32, 1030), dtype: F16, ..fused() };
    let data = Data::draw(&case);
    for deterministic in [false, true] {
        let [first, second] = [1, 2].map(|seed| Case { seed, deterministic, ..case }.run(Portable, &data));
        assert_eq!(first[2].1.values == second[2].1.values, deterministic, "{}", first[2].0);
    }
}
