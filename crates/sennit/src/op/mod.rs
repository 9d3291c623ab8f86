//! What all operations share.
//!
//! An operation is declared once, with `operation!`. Its structs of arguments, its checks and its [`Plan`] follow from
//! that, and so does its binding to Python.
// The traits that a family implements name the crate's own types, so they are private, though they bound `Plan`.
#![allow(private_bounds)]

mod allocate;
mod argument;
mod backward;
mod binding;
pub(crate) mod check;
pub(crate) mod choose;
mod declare;
mod fault;
mod inside;
mod plan;
mod shapes;
mod signature;
pub(crate) mod stage;
mod traits;
mod usual;
mod work;

pub(crate) use argument::{Argument, Owned, Passed, Slot, Tensors, Updates};
pub(crate) use declare::{field, form, gradients, operation, options, tensors};
pub(crate) use traits::{Backward, Op, Step, Untaped};
pub use traits::{Declared, Differentiable, IncomingOf, OutputsOf};
pub(crate) use usual::specs;
pub(crate) use work::Work;
pub use {allocate::TrainingContext, plan::Plan};
// For bindings to other languages. Not a stable interface.
#[doc(hidden)]
pub use {
    binding::{Call, Host, Value},
    signature::{Dim, Field, Kind, Operation, Output, Rule, Signature},
};
