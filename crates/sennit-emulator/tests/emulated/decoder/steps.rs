//! Whole decode steps, and their two ends.

use fastrand::Rng;
use sennit::layers::{Head, Past, Scratch, embed, greedy, greedy_if_finite};
use sennit::{DType, Graph, Result, Stream, Tensor};
use sennit_emulator::array::Array;
use sennit_emulator::{Emulator, compare};

use super::{Model, Sizes};

const VOCABULARY: usize = 37;
const STEPS: usize = 3;

/// The logits of each step.
fn generate(stream: &Stream, as_graph: bool) -> Result<Vec<(&'static str, Array)>> {
    let (sizes, mut rng) = (Sizes::new(DType::F32, 16, 24), Rng::with_seed(3));
    let mut model = Model::new(stream, sizes, None)?;
    let mut scratch = Scratch::new(stream, sizes.dtype, 4, sizes.capacity, Some(&sizes.full), Some(&sizes.linear))?;
    let mut random = |shape: &[usize]| Array::normal(&mut rng, sizes.dtype, shape, 0.0, 1.0).upload(stream);
    let (table, lm_head, norm) = (random(&[VOCABULARY, 16])?, random(&[VOCABULARY, 16])?, random(&[16])?);
    let (mut x, mut logits) = (random(&[1, 16])?, random(&[1, VOCABULARY])?);
    let (mut token, mut position) = (Tensor::from_slice(stream, &[5], &[1])?, Tensor::zeros(stream, DType::I32, &[1])?);
    let mut step = |stream: &Stream, logits: &mut Tensor| {
        let (full, linear) = (scratch.full_attention(), scratch.linear_attention());
        embed(stream, table.view(), token.view(), &mut x.view_mut())?;
        // SAFETY: the scratch was made for these sizes.
        let x = unsafe {
            let x = model.linear(stream, x.view(), &linear, Some(scratch.workspace()))?.x;
            model.full(stream, x, Past::Device(position.view()), &full, Some(scratch.workspace()))?.x
        };
        let head = Head { norm: norm.view(), lm_head: lm_head.view(), eps: 1e-6 };
        head.forward(stream, x, &mut logits.view_mut(), Some(scratch.workspace()))?;
        greedy(stream, logits.view(), &mut token.view_mut(), Some(&mut position.view_mut()))
    };
    // SAFETY: all that a step borrows outlives the graph.
    let graph = as_graph.then(|| unsafe { Graph::capture(stream, |stream| step(stream, &mut logits)) }).transpose()?;
    let mut next = |_| {
        graph.as_ref().map_or_else(|| step(stream, &mut logits), Graph::launch)?;
        Ok(("logits", Array::download(&logits)?))
    };
    let results = (0..STEPS).map(&mut next).collect::<Result<_>>()?;
    assert_eq!(position.to_vec::<i32>()?, [STEPS as i32]);
    Ok(results)
}

pub fn check_graph(stream: &Stream) {
    let (got, want) = (generate(stream, true).unwrap(), generate(&Stream::cpu(), false).unwrap());
    let (table, passed) = compare::table(&got, &want, |_| 2e-5);
    assert!(passed, "{table}");
}

pub fn check_greedy(stream: &Stream) {
    let cases: [(&[(usize, f32)], i32); 8] = [
        (&[(8200, 2.0), (77, 2.0), (5, 1.0)], 77),
        (&[(8202, -0.5)], 8202),
        (&[(3, -0.0), (9, 0.0)], 3),
        (&[(1, f32::INFINITY), (4000, f32::NAN), (4100, f32::NAN)], 4000),
        (&[(8, 1.0), (8201, f32::INFINITY)], 8201),
        (&[(6, 3.38e38)], 6),
        (&[(6, -3.38e38)], 6),
        (&[], 0),
    ];
    for (peaks, best) in cases {
        let value = |i| peaks.iter().find(|peak| peak.0 == i).map_or(f32::NEG_INFINITY, |peak| peak.1);
        let logits = Array::new(DType::BF16, &[8203], value).upload(stream).unwrap();
        let mut token = Tensor::from_slice(stream, &[-1], &[1]).unwrap();
        greedy(stream, logits.view(), &mut token.view_mut(), None).unwrap();
        assert_eq!(token.to_vec::<i32>().unwrap(), [best], "{peaks:?}");
        greedy_if_finite(stream, logits.view(), &mut token.view_mut(), None).unwrap();
        let best = if value(best as usize).is_finite() { best } else { -1 };
        assert_eq!(token.to_vec::<i32>().unwrap(), [best], "{peaks:?}");
    }
}

/// The emulator refuses an allocation or a copy while a graph is captured.
#[test]
fn one_graph_serves_every_step_and_allocates_nothing() {
    check_graph(&Emulator::h100_with(2, 6));
}

#[test]
fn greedy_takes_the_first_of_the_largest_logits() {
    check_greedy(&Stream::cpu());
    check_greedy(&Emulator::h100(7));
}

#[test]
fn an_unknown_id_is_an_error_on_either_device() {
    let look_up = |stream: &Stream| {
        let table = Tensor::from_slice(stream, &[1.0f32, 2.0], &[2, 1])?;
        let ids = Tensor::from_slice(stream, &[1, 2, 0], &[3])?;
        let mut out = Tensor::from_slice(stream, &[9.0f32; 3], &[3, 1])?;
        embed(stream, table.view(), ids.view(), &mut out.view_mut())?;
        out.to_vec::<f32>()
    };
    let message = "ids[1] is 2, but the vocabulary has 2 tokens";
    assert_eq!(look_up(&Stream::cpu()).unwrap_err().to_string(), message);
    let fault = look_up(&Emulator::h100(8)).unwrap_err().to_string();
    assert_eq!(fault, format!("in an earlier call of embed on cuda:0, {message}"));
}
