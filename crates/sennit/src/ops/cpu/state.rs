//! Moves the matrices in the last two dimensions of a tensor to and from scratch.

use super::matrix::Matrix;
use crate::tensor::{HostRow, HostView};

/// Loads the matrix at `index` of `states`, or zeros without them. The padding is cleared, as NaN may have reached it.
pub(crate) fn load_state(states: Option<HostView>, index: &[usize], state: &mut Matrix) {
    let mut loaded = 0;
    for row in states.iter().flat_map(|states| state_rows(states, index)) {
        row.read(state.row_mut(loaded));
        loaded += 1;
    }
    (loaded..state.rows()).for_each(|row| state.row_mut(row).fill(0.0));
}

/// Stores `state` at `index` of `states`, if they are wanted.
pub(crate) fn store_state(states: Option<HostView>, index: &[usize], state: &Matrix) {
    for (i, row) in states.iter().flat_map(|states| state_rows(states, index)).enumerate() {
        row.write(state.row(i));
    }
}

fn state_rows(states: &HostView, index: &[usize]) -> impl Iterator<Item = HostRow> {
    let (mut at, rank) = ([0; 4], index.len());
    at[..rank].copy_from_slice(index);
    (0..states.shape()[rank]).map(move |row| {
        at[rank] = row;
        states.row(&at[..=rank])
    })
}
