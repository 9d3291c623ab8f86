//! The CPU route. Gradients of weights are summed in an order that does not depend on the threads.
//!
//! Each pass is `unsafe` on the same terms: its arguments keep the promises of [`super::call`].

pub(super) mod conv;
pub(super) mod norm;

use crate::ops::cpu::math::sigmoid;
use crate::tensor::vectorized;

/// The value and the slope.
#[inline(always)]
fn silu(x: f32) -> (f32, f32) {
    let (value, slope) = sigmoid(x);
    (x * value, x * slope + value)
}
