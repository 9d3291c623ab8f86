//! Relative L2 errors, and their limits.

use sennit::DType;

use super::{Case, passes::Results};

/// The documented accuracy for bf16 inputs. A case that is fp32 throughout gets a hundredth of it.
fn limit(case: &Case, name: &str) -> f64 {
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

/// A line for each result, and whether all are within their limits. NaN never is.
pub fn table(case: &Case, got: &Results, want: &Results) -> (String, bool) {
    let mut table = format!("{:15} {:>8} {:>8}", "", "error", "limit");
    let mut passed = true;
    for ((name, got), (_, want)) in got.iter().zip(want) {
        let misses: Vec<f64> = got.values.iter().zip(&want.values).map(|(&x, &y)| f64::from(x - y).powi(2)).collect();
        let size: f64 = want.values.iter().map(|&y| f64::from(y).powi(2)).sum();
        let (error, limit) = (misses.iter().sum::<f64>().sqrt() / size.sqrt().max(1e-25), limit(case, name));
        table += &format!("\n{name:15} {error:8.1e} {limit:8.1e}");
        if error <= limit {
            continue;
        }
        passed = false;
        let first_nan = misses.iter().position(|miss| miss.is_nan());
        let worst = first_nan.or((0..misses.len()).max_by(|&i, &j| misses[i].total_cmp(&misses[j]))).unwrap_or(0);
        let (index, x, y) = (unravel(worst, &got.shape), got.values[worst], want.values[worst]);
        let nans = misses.iter().filter(|miss| miss.is_nan()).count();
        table += &format!("  FAILS: {index:?} of {:?} is {x:e}, not {y:e}; {nans} are NaN", got.shape);
    }
    (table, passed)
}

fn unravel(flat: usize, shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis]).collect()
}
