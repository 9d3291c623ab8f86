// The projections of up to 16 tokens that share an input, with the norm before them and the small step after them.
//
// A block owns a few rows, and its warps take turns in steps of 64 columns. Each warp has a ring of its own in shared
// memory, which it fills with weights before the wait for x. So the weights of later kernels stream in while earlier
// ones compute, and the only block barrier is the one before the warps' sums are added.
#pragma once

#include "decoder/product/tile.cuh"
#include "primitives/async_copy.cuh"

namespace sennit::decoder {

constexpr int kStepBytes = 2 * kStepColumns;

// Two rows fill the banks when eight lanes read four pieces of each.
SENNIT_DEVICE int swizzled(int row, int piece) { return row * kStepBytes + (piece ^ row % 2 * 4) * 16; }

template <int Most = kMostDepth - 1>
SENNIT_DEVICE void copy_wait_for_all_but(int pending) {
  if constexpr (Most > 0) {
    if (pending < Most) return copy_wait_for_all_but<Most - 1>(pending);
  }
  copy_wait<Most>();
}

template <class Order, int Units>
SENNIT_DEVICE void multiply_few(const FewParams& few, int dtype) {
  constexpr int kRows = Units * kUnitRows, kWeightBytes = kRows * kStepBytes;
  const Product& p = few.product;
  const ProductInput& in = p.input;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int tokens = in.tokens, ring_bytes = few.depth * few.slot_bytes, norm_at = kWeightBytes + tokens * kStepBytes;
  const bool normed = in.norm.weight.data;
  uint8_t* const ring = &shared_memory<uint8_t>() + warp * ring_bytes;
  const RowTile<kRows> tile(p, blockIdx.x);
  const int split_start = blockIdx.y * p.split_steps * kStepColumns, stride = warps * kStepColumns;
  const int first = split_start + warp * kStepColumns;
  const int end = min(split_start + p.split_steps * kStepColumns, in.columns);

  // Eight lanes copy a row's step, so a warp copies four rows at once.
  const int own_row = lane / 8, own_column = lane % 8 * kRun;
  const uint32_t own_target = shared_address(ring) + swizzled(own_row, lane % 8);
  const uint16_t* sources[2];
  int rows_left[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Sibling& sibling = p.siblings[tile.sibling_of(half * kRows / 2)];
    const int row = tile.row_of(half * kRows / 2) + own_row;
    sources[half] = static_cast<const uint16_t*>(sibling.weight) + int64_t{row} * in.columns + own_column;
    rows_left[half] = sibling.rows - row;
  }
  const auto for_own_rows = [&](int column, auto use) {
#pragma unroll
    for (int slot = 0; slot < kRows; slot += 4) {
      const int half = slot / (kRows / 2), row = slot % (kRows / 2);
      use(slot, sources[half] + int64_t{row} * in.columns + column, row < rows_left[half] && column + own_column < end);
    }
  };
  const auto request_weights = [&](int column, int at) {
    for_own_rows(column, [&](int slot, const uint16_t* source, bool present) {
      copy_async(own_target + at + slot * kStepBytes, source, present);
    });
    const int size = element_bytes(in.norm.weight.dtype), byte = column * size + 16 * lane;
    if (normed && lane < 4 * size) {
      const uint8_t* source = static_cast<const uint8_t*>(in.norm.weight.data) + byte;
      copy_async(shared_address(ring) + at + norm_at + 16 * lane, source, byte < end * size);
    }
  };
  const auto request_tokens = [&](int column, int at) {
    const uint16_t* source = static_cast<const uint16_t*>(in.x) + column + own_column;
#pragma unroll 1
    for (int token = own_row; token < tokens; token += 4) {
      const uint32_t target = own_target + at + kWeightBytes + (token - own_row) * kStepBytes;
      copy_async(target, source + token * in.pitch, column + own_column < end);
    }
  };

  int column = first;
#pragma unroll 1
  for (int at = 0; at < ring_bytes && column < end; at += few.slot_bytes, column += stride) request_weights(column, at);
  Order::release();
#pragma unroll 1
  for (int step = 0; step < few.ahead && column < end; ++step, column += stride) {
    for_own_rows(column, [&](int, const uint16_t* source, bool present) {
      if (present && lane % 8 == 0) prefetch_line(source);
    });
  }
  if (p.shrunk) prefetch_expanders(p, tile);

  Order::wait();
  column = first;
#pragma unroll 1
  for (int at = 0; at < ring_bytes; at += few.slot_bytes, column += stride) {
    if (column < end) request_tokens(column, at);
    copy_commit();
  }
  // Output i is of token i / width, and a thread's first one has its residual on the way.
  const Sibling& sibling = p.siblings[tile.sibling];
  const int width = tile.gated ? kRows / 2 : kRows, shift = 3 + (Units > 1) + (Units > 2) + (Units > 4) - tile.gated;
  const auto is_present = [&](int i) { return i >> shift < tokens && tile.first_row + (i & width - 1) < sibling.rows; };
  const auto index_of = [&](int i) { return int64_t{i >> shift} * sibling.rows + tile.first_row + (i & width - 1); };
  uint16_t residual = 0;
  const uint16_t* const residuals = static_cast<const uint16_t*>(sibling.out);
  if (p.finish == kFinishAdded && is_present(threadIdx.x)) residual = residuals[index_of(threadIdx.x)];

  float sums[Units][4] = {}, squares[2] = {};
  if (p.shrunk && blockIdx.y == 0) {
    if (warp == warps - 1) expand_half(sums[0], p, tile, 0, 0, dtype);
    if (Units > 1 && warp == max(warps - 2, 0)) expand_half(sums[Units / 2], p, tile, 1, 0, dtype);
  }
  int at = 0;
#pragma unroll 1
  for (column = first; column < end; column += stride) {
    copy_wait_for_all_but(few.depth - 1);
    sync_warp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int piece = lane % 4 + 4 * half;
      const uint8_t* own = ring + at + swizzled(lane / 4, piece);
      const auto unit_at = [&](int unit) {
        return *reinterpret_cast<const Piece*>(own + unit * kUnitRows * kStepBytes);
      };
      Piece x[2] = {};
      if (lane / 4 < tokens) x[0] = unit_at(Units);
      if (lane / 4 + 8 < tokens) x[1] = unit_at(Units + 1);
      if (normed) {
        float factors[kRun];
        load_factors(factors, ring + at + norm_at, piece * kRun, in.norm);
        apply_factors(x[0], factors, squares[0]);
        if (tokens > 8) apply_factors(x[1], factors, squares[1]);
      }
#pragma unroll
      for (int unit = 0; unit < Units; ++unit) multiply_pieces(sums[unit], x, unit_at(unit), dtype);
    }
    sync_warp();
    const int next = column + few.depth * stride;
    if (next < end) request_weights(next, at), request_tokens(next, at);
    copy_commit();
    at = at + few.slot_bytes == ring_bytes ? 0 : at + few.slot_bytes;
  }
  copy_wait<0>();

