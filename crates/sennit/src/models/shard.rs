//! One safetensors file. Its tensors are read in pieces, so that loading needs little more memory than the model.

use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::files::{self, MAX_JSON_BYTES, brief, broken};
use crate::tensor::{HostView, RawView};
use crate::{DType, Device, DevicePtr, Error, Result, Stream, TensorSpec, ViewMut};

/// Elements that are read, converted and uploaded at a time.
const PIECE: usize = 1 << 20;

pub(super) struct Shard {
    path: PathBuf,
    /// Its tensors fill the rest of the file, each with the bytes that its shape and dtype need.
    header: Metadata,
    data_start: u64,
}

/// One of a shard's tensors.
pub(super) struct Stored<'a> {
    shard: &'a Shard,
    key: &'a str,
    info: &'a TensorInfo,
}

impl Shard {
    /// Reads the header, which safetensors checks as it parses it, and compares it with the file's length.
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        let (text, data_bytes) = read_header(&path)?;
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| broken(&path, format_args!("the safetensors header is not valid: {}", brief(error))))?;
        let (listed, shard) = (header.data_len() as u64, Self { path, header, data_start: 8 + text.len() as u64 });
        if listed == data_bytes {
            return Ok(shard);
        }
        let sizes = format!("the header lists {listed} bytes of data, and the file has {data_bytes}");
        let is_cut = |key: &String| shard.get(key).is_some_and(|it| it.info.data_offsets.1 as u64 > data_bytes);
        Err(match shard.keys().into_iter().find(is_cut) {
            Some(key) => shard.broken(&key, format_args!("is cut short: {sizes}")),
            None => broken(&shard.path, format_args!("the file is too long, as after a damaged download: {sizes}")),
        })
    }

    /// In the order of their data.
    pub(super) fn keys(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub(super) fn get<'a>(&'a self, key: &'a str) -> Option<Stored<'a>> {
        self.header.info(key).map(|info| Stored { shard: self, key, info })
    }

    pub(super) fn broken(&self, key: &str, problem: impl Display) -> Error {
        broken(&self.path, format_args!("{} {problem}", brief(key)))
    }
}

impl Stored<'_> {
    pub(super) fn broken(&self, problem: impl Display) -> Error {
        self.shard.broken(self.key, problem)
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    pub(super) fn dtype(&self) -> Result<DType> {
        match self.info.dtype {
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F16 => Ok(DType::F16),
            Dtype::F32 => Ok(DType::F32),
            Dtype::F64 => Ok(DType::F64),
            other => Err(Error::NotImplemented(
                self.broken(format_args!("has dtype {other}: expected BF16, F16, F32 or F64")).to_string(),
            )),
        }
    }

    /// Fills a dense float tensor on the stream's device, which has as many elements.
    pub(super) fn read(&self, stream: &Stream, target: ViewMut<'_>) -> Result<()> {
        let (from, to, elements) = (self.dtype()?, target.dtype(), target.spec().elements());
        assert!(target.raw.is_dense() && target.device() == stream.device());
        assert_eq!(elements, self.shape().iter().product::<usize>());
        let (mut file, mut piece) = (self.open()?, Piece::new(elements.min(PIECE)));
        for first in (0..elements).step_by(PIECE) {
            let count = PIECE.min(elements - first);
            self.fill(&mut file, piece.bytes(from, count))?;
            if from != to {
                piece.convert(from, to, count);
            }
            // SAFETY: these are `count` of the elements of `target`, which is borrowed for writing.
            unsafe { stream.upload(target.ptr().add_bytes(first * to.size()), piece.bytes(to, count)) }?;
        }
        Ok(())
    }

    /// Whether the other has the same dtype, shape and bytes.
    pub(super) fn equals(&self, other: &Self) -> Result<bool> {
        if (self.info.dtype, self.shape()) != (other.info.dtype, other.shape()) {
            return Ok(false);
        }
        let ((start, end), mut files) = (self.info.data_offsets, [self.open()?, other.open()?]);
        for first in (start..end).step_by(PIECE) {
            let [mut ours, mut theirs] = [(); 2].map(|()| vec![0; PIECE.min(end - first)]);
            self.fill(&mut files[0], &mut ours)?;
            other.fill(&mut files[1], &mut theirs)?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The file, at this tensor's first byte.
    fn open(&self) -> Result<File> {
        let (mut file, start) = (files::open(&self.shard.path)?.0, self.info.data_offsets.0 as u64);
        file.seek(SeekFrom::Start(self.shard.data_start + start)).map_err(|error| self.unreadable(error))?;
        Ok(file)
    }

    fn fill(&self, file: &mut File, bytes: &mut [u8]) -> Result<()> {
        file.read_exact(bytes).map_err(|error| self.unreadable(error))
    }

    fn unreadable(&self, error: impl Display) -> Error {
        self.broken(format_args!("cannot be read: {error}"))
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
