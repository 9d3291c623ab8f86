//! Turns a cache call's queries and new keys into the workspace, before any route sees them.

use super::super::Options;
use super::super::cached::{CacheInputs, CacheOptions};
use super::super::call::{Cache, Call, Filled, Shape};
use crate::device::{Launch, pool};
use crate::kernels::CACHE_TURN;
use crate::kernels::attention::cache::{APPEND_THREADS, CacheTurnParams, TURN_PIECE, TurnedRows};
use crate::op::check;
use crate::op::stage::{Need, Staging};
use crate::ops::params::token_rows;
use crate::tensor::{HostView, RawView};
use crate::{Device, Result, Stream, error::ensure};

/// Whether each query has a position of its own.
fn queries_advance(options: &Options) -> bool {
    options.causal || options.window_left.is_some() || options.window_right.is_some()
}

pub(in super::super) fn check(inputs: &CacheInputs<'_>, shape: &Shape, options: &CacheOptions) -> Result<()> {
    let Some((cos, sin)) = inputs.rotary_cos.zip(inputs.rotary_sin) else { return Ok(()) };
    ensure!(inputs.k.is_some(), "rotary_cos and rotary_sin need k and v, the new keys and values");
    for (name, dtype) in [("rotary_cos", cos.dtype()), ("rotary_sin", sin.dtype())] {
        ensure!(dtype == shape.dtype, "{name} has dtype {dtype}, but q has {}: expected the same", shape.dtype);
    }
    let (given, size, new) = (cos.shape(), shape.key_size, inputs.new_tokens());
    let pairs = TURN_PIECE as usize;
    ensure!(
        matches!(*given, [_, half] if half.is_multiple_of(pairs) && (1..=size / 2).contains(&half)),
        "rotary_cos has shape {given:?}: expected [positions, R / 2], where R is a multiple of 16 up to {size}"
    );
    check::shape("rotary_sin", &sin.raw, given, "it must match rotary_cos")?;
    let queries = if queries_advance(&options.scores) { shape.queries } else { 1 };
    let needed = shape.keys.saturating_sub(new) + new.max(queries);
    ensure!(
        given[0] >= needed,
        "rotary_cos has {} positions, but a sequence has {} slots in the cache: expected at least {needed}",
        given[0],
        shape.keys
    );
    Ok(())
}

/// Rows `[B, T, heads, D]`, and where they go.
#[derive(Clone, Copy)]
struct Rows {
    from: RawView,
    to: RawView,
    advances: bool,
}

pub(in super::super) struct Turn {
    /// The queries, and the new keys.
    rows: [Option<Rows>; 2],
    tables: [RawView; 2],
    filled: Filled,
    interleaved: bool,
}

impl Turn {
    /// Points the call at the turned rows, if it has tables.
    pub fn stage(
        staging: &mut Staging<'_>,
        inputs: &CacheInputs<'_>,
        options: &CacheOptions,
        call: &mut Call,
        cache: &mut Cache,
    ) -> Option<Self> {
        let tables = [inputs.rotary_cos?, inputs.rotary_sin?].map(|table| staging.input(table.raw, Need::Any));
        let mut redirect = |view: &mut RawView, advances| {
            let to = staging.scratch(view.spec());
            Rows { from: std::mem::replace(view, to), to, advances }
        };
        let queries = redirect(&mut call.q, queries_advance(&options.scores));
        let rows = [Some(queries), cache.new.as_mut().map(|(keys, _)| redirect(keys, true))];
        Some(Self { rows, tables, filled: cache.filled, interleaved: options.interleaved })
    }

    /// # Safety
    /// What was staged is alive on the stream's device.
    pub unsafe fn run(&self, stream: &Stream) -> Result<()> {
        if stream.device() == Device::Cpu {
            // SAFETY: the caller's promise.
            return self.rows.iter().flatten().try_for_each(|rows| unsafe { self.run_on_host(rows) });
        }
        let described = |Rows { from, to, advances }| TurnedRows {
            from: token_rows(&from),
            to: to.ptr,
            pieces: (to.spec().elements() / TURN_PIECE as usize) as i64,
            tokens: to.shape()[1] as i32,
            heads: to.shape()[2] as i32,
            advances,
        };
        let (rows, (filled, all_filled)) =
            (self.rows.map(|rows| rows.map(described).unwrap_or_default()), self.filled.parts());
        let params = CacheTurnParams {
            rows,
            // A table is shown as one batch entry, with a head for each pair.
            tables: self.tables.map(|table| token_rows(&table.with_unit_dimension(0))),
            filled,
            all_filled,
            positions: i32::try_from(self.tables[0].shape()[0]).unwrap_or(i32::MAX),
            pairs: self.tables[0].shape()[1] as i32,
            size: self.rows[0].map_or(0, |rows| rows.to.shape()[3] as i32),
            interleaved: self.interleaved,
        };
        let threads = APPEND_THREADS as usize;
        let launch = Launch::linear(((rows[0].pieces + rows[1].pieces) as usize).div_ceil(threads), threads, 0);
        // SAFETY: the caller's promise, and the kernel clamps each position to the tables.
        unsafe { stream.launch(&CACHE_TURN, launch, &params) }
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn run_on_host(&self, rows: &Rows) -> Result<()> {
        // SAFETY: the caller keeps the memory alive, and each task writes its own token.
        let host = |view| unsafe { HostView::new(view) };
        let ([from, to], [cos, sin]) = ([rows.from, rows.to].map(host), self.tables.map(host));
        let (&[batch, tokens, heads, size], &[positions, pairs]) = (from.shape(), cos.shape()) else {
            unreachable!("it was checked")
        };
        let scratch = || [size, pairs, pairs].map(|length| vec![0.0; length]);
        pool::for_each(0..batch * tokens, batch * tokens, scratch, |[row, cosines, sines], index| {
            let (sequence, token) = (index / tokens, index % tokens);
            // The count of a sequence that is padding may be any number.
            let start = match self.filled {
                Filled::Each(count) => count,
                Filled::Given(counts) => host(counts).flat().index(sequence).max(0) as usize,
            };
            let position = (start + if rows.advances { token } else { 0 }).min(positions - 1);
            cos.row(&[position]).read(cosines);
            sin.row(&[position]).read(sines);
            for head in 0..heads {
                from.row(&[sequence, token, head]).read(row);
                for (i, (&cos, &sin)) in cosines.iter().zip(&*sines).enumerate() {
                    let (a, b) = if self.interleaved { (2 * i, 2 * i + 1) } else { (i, i + pairs) };
                    (row[a], row[b]) = (row[a].mul_add(cos, -row[b] * sin), row[b].mul_add(cos, row[a] * sin));
                }
                to.row(&[sequence, token, head]).write(row);
            }
        })
    }
}
