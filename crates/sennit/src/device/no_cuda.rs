//! Stands in for the driver in a build without the `cuda` feature.

use std::sync::Arc;

use super::driver::Driver;
use crate::{Error, Result};

fn absent<T>() -> Result<T> {
    Err(Error::Runtime("this build of sennit has no GPU support: rebuild it with the cargo feature `cuda`".into()))
}

pub(super) fn device_count() -> Result<u32> {
    absent()
}

pub(super) fn driver_version() -> Result<(u32, u32)> {
    absent()
}

pub(super) fn open(_ordinal: u32) -> Result<Arc<dyn Driver>> {
    absent()
}

pub(super) fn opened() -> Vec<(u32, Arc<dyn Driver>)> {
    Vec::new()
}
