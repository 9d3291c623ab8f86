// A 16 x 16 matrix spread over a warp's registers, in the order that mma and wgmma use.
// Pair p (0 to 3) of lane l lies in row l / 4 + 8 (p % 2) and starts at column 2 (l % 4) + 8 (p / 2).
#pragma once

#include "primitives/math.cuh"
#include "primitives/mma.cuh"
#include "primitives/warp.cuh"

namespace sennit {

using Block = float[8];        // fp32: pair p is elements 2p and 2p + 1
using Fragment = uint32_t[4];  // bf16: pair p is one register

constexpr uint32_t kOnes = 0x3f803f80u;
constexpr uint32_t kSigns = 0x80008000u;

SENNIT_DEVICE int lane_index() { return thread_index() & 31; }

// Taken from one lane, so that the compiler knows that a branch on it keeps the warp together.
SENNIT_DEVICE int warp_index() { return shuffle(int(threadIdx.x / 32), 0); }

// A lane holds two rows and four columns. These say which of them an element is in, and which they are.
SENNIT_DEVICE constexpr int own_row(int element) { return element / 2 % 2; }
SENNIT_DEVICE constexpr int own_column(int element) { return element % 2 + element / 4 * 2; }
SENNIT_DEVICE int row_of(int element) { return lane_index() / 4 + 8 * own_row(element); }
SENNIT_DEVICE int column_of(int element) { return lane_index() % 4 * 2 + element % 2 + element / 4 * 8; }

// Where a vector keeps a column's value so that each lane finds its four columns of a block side by side.
SENNIT_DEVICE int column_slot(int column) {
  return (column & ~15) | (column & 6) << 1 | (column & 8) >> 2 | (column & 1);
}

// The same for one of the lane's two rows.
SENNIT_DEVICE int row_slot(int block, int row) { return column_slot(16 * block + row_of(2 * row)); }

SENNIT_DEVICE void load_row_values(float (&values)[2], const float* slots, int block) {
#pragma unroll
  for (int row = 0; row < 2; ++row) values[row] = slots[row_slot(block, row)];
}

template <class T>
SENNIT_DEVICE Vector<T, 4> load_columns(const T* slots, int block) {
  return *reinterpret_cast<const Vector<T, 4>*>(slots + 16 * block + lane_index() % 4 * 4);
}

SENNIT_DEVICE void fill(Block& x, float value) {
#pragma unroll
  for (int e = 0; e < 8; ++e) x[e] = value;
}

SENNIT_DEVICE void pack(Fragment& packed, const Block& x) {
#pragma unroll
  for (int p = 0; p < 4; ++p) packed[p] = pack_bf16(x[2 * p], x[2 * p + 1]);
}

template <int Blocks>
SENNIT_DEVICE void pack_all(Fragment (&packed)[Blocks], const Block (&x)[Blocks]) {
#pragma unroll
  for (int i = 0; i < Blocks; ++i) pack(packed[i], x[i]);
}

SENNIT_DEVICE float element(const Fragment& x, int e) { return e % 2 ? high_bf16(x[e / 2]) : low_bf16(x[e / 2]); }

SENNIT_DEVICE void unpack(Block& x, const Fragment& packed) {
#pragma unroll
  for (int e = 0; e < 8; ++e) x[e] = element(packed, e);
}

SENNIT_DEVICE void transpose(Fragment& transposed, const Fragment& x) {
#pragma unroll
  for (int p = 0; p < 4; ++p) transposed[p % 2 * 2 + p / 2] = transpose_matrix(x[p]);
}

// The bits of pair p whose column is less than their row plus `shift`: 0 leaves the diagonal out, and 1 keeps it.
SENNIT_DEVICE uint32_t lower_mask(int p, int shift) {
  if (p == 1 || p == 2) return p == 1 ? ~0u : 0u;
  const int ahead = row_of(0) + shift - column_of(0);
  return ahead > 1 ? ~0u : ahead > 0 ? 0xffffu : 0u;
}

// Each factor is one bf16 value in both halves of a pair.
SENNIT_DEVICE void scale_rows(Fragment& scaled, const Fragment& x, const uint32_t (&factors)[2]) {
#pragma unroll
  for (int p = 0; p < 4; ++p) scaled[p] = multiply_bf16(x[p], factors[p % 2]);
}

// `slots` holds a bf16 factor for each column, placed by column_slot().
SENNIT_DEVICE void scale_columns(Fragment& x, const uint32_t* slots, int block) {
  const auto factors = *reinterpret_cast<const Vector<uint32_t, 2>*>(slots + 8 * block + lane_index() % 4 * 2);
#pragma unroll
  for (int p = 0; p < 4; ++p) x[p] = multiply_bf16(x[p], factors.at[p / 2]);
}

// sum += x y^T
SENNIT_DEVICE void multiply(Block& sum, const Fragment& x, const Fragment& y) {
  mma(sum, x, y[0], y[2]);
  mma(sum + 4, x, y[1], y[3]);
}

// The diagonal's entries in this lane's two rows.
SENNIT_DEVICE void diagonal(float (&entries)[2], const Block& x) {
  const int row = row_of(0), owner = 4 * row + row / 2;
  entries[0] = shuffle(row % 2 ? x[1] : x[0], owner);
  entries[1] = shuffle(row % 2 ? x[7] : x[6], owner);
}

// The sums of x * y along this lane's two rows. The tensor cores find them as the diagonal of x y^T.
template <int Blocks>
SENNIT_DEVICE void row_products(float (&sums)[2], const Fragment (&x)[Blocks], const Fragment (&y)[Blocks]) {
  Block all;
  fill(all, 0.0f);
#pragma unroll
  for (int i = 0; i < Blocks; ++i) multiply(all, x[i], y[i]);
  diagonal(sums, all);
}

// The sum over the four lanes that share a row.
SENNIT_DEVICE float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

// Sums each of a lane's four columns over the four lanes that lie 8 apart. Lane l gets the sum of its column l / 8.
SENNIT_DEVICE float half_column_sum(const float (&x)[4]) {
  const bool far = lane_index() & 16, odd = lane_index() & 8;
  const float first = (far ? x[2] : x[0]) + shuffle_xor(far ? x[0] : x[2], 16);
  const float second = (far ? x[3] : x[1]) + shuffle_xor(far ? x[1] : x[3], 16);
  return (odd ? second : first) + shuffle_xor(odd ? first : second, 8);
}

// The same over all eight lanes that share the columns.
SENNIT_DEVICE float column_sum(const float (&x)[4]) {
  const float sum = half_column_sum(x);
  return sum + shuffle_xor(sum, 4);
}

// Stores the sums of the lanes' shares of their columns.
SENNIT_DEVICE void store_column_sums(float* slots, int block, const float (&shares)[4]) {
  const float sum = column_sum(shares);
  if (!(lane_index() & 4)) slots[16 * block + lane_index() % 4 * 4 + lane_index() / 8] = sum;
}

// The same for their rows.
SENNIT_DEVICE void store_row_sums(float* slots, int block, const float (&shares)[2]) {
  const int row = lane_index() % 2;
  const float half = (row ? shares[1] : shares[0]) + shuffle_xor(row ? shares[0] : shares[1], 1);
  const float sum = half + shuffle_xor(half, 2);
  if (!(lane_index() & 2)) slots[row_slot(block, row)] = sum;
}

// Replaces one of the lane's rows by `start` plus its running sums, from the left or from the right, each including its
// own element. Returns the row's total. No sum takes a bit from a finite element that it does not cover.
template <bool FromRight>
SENNIT_DEVICE float running_sum(Block& x, int row, float start) {
  const int position = FromRight ? ~lane_index() : lane_index();
  const float after_one = position & 1 ? 1.0f : 0.0f, after_two = position & 2 ? 1.0f : 0.0f;
  float total = 0.0f;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int pair = row + 2 * (FromRight ? 1 - half : half);
    float &first = x[2 * pair + FromRight], &second = x[2 * pair + !FromRight];
    const float own = first + second, one = shuffle_xor(own, 1), two = shuffle_xor(own + one, 2);
    first += fmaf(after_two, two, fmaf(after_one, one, half ? start + total : start));
    second += first;
    total = half ? total + (own + one + two) : own + one + two;
  }
  return total;
}

}  // namespace sennit
