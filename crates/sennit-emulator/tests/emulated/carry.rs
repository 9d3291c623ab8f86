//! The kernels that carry a state through summaries, against the CPU route.

use fastrand::Rng;
use sennit::DType::{F32, I32};
use sennit::ops::carry::{CarryInputs, CarryOptions, CarryPlan};
use sennit_emulator::array::{Array, download};

use crate::layer::check;

#[test]
fn states_pass_through_matrices_and_numbers() {
    for (square, rows, columns, reverse) in [(128, 128, 32, false), (141, 141, 37, true), (1, 24, 13, true)] {
        check(1, |stream| {
            let rng = &mut Rng::with_seed(0);
            let mut normal = |shape: &[usize], spread| Array::normal(rng, F32, shape, 0.0, spread).upload(stream);
            let (transitions, added) =
                (normal(&[1, 3, 2, square, square], 0.01)?, normal(&[1, 3, 2, rows, columns], 1.0)?);
            let first = normal(&[1, 2, rows, columns], 1.0)?;
            let links = Array::new(I32, &[3, 2], |i| f32::from(i != 3)).upload(stream)?;
            let (mut inputs, mut options) =
                (CarryInputs::new(transitions.view(), added.view()), CarryOptions::default());
            (inputs.first, inputs.links, options.reverse) =
                (reverse.then(|| first.view()), Some(links.view()), reverse);
            let [entering, leaving] = CarryPlan::new(stream, &inputs, &options)?.results(["entering", "leaving"])?;
            download([("entering", Some(entering)), ("leaving", Some(leaving))])
        });
    }
}
