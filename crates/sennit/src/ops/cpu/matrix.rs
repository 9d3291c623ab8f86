//! Scratch matrices whose rows are whole vectors, and their products.

use std::ops::{Deref, DerefMut, Range};

use pulp::Simd;

/// Floats in the widest vector, which is also a cache line.
const LINE: usize = 16;

/// A row-major fp32 matrix. Both sizes are rounded up to whole lines, and the padding starts as zero.
pub(crate) struct Matrix {
    data: Vec<f32>,
    start: usize,
    rows: usize,
    columns: usize,
    pitch: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let (rows, columns) = (padded(rows), padded(columns));
        // An odd number of lines between rows spreads a column over all sets of the cache.
        let pitch = columns | LINE;
        let data = vec![0.0; rows * pitch + LINE];
        let start = data.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE;
        Self { data, start, rows, columns, pitch }
    }

    /// Changes the size, to at most the first one. No element moves, so the padding may hold anything.
    pub fn resize(&mut self, rows: usize, columns: usize) {
        (self.rows, self.columns) = (padded(rows), padded(columns));
        assert!(self.columns <= self.pitch && self.start + self.rows * self.pitch <= self.data.len());
    }

    pub fn clear(&mut self) {
        self.data[self.start..][..self.rows * self.pitch].fill(0.0);
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// How many vectors make up a row.
    #[inline(always)]
    pub fn width<S: Simd>(&self) -> usize {
        self.columns / S::F32_LANES
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.data[self.start + row * self.pitch..][..self.columns]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.data[self.start + row * self.pitch..][..self.columns]
    }

    /// Vector number `column` of each of `N` rows, from row `first` on.
    #[inline(always)]
    pub fn strip<S: Simd, const N: usize>(&self, first: usize, column: usize) -> Strip<S, N> {
        let mut strip = Strip::zeros();
        for (i, vector) in strip.iter_mut().enumerate() {
            *vector = S::as_simd_f32s(self.row(first + i)).0[column];
        }
        strip
    }

    #[inline(always)]
    pub fn set_strip<S: Simd, const N: usize>(&mut self, first: usize, column: usize, strip: &Strip<S, N>) {
        for (i, vector) in strip.iter().enumerate() {
            S::as_mut_simd_f32s(self.row_mut(first + i)).0[column] = *vector;
        }
    }

    /// Takes the size and values of a matrix that was made with as many columns.
    pub fn copy_from(&mut self, source: &Matrix) {
        assert_eq!(self.pitch, source.pitch);
        self.resize(source.rows, source.columns);
        let len = self.rows * self.pitch;
        self.data[self.start..][..len].copy_from_slice(&source.data[source.start..][..len]);
    }

    /// Takes the size and values of a matrix's transpose.
    pub fn transpose_from(&mut self, source: &Matrix) {
        self.resize(source.columns, source.rows);
        for first in (0..source.rows).step_by(4) {
            let rows: [_; 4] = std::array::from_fn(|i| source.row(first + i).as_chunks().0);
            let bands = self.data[self.start..].chunks_exact_mut(4 * self.pitch);
            for (band, block) in bands.zip(0..source.columns / 4) {
                let block = transpose_block(rows.map(|row| row[block]));
                for (i, row) in block.iter().enumerate() {
                    band[i * self.pitch + first..][..4].copy_from_slice(row);
                }
            }
        }
    }

    /// This matrix as the left factor of a product.
    pub fn plain(&self) -> Factor<'_, false> {
        self.band(0..self.rows)
    }

    /// Some of its rows as the left factor of a product.
    pub fn band(&self, rows: Range<usize>) -> Factor<'_, false> {
        let data = &self.data[self.start..][rows.start * self.pitch..rows.end * self.pitch];
        Factor { data, rows: rows.len(), columns: self.columns, pitch: self.pitch }
    }

    /// Its transpose as the left factor of a product, without moving anything.
    pub fn transposed(&self) -> Factor<'_, true> {
        let data = &self.data[self.start..];
        Factor { data, rows: self.columns, columns: self.rows, pitch: self.pitch }
    }

    /// `self = left right`, in the product's size.
    pub fn set_product<S: Simd, const T: bool>(&mut self, simd: S, left: Factor<'_, T>, right: &Matrix) {
        self.resize(left.rows, right.columns);
        self.product(simd, Keep::Nothing, left, right);
    }

    /// `self = keep self + left right`
    pub fn add_product<S: Simd, const T: bool>(&mut self, simd: S, keep: f32, left: Factor<'_, T>, right: &Matrix) {
        self.product(simd, Keep::All(keep), left, right);
    }

    /// `self = diag(decay) self + left right`
    pub fn decay_and_add<S: Simd, const T: bool>(
        &mut self,
        simd: S,
        decay: &[f32],
        left: Factor<'_, T>,
        right: &Matrix,
    ) {
        self.product(simd, Keep::Rows(decay), left, right);
    }

    /// `self = diag(factors) self`
    pub fn scale_rows<S: Simd>(&mut self, simd: S, factors: &[f32]) {
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, &factor) in factors[..self.rows].iter().enumerate() {
                    scale(simd, self.row_mut(row), factor);
                }
            },
        );
    }

    fn product<S: Simd, const TRANSPOSED: bool>(
        &mut self,
        simd: S,
        keep: Keep<'_>,
        left: Factor<'_, TRANSPOSED>,
        right: &Matrix,
    ) {
        assert_eq!((self.rows, left.columns, self.columns), (left.rows, right.rows, right.columns));
        simd.vectorize(
            #[inline(always)]
            || {
                // Tiles of 16 sums need 32 registers.
                let width = self.width::<S>();
                let wide = if S::REGISTER_COUNT >= 32 { width - width % 4 } else { 0 };
                for column in (0..wide).step_by(4) {
                    self.panel::<S, TRANSPOSED, 4, 4>(simd, keep, left, right, column);
                }
                for column in (wide..width - 1).step_by(2) {
                    if S::REGISTER_COUNT >= 32 {
                        self.panel::<S, TRANSPOSED, 8, 2>(simd, keep, left, right, column);
                    } else {
                        self.panel::<S, TRANSPOSED, 4, 2>(simd, keep, left, right, column);
                    }
                }
                if width % 2 == 1 {
                    self.panel::<S, TRANSPOSED, 8, 1>(simd, keep, left, right, width - 1);
                }
            },
        );
    }

    /// Fills `WIDTH` vectors of every row, keeping a tile of `HEIGHT` rows in registers.
    #[inline(always)]
    fn panel<S: Simd, const TRANSPOSED: bool, const HEIGHT: usize, const WIDTH: usize>(
        &mut self,
        simd: S,
        keep: Keep<'_>,
        left: Factor<'_, TRANSPOSED>,
        right: &Matrix,
        column: usize,
    ) {
        assert!(column + WIDTH <= right.width::<S>() && LINE.is_multiple_of(HEIGHT));
        let panel = right.data[right.start + column * S::F32_LANES..].as_ptr();
        for first in (0..left.rows).step_by(HEIGHT) {
            let mut tile = [[simd.splat_f32s(0.0); WIDTH]; HEIGHT];
            for inner in 0..right.rows {
                // SAFETY: `inner` is a row of `right`, and the assertion keeps the vectors in it.
                let vectors: [S::f32s; WIDTH] =
                    unsafe { panel.add(inner * right.pitch).cast::<[S::f32s; WIDTH]>().read_unaligned() };
                for (i, sums) in tile.iter_mut().enumerate() {
                    let at = if TRANSPOSED { inner * left.pitch + first + i } else { (first + i) * left.pitch + inner };
                    // SAFETY: `left` has whole tiles of rows, and as many columns as `right` has rows.
                    let factor = simd.splat_f32s(unsafe { *left.data.get_unchecked(at) });
                    for (sum, vector) in sums.iter_mut().zip(vectors) {
                        *sum = simd.mul_add_e_f32s(factor, vector, *sum);
                    }
                }
            }
            for (i, sums) in tile.into_iter().enumerate() {
                let row = &mut S::as_mut_simd_f32s(self.row_mut(first + i)).0[column..][..WIDTH];
                for (old, sum) in row.iter_mut().zip(sums) {
                    *old = match keep {
                        Keep::Nothing => sum,
                        Keep::All(factor) => simd.mul_add_e_f32s(simd.splat_f32s(factor), *old, sum),
                        Keep::Rows(factors) => simd.mul_add_e_f32s(simd.splat_f32s(factors[first + i]), *old, sum),
                    };
                }
            }
        }
    }
}

