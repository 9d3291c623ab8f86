//! The operations, one module for each family.

pub mod attention;
pub mod carry;
pub(crate) mod cpu;
pub mod delta_rule;
pub mod experts;
pub mod head;
pub mod layer;
pub(crate) mod params;
pub mod sample;
pub(crate) mod slots;
pub mod ssd;

use crate::op::Operation;

/// Every family's operations as a binding to another language sees it. Not a stable interface.
#[doc(hidden)]
pub static ALL: &[&[Operation]] = &[
    delta_rule::OPERATIONS,
    ssd::OPERATIONS,
    attention::OPERATIONS,
    layer::OPERATIONS,
    experts::OPERATIONS,
    head::OPERATIONS,
    sample::OPERATIONS,
    carry::OPERATIONS,
];
