//! The operations, one module for each family.

mod check;
pub mod delta_rule;
mod params;
mod stage;