/// By what a product multiplies the values that it is added to.
#[derive(Clone, Copy)]
enum Keep<'a> {
    Nothing,
    All(f32),
    Rows(&'a [f32]),
}

/// A left factor is read one number at a time, so either layout serves.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a, const TRANSPOSED: bool> {
    data: &'a [f32],
    rows: usize,
    columns: usize,
    pitch: usize,
}

/// One vector from each of `N` rows. Vector types are aligned only as floats are, so a plain array of them would
/// straddle cache lines.
#[repr(align(64))]
pub(crate) struct Strip<S: Simd, const N: usize>([S::f32s; N]);

impl<S: Simd, const N: usize> Strip<S, N> {
    #[inline(always)]
    pub fn zeros() -> Self {
        Self([bytemuck::Zeroable::zeroed(); N])
    }
}

impl<S: Simd, const N: usize> Deref for Strip<S, N> {
    type Target = [S::f32s; N];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<S: Simd, const N: usize> DerefMut for Strip<S, N> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// The length of a matrix row that holds `len` numbers.
pub(crate) fn padded(len: usize) -> usize {
    len.next_multiple_of(LINE)
}

/// The inner product of two padded rows.
#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for (x, y) in S::as_simd_f32s(left).0.iter().zip(S::as_simd_f32s(right).0) {
        sum = simd.mul_add_e_f32s(*x, *y, sum);
    }
    simd.reduce_sum_f32s(sum)
}

