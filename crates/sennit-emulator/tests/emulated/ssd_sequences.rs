//! How every route of Mamba-2's scans reads ids, offsets and picks, and reports those that are not valid.

use sennit::DType::I64;
use sennit::Route::{self, Cpu, Hopper, Portable};
use sennit_emulator::array::Array;
use sennit_emulator::ssd::{Batch, Case, Data, Pass, Rates};

const GPU_ROUTES: [Route; 2] = [Portable, Hopper];
const ROUTES: [Route; 3] = [Cpu, Portable, Hopper];

/// The offsets are 0, 0, 5, 5, 69, 80 and 80.
fn packed() -> Case {
    Case {
        pass: Pass::VarlenStates,
        batch: Batch::Packed(&[&[0, 5, 0, 64, 11, 0]]),
        group: 1,
        head_size: 8,
        state_size: 64,
        rates: Rates::SLOW,
        multiprocessors: 1,
        ..Case::default()
    }
}

/// Six chunks of 80 tokens, with the ids 2, 2, 1, 1, 0 and 0.
fn chunked(pass: Pass) -> Case {
    Case { pass, batch: Batch::Chunked(&[&[64, 3], &[0, 0], &[0, 9]], 4), index_dtype: I64, ..packed() }
}

fn values(array: &mut Option<Array>) -> &mut [f32] {
    &mut array.as_mut().unwrap().values
}

#[test]
fn offsets_separate_sequences_with_or_without_ids() {
    let training = Case { pass: Pass::Training, group: 4, ..packed() };
    for route in ROUTES {
        packed().check(route);
        packed().check_edited(route, |data| data.seq_idx = None);
        training.check_edited(route, |data| (data.seq_idx, data.offsets) = (None, Data::draw(&packed()).offsets));
    }
}

#[test]
fn padding_and_an_id_that_comes_back_are_sequences_of_their_own() {
    let batch = Batch::Packed(&[&[3, 2, 4, 1, 60, 10]]);
    let case = Case { pass: Pass::Training, batch, group: 4, initial_states: false, final_states: false, ..packed() };
    for route in ROUTES {
        case.check_edited(route, |data| {
            values(&mut data.seq_idx).iter_mut().for_each(|id| *id = *id % 2.0 * 8.0 - 1.0)
        });
        Case { final_states: false, ..packed() }.check_edited(route, |data| {
            values(&mut data.seq_idx)[72..].fill(-1.0);
            values(&mut data.offsets)[5..].fill(72.0);
        });
    }
}

#[test]
fn a_chunk_restarts_after_empty_chunks_of_another_id_and_from_zero_if_it_is_padding() {
    for route in ROUTES {
        for id in [2.0, -1.0] {
            chunked(Pass::EveryState).check_edited(route, |data| values(&mut data.seq_idx)[4..].fill(id));
        }
    }
}

#[test]
fn bad_sequences_are_reported() {
    let rows = Case { pass: Pass::Training, batch: Batch::Packed(&[&[5, 4], &[1, 8]]), ..packed() };
    for route in GPU_ROUTES {
        let case = packed();
        case.check_refused(route, "cu_seqlens[0] is 1", |data| values(&mut data.offsets)[..2].fill(1.0));
        case.check_refused(route, "cu_seqlens[3] is -4", |data| values(&mut data.offsets)[3] = -4.0);
        case.check_refused(route, "cu_seqlens[4] is 999", |data| {
            (data.seq_idx, values(&mut data.offsets)[4]) = (None, 999.0);
        });
        case.check_refused(route, "cu_seqlens[6] is 79, but x has 80", |data| {
            data.seq_idx = None;
            values(&mut data.offsets)[5..].fill(79.0);
        });
        case.check_refused(route, "changes at token 75", |data| values(&mut data.seq_idx)[75..].fill(9.0));
        case.check_refused(route, "does not change", |data| values(&mut data.offsets)[5] = 70.0);
        rows.check_refused(route, "seq_idx[1, 0] is -1", |data| values(&mut data.seq_idx)[9] = -1.0);
        rows.check_refused(route, "seq_idx[0, 8] is -1", |data| values(&mut data.seq_idx)[8] = -1.0);
    }
}

#[test]
fn bad_chunks_are_reported() {
    for route in GPU_ROUTES {
        let (every, last) = (chunked(Pass::EveryState), Case { z: true, ..chunked(Pass::LastStates) });
        for case in [every, last] {
            case.check_refused(route, "cu_chunk_seqlens[2] is 2", |data| values(&mut data.offsets)[2] = 2.0);
            case.check_refused(route, "cu_chunk_seqlens[6] is 81", |data| values(&mut data.offsets)[6] = 81.0);
            case.check_refused(route, "seq_idx[1] is 3", |data| values(&mut data.seq_idx)[1] = 3.0);
        }
        last.check_refused(route, "last_chunk_indices[2] is 6", |data| values(&mut data.last_chunk_indices)[2] = 6.0);
        chunked(Pass::IntermediateStates(&[0, -7])).check_refused(route, "intermediate_chunk_indices[1] is -7", |_| ());
    }
}
