//! The limits of the relative L2 errors.

use sennit::DType;

use super::Case;

/// The documented accuracy for bf16 inputs. A case that is fp32 throughout gets a hundredth of it.
pub fn limit(case: &Case, name: &str) -> f64 {
    let (usual, repeated_keys) = match name {
        "beta_active" => return 1e-5,
        "o" | "final_state" | "states" => (7e-3, 5e-2),
        "dg" | "dbeta" => (2e-2, 1e-1),
        "dA_log" => (5e-2, 2e-1),
        "ddt_bias" => (3e-2, 2e-1),
        _ => (1e-2, 5e-2),
    };
    let limit = if case.regime.keys_differ < 1.0 { repeated_keys } else { usual };
    if [case.dtype, case.gate_dtype, case.beta_dtype] == [DType::F32; 3] { limit / 100.0 } else { limit }
}
