//! Relative L2 errors.

use crate::array::Results;

/// A line for each result, and whether all are within their limits. NaN never is, and an infinity must be met exactly.
pub fn table(got: &Results, want: &Results, limit: impl Fn(&str) -> f64) -> (String, bool) {
    let mut table = format!("{:15} {:>8} {:>8}", "", "error", "limit");
    let mut passed = true;
    for ((name, got), (_, want)) in got.iter().zip(want) {
        let miss = |(&x, &y): (&f32, &f32)| if x == y { 0.0 } else { f64::from(x - y).powi(2) };
        let misses: Vec<f64> = got.values.iter().zip(&want.values).map(miss).collect();
        let size: f64 = want.values.iter().filter(|y| y.is_finite()).map(|&y| f64::from(y).powi(2)).sum();
        let (error, limit) = (misses.iter().sum::<f64>().sqrt() / size.sqrt().max(1e-25), limit(name));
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
