//! One safetensors file. Its tensors are read in pieces, so that loading needs little more memory than the model.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde_json::{Map, Value};

use super::files::{self, MAX_JSON_BYTES, brief, broken};
use crate::tensor::{HostView, RawView};
use crate::{DType, Device, DevicePtr, Error, Result, Stream, TensorSpec, ViewMut};

/// Elements that are read, converted and uploaded at a time.
const PIECE: usize = 1 << 20;

pub(super) struct Shard {
    pub(super) path: PathBuf,
    /// Each lies within the file, apart from the others, and has the bytes that its shape and dtype need.
    pub(super) tensors: BTreeMap<String, TensorInfo>,
    data_start: u64,
}

impl Shard {
    /// Reads and checks the header.
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        let (header, data_bytes) = read_header(&path)?;
        let mut entries: Map<String, Value> = serde_json::from_slice(&header)
            .map_err(|error| broken(&path, format_args!("the header is not a JSON object: {}", brief(error))))?;
        entries.remove("__metadata__");
        let mut shard = Self { path, tensors: BTreeMap::new(), data_start: 8 + header.len() as u64 };
        let mut tensors = Vec::new();
        for (key, entry) in entries {
            let info: TensorInfo = serde_json::from_value(entry)
                .map_err(|error| shard.broken(&key, format_args!("has a bad header: {}", brief(error))))?;
            tensors.push((key, info));
        }
        tensors.sort_by_key(|(_, info)| info.data_offsets);
        for (key, info) in &tensors {
            shard.check_extent(key, info, data_bytes)?;
        }
        Metadata::new(None, tensors.clone()).map_err(|error| broken(&shard.path, brief(error)))?;
        shard.tensors = tensors.into_iter().collect();
        Ok(shard)
    }

    pub(super) fn broken(&self, key: &str, problem: impl Display) -> Error {
        broken(&self.path, format_args!("{} {problem}", brief(key)))
    }

    /// `Metadata` checks sizes too, but does not say whose is wrong.
    fn check_extent(&self, key: &str, info: &TensorInfo, data_bytes: u64) -> Result<()> {
        let TensorInfo { dtype, shape, data_offsets: (start, end) } = info;
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        if bits.is_none_or(|bits| end.checked_sub(*start) != Some(bits / 8)) {
            let shape = brief(format_args!("{shape:?}"));
            return Err(self.broken(key, format_args!("is {dtype} {shape}, which bytes {start} to {end} do not fit")));
        }
        if *end as u64 > data_bytes {
            let problem = format!("is cut short: it ends at byte {end} of the data, and the file has {data_bytes}");
            return Err(self.broken(key, problem));
        }
        Ok(())
    }

    /// The stored dtype of one of this file's tensors.
    pub(super) fn dtype(&self, key: &str) -> Result<DType> {
        match self.tensors[key].dtype {
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F16 => Ok(DType::F16),
            Dtype::F32 => Ok(DType::F32),
            Dtype::F64 => Ok(DType::F64),
            other => Err(Error::NotImplemented(
                self.broken(key, format_args!("has dtype {other}: expected BF16, F16, F32 or F64")).to_string(),
            )),
        }
    }

    /// Fills a dense float tensor on the stream's device with one of this file's, which has as many elements.
    pub(super) fn read(&self, key: &str, stream: &Stream, target: ViewMut<'_>) -> Result<()> {
        let (info, from, to) = (&self.tensors[key], self.dtype(key)?, target.dtype());
        let elements = target.spec().elements();
        assert!(target.raw.is_dense() && target.device() == stream.device());
        assert_eq!(elements, info.shape.iter().product::<usize>());
        let unreadable = |error| self.broken(key, format_args!("cannot be read: {error}"));
        let mut file = files::open(&self.path)?.0;
        file.seek(SeekFrom::Start(self.data_start + info.data_offsets.0 as u64)).map_err(unreadable)?;
        let mut piece = Piece::new(elements.min(PIECE));
        for first in (0..elements).step_by(PIECE) {
            let count = PIECE.min(elements - first);
            file.read_exact(piece.bytes(from, count)).map_err(unreadable)?;
            if from != to {
                piece.convert(from, to, count);
            }
            // SAFETY: these are `count` of the elements of `target`, which is borrowed for writing.
            unsafe { stream.upload(target.ptr().add_bytes(first * to.size()), piece.bytes(to, count)) }?;
        }
        Ok(())
    }
}

/// The header's JSON, and how many bytes follow it.
fn read_header(path: &Path) -> Result<(Vec<u8>, u64)> {
    let (mut file, length) = files::open(path)?;
    let mut size = [0; 8];
    file.read_exact(&mut size)
        .map_err(|error| broken(path, format_args!("there is no safetensors header: {error}")))?;
    if &size == b"version " {
        return Err(broken(path, "this is a Git LFS pointer, not the weights: fetch them with `git lfs pull`"));
    }
    let size = u64::from_le_bytes(size);
    if size > MAX_JSON_BYTES.min(length.saturating_sub(8)) {
        let limits = format!("the file has {length}, and the limit is {MAX_JSON_BYTES}");
        return Err(broken(path, format_args!("the safetensors header claims {size} bytes, but {limits}")));
    }
    let mut header = vec![0; size as usize];
    file.read_exact(&mut header).map_err(|error| broken(path, error))?;
    Ok((header, length.saturating_sub(8 + size)))
}

/// Room for some elements of any float dtype.
struct Piece {
    words: Vec<u64>,
    values: Vec<f32>,
}

impl Piece {
    fn new(elements: usize) -> Self {
        Self { words: vec![0; elements], values: vec![0.0; elements] }
    }

    fn bytes(&mut self, dtype: DType, count: usize) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..count * dtype.size()]
    }

    fn convert(&mut self, from: DType, to: DType, count: usize) {
        let (values, ptr) = (&mut self.values[..count], DevicePtr::from_host(self.words.as_mut_ptr()));
        // SAFETY: `words` has as many elements as `values`, each as large and as aligned as any float.
        let row = |dtype| unsafe { HostView::new(RawView::dense(Device::Cpu, ptr, TensorSpec::of(dtype, &[count]))) };
        row(from).flat().read(values);
        row(to).flat().write(values);
    }
}
