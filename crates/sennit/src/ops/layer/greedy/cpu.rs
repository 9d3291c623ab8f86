//! One thread reads all logits.

use super::Greedy;
use crate::tensor::HostView;

pub(super) unsafe fn forward(Greedy { logits, token, position, only_finite }: Greedy) {
    let mut values = vec![0.0; logits.shape()[0]];
    // SAFETY: the caller's promise.
    unsafe { HostView::new(logits) }.flat().read(&mut values);
    let largest = || (1..values.len()).fold(0, |best, i| if values[i] > values[best] { i } else { best });
    let best = values.iter().position(|value| value.is_nan()).unwrap_or_else(largest);
    // SAFETY: the caller's promise: each is one int32.
    unsafe {
        token.ptr.as_ptr::<i32>().write(if only_finite && !values[best].is_finite() { -1 } else { best as i32 });
        if let Some(position) = position.map(|view| view.ptr.as_ptr::<i32>()) {
            position.write(position.read().wrapping_add(1));
        }
    }
}
