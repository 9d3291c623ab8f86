//! How the kernels that are built on `kernels/layer/team.cuh` share out rows.

use crate::DeviceProperties;
use crate::device::Launch;
use crate::kernels::layer::{
    PIECE_CHANNELS, SPREAD_THREADS, TEAM_PIECES, TEAM_SLOT_BYTES, TEAM_SUM_BYTES, TEAM_THREADS, Walk,
};

const THREADS: usize = TEAM_THREADS as usize;
const CHANNELS_IN_PIECES: usize = (TEAM_PIECES * PIECE_CHANNELS) as usize;
pub(super) const MAX_GROUP_IN_PIECES: usize = THREADS * CHANNELS_IN_PIECES;
/// Kernels that move pieces count rows in 32 bits.
pub(super) const MAX_ROWS_IN_PIECES: usize = 1 << 30;

/// The slots of the largest ring that a block can have.
pub(super) fn most_slots(device: &DeviceProperties) -> usize {
    device.shared_memory_per_block.saturating_sub(TEAM_SUM_BYTES as usize) / TEAM_SLOT_BYTES as usize
}

fn team_size(threads: usize) -> usize {
    if threads <= 32 { threads.next_power_of_two() } else { threads.next_multiple_of(32).min(THREADS) }
}

/// The threads that share a row of the stream, which settle the order of its sum.
pub(crate) fn team_in_pieces(width: usize) -> usize {
    team_size(width.div_ceil(CHANNELS_IN_PIECES).max(2))
}

/// Gives each group as many teams as one wave of blocks has room for.
#[derive(Clone, Copy)]
pub(super) struct Teams {
    pub walk: Walk,
    pub blocks: usize,
    threads: usize,
}

impl Teams {
    /// For `rows` of `groups` groups each. A team has at least `least` threads.
    pub fn new(
        device: &DeviceProperties,
        [rows, groups, group_size]: [usize; 3],
        in_pieces: bool,
        least: usize,
        eps: f32,
    ) -> Self {
        let (own_channels, resident) = if in_pieces { (CHANNELS_IN_PIECES, 1) } else { (4, 2) };
        let size = team_size(group_size.div_ceil(own_channels).max(least));
        let in_block = THREADS / size;
        let walkers = (device.multiprocessors * resident * in_block / groups).max(1).min(rows);
        let walk = Walk {
            rows: rows as i64,
            walkers: walkers as i32,
            groups: groups as i32,
            group_size: group_size as i32,
            team: size as i32,
            eps,
        };
        Self { walk, blocks: (walkers * groups).div_ceil(in_block), threads: in_block * size }
    }

    /// The same teams in small blocks, and so many of them that each takes one row. There is one group.
    pub fn spread(self) -> Self {
        let (size, walkers) = (self.walk.team as usize, self.walk.rows as usize);
        let in_block = (SPREAD_THREADS as usize / size).max(1);
        let walk = Walk { walkers: walkers as i32, ..self.walk };
        Self { walk, blocks: walkers.div_ceil(in_block), threads: in_block * size }
    }

    /// With a ring of this many slots.
    pub fn launch(&self, slots: usize) -> Launch {
        Launch::linear(self.blocks, self.threads, TEAM_SUM_BYTES as usize + slots * TEAM_SLOT_BYTES as usize)
    }
}
