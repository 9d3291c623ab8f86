// The projections of up to 16 tokens that share an input, with the norm before them and the small step after them.
//
// A block owns a few rows, and its warps take turns in steps of 64 columns. Each warp has slots of its own in shared
// memory, which it fills with weights before the wait for x. So the weights of later kernels stream in while earlier
// ones compute. If the slots do not hold all of a warp's steps, it refills each as soon as it has read it.
//
// Before the wait a warp keeps only a little in flight. A burst would fill the queues to the memory, and the running
// kernel's few loads and stores would wait behind it for microseconds.
//
// After the wait, few warps run and each instruction takes several cycles. So all that can be is done before it.
#pragma once

#include "decoder/product/tile.cuh"
#include "primitives/streaming.cuh"
#include "tiles/fragment.cuh"

namespace sennit::decoder {

constexpr int kFewWarps = kFewThreads / 32;
constexpr int kRoundColumns = kFewWarps * kStepColumns;
constexpr int kStepBytes = 2 * kStepColumns;

// A warp's slots. Each has a step of the weights, with piece c of row r at place c ^ (r % 8), and then of the tokens.
template <int Units>
struct Slots {
  static constexpr int kRows = Units * kUnitRows, kWeightBytes = kRows * kStepBytes;
  uint32_t start;
  int bytes;
  // Eight lanes copy a row's step, so a warp copies four rows at once. A source is that of the warp's first step.
  const uint8_t* weights[2];
  int rows_left[2];
  int row_bytes;
  int steps;  // in which this lane has columns
  // With one token or two, the lanes copy several steps at once instead.
  const uint8_t* x;
  int token_bytes;
  int tokens_left;
  int step_lanes;
  int own_step;
  uint32_t x_target;

  SENNIT_DEVICE Slots(const FewParams& few, const RowTile<kRows>& tile, uint32_t start, int first, int end)
      : start(start), bytes(few.slot_bytes) {
    const Product& p = few.product;
    const int lane = threadIdx.x % 32, column = first + lane % 8 * kRun, shift = min(p.input.tokens - 1, 2);
    row_bytes = 2 * p.input.columns;
    steps = (end - column + kRoundColumns - 1) / kRoundColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Sibling& sibling = p.siblings[tile.sibling_of(half * kRows / 2)];
      const int row = tile.row_of(half * kRows / 2) + lane / 8;
      weights[half] = static_cast<const uint8_t*>(sibling.weight) + int64_t{row} * row_bytes + 2 * column;
      rows_left[half] = sibling.rows - row;
    }
    const int token = lane / 8 & (1 << shift) - 1;
    token_bytes = 2 * p.input.pitch;
    x = pinned(static_cast<const uint8_t*>(p.input.x) + int64_t{token} * token_bytes + 2 * column);
    tokens_left = afresh(p.input.tokens - token);
    step_lanes = afresh(4 >> shift);
    own_step = afresh(lane / 8 >> shift);
    x_target = afresh(start + kWeightBytes + token * kTokenBytes + lane % 8 * 16);
  }

  // `pause` follows each unit.
  template <class Pause>
  SENNIT_DEVICE void request_weights(int slot, int step, int count, Pause pause) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
#pragma unroll
      for (int row = 0; row < kRows; row += 4) {
        const int half = row / (kRows / 2), within = row % (kRows / 2), own = row % 8 + lane / 8;
        const uint32_t target = start + (slot + i) * bytes + (row + lane / 8) * kStepBytes + (lane % 8 ^ own) * 16;
        const uint8_t* source = weights[half] + (within * row_bytes + (step + i) * 2 * kRoundColumns);
        copy_async_once(target, source, within < rows_left[half] && step + i < steps);
        if (row % 8) pause();
      }
    }
  }

  // Closes a group of copies.
  SENNIT_DEVICE void request_tokens(int slot, int step, int count) const {
#pragma unroll 1
    for (int i = own_step; i < count; i += step_lanes) {
      const uint8_t* source = x + (step + i) * 2 * kRoundColumns;
      const uint32_t target = x_target + (slot + i) * bytes;
      if (tokens_left > 0) copy_async(target, source, step + i < steps);
      if (tokens_left <= 4) continue;
#pragma unroll
      for (int token = 4; token < kFewTokens; token += 4) {
        if (token < tokens_left)
          copy_async(target + token * kTokenBytes, source + token * token_bytes, step + i < steps);
      }
    }
    copy_commit();
  }
};

