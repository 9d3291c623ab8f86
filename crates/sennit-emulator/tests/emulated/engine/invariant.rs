//! In batch-invariant mode a token's logits have the same bits in every pass.

use super::families::Sparse;
use super::*;

const VOCABULARY: usize = 22;

/// A text of 67 tokens: whole, and as pieces and steps that cross the chunk's edge beside other rows.
fn check_passes(stream: &Stream, sizes: Sizes, route: Option<Route>) -> Result<()> {
    let stream = &stream.clone().batch_invariant(true);
    let weights = Weights::new(stream, sizes);
    let decoder = weights.decoder(route);
    let whole = Memory::new(stream, &decoder, 1, 67, false)?.prefill(stream, &decoder, &[[0, 0, 67]])?;
    let mut memory = Memory::new(stream, &decoder, 3, 67, true)?;
    let mut values = memory.prefill(stream, &decoder, &[[2, 0, 2], [0, 0, 15]])?.values.split_off(2 * VOCABULARY);
    let step = |memory: &mut Memory, values: &mut Vec<f32>, lengths: &[i64]| {
        memory.step(stream, &decoder, lengths, None).map(|logits| values.extend(&logits.values[..VOCABULARY]))
    };
    step(&mut memory, &mut values, &[15, -1, 2])?;
    step(&mut memory, &mut values, &[16])?;
    values.extend(memory.prefill(stream, &decoder, &[[0, 17, 46]])?.values);
    step(&mut memory, &mut values, &[63, -1, 3])?;
    step(&mut memory, &mut values, &[64])?;
    values.extend(memory.prefill(stream, &decoder, &[[0, 65, 2]])?.values);
    let differing = values.iter().zip(&whole.values).position(|(got, want)| got != want);
    assert_eq!((values.len(), differing.map(|at| at / VOCABULARY)), (whole.values.len(), None), "{sizes:?}");
    Ok(())
}

/// Without a mixer, a token's logits do not depend on its text. So a long prefill has those of every step.
fn check_products(stream: &Stream, sizes: Sizes, all_rows: &[usize]) -> Result<()> {
    let stream = &stream.clone().batch_invariant(true);
    let weights = Weights::new(stream, sizes);
    let mut memory = Memory::new(stream, &weights.decoder(None), 256, 257, false)?;
    let weights = Weights::new(stream, sizes);
    let decoder = weights.decoder(Some(Route::Hopper));
    let pieces = Vec::from_iter((0..256).map(|row| [row, 0, 1 + usize::from(row == 255)]));
    let want = memory.prefill(stream, &decoder, &pieces)?.values;
    for &rows in all_rows {
        let got = memory.step(stream, &decoder, &vec![0; rows], None)?.values;
        assert!(got == want[..rows * VOCABULARY], "{rows} rows, {sizes:?}");
    }
    Ok(())
}

#[test]
fn every_kind_of_block_is_invariant_on_the_cpu() -> Result<()> {
    let kinds = &[
        Delta(1, 2, 16, 8),
        Gated(4, 2, 16),
        Interleaved(2, 4, 8, 8),
        Plain(2, 1, 8),
        Mamba(4, 8, 2, 16),
        Channels(2, 8),
        Latent(3, 24, 8, 16),
        Routed(Sparse::Qwen, 6, 2, 8),
        Routed(Sparse::Nemotron(8), 8, 2, 8),
    ];
    let sizes = Sizes { biases: true, rank: 3, ..Sizes::new(F32, 16, kinds) };
    check_passes(&Stream::cpu(), sizes, None)
}

#[test]
fn the_tuned_step_repeats_the_chunk() -> Result<()> {
    let sizes = Sizes::new(BF16, 16, &[Delta(1, 2, 128, 128), Gated(2, 1, 128), Plain(2, 1, 64)]);
    check_passes(&Emulator::h100_with(4, 1), sizes, Some(Route::Hopper))
}

#[test]
fn so_does_the_portable_one() -> Result<()> {
    let sizes = Sizes { rank: 3, ..Sizes::new(BF16, 16, &[Delta(1, 1, 8, 8), Mamba(1, 8, 1, 8), Plain(1, 1, 16)]) };
    check_passes(&Emulator::h100_with(2, 2), sizes, Some(Route::Portable))
}

#[test]
fn a_step_has_the_products_of_a_prefill() -> Result<()> {
    let gpu = Emulator::h100_with(4, 3);
    let adapted = Sizes { biases: true, rank: 24, ..Sizes::new(BF16, 128, &[Swiglu(128), Squared(128)]) };
    check_products(&gpu, adapted, &[1, 9, 70])?;
    check_products(&gpu, Sizes::new(BF16, 1280, &[Swiglu(8)]), &[2, 3, 17, 256])
}
