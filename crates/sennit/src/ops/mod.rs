//! The operations, one module for each family.

pub mod attention;
pub(crate) mod check;
pub(crate) mod choose;
pub(crate) mod cpu;
pub mod delta_rule;
pub mod layer;
mod params;
pub mod ssd;
mod stage;
