//! What `python -m sennit info` reports.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use sennit::ops::delta_rule::{ChunkPlan, Inputs, Options};
use sennit::{DType, Device, DevicePtr, Route, Stream, View};

use crate::error::{Result, guard};
use crate::mode;

/// The newest CUDA version that the driver supports. The RuntimeError says why there is no driver.
#[pyfunction]
pub fn driver_version() -> Result<(u32, u32)> {
    guard(|| Ok(Device::driver_version()?))
}

/// Asks the plan for a route on a real model's dtype and head size, so that the answer is the one a call would get.
/// With no tokens, it takes none of the GPU's memory.
fn try_route(stream: &Stream, route: Route) -> sennit::Result<()> {
    // SAFETY: the view has no elements.
    let rows = unsafe { View::from_raw(stream.device(), DevicePtr::NULL, DType::BF16, &[1, 0, 1, 128], None) }?;
    let mut options = Options::default();
    options.route = Some(route);
    ChunkPlan::new(stream, &Inputs::new(rows, rows, rows, None, None), &options).map(drop)
}

fn describe_gpu(py: Python<'_>, device: Device) -> PyResult<Bound<'_, PyDict>> {
    let (gpu, obstacles) = (PyDict::new(py), PyDict::new(py));
    let stream = Stream::new(device);
    gpu.set_item("device", device.to_string())?;
    if let Some(properties) = stream.as_ref().ok().and_then(Stream::properties) {
        gpu.set_item("name", &properties.name)?;
        gpu.set_item("compute_capability", properties.compute_capability)?;
        gpu.set_item("multiprocessors", properties.multiprocessors)?;
        gpu.set_item("total_memory", properties.total_memory)?;
    }
    for route in [Route::Hopper, Route::Portable] {
        if let Err(error) = stream.clone().and_then(|stream| try_route(&stream, route)) {
            obstacles.set_item(route.name(), error.to_string())?;
        }
    }
    gpu.set_item("obstacles", obstacles)?;
    Ok(gpu)
}

/// Each GPU's properties if it can be opened, and why it cannot run each route that it cannot.
#[pyfunction]
pub fn gpus(py: Python<'_>) -> Result<Vec<Bound<'_, PyDict>>> {
    guard(|| Ok(Device::gpus()?.into_iter().map(|device| describe_gpu(py, device)).collect::<PyResult<_>>()?))
}

/// `SENNIT_ROUTE`, or nothing, and the mode's mark. `os.environ` takes a microsecond to find that it is unset.
#[pyfunction]
pub fn route_setting(py: Python<'_>) -> PyResult<String> {
    Ok(std::env::var("SENNIT_ROUTE").unwrap_or_default() + if mode::is_on(py)? { mode::MARK } else { "" })
}
