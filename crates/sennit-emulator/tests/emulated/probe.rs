//! Launches one of the kernels in `probes/`, on an emulated or a real GPU.

use fastrand::Rng;
use sennit::hook::{KernelEntry, Launch, Module, Swizzle, TensorMap, TensorMapSpec};
use sennit::{DType, DevicePtr, Result, Stream, Tensor, bf16};

/// The driver wants a fatbin aligned.
#[repr(align(16))]
struct Aligned<T: ?Sized>(T);
static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/probes.fatbin")));
pub static MODULE: Module = Module { name: "probes", image: &IMAGE.0 };

/// Mirrors `ProbeParams` in `probes/probe.cuh`.
#[derive(Default)]
#[repr(C)]
struct Params {
    in_map: TensorMap,
    out_map: TensorMap,
    input: DevicePtr,
    output: DevicePtr,
    args: [i32; 8],
}

pub struct Probe {
    pub name: String,
    pub kernel: &'static str,
    pub launch: Launch,
    pub args: Vec<i32>,
    /// Describes both the input and the output. Its base is filled in at the launch.
    pub map: Option<TensorMapSpec>,
    pub input: Vec<u32>,
    /// The output, which starts as zeros.
    pub expected: Vec<u32>,
    /// If not zero, words are floats that may differ by this fraction.
    pub tolerance: f32,
}

impl Probe {
    pub fn new(kernel: &'static str, threads: usize, args: &[i32], input: Vec<u32>, expected: Vec<u32>) -> Self {
        let (name, launch) = (format!("{kernel} {args:?}"), Launch::linear(1, threads, 4 * 6144 + 16));
        Self { name, kernel, launch, args: args.to_vec(), map: None, input, expected, tolerance: 0.0 }
    }

    pub fn run(&self, stream: &Stream) -> Result<Vec<u32>> {
        let driver = stream.driver().expect("a GPU stream");
        let words: Vec<i32> = self.input.iter().map(|word| word.cast_signed()).collect();
        let input = Tensor::from_slice(stream, &words, &[words.len()])?;
        let output = Tensor::zeros(stream, DType::I32, &[self.expected.len()])?;
        let mut params = Params { input: input.ptr(), output: output.ptr(), ..Params::default() };
        params.args[..self.args.len()].copy_from_slice(&self.args);
        if let Some(map) = self.map {
            params.in_map = driver.encode_tensor_map(&TensorMapSpec { base: input.ptr(), ..map })?;
            params.out_map = driver.encode_tensor_map(&TensorMapSpec { base: output.ptr(), ..map })?;
        }
        let entry = KernelEntry { module: &MODULE, name: self.kernel, params_bytes: size_of::<Params>() };
        // SAFETY: probes stay inside their input and output, and only the emulator, which checks, runs planted faults.
        unsafe {
            driver.launch(0, Box::leak(Box::new(entry)), self.launch, std::ptr::from_ref(&params).cast(), false)
        }?;
        Ok(output.to_vec()?.into_iter().map(i32::cast_unsigned).collect())
    }

    /// Says how two outputs differ, if they do.
    pub fn mismatch(&self, got: &[u32], want: &[u32]) -> Option<String> {
        let close = |x: f32, y: f32| y.is_normal() && (x / y - 1.0).abs() < self.tolerance;
        let differs = |&i: &usize| got[i] != want[i] && !close(f32::from_bits(got[i]), f32::from_bits(want[i]));
        let wrong: Vec<usize> = (0..want.len()).filter(differs).collect();
        let first: Vec<_> = wrong.iter().take(4).map(|&i| format!("[{i}] {:#x}, not {:#x}", got[i], want[i])).collect();
        (!wrong.is_empty()).then(|| format!("{} of {} words differ: {}", wrong.len(), want.len(), first.join("; ")))
    }
}

pub fn random_words(count: usize) -> Vec<u32> {
    let mut rng = Rng::with_seed(count as u64);
    (0..count).map(|_| rng.u32(..)).collect()
}

pub fn halves(words: &[u32]) -> Vec<u16> {
    words.iter().flat_map(|&word| [word as u16, (word >> 16) as u16]).collect()
}

pub fn words(halves: &[u16]) -> Vec<u32> {
    halves.chunks(2).map(|pair| u32::from(pair[0]) | u32::from(pair[1]) << 16).collect()
}

/// Row-major small integers, whose products and sums are exact in any order.
pub struct Matrix {
    columns: usize,
    values: Vec<f32>,
}

impl Matrix {
    pub fn random(rows: usize, columns: usize, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self { columns, values: (0..rows * columns).map(|_| f32::from(rng.i8(-15..16) | 1)).collect() }
    }

    pub fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.columns + column]
    }

    pub fn transposed(&self) -> Self {
        let rows = self.values.len() / self.columns;
        Self { columns: rows, values: (0..self.values.len()).map(|i| self.at(i % rows, i / rows)).collect() }
    }

    pub fn row_major(&self) -> Vec<u32> {
        words(&self.values.iter().map(|&x| bf16::from_f32(x).to_bits()).collect::<Vec<_>>())
    }

    /// As the copy engine would leave it: 64 columns at a time, with piece p of row r at place `p ^ r % 8`.
    pub fn swizzled(&self) -> Vec<u32> {
        let (plain, pitch) = (self.row_major(), self.columns / 2);
        let mut image = Vec::new();
        for panel in 0..self.columns / 64 {
            for (r, row) in plain.chunks(pitch).enumerate() {
                image.extend((0..8).flat_map(|place| &row[32 * panel + 4 * (place ^ (r % 8))..][..4]));
            }
        }
        image
    }
}

/// The bits of the row-major matrix whose entries are the sums over k of `term(row, column, k)`.
pub fn sums(shape: [usize; 3], term: impl Fn(usize, usize, usize) -> f32) -> Vec<u32> {
    let [rows, columns, depth] = shape;
    (0..rows * columns).map(|i| (0..depth).map(|k| term(i / columns, i % columns, k)).sum::<f32>().to_bits()).collect()
}

/// A map of a dense tensor whose rows are padded to `pitch` bytes.
pub fn map(dtype: DType, sizes: [usize; 4], pitch: usize, box_sizes: [usize; 4], swizzle: Swizzle) -> TensorMapSpec {
    let stride_bytes = [pitch, pitch * sizes[1], pitch * sizes[1] * sizes[2]];
    TensorMapSpec { dtype, base: DevicePtr::NULL, sizes, stride_bytes, box_sizes, swizzle }
}
