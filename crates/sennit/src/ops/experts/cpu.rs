//! The experts on the CPU, one after another and in fp32. The threads share each product.

use super::problem::{Problem, UNIT};
use super::{ExpertsGradients, ExpertsIncoming, ExpertsInputs, ExpertsOutputs};
use crate::op::check::raw;
use crate::ops::cpu::{math::sigmoid, ordered, product};
use crate::tensor::{HostView, RawView, vectorized};
use crate::{DType, Device, DevicePtr, Result, TensorSpec};

/// A dense fp32 matrix.
struct Rows {
    values: Vec<f32>,
    width: usize,
}

impl Rows {
    fn zeros(rows: usize, width: usize) -> Self {
        Self { values: vec![0.0; rows * width], width }
    }

    fn gather(source: HostView, rows: impl ExactSizeIterator<Item = usize>) -> Self {
        let mut gathered = Self::zeros(rows.len(), source.shape()[1]);
        gathered.each().zip(rows).for_each(|(values, row)| source.row(&[row]).read(values));
        gathered
    }

    fn each(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.values.chunks_mut(self.width)
    }

    fn write(&mut self, target: HostView, first: usize) {
        (first..).zip(self.each()).for_each(|(row, values)| target.row(&[row]).write(values));
    }

    fn add(&mut self, rows: impl Iterator<Item = usize>, mut terms: Self) {
        for (row, terms) in rows.zip(terms.each()) {
            self.values[row * self.width..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += *term);
        }
    }

    fn with_view<T>(&mut self, work: impl FnOnce(HostView) -> T) -> T {
        let spec = TensorSpec::of(DType::F32, &[self.values.len() / self.width, self.width]);
        // SAFETY: the values are borrowed exclusively, and no caller keeps the view.
        work(unsafe {
            HostView::new(RawView::dense(Device::Cpu, DevicePtr::from_host(self.values.as_mut_ptr()), spec))
        })
    }

    /// `self weight^T`
    fn times(&mut self, weight: HostView, is_batch_invariant: bool) -> Result<Self> {
        let mut out = Self::zeros(self.values.len() / self.width, weight.shape()[0]);
        let multiply = |x, out| match is_batch_invariant {
            true => ordered::multiply(&[[x, weight]], None, out),
            false => product::multiply(x, &[[weight, out]]),
        };
        self.with_view(|x| out.with_view(|out| multiply(x, out)))?;
        Ok(out)
    }

    /// `out = self^T other`
    fn over_rows(&mut self, other: &mut Self, out: HostView) -> Result<()> {
        self.with_view(|a| other.with_view(|b| product::multiply(a.transposed(), &[[b.transposed(), out]])))
    }
}

/// A dense tensor as a matrix.
///
/// # Safety
/// As for [`HostView::new`].
unsafe fn matrix(view: RawView) -> HostView {
    let width = view.shape()[view.shape().len() - 1];
    // SAFETY: the caller's promise.
    unsafe { HostView::new(view.reshaped(&[view.spec().elements() / width, width])) }
}

/// One expert's matrix.
///
/// # Safety
/// As for [`HostView::new`].
unsafe fn own(weights: RawView, expert: usize) -> HostView {
    let one = weights.narrowed(0, expert..expert + 1).as_matrix().expect("one matrix has evenly spaced rows");
    // SAFETY: the caller's promise.
    unsafe { HostView::new(one) }
}

/// For each expert, its first sorted row and its pairs.
fn sort(problem: &Problem, index: HostView) -> Vec<(usize, Vec<usize>)> {
    let mut sorted = vec![(0, Vec::new()); problem.experts];
    for pair in 0..problem.pairs() {
        if let Some((_, pairs)) = sorted.get_mut(index.flat().index(pair) as usize) {
            pairs.push(pair);
        }
    }
    let mut next = 0;
    for (first, pairs) in &mut sorted {
        (*first, next) = (next, next + pairs.len().next_multiple_of(UNIT));
    }
    sorted
}

/// The value and the slope.
#[inline(always)]
fn activate(x: f32, relu2: bool) -> (f32, f32) {
    let ((unit, slope), positive) = (sigmoid(x), if x <= 0.0 { 0.0 } else { x });
    if relu2 { (positive * positive, 2.0 * positive) } else { (x * unit, x * slope + unit) }
}

/// A row of the first product as gate and up. Without a gate, the up is `ones`.
fn halves<'a>(row: &'a mut [f32], ones: &'a mut [f32]) -> impl Iterator<Item = (&'a mut f32, &'a mut f32)> {
    ones.fill(1.0);
    let (gate, up) = row.split_at_mut(ones.len());
    gate.iter_mut().zip(if up.is_empty() { ones } else { up })
}

