//! The emulator catches faults that are planted in a correct kernel, whatever the seed.

use sennit::DType;
use sennit::hook::{Launch, Swizzle};
use sennit_emulator::Emulator;

use crate::probe::{Matrix, Probe, map, sums};

/// In the order of `Fault` in `probes/faults.cu`.
#[derive(Clone, Copy)]
enum Fault {
    None,
    MissingBarrier,
    UnorderedUpdates,
    MissingLoadWait,
    MissingProductWait,
    MissingStoreWait,
    MissingFence,
    WrongSwizzleMode,
    TooFewBytes,
    TooManyBytes,
    OperandReused,
    RegistersReused,
    AccumulatorWritten,
    AccumulatorRead,
    StorePastTheEnd,
    StorePastShared,
    LoadPastTheEnd,
    MisalignedLoad,
    UnwrittenShared,
    LaneSkipsShuffle,
    TooManyRegisters,
}

fn planted(fault: Fault) -> Probe {
    let x = Matrix::random(64, 64, 0);
    let expected = sums([64, 16, 16], |m, n, k| x.at(m, k) * x.at(n, k));
    let map = Some(map(DType::BF16, [64, 64, 1, 1], 128, [64, 64, 1, 1], Swizzle::Bytes128));
    Probe { map, ..Probe::new("planted_fault", 128, &[fault as i32], x.row_major(), expected) }
}

/// The fault's report, or how the result is wrong, for several seeds.
fn outcomes(probe: &Probe) -> impl Iterator<Item = Option<String>> {
    (0..3).map(|seed| match probe.run(&Emulator::h100(seed)) {
        Ok(output) => probe.mismatch(&output, &probe.expected),
        Err(error) => Some(error.to_string()),
    })
}

#[track_caller]
fn assert_caught(probe: &Probe, words: &[&str]) {
    for report in outcomes(probe) {
        let report = report.expect("the fault went unnoticed");
        println!("{report}");
        assert!(words.iter().all(|word| report.contains(word)), "expected {words:?} in: {report}");
    }
}

#[test]
fn the_kernel_is_correct_without_a_fault() {
    assert_eq!(outcomes(&planted(Fault::None)).flatten().next(), None);
}

#[test]
fn a_missing_barrier_is_a_race() {
    assert_caught(&planted(Fault::MissingBarrier), &["race at shared offset", "an asynchronous store"]);
    assert_caught(&planted(Fault::UnorderedUpdates), &["race at shared offset 20000"]);
}

#[test]
fn a_missing_wait_is_caught() {
    assert_caught(&planted(Fault::MissingLoadWait), &["race at shared offset", "a wgmma", "an asynchronous load"]);
    assert_caught(&planted(Fault::MissingProductWait), &["has not waited for the wgmma"]);
    assert_caught(&planted(Fault::MissingStoreWait), &["has not waited for the store"]);
}

#[test]
fn a_missing_proxy_fence_is_caught() {
    assert_caught(&planted(Fault::MissingFence), &["no fence_async_proxy()"]);
}

#[test]
fn a_wrong_swizzle_is_caught() {
    assert_caught(&planted(Fault::WrongSwizzleMode), &["only the 128-byte swizzle"]);
    let mut unswizzled = planted(Fault::None);
    unswizzled.map.as_mut().unwrap().swizzle = Swizzle::None;
    assert_caught(&unswizzled, &["words differ"]);
}

#[test]
fn a_wrong_byte_count_is_caught() {
    assert_caught(&planted(Fault::TooFewBytes), &["expects 4096 bytes, but loads bring 8192"]);
    assert_caught(&planted(Fault::TooManyBytes), &["deadlock", "threads 0 to 127", "8192 of 8208 bytes"]);
}

#[test]
fn what_a_product_in_flight_uses_is_off_limits() {
    assert_caught(&planted(Fault::OperandReused), &["race at shared offset 0", "a wgmma"]);
    assert_caught(&planted(Fault::RegistersReused), &["A registers were reused"]);
    assert_caught(&planted(Fault::AccumulatorWritten), &["an accumulator was written"]);
    assert_caught(&planted(Fault::AccumulatorRead), &["128 of 1024 words differ"]);
}

#[test]
fn an_access_past_the_end_names_its_place() {
    let place = ["kernel planted_fault", "block (0, 0, 0), thread 0", "offset 4096 of one of 4096 bytes", "faults.cu:"];
    assert_caught(&planted(Fault::StorePastTheEnd), &place);
    assert_caught(&planted(Fault::StorePastShared), &["outside the 24592 bytes of shared memory"]);
    assert_caught(&planted(Fault::LoadPastTheEnd), &["a load", "offset 8192 of one of 8192 bytes"]);
}

#[test]
fn a_misaligned_access_is_caught() {
    assert_caught(&planted(Fault::MisalignedLoad), &["misaligned", "16 bytes"]);
}

#[test]
fn shared_memory_starts_as_nan() {
    assert_caught(&planted(Fault::UnwrittenShared), &["[0] 0xffffffff"]);
}

#[test]
fn a_divergent_warp_is_caught() {
    assert_caught(&planted(Fault::LaneSkipsShuffle), &["other lanes of the warp", "shuffle_xor", "sync_warp"]);
}

#[test]
fn registers_that_nobody_gave_up_are_a_deadlock() {
    assert_caught(
        &planted(Fault::TooManyRegisters),
        &["deadlock", "threads 0 to 127: waiting to grow from 128 registers to 136"],
    );
}

#[test]
fn a_launch_over_the_limits_is_refused() {
    let launch = planted(Fault::None).launch;
    for (launch, words) in [
        (Launch { block: [160, 1, 1], ..launch }, "limit of 128 threads"),
        (Launch { grid: [1, 65536, 1], ..launch }, "grid of (1, 65536, 1)"),
        (Launch { shared_bytes: 228 << 10, ..launch }, "shared memory are over the device's limit"),
    ] {
        assert_caught(&Probe { launch, ..planted(Fault::None) }, &[words]);
    }
    let mut tall_box = planted(Fault::None);
    tall_box.map.as_mut().unwrap().box_sizes[1] = 257;
    assert_caught(&tall_box, &["a box's sizes are 1 to 256"]);
}
