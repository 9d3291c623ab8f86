//! A task takes a row, and holds it in fp32. `kernels/sample/choice.cu` describes the steps.

use super::settings::{self, Settings};
use super::{SampleInputs, SampleOutputs};
use crate::device::pool;
use crate::kernels::faults::Fault;
use crate::kernels::sample::{CHOSEN, FAULT_LOGITS, SEGMENT};
use crate::op::check::raw;
use crate::tensor::{HostView, RawView};
use crate::{Error, Result, View};

/// A token's score and its index, which breaks ties.
type Rank = (f32, usize);

/// The finaliser of SplitMix64.
pub(crate) fn mixed(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// The winner among runners and their masses.
fn race(key: u64, runners: impl Iterator<Item = (u32, f64)>) -> u32 {
    let time = |runner: u32| -(-((mixed(key.wrapping_add(runner.into())) >> 32) as f64 + 0.5) / 2f64.powi(32)).ln_1p();
    let speeds = runners.map(|(runner, mass)| (runner, mass / time(runner)));
    speeds.max_by(|a, b| a.1.total_cmp(&b.1)).expect("no race is empty").0
}

fn draw(scores: &[f32], top: f32, settings: &Settings, top_k: i64, mut key: u64) -> usize {
    let segment = SEGMENT as usize;
    let mut masses: Vec<f32> = scores.iter().map(|score| ((score - top) / settings.temperature).exp()).collect();
    let drop_below = |masses: &mut [f32], floor: Rank| {
        masses
            .iter_mut()
            .zip(scores.iter().copied().zip(0..))
            .filter(|(_, rank)| *rank < floor)
            .for_each(|(mass, _)| *mass = 0.0);
    };
    let total = |masses: &[f32]| masses.iter().copied().map(f64::from).sum::<f64>();
    if (1..scores.len() as i64).contains(&top_k) {
        let kth = *scores.to_vec().select_nth_unstable_by(top_k as usize - 1, |a, b| b.total_cmp(a)).1;
        drop_below(&mut masses, (kth, 0));
    }
    let allowed = f64::from(settings.top_p) * total(&masses);
    masses.iter_mut().filter(|mass| **mass < settings.min_p).for_each(|mass| *mass = 0.0);
    loop {
        let first =
            !race(key, (0..).zip(masses.chunks(segment)).map(|(s, masses)| (!s, total(masses)))) as usize * segment;
        let token =
            race(key, (first as u32..).zip(masses[first..].iter().take(segment).map(|&mass| mass.into()))) as usize;
        if settings.top_p == 1.0 {
            return token;
        }
        drop_below(&mut masses, (scores[token], token + 1));
        let above = total(&masses);
        if above == 0.0 || above < allowed {
            return token;
        }
        key = mixed(key);
    }
}

/// The tensors of a call, which are alive and on the host.
struct Rows<'a> {
    inputs: &'a SampleInputs<'a>,
    seen: Option<RawView>,
    with_log_probs: bool,
}