/// `row *= factor`, for a padded row.
#[inline(always)]
pub(crate) fn scale<S: Simd>(simd: S, row: &mut [f32], factor: f32) {
    for x in S::as_mut_simd_f32s(row).0 {
        *x = simd.mul_f32s(*x, simd.splat_f32s(factor));
    }
}

/// `row *= factors`, element by element, for padded rows.
#[inline(always)]
pub(crate) fn multiply<S: Simd>(simd: S, row: &mut [f32], factors: &[f32]) {
    for (x, y) in S::as_mut_simd_f32s(row).0.iter_mut().zip(S::as_simd_f32s(factors).0) {
        *x = simd.mul_f32s(*x, *y);
    }
}

/// `row += factor * other`, for padded rows.
#[inline(always)]
pub(crate) fn add_scaled<S: Simd>(simd: S, row: &mut [f32], factor: f32, other: &[f32]) {
    for (x, y) in S::as_mut_simd_f32s(row).0.iter_mut().zip(S::as_simd_f32s(other).0) {
        *x = simd.mul_add_e_f32s(simd.splat_f32s(factor), *y, *x);
    }
}

/// `row += left * right`, element by element, for padded rows.
#[inline(always)]
pub(crate) fn add_products<S: Simd>(simd: S, row: &mut [f32], left: &[f32], right: &[f32]) {
    let factors = S::as_simd_f32s(left).0.iter().zip(S::as_simd_f32s(right).0);
    for (sum, (x, y)) in S::as_mut_simd_f32s(row).0.iter_mut().zip(factors) {
        *sum = simd.mul_add_e_f32s(*x, *y, *sum);
    }
}

#[inline(always)]
fn transpose_block(block: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|i| block.map(|row| row[i]))
}
