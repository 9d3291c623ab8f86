//! The tuned forward over a cache, and the decode step that has its bits.

use sennit::DType::{BF16, F16};
use sennit::Route::Hopper;
use sennit_emulator::attention::{Batch, Cache, Case, Data, Pass, Placement};

fn over(cache: Cache) -> Case {
    let case = Case { pass: Pass::Forward, batch: Batch::Cached(cache), causal: true, ..Case::default() };
    Case { invariant: true, key_size: 24, value_size: 16, multiprocessors: 1, ..case }
}

#[test]
fn a_prefill_finds_its_keys_in_any_cache() {
    let prefill = Cache { queries: 40, new: 40, filled: &[130, 0], ..Cache::default() };
    over(Cache { placement: Placement::Indexed, leftpad: &[33, 0], ..prefill }).check(Hopper);
    for page in [1, 48] {
        Case { window: (Some(30), None), ..over(Cache { placement: Placement::Paged(page), ..prefill }) }.check(Hopper);
    }
}

#[test]
fn a_decode_finds_its_keys_in_any_cache() {
    let step = Cache { queries: 3, new: 3, filled: &[130, 0], ..Cache::default() };
    let case = |cache| Case { key_heads: 2, group: 5, ..over(cache) };
    case(Cache { new: 0, placement: Placement::Indexed, leftpad: &[33, 0], ..step }).check(Hopper);
    Case { window: (Some(9), None), softcap: Some(2.0), ..case(Cache { placement: Placement::Paged(2), ..step }) }
        .check(Hopper);
}

#[test]
fn a_decode_has_the_bits_of_a_prefill() {
    for (key_size, value_size, dtype) in [(136, 72, BF16), (72, 136, F16)] {
        let all = Case { key_size, value_size, dtype, spread: 12.0, ..over(Cache::default()) };
        let all = Case { batch: Batch::Dense(1, 40, 300), ..all };
        let mut data = Data::draw(&all);
        let want = all.run(Hopper, &data);
        data.q.values.drain(..39 * key_size);
        data.q.shape[1] = 1;
        let last = Case { batch: Batch::Dense(1, 1, 300), ..all };
        for ((name, got), (_, want)) in last.run(Hopper, &data).iter().zip(&want) {
            assert!(want.values.ends_with(&got.values), "{name} differs");
        }
    }
}

#[test]
fn a_sequence_with_a_bad_page_gets_nan() {
    for (queries, new) in [(1, 0), (1, 1), (40, 0), (40, 40)] {
        let case = over(Cache { queries, new, filled: &[50, 60], placement: Placement::Paged(16), ..Cache::default() });
        let mut data = Data::draw(&case);
        let want = case.run(Hopper, &data);
        data.block_table.as_mut().unwrap().values[1] = 1e9;
        let (got, faults) = case.attempt(Hopper, &data).unwrap();
        assert!(faults[0].to_string().contains("block_table[0, 1]"), "{faults:?}");
        for ((_, got), (_, want)) in got.iter().zip(&want).take(2) {
            let (spoiled, kept) = got.values.split_at(got.values.len() / 2);
            assert!(spoiled.iter().all(|x| x.is_nan()) && want.values.ends_with(kept), "{case:?}");
        }
    }
}
