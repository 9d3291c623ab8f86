//! Mamba-2's state space duality (SSD). With the state `S` as `[P, N]`, each token does
//!
//! ```text
//! S <- exp(d A) S + d x B^T;    out = (S C + D x) silu(z)
//! ```
//!
//! where the step `d` comes from `dt`, as [`Options`] says.
//!
//! | job | allocates its results | fills the caller's buffers |
//! |---|---|---|
//! | prefill | [`forward`] | [`ScanPlan::forward`] |
//! | training | [`training_forward`], [`training_backward`] | [`ScanPlan::forward`], [`ScanPlan::backward`] |
//! | prefill of packed chunks | [`varlen_forward`] | [`VarlenPlan::run`] |
//! | decode | [`state_update`] | [`UpdatePlan::run`] |
//! | an engine's prefill, into a pool | | [`PrefillPlan::run`] |
//! | drafts | | [`DraftPlan::run`] |
//! | the steps of each chunk | [`chunk_cumsum`] | [`CumsumPlan::run`] |
//! | the state that each chunk adds | [`chunk_state()`] | [`ChunkStatePlan::run`] |
//! | each sequence's state, from its last chunk | [`chunk_state_varlen`] | [`VarlenStatePlan::run`] |
//!
//! ```
//! use sennit::ops::ssd::{self, Inputs, Options};
//! use sennit::{Stream, View};
//!
//! // One head with a state of one number. With no decay and B = C = 1, the output is the running sum of x.
//! let (x, ones, a) = ([1.0f32, 2.0, 3.0], [1.0f32; 3], [0.0f32]);
//! let (x, b) = (View::from_slice(&x, &[1, 3, 1, 1])?, View::from_slice(&ones, &[1, 3, 1, 1])?);
//! let inputs = Inputs::new(x, View::from_slice(&ones, &[1, 3, 1])?, View::from_slice(&a, &[1])?, b, b);
//!
//! let result = ssd::forward(&Stream::cpu(), &inputs, &Options::default())?;
//! assert_eq!(result.out.to_vec::<f32>()?, [1.0, 3.0, 6.0]);
//! # Ok::<(), sennit::Error>(())
//! ```

mod arguments;
mod call;
mod chunk_plans;
mod chunk_state;
mod cpu;
mod cumsum;
mod decode;
mod drafts;
mod faults;
mod hopper;
mod portable;
mod prefill;
mod problem;
mod scan;
mod scanner;
mod sequences;
mod sizes;
mod span_table;
mod update;
mod varlen;
mod wrapped;

pub use arguments::{Inputs, Options};
pub use {chunk_plans::*, cumsum::*, drafts::*, prefill::*, scan::*, update::*, varlen::*};

pub(super) const OPERATIONS: &[crate::op::Operation] = &[
    SCAN,
    PACKED_SCAN,
    SCAN_WITH_VARLEN_STATES,
    SCAN_WITH_TYPED_STATES,
    VARLEN_SCAN,
    UPDATE,
    UPDATE_WITH_LIMIT,
    UPDATE_WITH_NULL,
    DRAFTS,
    PREFILL,
    ChunkCumsum::OPERATION,
    CHUNK_STATE,
    CHUNK_STATE_INTO,
    VARLEN_STATE,
];