// A norm's factors for one of a warp's steps, each as a sum of two bf16. A lane finds those of its columns of an mma
// in one piece.
struct StepFactors {
  Piece pieces[kStepColumns / 16][4];
};
static_assert(sizeof(StepFactors) == kStepFactorBytes);

SENNIT_DEVICE void prepare_factors(StepFactors* factors, const NormWeight& norm, int first, int end, int steps) {
  const int lane = threadIdx.x % 32;
#pragma unroll 2
  for (int step = 0; step < steps; ++step) {
    Run<2> run;
    float pair[2];
    run.fetch(norm.weight.data, min(first + step * kRoundColumns + 2 * lane, end - 2), norm.weight.dtype);
    run.unpack(pair, norm.weight.dtype);
    pair[0] += norm.offset, pair[1] += norm.offset;
    const uint32_t high = pack_bf16(pair[0], pair[1]);
    uint32_t* words = factors[step].pieces[lane / 8][lane % 4].at + lane / 4 % 2;
    words[0] = high;
    words[2] = pack_bf16(pair[0] - low_bf16(high), pair[1] - high_bf16(high));
  }
}

// A warp's sums. With one unit they form two chains. A token's squares are on the diagonal of x x^T.
template <int Units>
struct FewSums {
  float products[Units + (Units == 1)][4] = {};
  float squares[4] = {};

  // Only the first eight tokens can be `Normed`. The addresses are this lane's for ldmatrix.
  template <bool Normed>
  SENNIT_DEVICE void add_step(uint32_t weights, uint32_t tokens, const Piece* factors, int dtype) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      uint32_t x[2][4], b[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_matrices(x[i], tokens + (2 * pair + i) * 32);
        if constexpr (Normed) {
          const Piece own = factors[4 * (2 * pair + i)];
          mma(squares, x[i], x[i][0], x[i][2]);
#pragma unroll
          for (int j = 0; j < 4; j += 2) {
            x[i][j] = fma_bf16(x[i][j], own.at[j / 2], multiply_bf16(x[i][j], own.at[2 + j / 2]));
          }
        }
      }
#pragma unroll
      for (int unit = 0; unit < Units; ++unit) {
        load_matrices(b, (weights ^ 64 * pair) + unit * kUnitRows * kStepBytes);
        mma_in(dtype, products[unit], x[0], b[0], b[1]);
        mma_in(dtype, products[unit + (Units == 1)], x[1], b[2], b[3]);
      }
    }
  }

  // To the warp's [tokens, Pitch], with each token's squares after its sums.
  template <int Pitch>
  SENNIT_DEVICE void store(float* shares, int tokens) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (lane / 4 + 8 * half >= tokens) break;
      float* row = shares + (lane / 4 + 8 * half) * Pitch;
#pragma unroll
      for (int unit = 0; unit < Units; ++unit) {
        float pair[2] = {products[unit][2 * half], products[unit][2 * half + 1]};
        if constexpr (Units == 1) pair[0] += products[1][2 * half], pair[1] += products[1][2 * half + 1];
        write_floats(row + unit * kUnitRows + lane % 4 * 2, pair);
      }
      if (half == 0 && lane % 4 == lane / 8) row[Units * kUnitRows] = lane & 4 ? squares[1] : squares[0];
    }
  }
};

// Two neighbouring results of one token, which a thread finishes. The weights have an even number of rows.
template <int Rows>
struct ResultPair {
  static constexpr int kPitch = Rows + 8;
  void* out = nullptr;
  int token;
  int slot;

