//! A task takes a run of elements.

use super::Combine;
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::{math::sigmoid, pieces};
use crate::ops::layer::{decoder::TASK, rows::rounded};
use crate::tensor::{HostView, RawView, vectorized};

pub(super) unsafe fn forward(operation: Combine, a: RawView, b: RawView, out: RawView) -> Result<()> {
    let (dtype, elements) = (out.dtype(), out.spec().elements());
    // SAFETY: the caller's promise, and each element has one task, which reads it before writing it.
    let [a, b, out] = [a, b, out].map(|view| unsafe { HostView::new(view) }.flat());
    let buffers = || [(); 2].map(|()| vec![0.0; TASK.min(elements)]);
    pool::for_each(pieces(0..elements, TASK), elements.div_ceil(TASK), buffers, |[left, right], range| {
        let [a, b, out] = [a, b, out].map(|row| row.part(range.clone()));
        a.read(left);
        b.read(right);
        let pairs = left.iter_mut().zip(right.iter_mut());
        vectorized(
            #[inline(always)]
            || match operation {
                Combine::Add => pairs.for_each(|(a, b)| *b += *a),
                Combine::SigmoidGate => pairs.for_each(|(a, b)| *b *= sigmoid(*a).0),
                Combine::SiluGate => pairs.for_each(|(a, b)| {
                    *a = rounded(*a * sigmoid(*a).0, dtype);
                    *b *= *a;
                }),
            },
        );
        if let Combine::SiluGate = operation {
            a.write(left);
        }
        out.write(right);
    })
}
