//! Attention over a cache against float64. Unused slots hold NaN, and the caches are compared too.

use sennit::DType::{BF16, F16, F32};
use sennit::Route::{Cpu, Hopper, Portable};
use sennit_emulator::attention::{Batch, Cache, Case, Data, Pass, Placement};

fn over(cache: Cache) -> Case {
    Case { pass: Pass::Forward, batch: Batch::Cached(cache), group: 2, key_size: 16, value_size: 24, ..Case::default() }
}

fn step() -> Cache {
    Cache { new: 1, filled: &[300, 0, 63, 64], ..Cache::default() }
}

#[test]
fn every_dtype_and_size_decodes() {
    for (dtype, route) in [(BF16, Hopper), (BF16, Portable), (F16, Hopper), (F32, Portable)] {
        for (key_size, value_size) in [(64, 64), (128, 72), (136, 256)] {
            let case = over(Cache { filled: &[130], splits: 2, ..step() });
            Case { dtype, key_size, value_size, ..case }.check(route);
        }
    }
}

#[test]
fn any_number_of_splits_gives_the_same_result() {
    for splits in [0, 1, 3, 1000] {
        Case { key_heads: 2, ..over(Cache { splits, ..step() }) }.check(Portable);
    }
    Case { pass: Pass::Output, spread: 30.0, ..over(Cache { filled: &[1500], splits: 24, ..step() }) }.check(Hopper);
}

#[test]
fn long_sequences_get_more_parts() {
    let mut case = over(Cache { filled: &[20, 900, 0, 200], ..step() });
    for multiprocessors in [1, 3] {
        case.multiprocessors = multiprocessors;
        case.check(Hopper);
    }
    Case { window: (Some(130), None), ..case }.check(Hopper);
    over(Cache { new: 0, filled: &[0, 0], spare: 200, ..step() }).check(Hopper);
}

#[test]
fn sequences_are_found_by_index_and_by_page() {
    for placement in
        [Placement::Indexed, Placement::Paged(256), Placement::Paged(16), Placement::Paged(7), Placement::Paged(1)]
    {
        Case { key_heads: 2, causal: true, ..over(Cache { placement, queries: 3, new: 3, ..step() }) }.check(Hopper);
    }
}

#[test]
fn pads_and_windows_hide_keys() {
    let padded = Cache { leftpad: &[77, 0, 63, 1], placement: Placement::Indexed, ..step() };
    over(padded).check(Hopper);
    over(Cache { new: 0, ..padded }).check(Hopper);
    let paged = Cache { queries: 5, new: 2, placement: Placement::Paged(128), ..step() };
    Case { window: (Some(200), Some(1)), softcap: Some(2.0), ..over(paged) }.check(Hopper);
}

#[test]
fn many_queries_prefill_through_the_cache() {
    let prefill = Cache { queries: 70, new: 70, filled: &[200, 0], ..Cache::default() };
    Case { causal: true, ..over(prefill) }.check(Hopper);
    Case { causal: true, ..over(Cache { placement: Placement::Paged(96), splits: 1, ..prefill }) }.check(Hopper);
    Case { group: 9, causal: true, ..over(Cache { queries: 3, filled: &[90; 2], uniform: true, ..step() }) }
        .check(Hopper);
}

#[test]
fn new_keys_are_stored_whoever_reads_them() {
    // Across two parts and two tiles of queries; hidden by the window; too many for the decode kernel; with no queries.
    let across = Cache { queries: 4, new: 4, filled: &[62, 126], splits: 3, ..step() };
    Case { group: 5, causal: true, ..over(across) }.check(Hopper);
    Case { window: (Some(1), None), ..over(Cache { queries: 1, ..across }) }.check(Hopper);
    over(Cache { new: 9, ..across }).check(Hopper);
    Case { pass: Pass::Output, ..over(Cache { queries: 0, ..across }) }.check(Hopper);
}

#[test]
fn caches_may_be_unaligned() {
    for (dtype, placement, queries) in [(BF16, Placement::InOrder, 1), (F32, Placement::Paged(32), 20)] {
        Case { dtype, ..over(Cache { aligned: false, placement, queries, filled: &[70, 3], ..step() }) }
            .check(Portable);
    }
}

#[test]
fn padding_stores_nothing_and_sees_no_key() {
    for (new, route) in [(1, Hopper), (9, Hopper), (9, Cpu)] {
        over(Cache { new, placement: Placement::Indexed, ..step() }).check_with(route, |data| {
            data.cache_batch_idx.as_mut().unwrap().values[2..].fill(-1.0);
            data.cache_seqlens.as_mut().unwrap().values[3] = -7.0;
        });
        over(Cache { new, filled: &[0, 20, 0], placement: Placement::Paged(16), ..step() }).check_with(route, |data| {
            let table = data.block_table.as_mut().unwrap();
            (table.values[0], table.values[2 * table.shape[1]]) = (-1.0, -1.0);
        });
    }
}

#[test]
fn pages_that_the_window_has_left_may_be_anything() {
    let cache = Cache { filled: &[100], placement: Placement::Paged(16), ..step() };
    let case = Case { window: (Some(20), None), ..over(cache) };
    for route in [Hopper, Cpu] {
        let mut data = Data::draw(&case);
        let want = case.run(route, &data);
        data.block_table.as_mut().unwrap().values[..5].fill(2e9);
        assert_eq!(case.run(route, &data)[0].1.values, want[0].1.values);
    }
}