  SENNIT_DEVICE ResultPair(const Product& p, const RowTile<Rows>& tile) {
    const Sibling& sibling = p.siblings[tile.sibling];
    token = afresh(tile.gated ? threadIdx.x / (Rows / 4) : threadIdx.x / (Rows / 2));
    slot = afresh(2 * threadIdx.x - token * (tile.gated ? Rows / 2 : Rows));
    const int row = tile.first_row + slot;
    if (token >= p.input.tokens || row >= sibling.rows) return;
    const int64_t index = (int64_t{blockIdx.y} * p.input.tokens + token) * sibling.rows + row;
    out = pinned(static_cast<uint8_t*>(sibling.out) + index * (p.finish == kFinishParts ? 4 : 2));
  }

  template <int Count>
  SENNIT_DEVICE void add_up(float (&sums)[Count], int column, int warp_bytes) const {
    const uint8_t* first = &shared_memory<uint8_t>() + 4 * (token * kPitch + column);
    read_floats(sums, reinterpret_cast<const float*>(first));
#pragma unroll
    for (int warp = 1; warp < kFewWarps; ++warp) {
      float share[Count];
      read_floats(share, reinterpret_cast<const float*>(first + warp * warp_bytes));
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] += share[i];
    }
  }

  SENNIT_DEVICE void add_biases(float (&sums)[2], const Sibling& sibling, const RowTile<Rows>& tile) const {
    if (__builtin_expect(!sibling.bias.data || blockIdx.y > 0, true)) return;
    Run<2> run;
    float biases[2];
    run.fetch(sibling.bias.data, tile.first_row + slot, sibling.bias.dtype);
    run.unpack(biases, sibling.bias.dtype);
    sums[0] += biases[0], sums[1] += biases[1];
  }

  SENNIT_DEVICE void finish(const Product& p, const RowTile<Rows>& tile, const Run<2>& residual, int warp_bytes,
                            int dtype) const {
    float sums[2], others[2] = {}, scale[1] = {1.0f};
    add_up(sums, slot, warp_bytes);
    if (p.input.norm.weight.data) {
      add_up(scale, Rows, warp_bytes);
      scale[0] = inverse_rms(scale[0], p.input.columns, p.input.norm.eps);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) sums[i] *= scale[0];
    add_biases(sums, p.siblings[tile.sibling], tile);
    const auto store_as = [&](int finish) {
      store_run(out, 0, dtype,
                {finished(finish, sums[0], others[0], dtype), finished(finish, sums[1], others[1], dtype)});
    };
    residual.unpack(others, dtype);
    if (p.finish == kFinishAdded) return store_as(kFinishAdded);
    if (p.finish == kFinishPlain) return store_as(kFinishPlain);
    if (p.finish == kFinishParts) return store_run(out, 0, kFloat32, sums);
    if (p.finish == kFinishSquared) return store_as(kFinishSquared);
    add_up(others, slot + Rows / 2, warp_bytes);
#pragma unroll
    for (int i = 0; i < 2; ++i) others[i] *= scale[0];
    add_biases(others, p.siblings[1], tile);
    store_as(kFinishGated);
  }
};

template <int Most = kMostDepth - 1>
SENNIT_DEVICE void copy_wait_for_all_but(int pending) {
  if constexpr (Most > 0) {
    if (pending < Most) return copy_wait_for_all_but<Most - 1>(pending);
  }
  copy_wait<Most>();
}

