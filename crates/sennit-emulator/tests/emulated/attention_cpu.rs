//! Attention's CPU route against the harness's float64, which also tests the harness.

use sennit::{DType, Route};
use sennit_emulator::attention::{Batch, Cache, Case, Pass, Placement};

fn small() -> Case {
    Case { key_heads: 2, group: 3, key_size: 24, value_size: 40, dtype: DType::F32, ..Case::default() }
}

#[test]
fn every_mask_matches_on_dense_and_ragged_batches() {
    let ragged = Batch::Packed(&[(0, 3), (150, 290), (0, 0), (4, 0), (140, 30), (1, 1)], 5);
    for batch in [Batch::Dense(2, 50, 131), ragged] {
        for (causal, window) in [(false, (None, None)), (true, (None, None)), (false, (Some(20), Some(3)))] {
            Case { batch, causal, window, softcap: causal.then_some(2.0), ..small() }.check(Route::Cpu);
        }
    }
}

#[test]
fn every_pass_matches_in_bf16() {
    for pass in [Pass::Training, Pass::Forward, Pass::Output, Pass::Recompute] {
        Case { pass, dtype: DType::BF16, scale: Some(-0.2), ..small() }.check(Route::Cpu);
    }
}

#[test]
fn every_kind_of_cache_matches() {
    let plain = Cache { queries: 3, new: 2, filled: &[140, 0, 31], ..Cache::default() };
    for cache in [
        plain,
        Cache { placement: Placement::Indexed, leftpad: &[17, 0, 31], aligned: false, ..plain },
        Cache { placement: Placement::Paged(16), ..plain },
        Cache { new: 0, filled: &[9, 9], uniform: true, ..plain },
        Cache { queries: 0, ..plain },
    ] {
        Case { batch: Batch::Cached(cache), causal: true, dtype: DType::F16, ..small() }.check(Route::Cpu);
    }
}

#[test]
#[should_panic(expected = "differs from float64")]
fn nan_fails_even_if_the_reference_gives_it() {
    Case { batch: Batch::Dense(1, 3, 3), ..small() }.check_with(Route::Cpu, |data| data.v.values[0] = f32::NAN);
}
