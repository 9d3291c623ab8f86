//! DLPack in both directions.

mod export;
pub mod ffi;
pub mod held;
mod import;

pub use export::export;
pub use import::{Borrowed, device_of, unreadable};
use sennit::{DType, Device};

use crate::error::{Error, Result};

/// Every dtype of sennit's, with its DLPack type code.
pub const DTYPES: [(DType, u8); 8] = [
    (DType::BF16, ffi::BFLOAT),
    (DType::F32, ffi::FLOAT),
    (DType::F16, ffi::FLOAT),
    (DType::F64, ffi::FLOAT),
    (DType::I32, ffi::INT),
    (DType::I64, ffi::INT),
    (DType::U8, ffi::UINT),
    (DType::Bool, ffi::BOOL),
];

/// The place of a dtype in [`DTYPES`].
pub fn dtype_index(dtype: DType) -> usize {
    DTYPES.iter().position(|&(known, _)| known == dtype).expect("every dtype is listed")
}

fn encode_dtype((dtype, code): (DType, u8)) -> ffi::DataType {
    ffi::DataType { code, bits: 8 * dtype.size() as u8, lanes: 1 }
}

fn decode_dtype(name: &str, dtype: ffi::DataType) -> Result<DType> {
    if let Some((known, _)) = DTYPES.into_iter().find(|&known| encode_dtype(known) == dtype) {
        return Ok(known);
    }
    let ffi::DataType { code, bits, .. } = dtype;
    let dtype = match code {
        ffi::INT => format!("int{bits}"),
        ffi::UINT => format!("uint{bits}"),
        ffi::COMPLEX => format!("complex{bits}"),
        _ => format!("float{bits} (DLPack type code {code})"),
    };
    Err(Error::value(format!(
        "{name} has dtype {dtype}: expected bfloat16, float16 or float32 for values, and int32 or int64 for indices"
    )))
}

pub fn encode_device(device: Device) -> ffi::Device {
    match device {
        Device::Cuda(ordinal) => ffi::Device { kind: ffi::CUDA, id: ordinal as i32 },
        _ => ffi::Device { kind: ffi::CPU, id: 0 },
    }
}

fn decode_device(name: &str, ffi::Device { kind, id }: ffi::Device) -> Result<Device> {
    match (kind, u32::try_from(id)) {
        (ffi::CPU | ffi::CUDA_HOST, _) => Ok(Device::Cpu),
        (ffi::CUDA | ffi::CUDA_MANAGED, Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
        _ => Err(Error::value(format!("{name} is on a device of DLPack type {kind}: expected the CPU or a CUDA GPU"))),
    }
}
