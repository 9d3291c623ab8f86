//! Attention's kernels for H100.

use sennit::{DType, Route};
use sennit_emulator::attention::{Batch, Case, Data, Pass};

/// One for each set of kernels. Most are padded.
const SIZES: [(usize, usize); 5] = [(64, 40), (80, 96), (128, 128), (168, 128), (256, 200)];

/// Enough keys for the backward to fuse its passes.
const MANY: usize = 2050;

/// With one multiprocessor, a single block takes every item.
fn base() -> Case {
    Case { key_size: 64, value_size: 64, multiprocessors: 1, ..Case::default() }
}

fn each_size(case: Case) -> impl Iterator<Item = Case> {
    SIZES.into_iter().map(move |(key_size, value_size)| Case { key_size, value_size, ..case })
}

fn check(case: Case) {
    case.check(Route::Hopper);
}

#[test]
fn causal_grouped_heads_in_bf16() {
    each_size(Case { batch: Batch::Dense(1, 200, 270), group: 2, causal: true, ..base() }).for_each(check);
}

#[test]
fn packed_sequences_with_a_softcap_in_fp16() {
    let batch = Batch::Packed(&[(70, 130), (0, 0), (3, 0), (0, 9), (65, 1)], 5);
    each_size(Case { batch, dtype: DType::F16, softcap: Some(2.0), ..base() }).for_each(check);
}

#[test]
fn windows_skip_and_mask_tiles() {
    let case = Case { batch: Batch::Dense(1, 400, 400), multiprocessors: 2, ..base() };
    for window in [(Some(40), Some(0)), (Some(130), Some(70)), (Some(0), None)] {
        check(Case { window, ..case });
    }
    check(Case {
        batch: Batch::Dense(1, 210, 210),
        window: (Some(33), Some(2)),
        key_size: 256,
        value_size: 256,
        ..case
    });
}

#[test]
fn queries_that_see_no_key_get_zeros() {
    check(Case { batch: Batch::Dense(2, 270, 50), causal: true, ..base() });
}

#[test]
fn every_item_is_taken_once_in_bundles_and_in_the_tail() {
    for multiprocessors in [1, 3, 132] {
        let batch = Batch::Dense(2, 11, 9);
        check(Case { batch, key_heads: 2, group: 3, multiprocessors, seed: multiprocessors as u64, ..base() });
    }
    check(Case { batch: Batch::Dense(2, 193, 129), key_heads: 2, ..base() });
}

#[test]
fn a_decode_step_trains() {
    check(Case { batch: Batch::Dense(1, 2, 300), group: 2, causal: true, multiprocessors: 132, ..base() });
}

#[test]
fn the_output_follows_maxima_that_jump() {
    check(Case { batch: Batch::Dense(1, 64, 600), spread: 12.0, pass: Pass::Forward, ..base() });
    check(Case { batch: Batch::Dense(1, 64, 600), spread: 12.0, pass: Pass::Output, dtype: DType::F16, ..base() });
}

#[test]
fn the_fused_backward_adds_up_dq() {
    check(Case { batch: Batch::Dense(1, 130, MANY), dtype: DType::F16, softcap: Some(3.0), ..base() });
    check(Case { batch: Batch::Dense(1, 40, MANY), group: 2, multiprocessors: 3, ..base() });
    let wide = Case { key_size: 128, value_size: 128, ..base() };
    check(Case { batch: Batch::Dense(1, 70, MANY), ..wide });
    check(Case { batch: Batch::Dense(1, 33, MANY), dtype: DType::F16, ..wide });
    check(Case { batch: Batch::Dense(1, 33, MANY), key_size: 80, ..base() });
    check(Case { batch: Batch::Dense(1, 33, MANY), key_size: 24, value_size: 72, dtype: DType::F16, ..base() });
}

#[test]
fn wide_heads_take_dq_from_the_stored_ds() {
    let case = Case { batch: Batch::Dense(2, 70, 70), causal: true, ..base() };
    check(Case { key_size: 256, dtype: DType::F16, softcap: Some(2.0), ..case });
    check(Case { batch: Batch::Dense(1, 130, 130), key_size: 200, key_heads: 2, group: 2, ..case });
}

#[test]
fn causal_tiles_of_keys_go_in_pairs() {
    let case = Case { causal: true, multiprocessors: 2, ..base() };
    check(Case { batch: Batch::Dense(2, 270, 270), key_heads: 2, ..case });
    check(Case { batch: Batch::Dense(1, 200, 200), key_size: 192, value_size: 128, group: 2, ..case });
}

#[test]
fn a_deterministic_backward_ignores_the_order_of_blocks() {
    let case = Case { batch: Batch::Dense(1, 33, MANY), deterministic: true, dtype: DType::F16, ..base() };
    let data = Data::draw(&case);
    let [first, second] = [1, 132].map(|multiprocessors| Case { multiprocessors, ..case }.run(Route::Hopper, &data));
    for ((name, first), (_, second)) in first.iter().zip(&second) {
        assert!(first.values == second.values, "{name} differs");
    }
}

#[test]
fn nan_stays_in_its_sequence() {
    let case = Case { batch: Batch::Packed(&[(7, 7), (30, 30), (7, 7)], 0), causal: true, ..base() };
    let (clean, mut data) = (case.run(Route::Hopper, &Data::draw(&case)), Data::draw(&case));
    for array in [&mut data.q, &mut data.k, &mut data.v, &mut data.d_o] {
        array.values[..7 * 64].fill(f32::NAN);
        array.values[37 * 64..].fill(f32::NAN);
    }
    for ((name, clean), (_, got)) in clean.iter().zip(&case.run(Route::Hopper, &data)) {
        let width = clean.values.len() / 44;
        assert!(clean.values[7 * width..37 * width] == got.values[7 * width..37 * width], "{name} changed");
    }
}

#[test]
fn the_table_takes_more_sequences_than_it_has_threads() {
    static LENGTHS: [(usize, usize); 300] = {
        let mut lengths = [(0, 0); 300];
        (lengths[0], lengths[255], lengths[256], lengths[299]) = ((2, 5), (130, 3), (4, 140), (1, 2));
        lengths
    };
    check(Case { batch: Batch::Packed(&LENGTHS, 0), ..base() });
}
