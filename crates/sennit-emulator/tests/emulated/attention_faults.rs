//! Bad offsets and indices end in the CPU route's error. The emulator also faults on any access out of bounds.

use sennit::Route::{Cpu, Hopper, Portable};
use sennit::{Error, Route};
use sennit_emulator::attention::{Batch, Cache, Case, Data, Pass, Placement};

/// The results of a call whose every pass reported the CPU's error, which has these words.
#[track_caller]
fn refused(case: &Case, route: Route, data: &Data, words: &str) -> Vec<Vec<f32>> {
    let refusal = case.attempt(Cpu, data).map(drop).unwrap_err().to_string();
    assert!(refusal.contains(words), "{refusal}");
    let function = if data.cu_seqlens_q.is_some() { "flash_attn_varlen_func" } else { "flash_attn_with_kvcache" };
    let expected = Error::Value(format!("in an earlier call of {function} on cuda:0, {refusal}"));
    let (results, faults) = case.attempt(route, data).unwrap();
    assert_eq!(faults, vec![expected; if case.pass == Pass::Training { 2 } else { 1 }], "{case:?}");
    results.into_iter().map(|(_, array)| array.values).collect()
}

fn packed(lengths: &'static [(usize, usize)]) -> Case {
    let batch = Batch::Packed(lengths, 0);
    Case { batch, key_size: 64, value_size: 64, causal: true, multiprocessors: 2, ..Case::default() }
}

#[track_caller]
fn spoils_the_call(case: Case, words: &str, change: impl Fn(&mut Data)) {
    let mut data = Data::draw(&case);
    change(&mut data);
    for route in [Hopper, Portable] {
        assert!(refused(&case, route, &data, words).concat().iter().all(|x| x.is_nan()), "{words} on {route}");
    }
}

#[test]
fn bad_offsets_spoil_the_call() {
    for offsets in [[1.0, 2.0, 3.0, 140.0], [0.0, 140.0, 0.0, 140.0], [0.0, 5.0, 9.0, 141.0], [-5.0, 2e9, -2e9, 3.0]] {
        let case = packed(&[(65, 65), (5, 5), (70, 70)]);
        spoils_the_call(case, "cu_seqlens_q[", |data| data.cu_seqlens_q.as_mut().unwrap().values = offsets.to_vec());
        spoils_the_call(case, "cu_seqlens_k[", |data| data.cu_seqlens_k.as_mut().unwrap().values = offsets.to_vec());
    }
    spoils_the_call(packed(&[(3, 0)]), "cu_seqlens_k[1] is 2", |data| {
        data.cu_seqlens_k.as_mut().unwrap().values[1] = 2.0
    });
}

#[test]
fn the_last_of_many_offsets_is_checked() {
    let case = Case { pass: Pass::Forward, batch: Batch::Packed(&[(0, 0); 1100], 2), ..packed(&[]) };
    spoils_the_call(case, "cu_seqlens_q[1100] is 3", |data| data.cu_seqlens_q.as_mut().unwrap().values[1100] = 3.0);
}

#[test]
fn a_small_max_seqlen_is_refused_or_changes_nothing() {
    let case = Case { window: (Some(20), None), ..packed(&[(5, 9), (30, 40)]) };
    spoils_the_call(case, "max_seqlen_k is 21, but cu_seqlens_k has a sequence of 40", |data| data.max_seqlen_k = 21);
    for bound in [0, 1] {
        let case = Case { batch: Batch::Packed(&[(30, 40)], 0), ..case };
        spoils_the_call(case, "max_seqlen_q is", |data| data.max_seqlen_q = bound);
    }
    for route in [Hopper, Portable] {
        case.check_with(route, |data| (data.max_seqlen_q, data.max_seqlen_k) = (2, 22));
        Case { causal: false, window: (None, None), ..case }
            .check_with(route, |data| (data.max_seqlen_q, data.max_seqlen_k) = (0, 0));
    }
}

