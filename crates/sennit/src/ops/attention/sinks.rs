//! The gradient of the sinks, which is the same on every route: `-sum exp(sink - lse) (dO . O)` over a head's queries.

use super::call::{BackwardCall, Call, Shape};
use super::portable::{find_statistics, statistics_bytes};
use crate::device::{Launch, pool};
use crate::kernels::ATTEND_SINK_GRADIENT;
use crate::kernels::attention::portable::{SINK_THREADS, SinkGradientParams};
use crate::op::stage::{Need, Staging};
use crate::ops::params::dense_array;
use crate::tensor::{HostView, RawView};
use crate::{Device, DevicePtr, Result, Stream};

pub(super) struct SinkGradient {
    /// Dense [H].
    target: RawView,
    statistics: DevicePtr,
}

impl SinkGradient {
    pub fn stage(staging: &mut Staging<'_>, shape: &Shape, target: RawView) -> Self {
        let bytes = if target.device == Device::Cpu { 0 } else { statistics_bytes(shape) };
        Self { target: staging.output(target, Need::Flat), statistics: staging.reserve(bytes) }
    }

    /// # Safety
    /// The call has sinks and keeps the promises of [`super::call`], and this was staged with it.
    pub unsafe fn find(&self, stream: &Stream, call: &Call, back: &BackwardCall) -> Result<()> {
        let shape = &call.shape;
        if stream.device() == Device::Cpu {
            // SAFETY: the caller's promises.
            return unsafe { self.find_on_host(call, back) };
        }
        let params = SinkGradientParams {
            sinks: dense_array(&call.sinks),
            gradient: dense_array(&Some(self.target)),
            statistics: self.statistics,
            end: call
                .cu_seqlens_q
                .map_or(DevicePtr::NULL, |offsets| offsets.ptr.add_bytes(shape.sequences * size_of::<i32>())),
            batch: shape.batch as i32,
            queries: shape.queries as i32,
        };
        let launch = Launch::linear(shape.heads, SINK_THREADS as usize, SINK_THREADS as usize / 32 * size_of::<f32>());
        // SAFETY: the caller's promises. The statistics are written first, and the kernel clamps the last offset.
        unsafe {
            find_statistics(stream, shape, back, self.statistics)?;
            stream.launch(&ATTEND_SINK_GRADIENT, launch, &params)
        }
    }

    /// # Safety
    /// As for [`Self::find`], on the CPU.
    unsafe fn find_on_host(&self, call: &Call, back: &BackwardCall) -> Result<()> {
        // SAFETY: the caller keeps the memory alive, and each task writes its own element of the target.
        let host = |view| unsafe { HostView::new(view) };
        let Shape { batch, sequences, queries, heads, value_size, .. } = call.shape;
        let [o, d_o, lse] = [back.o, back.d_o, back.lse].map(host);
        let [sinks, target] = [call.sinks.expect("the caller's promise"), self.target].map(|view| host(view).flat());
        let used = call.cu_seqlens_q.map_or(queries, |offsets| host(offsets).flat().index(sequences) as usize);
        let rows = || [vec![0.0; value_size], vec![0.0; value_size]];
        pool::for_each(0..heads, heads, rows, |[x, y], head| {
            let mut sum = 0.0;
            for (entry, token) in (0..batch).flat_map(|entry| (0..used).map(move |token| (entry, token))) {
                o.row(&[entry, token, head]).read(x);
                d_o.row(&[entry, token, head]).read(y);
                let delta: f32 = x.iter().zip(&*y).map(|(x, y)| x * y).sum();
                sum -= f64::from((sinks.get(head) - lse.row(&[entry, head]).get(token)).exp() * delta);
            }
            target.set(head, sum as f32);
        })
    }
}
