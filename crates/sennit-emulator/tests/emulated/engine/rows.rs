//! Bad rows and segments, and a step as a graph.

use sennit::Graph;

use super::*;

fn sizes(dtype: DType) -> Sizes {
    Sizes::new(dtype, 16, &[Delta(1, 1, 8, 8), Plain(1, 1, 8), Swiglu(8)])
}

/// The step of a sound row and of one with this token, length, slot and start, or with this first page.
fn with_second_row(
    stream: &Stream,
    [token, length, slot, start]: [i64; 4],
    page: Option<i32>,
) -> Result<(Result<()>, Array, Results)> {
    let weights = Weights::new(stream, sizes(BF16));
    let decoder = weights.decoder(None);
    let mut memory = Memory::new(stream, &decoder, 2, 8, page.is_some())?;
    let [tokens, lengths, slots, starts] =
        [[1, token], [2, length], [1, slot], [0, start]].map(|pair| ints(stream, pair, DType::I64));
    let table = page.map(|page| Tensor::from_slice(stream, &[0, page], &[2, 1])).transpose()?;
    let mut rows = Rows {
        slots: Some(slots.view()),
        table: table.as_ref().map(Tensor::view),
        ..Rows::new(tokens.view(), lengths.view())
    };
    rows.starts = page.is_none().then(|| starts.view());
    let mut logits = Tensor::zeros(stream, BF16, &[2, 22])?;
    let queued = decoder.step(stream, &rows, &mut views(&mut memory.pools), &mut logits.view_mut(), None);
    Ok((queued.and_then(|_| stream.synchronize()), Array::download(&logits)?, memory.contents(&decoder)?))
}

fn same_bits(a: &Results, b: &Results) -> bool {
    a.iter().zip(b).all(|((_, a), (_, b))| a.values == b.values)
}

pub fn check_faults(stream: &Stream) {
    let cases = [
        ([22, 0, 0, 0], None, "tokens[1] is 22, but the vocabulary has 22 tokens"),
        ([-1, 0, 0, 0], None, "tokens[1] is -1, but the vocabulary has 22 tokens"),
        ([0, 8, 0, 0], None, "lengths[1] is 8: expected 0 to 7, as a row has room for 8 keys"),
        ([0, 1 << 32, 0, 0], None, "lengths[1] is 4294967296: expected 0 to 7, as a row has room for 8 keys"),
        ([0, 0, 3, 0], None, "slots[1] is 3, but each pool of states has 3 slots"),
        ([0, 2, 0, 3], None, "starts[1] is 3: expected 0 to the row's length, which is 2"),
        ([0, 2, 0, 0], Some(2), "table[1, 0] is 2, but the keys' pools have 2 pages"),
    ];
    for (row, page, message) in cases {
        let (refusal, logits, _) = with_second_row(&Stream::cpu(), row, page).unwrap();
        assert_eq!(refusal.unwrap_err().to_string(), message);
        assert!(logits.values.iter().all(|&logit| logit == 0.0));

        let (fault, logits, pools) = with_second_row(stream, row, page).unwrap();
        assert_eq!(fault.unwrap_err().to_string(), format!("in an earlier call of decode_step on cuda:0, {message}"));
        let (padded, sound, untouched) = with_second_row(stream, [row[0], row[1], -1, row[3]], page).unwrap();
        assert_eq!((padded, &logits.values[..22]), (Ok(()), &sound.values[..22]));
        assert!(logits.values[22..].iter().all(|logit| logit.is_nan()) && same_bits(&pools, &untouched));
    }
    let shared = with_second_row(stream, [0, 0, 1, 0], None).unwrap().0.unwrap_err().to_string();
    assert!(shared.ends_with("slots[1] is 1 again: each sequence needs a slot of its own"), "{shared}");
}

/// The emulator refuses allocations and copies while it records.
pub fn check_graph(stream: &Stream) {
    let run = |dtype, captured: bool| -> Result<Results> {
        let weights = Weights::new(stream, sizes(dtype));
        let decoder = weights.decoder(None);
        let mut memory = Memory::new(stream, &decoder, 2, 8, true)?;
        let [tokens, mut lengths] = [[3, 4], [0, 0]].map(|pair| ints(stream, pair, DType::I32));
        let mut logits = Tensor::zeros(stream, dtype, &[2, 22])?;
        let mut workspace = Tensor::zeros(stream, DType::U8, &[decoder.step_workspace_bytes(stream, 2, 8)?])?;
        let mut graph = None;
        for pair in [[5, 0], [6, 1]] {
            lengths.view_mut().copy_from(stream, ints(stream, pair, DType::I32).view())?;
            let rows =
                Rows { table: memory.table.as_ref().map(Tensor::view), ..Rows::new(tokens.view(), lengths.view()) };
            let mut step = |stream: &Stream| {
                decoder
                    .step(
                        stream,
                        &rows,
                        &mut views(&mut memory.pools),
                        &mut logits.view_mut(),
                        Some(workspace.view_mut()),
                    )
                    .map(drop)
            };
            if captured && graph.is_none() {
                // SAFETY: all that the step borrows outlives the graph.
                graph = Some(unsafe { Graph::capture(stream, &mut step) }?);
            }
            graph.as_ref().map_or_else(|| step(stream), Graph::launch)?;
        }
        Ok([vec![("logits", Array::download(&logits)?)], memory.contents(&decoder)?].concat())
    };
    for dtype in [BF16, F32] {
        assert!(same_bits(&run(dtype, true).unwrap(), &run(dtype, false).unwrap()));
    }
}

#[test]
fn a_bad_row_is_an_error_and_touches_no_cache() {
    check_faults(&Emulator::h100_with(2, 4));
}

#[test]
fn a_graph_of_a_step_follows_lengths_that_change() {
    check_graph(&Emulator::h100_with(2, 5));
}

#[test]
fn bad_segments_are_refused_and_change_nothing() -> Result<()> {
    let cpu = Stream::cpu();
    let weights = Weights::new(&cpu, sizes(F32));
    let decoder = weights.decoder(None);
    let mut memory = Memory::new(&cpu, &decoder, 2, 8, false)?;
    let (before, first) = (memory.contents(&decoder)?, Segment { ids: &[1, 2], past: 0, slot: 0, row: 0, logits: 0 });
    let second = Segment { slot: 1, row: 1, ..first };
    for (bad, message) in [
        (Segment { ids: &[], ..second }, "segments[1]: ids is empty"),
        (Segment { ids: &[0, 22], ..second }, "segments[1]: ids[1] is 22"),
        (Segment { past: 7, ..second }, "segments[1]: 2 more tokens after 7 exceed the capacity of 8"),
        (Segment { slot: 3, ..second }, "segments[1]: slot is 3"),
        (Segment { row: 2, ..second }, "segments[1]: row is 2"),
        (Segment { slot: 0, ..second }, "segments[1] has slot 0 again"),
        (Segment { row: 0, ..second }, "segments[1] has row 0 again"),
        (Segment { logits: 1, ..second }, "the segments ask for 1 tokens' logits"),
    ] {
        let error = decoder.prefill(&cpu, &[first, bad], None, &mut views(&mut memory.pools), None, None).unwrap_err();
        assert!(error.to_string().starts_with(message), "{error}");
    }
    assert!(same_bits(&before, &memory.contents(&decoder)?));
    Ok(())
}
