//! What a caller passes to both scans. Start from a constructor and set fields, as later releases may add more.

use crate::op::{Argument, Call, Field, Tensors, field, options, tensors};
use crate::{Result, View, error::ensure};

tensors! {
    /// The tensors that a scan reads, all on one device and with any strides.
    ///
    /// b is the batch, T the tokens, H the heads and G the groups, which divide H. The head size P and the state size N
    /// are at most 256. For a [`VarlenPlan`](super::VarlenPlan), x, dt, B, C and z lack the batch dimension.
    #[derive(Clone, Copy)]
    pub struct Inputs {
        /// It starts with `[b, T]`, and is bf16, fp16 or fp32.
        x: View<'a> = Activation[.., H, P],
        /// The step before its bias and activation, `[b, T, H]`.
        dt: View<'a> = Float,
        /// The log decay for a step of 1.
        a as "A": View<'a> = Float[H],
        /// `[b, T, G, N]`, in bf16, fp16 or fp32.
        b as "B": View<'a> = Activation,
        /// `[b, T, G, N]`, in bf16, fp16 or fp32.
        c as "C": View<'a> = Activation;
        /// The weight of x in the output, `[H]` or `[H, P]`.
        d as "D": Option<View<'a>> = Float,
        /// The output's gate, `[b, T, H, P]`, in bf16, fp16 or fp32.
        z: Option<View<'a>> = Activation,
        dt_bias: Option<View<'a>> = Float[H],
        /// `[b, H, P, N]`, for the first sequence of each row. For a [`VarlenPlan`](super::VarlenPlan), a state for each
        /// id in `seq_idx`. `None` means 0.
        initial_states: Option<View<'a>> = Float,
        /// int32 or int64 `[b, T]`: the state restarts where it changes. A negative id marks padding, with which a row
        /// cannot start if there are initial states, nor end if final states are asked for. A
        /// [`VarlenPlan`](super::VarlenPlan) needs it, and takes an id for each chunk.
        seq_idx: Option<View<'a>> = Index,
        /// The S + 1 int32 or int64 offsets of the sequences in a batch of 1. Alone they run from 0 to T. With `seq_idx`
        /// they may stop early, and must agree with it until then.
        cu_seqlens: Option<View<'a>> = Index,
    }
}

options! {
    /// How dt becomes the step, under the names of the Python functions, and which route runs.
    pub struct Options {
        /// `dt + dt_bias` goes through softplus.
        dt_softplus: bool = false,
        /// The step is then clamped to these limits.
        dt_limit: (f32, f32) = (0.0, f32::INFINITY),
    }
}

impl Options {
    /// Softplus and the default limits, as Mamba-2 models have them.
    pub fn softplus() -> Self {
        Self { dt_softplus: true, ..Self::default() }
    }
}

/// What every form of a scan starts with: the inputs, a chunk size that no route uses, and the options. The last input,
/// `cu_seqlens`, is there only if `PACKED`.
pub(super) struct Leading<'a, const PACKED: bool = false> {
    pub inputs: Inputs<'a>,
    pub chunk_size: u64,
    pub options: Options,
}

impl<const PACKED: bool> Leading<'_, PACKED> {
    const TENSORS: usize = Inputs::FIELDS.len() - !PACKED as usize;
}

impl<const PACKED: bool> Argument for Leading<'_, PACKED> {
    fn describe(own: Field, list: &mut Vec<Field>) {
        list.extend(&Inputs::FIELDS[..Self::TENSORS]);
        list.push(field!(chunk_size: i64));
        Options::describe(own, list);
    }

    fn read(call: &mut Call<'_>) -> Result<Self> {
        let mut tensors = (0..Self::TENSORS).map(|_| call.next_tensor());
        let inputs = Inputs::build(|| tensors.next().unwrap_or(Ok(None)))?;
        let chunk_size = i64::read(call)?;
        ensure!(chunk_size > 0, "chunk_size is {chunk_size}: expected at least 1");
        Ok(Self { inputs, chunk_size: chunk_size as u64, options: Options::read(call)? })
    }
}
