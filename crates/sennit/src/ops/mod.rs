//! The operations, one module for each family.

pub mod delta_rule;
