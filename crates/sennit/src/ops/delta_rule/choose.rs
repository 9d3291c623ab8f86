//! Picks the route: a pure function of shapes, dtypes and device properties.

use super::call::Shape;
use crate::op::choose::{self, Forced};
use crate::{Choice, DType, DeviceProperties, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Chunk,
    Recurrent,
}

/// `gpu` is `None` on the CPU.
pub(super) fn choose(
    pass: Pass,
    shape: &Shape,
    gpu: Option<&DeviceProperties>,
    forced: Option<Forced>,
) -> Result<Choice> {
    let op = match (pass, shape.scalar_gate) {
        (Pass::Chunk, false) => "chunk_kda",
        (Pass::Chunk, true) => "chunk_gated_delta_rule",
        (Pass::Recurrent, false) => "fused_recurrent_kda",
        (Pass::Recurrent, true) => "fused_recurrent_gated_delta_rule",
    };
    choose::route(op, gpu, forced, why_untuned(pass, shape))
}

fn why_untuned(pass: Pass, shape: &Shape) -> Option<&'static str> {
    if (shape.key_size, shape.value_size) != (128, 128) {
        Some("the tuned kernels need head sizes K = V = 128")
    } else if pass == Pass::Recurrent {
        None
    } else if shape.dtype != DType::BF16 {
        Some("the tuned kernels need q, k and v in bfloat16")
    } else if shape.gate_dtype == DType::F16 && !shape.scalar_gate {
        Some("the tuned kernels need g in bfloat16 or float32")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Route;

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
        scalar_gate: false,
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
