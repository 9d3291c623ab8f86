//! The operations, one module for each family.

pub mod attention;
mod check;
pub mod delta_rule;
mod params;
mod stage;