  // A warp's ring now takes its sums, [tokens, kPitch], with each token's squares after them.
  constexpr int kPitch = kRows + 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = lane / 4 + 8 * half;
    const float total = normed ? sum_lanes<1, 4>(squares[half]) : 0.0f;
    if (token >= tokens) continue;
    float* row = reinterpret_cast<float*>(ring) + token * kPitch;
#pragma unroll
    for (int unit = 0; unit < Units; ++unit) {
      write_floats(row + unit * kUnitRows + lane % 4 * 2, {sums[unit][2 * half], sums[unit][2 * half + 1]});
    }
    if (lane % 4 == 0) row[kRows] = total;
  }
  sync_block();

#pragma unroll 1
  for (int i = threadIdx.x; i < tokens * width; i += blockDim.x) {
    if (!is_present(i)) continue;
    const int slot = i & width - 1, row = tile.first_row + slot;
    float sum = 0.0f, other = 0.0f, total = 0.0f;
#pragma unroll
    for (int w = 0; w < kFewThreads / 32; ++w) {
      if (w >= warps) continue;
      const float* shares =
          reinterpret_cast<const float*>(&shared_memory<uint8_t>() + w * ring_bytes) + (i >> shift) * kPitch;
      sum += shares[slot];
      if (tile.gated) other += shares[slot + kRows / 2];
      total += shares[kRows];
    }
    const float scale = normed ? inverse_rms(total, in.columns, in.norm.eps) : 1.0f;
    sum = fmaf(sum, scale, blockIdx.y == 0 ? load_or_zero(sibling.bias, row) : 0.0f);
    if (tile.gated) other = fmaf(other, scale, load_or_zero(p.siblings[1].bias, row));
    if (p.finish == kFinishAdded) {
      const uint16_t bits = i == threadIdx.x ? residual : residuals[index_of(i)];
      other = dtype == kBFloat16 ? low_bf16(bits) : fp16_to_float(bits);
    }
    if (p.finish == kFinishParts) {
      static_cast<float*>(sibling.out)[int64_t{blockIdx.y} * tokens * sibling.rows + index_of(i)] = sum;
    } else {
      store_float(sibling.out, index_of(i), dtype, finished(p.finish, sum, other, dtype));
    }
  }
}

}  // namespace sennit::decoder
