//! The ranges of a row's settings, and the words for a row at fault. `judge` in `choice.cu` has the same ranges.

use crate::kernels::faults::{FAULT_SLOT, Fault};
use crate::kernels::sample::{FAULT_LOGITS, FAULT_TEMPERATURE};

/// Those that are floats.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition: f32,
    pub presence: f32,
}

/// Names and ranges, in the order of the faults' kinds.
const RANGES: [(&str, &str); 5] = [
    ("temperature", "0 to 1e30"),
    ("top_p", "0 to 1"),
    ("min_p", "0 to 1"),
    ("repetition_penalty", "a finite, positive number"),
    ("presence_penalty", "a finite number"),
];

impl Settings {
    /// The first that is out of its range.
    pub fn fault(&self, row: usize) -> Option<Fault> {
        let ranges = [0.0..=1e30, 0.0..=1.0, 0.0..=1.0, f32::MIN_POSITIVE..=f32::MAX, f32::MIN..=f32::MAX];
        let values = [self.temperature, self.top_p, self.min_p, self.repetition, self.presence];
        let (kind, (value, _)) =
            (FAULT_TEMPERATURE..).zip(values.iter().zip(ranges)).find(|(_, (x, r))| !r.contains(x))?;
        Some(Fault { kind, index: row as i64, value: value.to_bits().into(), low: 0, high: 0 })
    }
}

/// Words a setting's fault. `place` follows its name.
pub(crate) fn out_of_range(fault: &Fault, place: &str) -> String {
    let (name, range) = RANGES[(fault.kind - FAULT_TEMPERATURE) as usize];
    format!("{name}{place} is {}: expected {range}", f32::from_bits(fault.value as u32))
}

pub(super) fn explain(fault: &Fault) -> String {
    match fault.kind {
        FAULT_SLOT => fault.of_slots("slots", "seen"),
        FAULT_LOGITS => format!("logits[{}] holds NaN or +inf, or leaves no token to choose", fault.index),
        _ => out_of_range(fault, &format!("[{}]", fault.index)),
    }
}
