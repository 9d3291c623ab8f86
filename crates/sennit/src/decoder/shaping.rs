//! The norms and the rotation of queries and keys, whose angles come from positions that only the device may know.

use super::batch::{in_rows, on_host};
use super::convolution::floats;
use super::{Norm, Pass, Setting, checks};
use crate::device::Launch;
use crate::kernels::decoder::attention::{AnglesParams, SHAPE_SHARED_BYTES, ShapeHeadsParams, Shaping};
use crate::kernels::{DECODER_ANGLES, DECODER_SHAPE_HEADS};
use crate::ops::layer::{NormOptions, RotaryInputs, RotaryOptions, RotaryOutputs, RotaryPlan};
use crate::tensor::{HostView, RawView};
use crate::{DType, Device, DevicePtr, Result, Route, TensorSpec, View, ViewMut, error::ensure};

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

    fn norm_options(&self) -> [Option<(f32, bool)>; 2] {
        self.norms.map(|norm| norm.map(|norm| (norm.eps, norm.zero_centered)))
    }

    /// Whether the public operations give each thread 16 of a head's channels, for the norm and the rotation at once.
    pub fn has_teams(&self) -> bool {
        let [first, second] = self.norm_options();
        first == second && self.pairs().is_multiple_of(8) && self.size.is_power_of_two() && self.size >= 32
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

    /// The same by the operations of the training forward, for the positions of the pass's batch.
    ///
    /// # Safety
    /// The promises of [`super::pass`].
    pub unsafe fn run_as_trained(&self, pass: &mut Pass<'_>, given: [RawView; 2], outs: [RawView; 2]) -> Result<()> {
        let pitches = [self.query_pitch(), self.size];
        let mut heads =
            [0, 1].map(|i| given[i].reshaped(&[pass.tokens, outs[i].shape()[1], pitches[i]]).narrowed(2, 0..self.size));
        let [first, second] = self.norm_options();
        let (turns, mut norms) = (self.pairs() > 0, self.norms);
        // SAFETY: the caller's promises.
        unsafe {
            for i in (0..2).filter(|_| first != second || !turns) {
                let target = if turns { pass.take(outs[i].spec()) } else { outs[i] };
                match norms[i].take() {
                    Some(norm) => pass.public_norm([heads[i], target], None, &norm, &NormOptions::default()),
                    None => pass.copy(heads[i], target),
                }?;
                heads[i] = target;
            }
            if !turns {
                return Ok(());
            }
            let [cos, sin] = self.angles(pass)?;
            let [q, k, cos, sin] = [heads[0], heads[1], cos, sin].map(|view| View::new(view.with_unit_dimension(0)));
            let ([q_weight, k_weight], (eps, zero_centered)) =
                (norms.map(|norm| Some(norm?.weight)), first.unwrap_or_default());
            let options = RotaryOptions { heads_first: false, eps, zero_centered, route: pass.forced };
            let plan = RotaryPlan::new(pass.stream, &RotaryInputs { q, k, cos, sin, q_weight, k_weight }, &options)?;
            let [q, k] = outs.map(|view| ViewMut::new(view.with_unit_dimension(0)));
            let mut outputs = RotaryOutputs::new(q, k);
            pass.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| plan.forward(&mut outputs, workspace))
        }
    }

    /// The cosines and sines, `[T, R]`. They are found in fp64, where libraries agree once the results are rounded.
    unsafe fn angles(&self, pass: &mut Pass<'_>) -> Result<[RawView; 2]> {
        let (tables @ [cosines, sines], positions) =
            ([0; 2].map(|_| pass.rows(2 * self.pairs())), pass.batch.positions);
        let (Some(Rotary { inv_freq, scale }), Route::Cpu, true) = (self.rotary, pass.route, pass.is_real()) else {
            let params = AnglesParams {
                shaping: self.describe(pass.dtype),
                positions: positions.ptr,
                cosines: cosines.ptr,
                sines: sines.ptr,
            };
            // SAFETY: the caller's promises.
            return unsafe { pass.launch_in_turn(&DECODER_ANGLES, in_rows(pass.tokens, 1), &params) }.map(|()| tables);
        };
        let frequencies = floats(&inv_freq).repeat(2);
        for (token, position) in on_host(&positions).into_iter().enumerate() {
            for (table, function) in tables.into_iter().zip([f64::cos, f64::sin]) {
                let entry = |frequency: &f32| function((position as f32 * frequency).into()) as f32 * scale;
                // SAFETY: the caller's promises.
                unsafe { HostView::new(table) }.row(&[token]).write(&Vec::from_iter(frequencies.iter().map(entry)));
            }
        }
        Ok(tables)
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
