//! The norms and the rotation of queries and keys, whose angles come from positions that only the device may know.

use super::batch::{in_rows, on_host};
use super::convolution::floats;
use super::{Norm, Pass, Setting, checks};
use crate::device::Launch;
use crate::kernels::DECODER_SHAPE_HEADS;
use crate::kernels::decoder::attention::{SHAPE_SHARED_BYTES, ShapeHeadsParams, Shaping};
use crate::tensor::{HostView, RawView};
use crate::{DType, Device, DevicePtr, Result, Route, TensorSpec, View, error::ensure};

/// Rotary positions. Feature i of a head turns with feature `i + R/2`, and those from R on stay as they are.
#[derive(Debug, Clone, Copy)]
pub struct Rotary<'a> {
    /// fp32 `[R/2]`, on the model's device or on the host: the angle by which each pair turns with each position.
    pub inv_freq: View<'a>,
    /// Multiplies every sine and cosine.
    pub scale: f32,
}

/// The tokens' positions. Arrays are int32.
#[derive(Clone, Copy)]
pub(crate) enum Positions {
    Each(RawView),
    From(usize),
    /// Only on a GPU.
    FromCounter(RawView),
}

pub(crate) struct Shaper<'a> {
    /// Of the queries and of the keys.
    pub norms: [Option<Norm<'a>>; 2],
    pub rotary: Option<Rotary<'a>>,
    pub heads: usize,
    pub key_heads: usize,
    pub size: usize,
    /// Whether an output gate follows each query.
    pub gated: bool,
}

impl Shaper<'_> {
    fn pairs(&self) -> usize {
        self.rotary.map_or(0, |rotary| rotary.inv_freq.spec().elements())
    }

    pub fn query_pitch(&self) -> usize {
        self.size << usize::from(self.gated)
    }

    pub fn check(&self, model: &Setting) -> Result<()> {
        checks::groups(("the number of query heads", self.heads), ("the number of key heads", self.key_heads))?;
        for (name, norm) in ["q_norm", "k_norm"].into_iter().zip(&self.norms) {
            norm.iter().try_for_each(|norm| norm.check(name, model, self.size))?;
        }
        let (Some(Rotary { inv_freq, .. }), pairs, size) = (self.rotary, self.pairs(), self.size) else {
            return Ok(());
        };
        let (device, own) = (inv_freq.device(), model.device);
        ensure!(device == own || device == Device::Cpu, "inv_freq is on {device}: expected {own} or the CPU");
        ensure!(2 * pairs <= size, "inv_freq has {pairs} frequencies, but a head of {size} has {} pairs", size / 2);
        checks::dense("inv_freq", &inv_freq.raw, TensorSpec::of(DType::F32, &[pairs]))
    }

    pub fn describe(&self, dtype: DType) -> Shaping {
        let [q_norm, k_norm] = self.norms.each_ref().map(|norm| Norm::describe(norm.as_ref()));
        let mut shaping = Shaping {
            q_norm,
            k_norm,
            magnitude: self.rotary.map_or(1.0, |rotary| rotary.scale),
            pairs: self.pairs() as i32,
            size: self.size as i32,
            heads: self.heads as i32,
            key_heads: self.key_heads as i32,
            query_pitch: self.query_pitch() as i32,
            dtype: dtype.tag(),
            ..Shaping::default()
        };
        match self.rotary.map(|rotary| rotary.inv_freq) {
            Some(given) if given.device() == Device::Cpu => {
                let places = shaping.banks.iter_mut().flat_map(|bank| &mut bank.at);
                places.zip(floats(&given)).for_each(|(place, frequency)| *place = frequency);
            }
            given => shaping.frequencies = given.map_or(DevicePtr::NULL, |given| given.ptr()),
        }
        shaping
    }

    /// From the projections' dense queries and keys to dense `[T, heads, size]`.
    ///
    /// # Safety
    /// The promises of [`super::pass`].
    pub unsafe fn run(
        &self,
        pass: &Pass<'_>,
        positions: Positions,
        given: [RawView; 2],
        outs: [RawView; 2],
    ) -> Result<()> {
        let (array, first, is_one_run) = match positions {
            Positions::Each(array) => (Some(array), 0, false),
            Positions::From(first) => (None, first, true),
            Positions::FromCounter(counter) => (Some(counter), 0, true),
        };
        if !pass.is_real() {
            return Ok(());
        }
        if pass.route == Route::Cpu {
            let positions = array.map_or_else(|| (first as i64..).take(pass.tokens).collect(), |array| on_host(&array));
            for (kind, (heads, pitch)) in
                [(self.heads, self.query_pitch()), (self.key_heads, self.size)].into_iter().enumerate()
            {
                let source = given[kind].reshaped(&[pass.tokens, heads, pitch]).narrowed(2, 0..self.size);
                let views = [source, outs[kind].reshaped(source.shape())];
                // SAFETY: the caller's promise.
                self.on_host(self.norms[kind].as_ref(), &positions, views.map(|view| unsafe { HostView::new(view) }));
            }
            return Ok(());
        }
        let params = ShapeHeadsParams {
            shaping: self.describe(pass.dtype),
            q: given[0].ptr,
            k: given[1].ptr,
            q_out: outs[0].ptr,
            k_out: outs[1].ptr,
            positions: RawView::ptr_or_null(&array),
            first_position: first as i32,
            is_one_run,
        };
        let launch = Launch { shared_bytes: SHAPE_SHARED_BYTES as usize, ..in_rows(pass.tokens, 1) };
        // SAFETY: the caller's promise.
        unsafe { pass.stream.launch(&DECODER_SHAPE_HEADS, launch, &params) }
    }

    fn on_host(&self, norm: Option<&Norm<'_>>, positions: &[i64], [source, target]: [HostView; 2]) {
        let (frequencies, scale) =
            self.rotary.map_or((Vec::new(), 1.0), |rotary| (floats(&rotary.inv_freq), rotary.scale));
        let (weights, mut x) = (norm.map(|norm| floats(&norm.weight)), vec![0.0; self.size]);
        for (token, &position) in positions.iter().enumerate() {
            let turns = Vec::from_iter(frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos()));
            for head in 0..source.shape()[1] {
                let out = target.row(&[token, head]);
                source.row(&[token, head]).read(&mut x);
                if let Some((norm, weights)) = norm.zip(weights.as_ref()) {
                    let rms = (x.iter().map(|x| x * x).sum::<f32>() / self.size as f32 + norm.eps).sqrt();
                    x.iter_mut()
                        .zip(weights)
                        .for_each(|(x, weight)| *x *= (weight + f32::from(norm.zero_centered)) / rms);
                    // The norm's result is rounded before it turns.
                    out.write(&x);
                    out.read(&mut x);
                }
                let (firsts, seconds) = x.split_at_mut(turns.len());
                for ((a, b), (sin, cos)) in firsts.iter_mut().zip(seconds).zip(&turns) {
                    (*a, *b) = (scale * (*a * cos - *b * sin), scale * (*b * cos + *a * sin));
                }
                out.write(&x);
            }
        }
    }
}
