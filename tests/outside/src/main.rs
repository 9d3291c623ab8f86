//! Runs a full-attention layer on sixteen buffers of its own, and checks it against a closed form.

use sennit::layers::{
    FullAttentionCache, FullAttentionConfig, FullAttentionLayer, FullAttentionWeights, MlpWeights, Past,
};
use sennit::{DType, Device, FullAttentionScratch, Result, Stream, Tensor};

const TOKENS: usize = 5;
const WIDTH: usize = 16;
const CONFIG: FullAttentionConfig = FullAttentionConfig {
    hidden_size: WIDTH,
    intermediate_size: WIDTH,
    heads: 1,
    key_value_heads: 1,
    head_dim: WIDTH,
    rotary_dim: 4,
    rope_theta: 1e4,
    eps: 1e-6,
};

fn is_send_and_sync<T: Send + Sync>(_: &T) {}

/// With zero queries and gates, attention is half the mean of the values so far. Every other projection is the identity.
fn run(stream: &Stream, x: &[f32]) -> Result<Vec<f32>> {
    let identity: Vec<f32> = (0..WIDTH * WIDTH).map(|i| f32::from(i / WIDTH == i % WIDTH)).collect();
    let identity = Tensor::from_slice(stream, &identity, &[WIDTH, WIDTH])?;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let (q_proj, norm) = (zeros(&[2 * WIDTH, WIDTH])?, zeros(&[WIDTH])?);
    let (same, norm) = (identity.view(), norm.view());
    let weights = FullAttentionWeights {
        input_layernorm: norm,
        q_proj: q_proj.view(),
        k_proj: same,
        v_proj: same,
        o_proj: same,
        q_norm: norm,
        k_norm: norm,
        mlp: MlpWeights { post_attention_layernorm: norm, gate_proj: same, up_proj: same, down_proj: same },
    };

    let specs = FullAttentionScratch::specs(&CONFIG, DType::F32, TOKENS)?;
    let buffers = specs.iter().map(|&(_, spec)| Tensor::empty(stream, spec)).collect::<Result<Vec<_>>>()?;
    let at = |index: usize| buffers[index].ptr();
    let scratch = FullAttentionScratch {
        x_norm: at(0),
        q_full: at(1),
        q_split: at(2),
        gate_split: at(3),
        k: at(4),
        v: at(5),
        q_norm_out: at(6),
        k_norm_out: at(7),
        attn_out: at(8),
        gated_attn: at(9),
        o: at(10),
        x_resid: at(11),
        x_norm2: at(12),
        gate_act: at(13),
        up_act: at(14),
        x_out: at(15),
    };
    is_send_and_sync(&scratch);

    let (mut keys, mut values) = (zeros(&[TOKENS, 1, WIDTH])?, zeros(&[TOKENS, 1, WIDTH])?);
    let mut cache = FullAttentionCache { keys: keys.view_mut(), values: values.view_mut() };
    let (layer, x) = (FullAttentionLayer::new(&CONFIG, &weights)?, Tensor::from_slice(stream, x, &[TOKENS, WIDTH])?);
    // SAFETY: the buffers have the sizes that `specs` gives, and nothing else uses them.
    unsafe { layer.forward(stream, x.view(), &mut cache, Past::Host(0), &scratch, None) }?;
    buffers[15].to_vec()
}

fn normalized(row: &[f32]) -> Vec<f32> {
    let scale = (row.iter().map(|x| x * x).sum::<f32>() / WIDTH as f32 + CONFIG.eps).sqrt();
    row.iter().map(|x| x / scale).collect()
}

fn closed_form(x: &[f32]) -> Vec<f32> {
    let (mut total, mut out) = ([0.0; WIDTH], Vec::new());
    for (seen, row) in (1..).zip(x.chunks(WIDTH)) {
        total.iter_mut().zip(normalized(row)).for_each(|(total, value)| *total += value);
        let residual: Vec<f32> = row.iter().zip(total).map(|(x, total)| x + 0.5 * total / seen as f32).collect();
        out.extend(residual.iter().zip(normalized(&residual)).map(|(x, n)| x + n * n / (1.0 + (-n).exp())));
    }
    out
}

fn main() -> Result<()> {
    // This compiles only while sennit links no serde_json, whose comparisons would make the type of [] ambiguous.
    assert_eq!(Tensor::zeros(&Stream::cpu(), DType::U8, &[0])?.to_vec::<u8>()?, []);

    let x: Vec<f32> = (0..TOKENS * WIDTH).map(|i| (i as f32).sin()).collect();
    let gpus = if cfg!(feature = "cuda") { Device::gpus()? } else { Vec::new() };
    for device in [Device::Cpu].into_iter().chain(gpus) {
        let (got, want) = (run(&Stream::new(device)?, &x)?, closed_form(&x));
        assert_eq!(got.len(), want.len());
        assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-4), "on {device}: {got:?}, not {want:?}");
        println!("the layer is right on {device}");
    }
    Ok(())
}
