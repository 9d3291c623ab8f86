//! The gradients of weights: each walker leaves a partial sum, and these are added up in a fixed order.

use crate::device::Launch;
use crate::kernels::layer::{TOTAL_LANES, TOTAL_PARTS, TotalParams, TotalPlane};
use crate::kernels::{LAYER_TOTAL, LAYER_TOTAL_OVERLAPPED};
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Stream};

/// The partial sums of some vectors of one length. Each vector has a plane of the scratch memory.
pub(super) struct Parts {
    pub count: usize,
    pub channels: usize,
}

/// The sums that one launch leaves of `count`.
fn folded(count: usize) -> usize {
    count.div_ceil(TOTAL_PARTS as usize).max(1)
}

impl Parts {
    fn row_bytes(&self) -> usize {
        self.channels * size_of::<f32>()
    }

    /// The sums that each launch reads. They follow each other in a plane.
    fn levels(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(self.count), |&count| Some(folded(count)).filter(|&left| left > 1))
    }

    pub fn plane_bytes(&self) -> usize {
        self.levels().sum::<usize>() * self.row_bytes()
    }

    /// Where the walkers leave the parts of each total, or null for one that is not wanted.
    pub fn places<const N: usize>(&self, scratch: DevicePtr, totals: &[Option<RawView>; N]) -> [DevicePtr; N] {
        std::array::from_fn(|i| totals[i].map_or(DevicePtr::NULL, |_| scratch.add_bytes(i * self.plane_bytes())))
    }

    /// # Safety
    /// `scratch` has a plane for each total, whose parts are written. A total is one row of channels, and may be written.
    pub unsafe fn add_up<const N: usize>(
        &self,
        stream: &Stream,
        scratch: DevicePtr,
        totals: &[Option<RawView>; N],
    ) -> Result<()> {
        let (places, mut done) = (self.places(scratch, totals), 0);
        let overlaps = stream.properties().is_some_and(|device| device.compute_capability == (9, 0));
        let kernel = if overlaps { &LAYER_TOTAL_OVERLAPPED } else { &LAYER_TOTAL };
        for count in self.levels() {
            let mut params = TotalParams { count: count as i32, channels: self.channels as i32, ..Default::default() };
            let wanted = places.iter().zip(totals).filter_map(|(place, total)| Some((place, total.as_ref()?)));
            for (plane, (place, total)) in params.planes.iter_mut().zip(wanted) {
                let parts = place.add_bytes(done * self.row_bytes());
                *plane = if folded(count) > 1 {
                    TotalPlane {
                        parts,
                        total: parts.add_bytes(count * self.row_bytes()),
                        stride: 1,
                        dtype: DType::F32.tag(),
                    }
                } else {
                    let stride = super::rows::rows(*total).channel_stride;
                    TotalPlane { parts, total: total.ptr, stride, dtype: total.dtype().tag() }
                };
            }
            let (grid, lanes) =
                ([self.channels.div_ceil(32), folded(count), totals.iter().flatten().count()], TOTAL_LANES as usize);
            let launch = Launch { grid, block: [32, lanes, 1], shared_bytes: 32 * lanes * size_of::<f32>() };
            // SAFETY: the kernel reads this level of each plane, and writes the next level or the total. The one that
            // overlaps waits before all else.
            unsafe { stream.launch_with(kernel, launch, &params, overlaps) }?;
            done += count;
        }
        Ok(())
    }
}
