// What some calls with a cache need before their forward.
#include "attention/cache/params.cuh"
#include "tiles/elements.cuh"
#include "tiles/runs.cuh"

namespace sennit::attention::cache {

// Turns a packed batch's offsets of keys into counts. Bad ones are found later.
SENNIT_KERNEL(kAppendThreads, 1) cache_count(SENNIT_PARAMS(CacheCountParams) p) {
  const int i = blockIdx.x * kAppendThreads + threadIdx.x;
  if (i < p.sequences) p.counts[i] = uint32_t(p.offsets[i + 1]) - uint32_t(p.offsets[i]);
}

// Applies the rotary embedding to the queries and the new keys, a piece of a row for each thread.
SENNIT_KERNEL(kAppendThreads, 1) cache_turn(SENNIT_PARAMS(CacheTurnParams) p) {
  int64_t index = int64_t{blockIdx.x} * kAppendThreads + threadIdx.x;
  const bool is_key = index >= p.rows[0].pieces;
  const TurnedRows& rows = p.rows[is_key];
  if (is_key) index -= p.rows[0].pieces;
  if (index >= rows.pieces) return;
  const int64_t row = index / (p.size / kTurnPiece);
  const int column = index * kTurnPiece - row * p.size, of_batch = row / rows.heads, dtype = rows.from.dtype;
  const int sequence = of_batch / rows.tokens, token = of_batch % rows.tokens;
  const auto read = [&](float (&x)[kTurnPiece], int first) {
    Run<kTurnPiece> run;
    run.fetch(rows.from.data, row_index(rows.from, sequence, token, row % rows.heads) + first, dtype);
    run.unpack(x, dtype);
  };
  float x[kTurnPiece], other[kTurnPiece];
  read(x, column);
  if (column < 2 * p.pairs) {
    const int64_t start = max(p.filled ? p.filled[sequence] : p.all_filled, 0);
    const int position = clamp_offset(start + (rows.advances ? token : 0), p.positions - 1);
    const bool is_upper = column >= p.pairs;
    read(other, p.interleaved ? column : is_upper ? column - p.pairs : column + p.pairs);
#pragma unroll
    for (int i = 0; i < kTurnPiece; ++i) {
      const int pair = p.interleaved ? (column + i) / 2 : column + i - (is_upper ? p.pairs : 0);
      const auto angle = [&](const TokenRows& t) {
        return load_float(t.data, position * t.token_stride + pair * t.head_stride, dtype);
      };
      const float partner = p.interleaved ? other[i ^ 1] : other[i];
      const bool is_second = p.interleaved ? i % 2 : is_upper;
      x[i] = fmaf(x[i], angle(p.tables[0]), (is_second ? partner : -partner) * angle(p.tables[1]));
    }
  }
  store_run(rows.to, index * kTurnPiece, dtype, x);
}

}  // namespace sennit::attention::cache