/// The `faulty` sequences get NaN and store nothing, and the others are as in the valid call. That holds for a decode
/// that stores its keys, one that finds them stored, a prefill, and a call without queries.
#[track_caller]
fn spoils(cache: Cache, faulty: &[usize], words: &str, change: impl Fn(&mut Data)) {
    for (queries, new, splits) in [(1, 1, 1), (9, 3, 3), (2, 7, 2), (2, 9, 2), (20, 20, 1), (0, 2, 1)] {
        let batch = Batch::Cached(Cache { queries, new, splits, ..cache });
        let case =
            Case { pass: Pass::Output, batch, key_heads: 2, group: 2, key_size: 8, value_size: 8, ..Case::default() };
        let mut data = Data::draw(&case);
        let valid: Vec<_> = case.run(Hopper, &data).into_iter().map(|(_, array)| array.values).collect();
        change(&mut data);
        let (got, width) = (refused(&case, Hopper, &data, words), (queries * 32).max(1));
        for (b, (got, valid)) in got[0].chunks(width).zip(valid[0].chunks(width)).enumerate() {
            assert!(if faulty.contains(&b) { got.iter().all(|x| x.is_nan()) } else { got == valid }, "{b} of {case:?}");
        }
        for (cache, before) in [(1, &data.k), (2, &data.v)] {
            let is_changed =
                |&i: &usize| got[cache][i] != if before.values[i].is_nan() { 1000.0 } else { before.values[i] };
            let changed: Vec<_> = (0..before.values.len()).filter(is_changed).collect();
            assert!(changed.iter().all(|&i| got[cache][i] == valid[cache][i]), "{case:?}");
            assert_eq!(changed.len(), (data.q.shape[0] - faulty.len()) * new * 16, "{case:?}");
        }
    }
}

fn placed(placement: Placement) -> Cache {
    Cache { filled: &[130, 15, 70], spare: 0, placement, ..Cache::default() }
}

#[test]
fn a_sequence_without_room_stores_nothing() {
    for placement in [Placement::InOrder, Placement::Indexed, Placement::Paged(1)] {
        for count in [131.0, -1.0, 2e9] {
            spoils(placed(placement), &[2], "cache_seqlens[2] is", |data| {
                data.cache_seqlens.as_mut().unwrap().values[2] = count;
            });
        }
    }
    spoils(Cache { leftpad: &[0; 3], ..placed(Placement::InOrder) }, &[1], "cache_leftpad[1] is -2", |data| {
        data.cache_leftpad.as_mut().unwrap().values[1] = -2.0;
    });
}

#[test]
fn a_cache_without_slots_has_no_filled_one() {
    let batch = Batch::Cached(Cache { filled: &[0, 0], spare: 0, ..Cache::default() });
    let case = Case { pass: Pass::Forward, batch, ..Case::default() };
    case.check(Portable);
    let mut data = Data::draw(&case);
    data.cache_seqlens.as_mut().unwrap().values[1] = 1.0;
    assert!(refused(&case, Portable, &data, "cache_seqlens[1] is 1")[0][128..].iter().all(|x| x.is_nan()));
}

#[test]
fn rows_and_pages_lie_in_the_cache() {
    spoils(placed(Placement::Indexed), &[1], "cache_batch_idx[1] is 4", |data| {
        data.cache_batch_idx.as_mut().unwrap().values[1] = 4.0;
    });
    // The first page is only read, and the ninth is written.
    for (column, page) in [(0, -1.0), (3, 2e9), (8, -1.0)] {
        spoils(placed(Placement::Paged(16)), &[0], &format!("block_table[0, {column}] is"), |data| {
            data.block_table.as_mut().unwrap().values[column] = page;
        });
    }
}

#[test]
fn sequences_that_write_one_row_or_page_are_both_refused() {
    for filled in [&[130, 15, 70][..], &[3; 35]] {
        let last = filled.len() - 1;
        spoils(Cache { filled, ..placed(Placement::Indexed) }, &[0, last], "cache_batch_idx has", |data| {
            let rows = &mut data.cache_batch_idx.as_mut().unwrap().values;
            rows[last] = rows[0];
        });
        spoils(Cache { filled, ..placed(Placement::Paged(16)) }, &[0, last], "block_table has", |data| {
            let table = data.block_table.as_mut().unwrap();
            table.values[last * table.shape[1] + filled[last] / 16] = table.values[filled[0] / 16];
        });
    }
}

#[test]
fn a_sequence_does_not_write_over_a_common_prefix() {
    spoils(placed(Placement::Paged(16)), &[2], "block_table has", |data| {
        let table = data.block_table.as_mut().unwrap();
        table.values.copy_within(..5, 2 * table.shape[1]);
    });
}

#[test]
fn a_page_that_is_written_is_found_in_any_column_of_its_reader() {
    for filled in [&[130, 15, 70][..], &[40; 35]] {
        let last = filled.len() - 1;
        for reader in [0, last] {
            spoils(Cache { filled, ..placed(Placement::Paged(16)) }, &[reader], "block_table has", |data| {
                let table = data.block_table.as_mut().unwrap();
                table.values[reader * table.shape[1] + 1] = table.values[last * table.shape[1] + filled[last] / 16];
            });
        }
    }
}
