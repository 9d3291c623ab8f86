//! A decode step with the bits of the tuned forward.

use super::super::call::Shape;
use super::launcher::Launcher;
use super::passes::Pass;
use crate::device::Launch;
use crate::kernels::attention::hopper::{
    DecodeAttentionParams, FORWARD_STEP, PANEL_COLUMNS, PassParams, SCORE_THREADS, VALUE_BYTES, VALUE_THREADS,
};
use crate::kernels::{
    ATTENTION_DECODE_SCORES, ATTENTION_DECODE_SCORES_256, ATTENTION_DECODE_VALUES, ATTENTION_DECODE_VALUES_256,
};
use crate::ops::params::token_rows;
use crate::{DevicePtr, Result};

/// The scores' room follows the cache's and not the lengths, so a large batch may take several rounds.
const MOST_SCORE_BYTES: usize = 128 << 20;
/// For each multiprocessor. So many blocks find the scores, if there are tiles for them.
const SCORE_BLOCKS: usize = 16;
/// A tile of keys is aligned to this, and follows a barrier.
const TILE_ALIGNMENT: usize = 1024;

pub(super) struct Decode {
    step: usize,
    /// The most that a sequence has.
    tiles: usize,
    /// Of one sequence's scores.
    bytes: usize,
    /// In a round.
    sequences: usize,
}

impl Decode {
    pub fn new(shape: &Shape, reach: usize) -> Self {
        let step = Pass::forward(shape).step;
        // A window may start anywhere in a tile.
        let tiles = reach.div_ceil(step) + 1;
        let bytes = tiles * step * shape.queries * shape.heads * size_of::<f32>();
        let rounds = shape.batch.div_ceil((MOST_SCORE_BYTES / bytes).max(1));
        Self { step, tiles, bytes, sequences: shape.batch.div_ceil(rounds) }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.sequences * self.bytes
    }

    /// # Safety
    /// `pass` describes the launcher's call, which has this plan's shape, and `scores` is its workspace.
    pub unsafe fn run(&self, launcher: &Launcher<'_>, pass: PassParams, scores: DevicePtr) -> Result<()> {
        let (Launcher { stream, gpu, call }, slots) = (launcher, &pass.places.slots);
        let (shape, judges) = (&call.shape, slots.added == 0 && slots.verdicts != DevicePtr::NULL);
        let (find_scores, add_values) = match self.step == FORWARD_STEP as usize {
            true => (&ATTENTION_DECODE_SCORES, &ATTENTION_DECODE_VALUES),
            false => (&ATTENTION_DECODE_SCORES_256, &ATTENTION_DECODE_VALUES_256),
        };
        let panels = |size: usize| size.div_ceil(PANEL_COLUMNS as usize);
        let tile_bytes = panels(shape.key_size) * PANEL_COLUMNS as usize * self.step * shape.dtype.size();
        (0..shape.batch).step_by(self.sequences).try_for_each(|first| {
            let heads = self.sequences.min(shape.batch - first) * shape.key_heads;
            let parts = (SCORE_BLOCKS * gpu.multiprocessors).div_ceil(heads).min(self.tiles);
            let params = DecodeAttentionParams {
                pass,
                q: token_rows(&call.q),
                scores,
                tiles: self.tiles as i32,
                parts: parts as i32,
                first_sequence: first as i32,
                key_size: shape.key_size as i32,
            };
            let of_scores = Launch {
                grid: [heads, parts + usize::from(judges), 1],
                block: [SCORE_THREADS as usize, 1, 1],
                shared_bytes: TILE_ALIGNMENT + tile_bytes,
            };
            let of_values =
                Launch::linear(heads * panels(shape.value_size), VALUE_THREADS as usize, VALUE_BYTES as usize);
            // SAFETY: the caller's promises. The first kernel waits for its predecessor before it lets the second start,
            // and that waits before it reads the scores.
            unsafe {
                stream.launch_with(find_scores, of_scores, &params, true)?;
                stream.launch_with(add_values, of_values, &params, true)
            }
        })
    }
}
