//! The sizes of a call of the experts, and their checks.

use super::{ExpertsInputs, ExpertsOptions};
use crate::kernels::experts::{FAULT_EXPERT, ROW_UNIT};
use crate::kernels::faults::Fault;
use crate::op::check::host_indices;
use crate::op::stage::Need;
use crate::{DType, Device, Result, Stream, error::ensure};

const MAX_EXPERTS: usize = 1 << 16;
const MAX_WIDTH: usize = 1 << 20;
const MAX_PAIRS: usize = 1 << 30;

/// An expert's sorted rows are padded to a multiple of this.
pub(super) const UNIT: usize = ROW_UNIT as usize;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Problem {
    pub dtype: DType,
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    /// H.
    pub width: usize,
    /// I.
    pub inner: usize,
    pub gated: bool,
    pub relu2: bool,
    pub is_batch_invariant: bool,
    on_cpu: bool,
}

pub(super) fn no_expert(fault: &Fault) -> String {
    let (value, experts) = (fault.value, fault.high);
    format!("top_k_index holds {value}: expected an expert from 0 to {}, or {experts} for none", experts - 1)
}

impl Problem {
    pub(super) fn new(
        dtype: DType,
        [tokens, top_k, experts, width, inner]: [usize; 5],
        options: &ExpertsOptions,
    ) -> Self {
        let ExpertsOptions { gated, relu2, .. } = *options;
        Self { dtype, tokens, top_k, experts, width, inner, gated, relu2, is_batch_invariant: false, on_cpu: false }
    }

    pub(super) fn check(stream: &Stream, inputs: &ExpertsInputs<'_>, options: &ExpertsOptions) -> Result<Self> {
        let (down, index) = (inputs.down_weight.shape(), &inputs.top_k_index);
        let (experts, width, inner) = (down[0], down[1], down[2]);
        ensure!(
            (1..=MAX_EXPERTS).contains(&experts) && [width, inner].iter().all(|size| (1..=MAX_WIDTH).contains(size)),
            "down_weight has shape {down:?}: expected 1 to 2^16 experts, and widths from 1 to 2^20"
        );
        let (pairs, top_k) = (index.spec().elements(), index.shape().last().copied().unwrap_or(0));
        ensure!(
            top_k > 0 && pairs <= MAX_PAIRS,
            "top_k_index has shape {:?}: expected at least one expert for each token, and at most 2^30 in all",
            index.shape()
        );
        for (index, value) in (0..).zip(host_indices(index)) {
            let fault = Fault { kind: FAULT_EXPERT, index, value, low: 0, high: experts as i64 };
            ensure!((0..=fault.high).contains(&value), "{}", no_expert(&fault));
        }
        let sizes = [pairs / top_k, top_k, experts, width, inner];
        let (on_cpu, is_batch_invariant) = (stream.device() == Device::Cpu, stream.is_batch_invariant());
        Ok(Self { is_batch_invariant, on_cpu, ..Self::new(inputs.hidden_states.dtype(), sizes, options) })
    }

    pub(super) fn pairs(&self) -> usize {
        self.tokens * self.top_k
    }

    /// The most sorted rows that any routing needs.
    pub(super) fn rows(&self) -> usize {
        (self.pairs() + (UNIT - 1) * self.experts.min(self.pairs())) / UNIT * UNIT
    }

    pub(super) fn up_rows(&self) -> usize {
        self.inner << usize::from(self.gated)
    }

    /// Whether every row is whole pieces of eight 16-bit values.
    pub(super) fn has_pieces(&self) -> bool {
        self.dtype.size() == 2 && self.width.is_multiple_of(8) && self.inner.is_multiple_of(8)
    }

    pub(super) fn need(&self, name: &str) -> Need {
        match name {
            "top_k_index" | "top_k_weights" => Need::Flat,
            "up_weight" | "down_weight" if self.on_cpu => Need::Any,
            _ if self.has_pieces() && !self.on_cpu => Need::Dense(self.dtype),
            _ => Need::Flat,
        }
    }
}
