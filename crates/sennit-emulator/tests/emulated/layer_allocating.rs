//! The convolution and the norm through the functions that allocate, on cases small enough to check by hand.

use sennit::ops::layer::{
    self, ConvInputs, ConvOptions, ConvOutputGradients, ConvPlan, ConvUpdateInputs, NormInputs, NormOptions,
};
use sennit::{Result, Stream, Tensor, View};
use sennit_emulator::Emulator;

#[test]
fn a_filter_takes_differences_and_continues_from_its_state() -> Result<()> {
    for stream in &[Stream::cpu(), Emulator::h100(0)] {
        let tensor = |values: &[f32], shape: &[usize]| Tensor::from_slice(stream, values, shape);
        let (x, weight, bias) =
            (tensor(&[1.0, 4.0, 9.0], &[1, 1, 3])?, tensor(&[-1.0, 1.0], &[1, 2])?, tensor(&[10.0], &[1])?);
        let (mut inputs, options) = (ConvInputs::new(x.view(), weight.view()), ConvOptions::default());
        inputs.bias = Some(bias.view());
        let forward = layer::conv(stream, &inputs, &options)?;
        assert_eq!(forward.out.to_vec::<f32>()?, [11.0, 13.0, 15.0]);

        let gradients = layer::conv_backward(stream, &inputs, &options, &ConvOutputGradients::new(x.view()))?;
        assert_eq!(gradients.x.to_vec::<f32>()?, [-3.0, -5.0, 9.0]);
        assert_eq!(gradients.weight.to_vec::<f32>()?, [40.0, 98.0]);
        assert_eq!(gradients.bias.unwrap().to_vec::<f32>()?, [14.0]);

        let (next, mut state) = (tensor(&[16.0], &[1, 1])?, forward.final_states.unwrap());
        let out =
            layer::conv_update(stream, &ConvUpdateInputs::new(next.view(), weight.view()), &options, state.view_mut())?;
        assert_eq!((out.to_vec::<f32>()?, state.to_vec::<f32>()?), (vec![7.0], vec![16.0]));
    }
    Ok(())
}

#[test]
fn a_norm_returns_its_output_and_gradients() -> Result<()> {
    let assert_near = |got: &Tensor, want: [f32; 2]| {
        let got = got.to_vec::<f32>().unwrap();
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-5), "{got:?} is not {want:?}");
    };
    for stream in &[Stream::cpu(), Emulator::h100(0)] {
        let (x, d_out) =
            (Tensor::from_slice(stream, &[2.0f32, -2.0], &[1, 2])?, Tensor::from_slice(stream, &[1.0f32; 2], &[1, 2])?);
        let weight = Tensor::from_slice(stream, &[3.0f32, 5.0], &[2])?;
        let (inputs, options) = (NormInputs::new(x.view(), weight.view()), NormOptions::default());
        assert_near(&layer::norm(stream, &inputs, &options)?, [3.0, -5.0]);
        let gradients = layer::norm_backward(stream, &inputs, &options, d_out.view())?;
        assert_near(&gradients.x, [2.0, 2.0]);
        assert_near(&gradients.weight, [1.0, -1.0]);
    }
    Ok(())
}

#[test]
fn a_plan_allocates_the_results_that_are_named() -> Result<()> {
    let (stream, x, weight) = (Stream::cpu(), [1.0f32, 4.0, 9.0], [-1.0f32, 1.0]);
    let inputs = ConvInputs::new(View::from_slice(&x, &[1, 1, 3])?, View::from_slice(&weight, &[1, 2])?);
    let plan = ConvPlan::new(&stream, &inputs, &ConvOptions::default())?;
    let [last, out] = plan.results(["final_states", "out"])?;
    assert_eq!((out.to_vec::<f32>()?, last.to_vec::<f32>()?), (vec![1.0, 3.0, 5.0], vec![9.0]));

    let refusal = |names| plan.results::<2>(names).unwrap_err().to_string();
    assert!(refusal(["out", "out"]).contains("twice"));
    assert!(refusal(["out", "states"]).contains("no result named states"));
    assert!(plan.results(["final_states"]).unwrap_err().to_string().contains("always writes out"));
    Ok(())
}
