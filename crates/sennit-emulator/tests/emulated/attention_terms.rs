//! Attention's sinks, ALiBi, dropout, rotary embedding, paged packed call and rare head sizes.

use sennit::DType::{BF16, F16, F32};
use sennit::Route::{Cpu, Hopper, Portable};
use sennit_emulator::attention::{Batch, Cache, Case, Data, Pass, Placement};

fn small() -> Case {
    Case { batch: Batch::Dense(1, 21, 40), key_size: 32, value_size: 24, causal: true, ..Case::default() }
}

fn cached(cache: Cache) -> Case {
    Case { batch: Batch::Cached(cache), group: 2, ..small() }
}

#[test]
fn every_dtype_and_size_has_sinks_and_slopes() {
    for dtype in [BF16, F16, F32] {
        for (key_size, value_size) in [(61, 43), (72, 128), (256, 136), (264, 512)] {
            Case { dtype, key_size, value_size, sinks: true, slopes: true, ..small() }.check(Portable);
        }
    }
}

/// A dense batch of few queries takes the decode's kernels, and a packed one never does.
#[test]
fn the_forward_of_many_rows_has_sinks_and_slopes() {
    let case = Case { pass: Pass::Forward, batch: Batch::Packed(&[(21, 40)], 0), sinks: true, slopes: true, ..small() };
    for (dtype, key_size, value_size) in [(BF16, 72, 128), (BF16, 256, 136), (F16, 61, 43), (F16, 72, 128)] {
        let case = Case { dtype, key_size, value_size, ..case };
        case.check(Portable);
        Case { dropout: 0.3, ..case }.check_against_cpu(Portable);
    }
}

#[test]
fn packed_sequences_have_their_own_slopes_and_spare_rows_reach_no_sink() {
    let batch = Batch::Packed(&[(40, 70), (0, 3), (9, 2)], 5);
    for route in [Cpu, Portable, Hopper] {
        Case { batch, group: 2, sinks: true, slopes: true, softcap: Some(4.0), ..small() }.check(route);
    }
}

#[test]
fn wide_heads_cross_their_tiles() {
    let wide = Case { key_size: 512, value_size: 320, window: (Some(35), None), ..small() };
    Case { batch: Batch::Packed(&[(35, 50), (2, 0)], 2), group: 2, ..wide }.check(Portable);
    Case { dtype: F16, ..wide }.check(Portable);
    let decode = Cache { new: 1, filled: &[70, 0], placement: Placement::Paged(16), splits: 2, ..Cache::default() };
    Case { batch: Batch::Cached(decode), sinks: true, ..wide }.check(Hopper);
}

#[test]
fn every_route_drops_the_same_weights() {
    let case = Case { batch: Batch::Packed(&[(35, 70), (20, 20)], 0), group: 2, dropout: 0.3, ..small() };
    for (dtype, key_size) in [(BF16, 64), (F32, 16), (F16, 136), (BF16, 264)] {
        Case { dtype, key_size, ..case }.check_against_cpu(Portable);
    }
}

#[test]
fn a_decode_takes_its_sink_once() {
    let cache = Cache { filled: &[200, 0], splits: 3, ..Cache::default() };
    for (dtype, key_size) in [BF16, F16].into_iter().flat_map(|dtype| [64, 128, 256].map(|size| (dtype, size))) {
        Case { dtype, key_size, sinks: true, slopes: key_size == 64, ..cached(cache) }.check(Portable);
    }
}

#[test]
fn queries_and_new_keys_are_turned() {
    for (rotary, causal) in [((32, false), true), ((16, true), false)] {
        let cache = Cache { queries: 3, new: 3, filled: &[20, 0], rotary: Some(rotary), ..Cache::default() };
        Case { causal, ..cached(cache) }.check_against_cpu(Portable);
    }
}

#[test]
fn packed_queries_read_pages() {
    let cache =
        Cache { queries: 9, filled: &[70, 0, 5], placement: Placement::Paged(7), packed: true, ..Cache::default() };
    Case { pass: Pass::Output, slopes: true, ..cached(cache) }.check(Portable);
}

#[test]
fn in_the_mode_a_decoded_row_has_the_bits_of_a_prefilled_one() {
    for (key_size, window) in [(64, Some(70)), (136, None)] {
        let cache = Cache { queries: 40, filled: &[150], ..Cache::default() };
        let prefill = Case { key_size, window: (window, None), invariant: true, spread: 3.0, ..cached(cache) };
        let mut data = Data::draw(&prefill);
        let whole = prefill.run(Portable, &data);
        data.q.values.drain(..39 * 2 * key_size);
        data.q.shape[1] = 1;
        let last = Case { batch: Batch::Cached(Cache { queries: 1, ..cache }), ..prefill }.run(Portable, &data);
        assert!(whole[0].1.values.ends_with(&last[0].1.values));
    }
}
