//! The operations, one module for each family.

pub mod attention;
mod check;
mod choose;
mod cpu;
pub mod delta_rule;
pub mod layer;
mod params;
pub mod ssd;
mod stage;
