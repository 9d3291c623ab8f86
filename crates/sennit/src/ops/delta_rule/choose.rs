//! The shape in which a route gets a chunked pass, and what keeps a call from the tuned kernels even on an H100.

use super::call::{RUN, Shape};
use super::portable::{self, Scans};
use crate::op::choose::Target;
use crate::{DType, DeviceProperties};

/// With padded heads.
fn on_a_gpu(shape: &Shape) -> Shape {
    let [key_size, value_size] = [shape.key_size, shape.value_size].map(|size| size.next_multiple_of(RUN));
    Shape { key_size, value_size, ..*shape }
}

/// The kernels of a chunked pass.
#[derive(Clone, Copy)]
pub(super) enum Kernels<'a> {
    /// One scan each way does all the work.
    Fused(&'a DeviceProperties),
    Portable(&'a DeviceProperties, Scans),
    Cpu,
}

/// What runs the caller's shape, and what staging makes of that.
pub(super) fn routed<'a>(shape: &Shape, target: Target<'a>) -> (Kernels<'a>, Shape) {
    let staged = on_a_gpu(shape);
    match target {
        Target::Cpu => (Kernels::Cpu, *shape),
        Target::Portable(gpu) => (Kernels::Portable(gpu, Scans::Portable), staged),
        Target::Hopper(gpu) if why_untuned(&staged).is_some() => (Kernels::Portable(gpu, Scans::Hopper), staged),
        Target::Hopper(gpu) if shape.gate_dtype == DType::F16 && !shape.scalar_gate => {
            (Kernels::Fused(gpu), Shape { gate_dtype: DType::F32, ..staged })
        }
        Target::Hopper(gpu) => (Kernels::Fused(gpu), staged),
    }
}

/// In any pass.
pub(super) fn why_untuned(shape: &Shape) -> Option<&'static str> {
    ((shape.key_size, shape.value_size) != (128, 128)).then_some("the tuned kernels need head sizes K = V = 128")
}

pub(super) fn why_chunks_are_untuned(shape: &Shape) -> Option<&'static str> {
    let shape = on_a_gpu(shape);
    let sizes = match shape.scalar_gate {
        false => why_untuned(&shape),
        true if portable::chunked::serves(&Shape { dtype: DType::BF16, ..shape }) => None,
        true => Some("the tuned kernels need head sizes of at least 64"),
    };
    // Rounding fp16 to bf16 would cost it three bits, and its own range is too small for the operands.
    sizes.or((shape.dtype != DType::BF16).then_some("the tuned kernels need q, k and v in bfloat16"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::op::choose::{self, Forced};
    use crate::{Choice, Result, Route};

    type Pass = fn(&Shape) -> Option<&'static str>;
    const CHUNKS: Pass = why_chunks_are_untuned;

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
        large_beta: false,
        batch_invariant: false,
        brief_tokens: 0,
    };

    fn on(compute_capability: (u32, u32), pass: Pass, shape: Shape, forced: Option<Forced>) -> Result<Choice> {
        let gpu = DeviceProperties { compute_capability, ..DeviceProperties::h100() };
        choose::route("", Some(&gpu), forced, pass(&shape))
    }

    #[test]
    fn real_models_are_tuned_on_an_h100() {
        let olmo = Shape { scalar_gate: true, key_size: 96, ..TUNED };
        for (pass, shape) in [(CHUNKS, TUNED), (CHUNKS, olmo), (why_untuned, Shape { dtype: DType::F32, ..TUNED })] {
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
            ((9, 0), Shape { dtype: DType::F32, ..TUNED }, "q, k and v"),
        ] {
            let choice = on(capability, CHUNKS, shape, None).unwrap();
            assert!(choice.route == Route::Portable && choice.fell_back && choice.reason.contains(cause));
            let refusal = on(capability, CHUNKS, shape, Some(Forced::Options(Route::Hopper))).unwrap_err();
            assert!(refusal.to_string().contains(cause));
        }
    }

    #[test]
    fn a_forced_route_is_no_fallback() {
        let choice = on((9, 0), CHUNKS, TUNED, Some(Forced::Environment(Route::Portable))).unwrap();
        assert!(choice.route == Route::Portable && !choice.fell_back && choice.reason.contains("SENNIT_ROUTE"));
    }

    #[test]
    fn a_route_never_leaves_its_kind_of_device() {
        let on_cpu = |forced| choose::route("", None, Some(forced), None);
        assert_eq!(on_cpu(Forced::Environment(Route::Portable)).unwrap().route, Route::Cpu);
        assert!(on_cpu(Forced::Options(Route::Portable)).is_err());
        assert!(on((9, 0), CHUNKS, TUNED, Some(Forced::Environment(Route::Cpu))).is_err());
        assert!(on((7, 5), CHUNKS, TUNED, None).unwrap_err().to_string().contains("8.0"));
    }
}
