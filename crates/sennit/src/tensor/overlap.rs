//! Whether views share memory. Both tests err on the side of saying that they do.

use super::{MAX_RANK, RawView};

/// The size and the absolute stride in bytes of each dimension that has more than one index.
fn steps(view: &RawView) -> impl Iterator<Item = (u64, u64)> {
    let element = view.dtype().size() as u64;
    let dimensions = view.shape().iter().zip(view.strides()).filter(|(size, _)| **size > 1);
    dimensions.map(move |(&size, &stride)| (size as u64, stride.unsigned_abs() * element))
}

/// The bytes that a view covers in each period of `pitch` bytes, if its strides from `pitch` up are multiples of it.
fn width(view: &RawView, pitch: u64) -> Option<u64> {
    steps(view).try_fold(view.dtype().size() as u64, |width, (size, stride)| match stride {
        _ if stride < pitch => Some(width + (size - 1) * stride),
        _ => stride.is_multiple_of(pitch).then_some(width),
    })
}

impl RawView {
    /// Whether both have the same element at every index.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.ptr.address() == other.ptr.address() && self.spec() == other.spec() && self.strides() == other.strides()
    }

    /// Whether two of its elements may lie at one address.
    pub(crate) fn overlaps_itself(&self) -> bool {
        if self.is_dense() {
            return false;
        }
        let mut sorted = [(1, u64::MAX); MAX_RANK];
        sorted.iter_mut().zip(steps(self)).for_each(|(place, step)| *place = step);
        sorted.sort_unstable_by_key(|&(_, stride)| stride);
        let mut covered = self.dtype().size() as u64;
        sorted.into_iter().any(|(size, stride)| {
            let collides = stride < covered;
            covered += (size - 1) * stride;
            collides
        })
    }

    /// Whether it may share a byte with `other`. Slices that interleave in the rows of one buffer share none.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.extent(), other.extent());
        if ours.start.max(theirs.start) >= ours.end.min(theirs.end) {
            return false;
        }
        let apart_within = |pitch: u64| {
            let gap = (theirs.start % pitch + pitch - ours.start % pitch) % pitch;
            width(self, pitch).is_some_and(|width| width <= gap)
                && width(other, pitch).is_some_and(|width| gap + width <= pitch)
        };
        !steps(self).chain(steps(other)).any(|(_, pitch)| pitch > 0 && apart_within(pitch))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{DType, Device, DevicePtr, TensorSpec};

    fn view(dtype: DType, start: u64, shape: [usize; 2], strides: [i64; 2]) -> RawView {
        RawView::strided(Device::Cpu, DevicePtr::new(start), TensorSpec::of(dtype, &shape), &strides).unwrap()
    }

    fn bytes(view: &RawView) -> Vec<i64> {
        let (&[rows, columns], &[down, across]) = (view.shape(), view.strides()) else { unreachable!() };
        let size = view.dtype().size() as i64;
        let elements = (0..rows as i64).flat_map(|i| (0..columns as i64).map(move |j| i * down + j * across));
        elements.flat_map(|at| (0..size).map(move |byte| view.ptr.address() as i64 + at * size + byte)).collect()
    }

    #[test]
    fn no_overlap_is_ever_missed() {
        let mut state = 1u64;
        let mut below = |limit: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 33) % limit
        };
        for _ in 0..20_000 {
            let [a, b] = [DType::F16, DType::F32].map(|dtype| {
                let (shape, strides) = ([4, 4].map(&mut below), [17, 17].map(&mut below));
                view(dtype, 1000 + below(40), shape.map(|size| size as usize), strides.map(|stride| stride as i64 - 8))
            });
            let distinct: HashSet<_> = bytes(&a).into_iter().collect();
            assert!(a.overlaps_itself() || distinct.len() == bytes(&a).len(), "{a:?}");
            assert!(a.overlaps(&b) || !bytes(&b).iter().any(|byte| distinct.contains(byte)), "{a:?} {b:?}");
        }
    }

    #[test]
    fn column_slices_of_one_buffer_are_apart() {
        let columns = |first: u64| view(DType::F32, 4096 + 4 * first, [10, 8], [24, 1]);
        assert!(!columns(0).overlaps(&columns(8)) && !columns(16).overlaps(&columns(0)));
        assert!(columns(0).overlaps(&columns(7)));
        assert!(!columns(0).overlaps_itself() && !columns(0).transposed().overlaps_itself());
    }
}
