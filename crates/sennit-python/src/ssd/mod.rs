//! Mamba-2's operations. Each borrows, plans, allocates, and runs without the GIL.

mod arguments;
pub mod chunks;
pub mod scan;
pub mod update;
