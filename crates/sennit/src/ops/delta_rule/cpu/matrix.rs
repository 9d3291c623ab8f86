//! Scratch matrices whose rows are whole vectors, and the few products that the scan needs.

use pulp::Simd;

/// Floats in the widest vector, which is also a cache line.
const LINE: usize = 16;

/// A row-major fp32 matrix. Both sizes are rounded up to whole lines, and the padding starts as zero.
pub(super) struct Matrix {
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
    pub fn strip<S: Simd, const N: usize>(&self, first: usize, column: usize) -> [S::f32s; N] {
        let mut strip = [bytemuck::Zeroable::zeroed(); N];
        for (i, vector) in strip.iter_mut().enumerate() {
            *vector = S::as_simd_f32s(self.row(first + i)).0[column];
        }
        strip
    }

    #[inline(always)]
    pub fn set_strip<S: Simd>(&mut self, first: usize, column: usize, strip: &[S::f32s]) {
        for (i, vector) in strip.iter().enumerate() {
            S::as_mut_simd_f32s(self.row_mut(first + i)).0[column] = *vector;
        }
    }

    pub fn copy_from(&mut self, source: &Matrix) {
        assert_eq!((self.rows, self.columns), (source.rows, source.columns));
        let len = self.rows * self.pitch;
        self.data[self.start..][..len].copy_from_slice(&source.data[source.start..][..len]);
    }

    pub fn transpose_from(&mut self, source: &Matrix) {
        assert_eq!((self.rows, self.columns), (source.columns, source.rows));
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
    pub fn plain(&self) -> Factor<'_> {
        let data = &self.data[self.start..];
        Factor { data, rows: self.rows, columns: self.columns, strides: [self.pitch, 1] }
    }

    /// Its transpose as the left factor of a product, without moving anything.
    pub fn transposed(&self) -> Factor<'_> {
        let data = &self.data[self.start..];
        Factor { data, rows: self.columns, columns: self.rows, strides: [1, self.pitch] }
    }

    /// `self = left right`
    pub fn set_product<S: Simd>(&mut self, simd: S, left: Factor<'_>, right: &Matrix) {
        self.product(simd, None, left, right);
    }

    /// `self = diag(decay) self + left right`
    pub fn decay_and_add<S: Simd>(&mut self, simd: S, decay: &[f32], left: Factor<'_>, right: &Matrix) {
        self.product(simd, Some(decay), left, right);
    }

    fn product<S: Simd>(&mut self, simd: S, decay: Option<&[f32]>, left: Factor<'_>, right: &Matrix) {
        assert_eq!((self.rows, left.columns, self.columns), (left.rows, right.rows, right.columns));
        simd.vectorize(
            #[inline(always)]
            || {
                let width = self.width::<S>();
                for column in (0..width - 1).step_by(2) {
                    if S::REGISTER_COUNT >= 32 {
                        self.panel::<S, 8, 2>(simd, decay, left, right, column);
                    } else {
                        self.panel::<S, 4, 2>(simd, decay, left, right, column);
                    }
                }
                if width % 2 == 1 {
                    self.panel::<S, 8, 1>(simd, decay, left, right, width - 1);
                }
            },
        );
    }

    /// Fills `WIDTH` vectors of every row, keeping a tile of `HEIGHT` rows in registers.
    #[inline(always)]
    fn panel<S: Simd, const HEIGHT: usize, const WIDTH: usize>(
        &mut self,
        simd: S,
        decay: Option<&[f32]>,
        left: Factor<'_>,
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
                    let at = (first + i) * left.strides[0] + inner * left.strides[1];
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
                    *old = match decay {
                        Some(decay) => simd.mul_add_e_f32s(simd.splat_f32s(decay[first + i]), *old, sum),
                        None => sum,
                    };
                }
            }
        }
    }
}

/// A left factor is read one number at a time, so any strides serve.
#[derive(Clone, Copy)]
pub(super) struct Factor<'a> {
    data: &'a [f32],
    rows: usize,
    columns: usize,
    strides: [usize; 2],
}

/// The length of a matrix row that holds `len` numbers.
pub(super) fn padded(len: usize) -> usize {
    len.next_multiple_of(LINE)
}

/// The inner product of two padded rows.
#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let mut sum = simd.splat_f32s(0.0);
    for (x, y) in S::as_simd_f32s(left).0.iter().zip(S::as_simd_f32s(right).0) {
        sum = simd.mul_add_e_f32s(*x, *y, sum);
    }
    simd.reduce_sum_f32s(sum)
}

/// `row *= factor`, for a padded row.
#[inline(always)]
pub(super) fn scale<S: Simd>(simd: S, row: &mut [f32], factor: f32) {
    for x in S::as_mut_simd_f32s(row).0 {
        *x = simd.mul_f32s(*x, simd.splat_f32s(factor));
    }
}

/// `row *= factors`, element by element, for padded rows.
#[inline(always)]
pub(super) fn multiply<S: Simd>(simd: S, row: &mut [f32], factors: &[f32]) {
    for (x, y) in S::as_mut_simd_f32s(row).0.iter_mut().zip(S::as_simd_f32s(factors).0) {
        *x = simd.mul_f32s(*x, *y);
    }
}

/// `row += factor * other`, for padded rows.
#[inline(always)]
pub(super) fn add_scaled<S: Simd>(simd: S, row: &mut [f32], factor: f32, other: &[f32]) {
    for (x, y) in S::as_mut_simd_f32s(row).0.iter_mut().zip(S::as_simd_f32s(other).0) {
        *x = simd.mul_add_e_f32s(simd.splat_f32s(factor), *y, *x);
    }
}

#[inline(always)]
fn transpose_block(block: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|i| block.map(|row| row[i]))
}
