//! Tensors, views and streams on the host.

use sennit::{DType, Device, DevicePtr, Error, Stream, Tensor, TensorSpec, View, bf16};

#[test]
fn a_tensor_gives_back_what_it_was_given() {
    let data = [1.0, -2.5, 3.0, 0.0, 7.0, 9.0].map(bf16::from_f32);
    let tensor = Tensor::from_slice(&Stream::cpu(), &data, &[2, 3]).unwrap();
    assert_eq!(tensor.to_vec::<bf16>().unwrap(), data);
    assert_eq!(tensor.view().strides(), [3, 1]);
    assert_eq!(tensor.ptr().address() % 256, 0);
    assert!(tensor.to_vec::<f32>().unwrap_err().to_string().contains("bfloat16"));
}

#[test]
fn empty_and_scalar_tensors_work() {
    let zeros = |shape: &[usize]| Tensor::zeros(&Stream::cpu(), DType::I64, shape).unwrap().to_vec::<i64>().unwrap();
    assert!(zeros(&[3, 0, 2]).is_empty());
    assert_eq!(zeros(&[]), [0]);
}

#[test]
fn sizes_past_the_limits_are_errors() {
    for shape in [&[1; 6][..], &[usize::MAX; 5], &[0, usize::MAX, usize::MAX], &[1 << 47]] {
        assert!(matches!(TensorSpec::new(DType::F32, shape), Err(Error::Value(_))), "{shape:?}");
    }
    let whole_address_space = TensorSpec::new(DType::U8, &[1 << 48]).unwrap();
    assert!(matches!(Tensor::empty(&Stream::cpu(), whole_address_space), Err(Error::Memory(_))));
}

#[test]
fn a_view_must_describe_possible_memory() {
    assert!(View::from_slice(&[0.0f32; 5], &[2, 3]).is_err());
    for (address, strides) in [(0, &[3, 1][..]), (4096, &[1]), (4096, &[i64::MIN, 1])] {
        // SAFETY: no view comes of it.
        let view = unsafe { View::from_raw(Device::Cpu, DevicePtr::new(address), DType::F32, &[2, 3], Some(strides)) };
        assert!(view.is_err(), "{address} {strides:?}");
    }
}

#[test]
fn a_missing_gpu_is_an_error() {
    let error = Stream::new(Device::Cuda(u32::MAX)).unwrap_err().to_string();
    assert!(error.contains("driver") || error.contains("cargo feature"), "{error}");
}

#[test]
fn tensors_cross_threads() {
    let tensor = Tensor::from_slice(&Stream::cpu(), &[7i32], &[1]).unwrap();
    std::thread::scope(|scope| scope.spawn(|| assert_eq!(tensor.to_vec::<i32>().unwrap(), [7])).join()).unwrap();
    std::thread::spawn(move || drop(tensor)).join().unwrap();
}