impl Rows<'_> {
    fn host(view: View<'_>) -> HostView {
        // SAFETY: it is borrowed, and only read.
        unsafe { HostView::new(view.raw) }
    }

    fn integer(view: Option<View<'_>>, row: usize) -> Option<i64> {
        view.map(|view| Self::host(view).flat().index(row))
    }

    fn slot(&self, row: usize) -> i64 {
        Self::integer(self.inputs.slots, row).unwrap_or(row as i64)
    }

    /// An entry of `seen`.
    fn mark(seen: &RawView, slot: i64, token: usize) -> *mut u8 {
        seen.ptr.as_ptr::<u8>().wrapping_offset((slot * seen.strides()[0] + token as i64 * seen.strides()[1]) as isize)
    }

    fn choose(&self, row: usize, [logits, scores]: &mut [Vec<f32>; 2]) -> Result<(usize, f32), Fault> {
        let (inputs, slot) = (self.inputs, self.slot(row));
        let float = |view: Option<View<'_>>, usual| view.map_or(usual, |view| Self::host(view).flat().get(row));
        let integer = |view| Self::integer(view, row).unwrap_or(0);
        let settings = Settings {
            temperature: float(inputs.temperature, 0.0),
            top_p: float(inputs.top_p, 1.0),
            min_p: float(inputs.min_p, 0.0),
            repetition: float(inputs.repetition_penalty, 1.0),
            presence: float(inputs.presence_penalty, 0.0),
        };
        settings.fault(row).map_or(Ok(()), Err)?;
        Self::host(inputs.logits).row(&[row]).read(logits);
        scores.copy_from_slice(logits);
        if let Some(seen) = self.seen.filter(|_| settings.repetition != 1.0 || settings.presence != 0.0) {
            for (token, x) in scores.iter_mut().enumerate() {
                // SAFETY: the slot was checked, and nothing writes `seen` yet.
                let mark = i32::from(unsafe { *Self::mark(&seen, slot, token) });
                if mark != 0 {
                    *x = if *x < 0.0 { *x * settings.repetition } else { *x / settings.repetition };
                    *x -= if mark == CHOSEN { settings.presence } else { 0.0 };
                }
            }
        }
        if let Some(banned) = inputs.banned.filter(|_| integer(inputs.positions) < integer(inputs.banned_until)) {
            let tokens = (0..banned.shape()[0]).map(|i| Self::host(banned).flat().index(i) as usize);
            tokens.filter(|&token| token < logits.len()).for_each(|token| scores[token] = f32::NEG_INFINITY);
        }

        let largest = |values: &[f32]| values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let top = largest(scores);
        if !(top.is_finite() && logits.iter().all(|&logit| logit < f32::INFINITY)) {
            return Err(Fault { kind: FAULT_LOGITS, index: row as i64, ..Fault::default() });
        }
        let token = if settings.temperature > 0.0 {
            let key = mixed(mixed(integer(inputs.seeds) as u64).wrapping_add(integer(inputs.positions) as u64));
            draw(scores, top, &settings, integer(inputs.top_k), key)
        } else {
            scores.iter().position(|&score| score == top).expect("the top is a score")
        };
        let log_prob = self.with_log_probs.then(|| {
            let top = largest(logits);
            logits[token] - top - logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln() as f32
        });
        Ok((token, log_prob.unwrap_or(0.0)))
    }
}

pub(super) unsafe fn run<'a>(inputs: &'a SampleInputs<'a>, outputs: &SampleOutputs<'_>, reports: bool) -> Result<()> {
    let (count, vocabulary) = (inputs.logits.shape()[0], inputs.logits.shape()[1]);
    let rows = Rows { inputs, seen: raw(&outputs.seen).copied(), with_log_probs: outputs.log_probs.is_some() };
    let mut choices = vec![Ok((0, 0.0)); count];
    let tasks = choices.iter_mut().enumerate().filter(|(row, _)| rows.slot(*row) >= 0);
    let buffers = || [(); 2].map(|()| vec![0.0; vocabulary]);
    pool::for_each(tasks, count, buffers, |buffers, (row, choice)| *choice = rows.choose(row, buffers))?;
    if let Some(fault) = choices.iter().find_map(|choice| choice.as_ref().err()).filter(|_| reports) {
        return Err(Error::Value(settings::explain(fault)));
    }
    for (row, choice) in choices.into_iter().enumerate() {
        let (token, log_prob) = choice.map_or((-1, f32::NAN), |(token, log_prob)| (token as i32, log_prob));
        // SAFETY: the results are dense with an entry for each row, and the slot was checked.
        unsafe {
            outputs.tokens.raw.ptr.as_ptr::<i32>().add(row).write(token);
            if let Some(log_probs) = raw(&outputs.log_probs) {
                HostView::new(*log_probs).flat().set(row, log_prob);
            }
            if let Some(seen) = rows.seen.filter(|_| token >= 0 && rows.slot(row) >= 0) {
                Rows::mark(&seen, rows.slot(row), token as usize).write(CHOSEN as u8);
            }
        }
    }
    Ok(())
}
