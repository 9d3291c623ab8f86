//! Picks the route: a pure function of shapes, dtypes and device properties.

use super::call::Shape;
use crate::{Choice, DType, DeviceProperties, Error, Result, Route, error::ensure};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Chunk,
    Recurrent,
}

/// A route that the user asked for.
#[derive(Debug, Clone, Copy)]
pub(super) enum Forced {
    Options(Route),
    Environment(Route),
}

impl Forced {
    /// The options win over `SENNIT_ROUTE`.
    pub(super) fn read(options: Option<Route>) -> Result<Option<Self>> {
        match options {
            Some(route) => Ok(Some(Self::Options(route))),
            None => Ok(Route::from_environment()?.map(Self::Environment)),
        }
    }
}

/// `gpu` is `None` on the CPU.
pub(super) fn choose(
    pass: Pass,
    shape: &Shape,
    gpu: Option<&DeviceProperties>,
    forced: Option<Forced>,
) -> Result<Choice> {
    let op = if pass == Pass::Chunk { "chunk_kda" } else { "fused_recurrent_kda" };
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
    match (forced, why_untuned(pass, shape, gpu)) {
        (Some((Route::Cpu, why)), _) => Err(Error::Value(format!("the cpu route cannot read GPU tensors, but {why}"))),
        (Some((Route::Hopper, why)), Some(obstacle)) => {
            Err(Error::NotImplemented(format!("the hopper route cannot serve this call, though {why}: {obstacle}")))
        }
        (Some((route, why)), _) => take(route, why),
        (None, Some(reason)) => Ok(Choice { op, route: Route::Portable, reason, fell_back: true }),
        (None, None) => take(Route::Hopper, "it is tuned for this GPU, head size and dtype"),
    }
}

fn why_untuned(pass: Pass, shape: &Shape, gpu: &DeviceProperties) -> Option<&'static str> {
    if gpu.compute_capability != (9, 0) {
        Some("the tuned kernels need compute capability 9.0 (H100 or H200)")
    } else if (shape.key_size, shape.value_size) != (128, 128) {
        Some("the tuned kernels need head sizes K = V = 128")
    } else if pass == Pass::Recurrent {
        None
    } else if shape.dtype != DType::BF16 {
        Some("the tuned kernels need q, k and v in bfloat16")
    } else if shape.gate_dtype == DType::F16 {
        Some("the tuned kernels need g in bfloat16 or float32")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TUNED: Shape = Shape {
        batch: 1,
        tokens: 8192,
        sequences: 6,
        key_heads: 16,
        value_heads: 48,
        key_size: 128,
        value_size: 128,
        packed: true,
        dtype: DType::BF16,
        gate_dtype: DType::F32,
    };

    fn on(compute_capability: (u32, u32), pass: Pass, shape: Shape, forced: Option<Forced>) -> Result<Choice> {
        choose(pass, &shape, Some(&DeviceProperties { compute_capability, ..DeviceProperties::h100() }), forced)
    }

    #[test]
    fn real_models_are_tuned_on_an_h100() {
        for (pass, shape) in [(Pass::Chunk, TUNED), (Pass::Recurrent, Shape { dtype: DType::F32, ..TUNED })] {
            let choice = on((9, 0), pass, shape, None).unwrap();
            assert_eq!((choice.route, choice.fell_back), (Route::Hopper, false));
        }
    }

    #[test]
    fn a_fallback_says_why_and_is_an_error_if_hopper_is_forced() {
        for (capability, shape, cause) in [
            ((8, 0), TUNED, "9.0"),
            ((10, 0), TUNED, "9.0"),
            ((9, 0), Shape { value_size: 64, ..TUNED }, "128"),
            ((9, 0), Shape { dtype: DType::F16, ..TUNED }, "q, k and v"),
            ((9, 0), Shape { gate_dtype: DType::F16, ..TUNED }, "g in"),
        ] {
            let choice = on(capability, Pass::Chunk, shape, None).unwrap();
            assert!(choice.route == Route::Portable && choice.fell_back && choice.reason.contains(cause));
            let refusal = on(capability, Pass::Chunk, shape, Some(Forced::Options(Route::Hopper))).unwrap_err();
            assert!(refusal.to_string().contains(cause));
        }
    }

    #[test]
    fn a_forced_route_is_no_fallback() {
        let choice = on((9, 0), Pass::Chunk, TUNED, Some(Forced::Environment(Route::Portable))).unwrap();
        assert!(choice.route == Route::Portable && !choice.fell_back && choice.reason.contains("SENNIT_ROUTE"));
    }

    #[test]
    fn a_route_never_leaves_its_kind_of_device() {
        let on_cpu = |forced| choose(Pass::Chunk, &TUNED, None, Some(forced));
        assert_eq!(on_cpu(Forced::Environment(Route::Portable)).unwrap().route, Route::Cpu);
        assert!(on_cpu(Forced::Options(Route::Portable)).is_err());
        assert!(on((9, 0), Pass::Chunk, TUNED, Some(Forced::Environment(Route::Cpu))).is_err());
        assert!(on((7, 5), Pass::Chunk, TUNED, None).unwrap_err().to_string().contains("8.0"));
    }
}
