//! A batch whose steps are graphs against the same on the CPU.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use sennit::models::{Model, Sampling};
use sennit::{DType, Result, Stream};
use sennit_emulator::Emulator;
use sennit_emulator::array::Array;

const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 40, "hidden_size": 16, "intermediate_size": 16,
    "num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": 0}"#;

/// Token 1 has an embedding of NaN.
fn model(stream: &Stream) -> Result<Model> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("runner");
    fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join("config.json"), CONFIG)).unwrap();
    let named = |names: &[&str], shape: &'static [usize]| {
        Vec::from_iter(names.iter().map(|name| (format!("{name}.weight"), shape)))
    };
    let matrices = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"];
    let matrices = matrices.map(|name| format!("layers.0.{name}_proj"));
    let shapes = [
        named(&["embed_tokens", "lm_head"], &[40, 16]),
        named(&["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"], &[16]),
        named(&matrices.each_ref().map(String::as_str), &[16, 16]),
    ]
    .concat();
    let rng = &mut Rng::with_seed(0);
    let mut arrays = Vec::from_iter(shapes.iter().map(|(_, shape)| Array::normal(rng, DType::F32, shape, 0.0, 0.7)));
    arrays[0].values[16] = f32::NAN;
    let tensors = arrays.iter().map(|array| array.upload(stream)).collect::<Result<Vec<_>>>()?;
    let views = Vec::from_iter(shapes.iter().zip(&tensors).map(|((name, _), tensor)| (name.as_str(), tensor.view())));
    Model::with_tensors(stream, &folder, DType::F32, &views)
}

/// The texts cross a page, one fails, and the last moves to the first row.
fn run(stream: &Stream) -> Result<Vec<(u32, f32)>> {
    let (model, mut sampling) = (model(stream)?, Sampling::GREEDY);
    let mut batch = model.batch(3, 140)?;
    let first = batch.add(&Vec::from_iter((0..127).map(|i| 2 + i % 38)), &sampling)?;
    let failing = batch.add(&[1], &sampling)?;
    (sampling.temperature, sampling.top_k, sampling.repetition_penalty, sampling.seed) =
        (Some(2.0), Some(9), 1.5, Some(3));
    batch.fork(first, Some(&sampling))?;
    assert!(batch.step().unwrap_err().to_string().contains("NaN or infinite"));
    batch.remove(failing)?;
    let mut tokens = [batch.step()?, batch.step()?].concat();
    batch.remove(first)?;
    tokens.extend([batch.step()?, batch.step()?].concat());
    let mut made = Vec::from_iter(tokens.iter().map(|token| (token.id, token.log_prob)));

    let mut sequence = model.sequence(9)?;
    [&[5, 6][..], &[7]].into_iter().try_for_each(|ids| sequence.feed(ids))?;
    made.extend(sequence.generate(&[]).take(3).collect::<Result<Vec<_>>>()?.into_iter().map(|id| (id, 0.0)));
    stream.synchronize().map(|()| made)
}

#[test]
fn a_batch_and_a_sequence_give_the_cpus_tokens() -> Result<()> {
    let (want, got) = (run(&Stream::cpu())?, run(&Emulator::h100(1))?);
    assert_eq!((got.len(), want.len()), (9, 9));
    assert!(got.iter().zip(&want).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-3), "{got:?} {want:?}");
    Ok(())
}