// With `Whole`, the slots hold all of a warp's steps.
template <class Order, int Units, bool Whole>
SENNIT_DEVICE void multiply_few(const FewParams& few, int dtype) {
  constexpr int kRows = Units * kUnitRows;
  static_assert(kFewTokens * kRows <= 2 * kFewThreads);
  if (Whole) Order::release();
  const Product& p = few.product;
  const int lane = threadIdx.x % 32, warp = warp_index(), tokens = p.input.tokens;
  const int split_start = blockIdx.y * p.split_steps * kStepColumns, first = split_start + warp * kStepColumns;
  const int end = min(split_start + p.split_steps * kStepColumns, p.input.columns);
  const int steps = (end - first + kRoundColumns - 1) / kRoundColumns;
  const bool normed = p.input.norm.weight.data;
  uint8_t* const own = &shared_memory<uint8_t>() + warp * few.warp_bytes;
  const RowTile<kRows> tile(p, blockIdx.x);
  const Slots<Units> slots(few, tile, shared_address(own), first, end);
  if (normed && lane < steps) {
    const NormWeight& norm = p.input.norm;
    prefetch_line(static_cast<const uint8_t*>(norm.weight.data) +
                  (first + lane * kRoundColumns) * element_bytes(norm.weight.dtype));
  }
  slots.request_weights(0, 0, min(steps, few.depth), [&] {
    copy_commit();
    few.is_one_wave ? copy_wait<1>() : copy_wait<3>();
  });
  if (!Whole) Order::release();
  if (p.shrunk) prefetch_expanders(p, tile);
  StepFactors* const factors = reinterpret_cast<StepFactors*>(own + few.factors_at);
  if (normed) prepare_factors(factors, p.input.norm, first, end, steps);
  const ResultPair<kRows> result(p, tile);
  const uint32_t own_weights = afresh(slots.start + lane % 8 * kStepBytes + (lane / 8 ^ lane % 8) * 16);
  const uint32_t own_tokens =
      afresh(slots.start + kRows * kStepBytes + min(lane % 16, tokens - 1) * kTokenBytes + lane / 16 * 16);
  const Piece* own_factors = factors->pieces[0] + lane % 4;

  Order::wait();
  if constexpr (Whole) {
    slots.request_tokens(0, 0, steps);
  } else {
#pragma unroll 1
    for (int step = 0; step < few.depth; ++step) slots.request_tokens(step, step, step < steps);
  }
  Run<2> residual;
  if (p.finish == kFinishAdded && result.out) residual.fetch(result.out, 0, dtype);
  FewSums<Units> sums;
  // The last warps have the fewest steps. Each adds the adapter's term to one unit.
  const int unit = kFewWarps - 1 - warp;
  if (p.shrunk && blockIdx.y == 0 && unit < Units) {
    float term[4] = {};
    expand<1, 2, false>(term, p, p.siblings[tile.sibling_of(unit * kUnitRows)], 0, tile.row_of(unit * kUnitRows),
                        dtype);
#pragma unroll
    for (int i = 0; i < 4 * Units; ++i) sums.products[i / 4][i % 4] = i / 4 == unit ? term[i % 4] : 0.0f;
  }
  const auto multiply = [&](auto add_step) {
    if constexpr (Whole) copy_wait<0>(), sync_warp();
#pragma unroll 1
    for (int step = 0, slot = 0; step < steps; ++step, own_factors += sizeof(StepFactors) / sizeof(Piece)) {
      if constexpr (!Whole) copy_wait_for_all_but(few.depth - 1), sync_warp();
      add_step(own_weights + slot * slots.bytes, own_tokens + slot * slots.bytes);
      if constexpr (!Whole) {
        sync_warp();
        slots.request_weights(slot, step + few.depth, step + few.depth < steps, [] {});
        slots.request_tokens(slot, step + few.depth, step + few.depth < steps);
      }
      if (++slot == few.depth && !Whole) slot = 0;
    }
  };
  if (!normed) {
    multiply([&](uint32_t weights, uint32_t x) { sums.template add_step<false>(weights, x, own_factors, dtype); });
  } else {
    multiply([&](uint32_t weights, uint32_t x) { sums.template add_step<true>(weights, x, own_factors, kBFloat16); });
  }
  Whole ? sync_warp() : copy_wait<0>();
  sums.template store<ResultPair<kRows>::kPitch>(reinterpret_cast<float*>(own), tokens);
  sync_block();
  if (result.out) result.finish(p, tile, residual, few.warp_bytes, dtype);
}

}  // namespace sennit::decoder
