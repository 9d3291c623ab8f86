//! What the tests of every family use.

use sennit::{Error, Result, Stream, Tensor};

pub fn waves(shape: &[usize], phase: f32) -> Tensor {
    let data: Vec<_> = (0..shape.iter().product()).map(|i: usize| (i as f32 * 1.7 + phase).sin()).collect();
    Tensor::from_slice(&Stream::cpu(), &data, shape).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    assert!(
        matches!(result.as_ref().err(), Some(Error::Value(message)) if message.contains(words)),
        "{:?}",
        result.err()
    );
}
