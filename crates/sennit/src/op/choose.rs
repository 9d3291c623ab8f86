//! Picks a route from what the user asked for, the device, and what a family says of the call.

use crate::{Choice, DeviceProperties, Error, Result, Route, Stream, error::ensure};

/// A route that the user asked for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Forced {
    Options(Route),
    Environment(Route),
}

impl Forced {
    /// The options win over `SENNIT_ROUTE`.
    pub(crate) fn read(options: Option<Route>) -> Result<Option<Self>> {
        match options {
            Some(route) => Ok(Some(Self::Options(route))),
            None => Ok(Route::from_environment()?.map(Self::Environment)),
        }
    }
}

/// `gpu` is `None` on the CPU. `why_untuned` says what keeps the call from the tuned kernels even on an H100.
pub(crate) fn route(
    op: &'static str,
    gpu: Option<&DeviceProperties>,
    forced: Option<Forced>,
    why_untuned: Option<&'static str>,
) -> Result<Choice> {
    let take = |route, reason| Ok(Choice { op, route, reason, fell_back: false });
    let Some(gpu) = gpu else {
        // SENNIT_ROUTE is for the whole process, which may well hold CPU tensors too.
        if let Some(Forced::Options(route)) = forced {
            ensure!(route == Route::Cpu, "the {route} route needs a GPU, but the tensors are on the CPU");
        }
        return take(Route::Cpu, "the tensors are on the CPU");
    };
    if let (major @ ..8, minor) = gpu.compute_capability {
        let name = &gpu.name;
        let message = format!("{name} has compute capability {major}.{minor}, but sennit needs 8.0 or later");
        return Err(Error::NotImplemented(message));
    }
    let forced = forced.map(|forced| match forced {
        Forced::Options(route) => (route, "the options ask for it"),
        Forced::Environment(route) => (route, "SENNIT_ROUTE asks for it"),
    });
    let why_untuned = match gpu.compute_capability {
        (9, 0) => why_untuned,
        _ => Some("the tuned kernels need compute capability 9.0 (H100 or H200)"),
    };
    match (forced, why_untuned) {
        (Some((Route::Cpu, why)), _) => Err(Error::Value(format!("the cpu route cannot read GPU tensors, but {why}"))),
        (Some((Route::Hopper, why)), Some(obstacle)) => {
            Err(Error::NotImplemented(format!("the hopper route cannot serve this call, though {why}: {obstacle}")))
        }
        (Some((route, why)), _) => take(route, why),
        (None, Some(reason)) => Ok(Choice { op, route: Route::Portable, reason, fell_back: true }),
        (None, None) => take(Route::Hopper, "it is tuned for this GPU, head size and dtype"),
    }
}

/// A route, with what it needs to know of the device.
pub(crate) enum Target<'a> {
    Hopper(&'a DeviceProperties),
    Portable(&'a DeviceProperties),
    Cpu,
}

impl<'a> Target<'a> {
    /// `route` was chosen for this stream's device.
    pub(crate) fn new(stream: &'a Stream, route: Route) -> Self {
        match stream.properties() {
            Some(gpu) if route == Route::Hopper => Self::Hopper(gpu),
            Some(gpu) => Self::Portable(gpu),
            None => Self::Cpu,
        }
    }
}
