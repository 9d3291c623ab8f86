//! A task takes whole rows.

use super::Norm;
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::pieces;
use crate::ops::layer::decoder::TASK;
use crate::tensor::{HostView, RawView};

/// A [`Norm`], ready for rows.
pub(crate) struct RowNorm {
    weight: Vec<f32>,
    eps: f32,
    pub out: HostView,
}

impl RowNorm {
    pub unsafe fn new(norm: Norm) -> Self {
        // SAFETY: the caller's promise.
        let [source, out] = [norm.weight, norm.out].map(|view| unsafe { HostView::new(view) });
        let mut weight = vec![0.0; source.shape()[0]];
        source.flat().read(&mut weight);
        Self { weight, eps: norm.eps, out }
    }

    pub fn apply(&self, row: &mut [f32]) {
        let squares: f64 = row.iter().map(|&x| f64::from(x * x)).sum();
        let scale = 1.0 / ((squares / row.len() as f64) as f32 + self.eps).sqrt();
        row.iter_mut().zip(&self.weight).for_each(|(x, weight)| *x = *x * scale * (1.0 + weight));
    }
}

pub(super) unsafe fn forward(x: RawView, norm: Norm) -> Result<()> {
    // SAFETY: the caller's promise, and each row has one task.
    let (x, norm) = unsafe { (HostView::new(x), RowNorm::new(norm)) };
    let width = x.shape()[1];
    let tasks = pieces(0..x.shape()[0], TASK.div_ceil(width));
    let count = tasks.len();
    pool::for_each(
        tasks,
        count,
        || vec![0.0; width],
        |row, tokens| {
            for token in tokens {
                x.row(&[token]).read(row);
                norm.apply(row);
                norm.out.row(&[token]).write(row);
            }
        },
    )
}
