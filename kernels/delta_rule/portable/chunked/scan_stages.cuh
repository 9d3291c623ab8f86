// A chunk's operands in a scan's shared memory. Each step has two halves: one reads the state with Qs and Ks, or
// backwards feeds it with them, and the other takes Ws, T and P.
#pragma once

#include "delta_rule/portable/chunked/records.cuh"

namespace sennit::delta_rule::portable {

constexpr int kScanThreads = 32 * kScanWarps;

// q and k come as the caller gave them, and results take the factors. With 128 keys two stages fit, so a whole chunk
// loads ahead. With 256 it loads between two steps.
template <int Blocks>
struct GdnStage {
  static constexpr int kBlocks = Blocks, kCount = Blocks == 8 ? 2 : 1;

  KeyTiles<Blocks> q_tiles, k_tiles;
  Squares stored_squares;
  RowFactors rows;

  // Returns what starts the copies when it is called with 0 to 7, but for the channels from 128 on. A chunk with no
  // tokens reads nothing.
  SENNIT_DEVICE auto loader(const ChunkedScanParams& p, const Span& chunk, int head) {
    const Recurrence& in = p.inputs;
    const GdnOperands* from = static_cast<const GdnOperands*>(p.operands) + record_index(in, chunk, head);
    TileCopy<kScanThreads> q(q_tiles.tiles[0], in.q, chunk, head / in.group, in.key_size);
    TileCopy<kScanThreads> k(k_tiles.tiles[0], in.k, chunk, head / in.group, in.key_size);
    return [this, from, q, k, present = tokens_in(chunk) > 0](int pass) mutable {
      k.pass(pass), q.pass(pass);
      copy_record_pass<kScanThreads>(stored_squares, from->squares, pass, present);
      copy_record_pass<kScanThreads>(rows, from->factors.rows, pass, present);
    };
  }

  SENNIT_DEVICE void load(const ChunkedScanParams& p, const Span& chunk, int head) {
    const Recurrence& in = p.inputs;
    auto first_tiles = loader(p, chunk, head);
#pragma unroll
    for (int pass = 0; pass < 8; ++pass) first_tiles(pass);
    if constexpr (Blocks > 8) {
      copy_tile<kScanThreads>(q_tiles.tiles[1], in.q, chunk, head / in.group, in.key_size, kMostKeys);
      copy_tile<kScanThreads>(k_tiles.tiles[1], in.k, chunk, head / in.group, in.key_size, kMostKeys);
    }
  }

  SENNIT_DEVICE const auto& q() const { return q_tiles; }
  SENNIT_DEVICE const auto& k() const { return k_tiles; }
  SENNIT_DEVICE const auto& w() const { return k_tiles; }
  SENNIT_DEVICE const Squares& squares() const { return stored_squares; }

  SENNIT_DEVICE void weigh_q(Block& x, int block) const { weigh_columns(x, rows.q_read, block); }
  SENNIT_DEVICE void weigh_k(Block& x, int block) const { weigh_columns(x, rows.k_read, block); }
  SENNIT_DEVICE void weigh_w(Block& x, int block) const { weigh_columns(x, rows.write, block); }
  SENNIT_DEVICE void decay(Block& state, int) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) state[e] *= rows.decay;
  }
};

// The operands carry their factors. One stage fits, so each half loads while the other is in use.
struct KdaStage {
  static constexpr int kBlocks = 8, kCount = 1;

  KdaReads reads;
  KdaWrites writes;
  ChannelDecay channels;

  template <bool Reverse, bool First>
  SENNIT_DEVICE void load_half(const ChunkedScanParams& p, const Span& chunk, int head) {
    const KdaOperands& from = static_cast<const KdaOperands*>(p.operands)[record_index(p.inputs, chunk, head)];
    if (First != Reverse) copy_record<kScanThreads>(reads, from.reads);
    if (First == Reverse) copy_record<kScanThreads>(writes, from.writes);
    if (First) copy_record<kScanThreads>(channels, from.decay);
  }

  SENNIT_DEVICE const TurnedTile& q() const { return reads.q; }
  SENNIT_DEVICE const TurnedTile& k() const { return reads.k; }
  SENNIT_DEVICE const TurnedTile& w() const { return writes.w; }
  SENNIT_DEVICE const Squares& squares() const { return writes.squares; }

  SENNIT_DEVICE void weigh_q(Block&, int) const {}
  SENNIT_DEVICE void weigh_k(Block&, int) const {}
  SENNIT_DEVICE void weigh_w(Block&, int) const {}
  SENNIT_DEVICE void decay(Block& state, int block) const { weigh_columns(state, channels.across, block); }
};

}  // namespace sennit::delta_rule::portable
