// What the kernels leave for each other about a chunk of one value head. Vectors are placed by column_slot(), and are
// finite past a sequence's end.
#pragma once

#include "delta_rule/chunks/scalars.cuh"
#include "delta_rule/portable/chunked/rows.cuh"

namespace sennit::delta_rule::portable {

using TokenVector = float[kPortableChunk];

struct Squares {
  Triangle inverse, scores;  // T and P
};

struct TokenFactors : TokenScalars {
  TokenVector beta_slope;
};

// With a scalar gate q and k stay as the caller gave them. These turn their rows into those of Qs, Ks and Ws.
struct alignas(16) RowFactors {
  TokenVector q_read, k_read, write;
  float decay;  // across the chunk
  float zeros[3];
};

struct GdnFactors {
  RowFactors rows;
  TokenFactors tokens;
  TokenVector level;  // G
  TokenVector gate_slope, a_log_slope;
  float zeros[28];  // to the end of the record
};

struct alignas(128) GdnOperands {
  Squares squares;
  GdnFactors factors;
};
static_assert(sizeof(GdnOperands) == kGdnOperandBytes);

struct KdaReads {
  TurnedTile q, k;  // Qs and Ks
};

struct KdaWrites {
  TurnedTile w;  // Ws
  Squares squares;
};

struct alignas(16) ChannelDecay {
  float across[kMostKeys];
};

struct KdaOperands {
  KdaReads reads;
  KdaWrites writes;
  ChannelDecay decay;
  TokenFactors tokens;
};
static_assert(sizeof(KdaOperands) == kKdaOperandBytes);

// A strip is 16 values, which are the rows of its blocks.
SENNIT_DEVICE int count_strips(const Recurrence& in) { return (in.value_size + 15) / 16; }
SENNIT_DEVICE int count_key_blocks(const Recurrence& in) { return (in.key_size + 15) / 16; }

// The blocks that a scan saves of a strip: the state as it enters the chunk, and in a forward then E^T.
SENNIT_DEVICE int count_saved(const Recurrence& in, bool reverse) {
  static_assert(sizeof(StoredBlock) == kBlockBytes);
  return count_key_blocks(in) + (reverse ? 0 : kErrorBlocks);
}

struct SavedStrip {
  StoredBlock* blocks;
  int keys;  // in blocks, or 0 if nothing is saved

  // Blocks past the last key go where the last does, before it. A branch for each would slow the scans by a tenth.
  template <int Count>
  SENNIT_DEVICE void store_state(const Fragment (&x)[Count]) const {
    if (!keys) return;
#pragma unroll
    for (int c = Count - 1; c >= 0; --c) store(blocks[min(c, keys - 1)], x[c]);
  }
  SENNIT_DEVICE void store_errors(const Fragment (&x)[kErrorBlocks]) const {
    if (keys) store_all(reinterpret_cast<StoredBlock(&)[kErrorBlocks]>(blocks[keys]), x);
  }
  SENNIT_DEVICE void store_errors(int i, const Fragment& x) const {
    if (keys) store(blocks[keys + i], x);
  }
};

SENNIT_DEVICE int64_t record_index(const Recurrence& in, const Span& chunk, int head) {
  return int64_t(chunk.first_chunk) * in.value_heads + head;
}

// Where a head's strips start in a scan's [chunks, HV, strips].
template <class Blocks>
SENNIT_DEVICE Blocks* saved_of(Blocks* all, const Recurrence& in, const Span& chunk, int head, bool reverse) {
  return all ? all + record_index(in, chunk, head) * (count_strips(in) * count_saved(in, reverse)) : nullptr;
}

// Multiplies each column of a block by its number.
SENNIT_DEVICE void weigh_columns(Block& x, const float* slots, int block) {
  const auto weights = load_columns(slots, block);
#pragma unroll
  for (int e = 0; e < 8; ++e) x[e] *= weights.at[own_column(e)];
}

constexpr int kChannelWarps = kChannelThreads / 32;

// The twenty blocks of two triangles are dealt out to the warps in turn. The first is of queries, the second of keys.
template <int Warps>
struct DealtTo {
  static constexpr int kTurns = (20 + Warps - 1) / Warps;
  int number, keys, i, j;

  SENNIT_DEVICE DealtTo(int warp, int turn) : number(warp + Warps * turn), keys(number >= 10) {
    const int index = number - 10 * keys;
    i = (index >= 1) + (index >= 3) + (index >= 6), j = index - Triangle::index(i, 0);
  }
  SENNIT_DEVICE bool exists() const { return number < 20; }
};
using Dealt = DealtTo<kChannelWarps>;

// How many tokens an element's row lies after its column, in block (i, j) of a square.
SENNIT_DEVICE int lag(int i, int j, int e) { return 16 * (i - j) + row_of(e) - column_of(e); }

}  // namespace sennit::delta_rule::portable
