//! Attention's Rust interface, on the CPU. The emulator's tests check its numbers against float64.

mod common;

use common::{assert_refused, values, waves};
use sennit::ops::attention::{
    self, BackwardInputs, CacheSeqlens, ForwardOutputs, GradientOutputs, Inputs, KvCache, Options, Plan,
};
use sennit::{DType, FlashAttention, FlashAttentionGrads, Result, Stream, Tensor, View};

/// q, k, v and the output's gradient.
fn rows(shape: &[usize]) -> [Tensor; 4] {
    std::array::from_fn(|i| waves(shape, i as f32))
}

fn fields(grads: &FlashAttentionGrads) -> [&Tensor; 3] {
    [&grads.grad_q, &grads.grad_k, &grads.grad_v]
}

#[test]
fn the_struct_gives_what_the_functions_give() -> Result<()> {
    let (stream, [q, k, v, d_o]) = (Stream::cpu(), rows(&[2, 70, 3, 8]));
    let (inputs, options) = (Inputs::new(q.view(), k.view(), v.view()), Options::causal());
    let forward = attention::forward(&stream, &inputs, &options)?;
    let given = BackwardInputs::new(forward.o.view(), forward.lse.view(), d_o.view());
    let want = attention::backward(&stream, &inputs, &options, &given)?;

    let layer = FlashAttention::new(24, 3, true)?;
    for shape in [&[2, 70, 24][..], &[2, 70, 3, 8]] {
        let [q, k, v, d_o] = rows(shape);
        let output = layer.forward(&q, &k, &v)?;
        assert_eq!((output.shape(), values(&output)), (shape, values(&forward.o)));
        let got = layer.backward(&q, &k, &v, &output, &d_o)?;
        assert_eq!(fields(&got).map(Tensor::shape), [shape; 3]);
        assert_eq!(fields(&got).map(values), fields(&want).map(values));
    }
    Ok(())
}

#[test]
fn gradients_can_be_printed_and_shared_between_threads() {
    fn promised<T: std::fmt::Debug + Send + Sync>() {}
    promised::<FlashAttentionGrads>();
    promised::<FlashAttention>();
}

#[test]
fn decode_appends_and_matches_the_whole_sequence() -> Result<()> {
    let (stream, [q, k, v, _]) = (Stream::cpu(), rows(&[1, 9, 2, 8]));
    let whole = attention::forward(&stream, &Inputs::new(q.view(), k.view(), v.view()), &Options::causal())?;
    let zeros = || Tensor::zeros(&stream, DType::F32, &[1, 9, 2, 8]);
    let (mut k_cache, mut v_cache, all) = (zeros()?, zeros()?, [&q, &k, &v].map(values));
    for (token, want) in values(&whole.o).chunks(16).enumerate() {
        let [q, k, v] = all.each_ref().map(|x| View::from_slice(&x[16 * token..][..16], &[1, 1, 2, 8]));
        let mut cache = KvCache::append(k_cache.view_mut(), v_cache.view_mut(), k?, v?);
        cache.seqlens = Some(CacheSeqlens::Each(token));
        assert_eq!(values(&attention::decode(&stream, q?, cache, &Options::default())?.o), want);
    }
    assert_eq!([values(&k_cache), values(&v_cache)], all[1..]);
    Ok(())
}

#[test]
fn the_workspace_grows_with_the_length_and_must_suffice() -> Result<()> {
    let stream = Stream::cpu();
    let needed = |tokens| {
        let [q, k, v, d_o] = rows(&[1, tokens, 2, 8]);
        let plan = Plan::new(&stream, &Inputs::new(q.view(), k.view(), v.view()), &Options::default())?;
        let (given, mut none) = (BackwardInputs::new(d_o.view(), None, d_o.view()), GradientOutputs::default());
        let bytes = plan.backward_workspace_bytes(given, &none)?;
        let mut short = Tensor::zeros(&stream, DType::U8, &[bytes - 1])?;
        assert_refused(plan.backward(given, &mut none, Some(short.view_mut())), "workspace has");
        Ok::<_, sennit::Error>(bytes)
    };
    assert!(needed(10_000)? <= 10 * needed(1000)?);
    Ok(())
}

#[test]
fn bad_buffers_and_options_are_refused_by_name() -> Result<()> {
    let (stream, [q, k, v, mut o]) = (Stream::cpu(), rows(&[1, 5, 2, 8]));
    let (inputs, mut options) = (Inputs::new(q.view(), k.view(), v.view()), Options::default());
    let plan = Plan::new(&stream, &inputs, &options)?;
    let (before, mut lse) = (values(&o), waves(&[1, 5, 2], 0.0));
    assert_refused(plan.forward(&mut ForwardOutputs::new(o.view_mut(), lse.view_mut()), None), "softmax_lse has shape");
    assert_eq!(values(&o), before);
    options.softcap = Some(0.0);
    assert_refused(Plan::new(&stream, &inputs, &options), "softcap is 0");
    assert_refused(FlashAttention::new(100, 3, false), "dim is 100");
    Ok(())
}