/// # Safety
/// The tensors are alive and meet the problem's needs, and those that are written overlap nothing.
pub(super) unsafe fn forward(problem: &Problem, inputs: &ExpertsInputs, outputs: &ExpertsOutputs) -> Result<()> {
    // SAFETY: the caller's promise.
    let (matrix, own) = (|view| unsafe { matrix(view) }, |view, expert| unsafe { own(view, expert) });
    let (x, scales) = (matrix(inputs.hidden_states.raw), matrix(inputs.top_k_weights.raw).flat());
    let kept = raw(&outputs.projected).copied().map(matrix);
    let (mut sums, mut ones) = (Rows::zeros(problem.tokens, problem.width), vec![1.0; problem.inner]);
    if let Some(kept) = kept {
        let zeros = vec![0.0; problem.up_rows()];
        (0..problem.rows()).for_each(|row| kept.row(&[row]).write(&zeros));
    }
    let sorted = sort(problem, matrix(inputs.top_k_index.raw));
    for (expert, (first, pairs)) in sorted.iter().enumerate().filter(|(_, (_, pairs))| !pairs.is_empty()) {
        let tokens = pairs.iter().map(|pair| pair / problem.top_k);
        let mut projected =
            Rows::gather(x, tokens.clone()).times(own(inputs.up_weight.raw, expert), problem.is_batch_invariant)?;
        kept.into_iter().for_each(|kept| projected.write(kept, *first));
        let mut hidden = Rows::zeros(pairs.len(), problem.inner);
        for ((row, hidden), &pair) in projected.each().zip(hidden.each()).zip(pairs) {
            let scale = scales.get(pair);
            vectorized(
                #[inline(always)]
                || {
                    for ((gate, up), hidden) in halves(row, &mut ones).zip(hidden) {
                        *hidden = activate(*gate, problem.relu2).0 * *up * scale;
                    }
                },
            );
        }
        sums.add(tokens, hidden.times(own(inputs.down_weight.raw, expert), problem.is_batch_invariant)?);
    }
    sums.write(matrix(outputs.out.raw), 0);
    Ok(())
}

/// # Safety
/// As for [`forward`].
pub(super) unsafe fn backward(
    problem: &Problem,
    inputs: &ExpertsInputs,
    from: &ExpertsIncoming,
    to: &ExpertsGradients,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (matrix, own) = (|view| unsafe { matrix(view) }, |view, expert| unsafe { own(view, expert) });
    let (x, scales) = (matrix(inputs.hidden_states.raw), matrix(inputs.top_k_weights.raw).flat());
    let mut dx = raw(&to.hidden_states).map(|&view| (matrix(view), Rows::zeros(problem.tokens, problem.width)));
    let (mut d_scales, mut ones) = (Rows::zeros(problem.tokens, problem.top_k), vec![1.0; problem.inner]);
    let zeros = vec![0.0; problem.width.max(problem.inner)];
    for (expert, (first, pairs)) in sort(problem, matrix(inputs.top_k_index.raw)).iter().enumerate() {
        let [d_up, d_down] = [&to.up_weight, &to.down_weight].map(|view| raw(view).map(|&view| own(view, expert)));
        if pairs.is_empty() {
            for idle in [d_up, d_down].into_iter().flatten() {
                (0..idle.shape()[0]).for_each(|row| idle.row(&[row]).write(&zeros));
            }
            continue;
        }
        let tokens = pairs.iter().map(|pair| pair / problem.top_k);
        let mut d_out = Rows::gather(matrix(from.d_out.raw), tokens.clone());
        // The first product becomes its gradient, and the gradient of the second's input becomes that input.
        let mut projected = Rows::gather(matrix(from.projected.raw), *first..first + pairs.len());
        let mut hidden = d_out.times(own(inputs.down_weight.raw, expert).transposed(), false)?;
        for ((row, hidden), &pair) in projected.each().zip(hidden.each()).zip(pairs) {
            let (scale, mut d_scale) = (scales.get(pair), 0.0);
            for ((gate, up), hidden) in halves(row, &mut ones).zip(hidden) {
                let ((value, slope), d_unscaled) = (activate(*gate, problem.relu2), *hidden * scale);
                d_scale += f64::from(*hidden * value * *up);
                (*gate, *up, *hidden) = (d_unscaled * *up * slope, d_unscaled * value, value * *up * scale);
            }
            d_scales.values[pair] = d_scale as f32;
        }
        if let Some(d_down) = d_down {
            d_out.over_rows(&mut hidden, d_down)?;
        }
        if let Some(d_up) = d_up {
            projected.over_rows(&mut Rows::gather(x, tokens.clone()), d_up)?;
        }
        if let Some((_, sums)) = &mut dx {
            sums.add(tokens, projected.times(own(inputs.up_weight.raw, expert).transposed(), false)?);
        }
    }
    dx.into_iter().for_each(|(view, mut sums)| sums.write(view, 0));
    raw(&to.top_k_weights).into_iter().for_each(|&view| d_scales.write(matrix(view), 0));
    Ok(())
}
