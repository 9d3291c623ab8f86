// A brief sequence's final state, and the gradients of both states. These need all channels and values at once, so the
// slices leave their rows in the block's own tables in global memory.
#pragma once

#include "delta_rule/brief/sequence.cuh"

namespace sennit::delta_rule::brief {

// Of the channels: Ws without its b, Qs, Ks, Z e, and in its first row the decay across the sequence.
// Of the values: e, dO, -dv, and Z^T Ws.
enum Table { kWritten, kRead, kRecalled, kFromState, kAcross };

struct Side {
  float* tables;
  int size, table_size, stride;  // the last is that of this side's index in a state

  SENNIT_DEVICE float* row(Table table, int token) const { return tables + table * table_size + token * size; }
};

template <class Form>
struct States {
  const Sequence<Form>& s;
  Side keys, values;

  SENNIT_DEVICE explicit States(const Sequence<Form>& sequence) : s(sequence) {
    const int K = s.in.key_size, V = s.in.value_size, most = s.p.most;
    float* own = s.p.tables + s.block() * most * (kBriefKeyTables * K + kBriefValueTables * V);
    keys = {own, K, most * K, s.p.values_first ? 1 : V};
    values = {own + kBriefKeyTables * most * K, V, most * V, s.p.values_first ? K : 1};
  }

  SENNIT_DEVICE int64_t index() const {
    return (int64_t(s.number) * s.in.value_heads + s.head) * (keys.size * values.size);
  }

  SENNIT_DEVICE void record_keys(int channel, bool backward) const {
    if (channel >= keys.size) return;
    const float last = s.level(s.length - 1);
#pragma unroll 1
    for (int i = 0; i < s.length; ++i) {
      keys.row(kWritten, i)[channel] = s.own(kKeys, i) * fast_exp2(last - s.level(i));
      if (!backward) continue;
      keys.row(kRead, i)[channel] = s.own(kQueries, i) * fast_exp2(s.level(i));
      keys.row(kRecalled, i)[channel] = s.own(kKeys, i) * fast_exp2(s.level(i));
    }
    keys.row(kAcross, 0)[channel] = fast_exp2(last);
  }

  SENNIT_DEVICE void record_values(Table table, Matrix matrix, int value, float sign = 1.0f) const {
#pragma unroll 1
    for (int i = 0; i < s.length && value < values.size; ++i) values.row(table, i)[value] = sign * s.own(matrix, i);
  }

  // Multiplies Z by the other side's first table, for one column of side `own`.
  SENNIT_DEVICE void read(const Side& own, const Side& other, int column) const {
    if (column >= own.size) return;
    const float* state = s.p.d_final_state + index() + column * own.stride;
#pragma unroll 1
    for (int first = 0; first < s.length; first += 8) {
      float sums[8] = {};
#pragma unroll 1
      for (int at = 0; at < other.size; at += 8) {
        float z[8], x[8];
        if (other.stride == 1) {
          read_floats(z, state + at);
        } else {
          for (int c = 0; c < 8; ++c) z[c] = state[(at + c) * other.stride];
        }
#pragma unroll
        for (int i = 0; i < 8; ++i)
          read_floats(x, other.row(kWritten, min(first + i, s.length - 1)) + at), sums[i] += dot(x, z);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) own.row(kFromState, first + i)[column] = sums[i];
    }
  }

  // Stores the sum of the outer products of both sides' rows in tables `first` to `last`, and of a decayed Z.
  SENNIT_DEVICE void write(Table first, Table last) const {
    const bool values_first = s.p.values_first;
    const Side inner = values_first ? keys : values, outer = values_first ? values : keys;
    const int runs = inner.size / 4;
#pragma unroll 1
    for (int n = threadIdx.x; n < runs * (outer.size / 4); n += kBriefThreads) {
      const int column = n % runs * 4, line = n / runs * 4;
      const int64_t at = index() + line * inner.size + column;
      float sums[4][4] = {}, x[4], y[4];
      if (s.p.d_final_state) {
        float across[4] = {1.0f, 1.0f, 1.0f, 1.0f};
        if (s.length > 0) read_floats(across, keys.row(kAcross, 0) + (values_first ? column : line));
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          read_floats(sums[r], s.p.d_final_state + at + r * inner.size);
          for (int c = 0; c < 4; ++c) sums[r][c] *= values_first ? across[c] : across[r];
        }
      }
#pragma unroll 1
      for (int table = first; table <= last; ++table) {
#pragma unroll 2
        for (int i = 0; i < s.length; ++i) {
          read_floats(x, outer.row(Table(table), i) + line), read_floats(y, inner.row(Table(table), i) + column);
#pragma unroll
          for (int e = 0; e < 16; ++e) sums[e / 4][e % 4] = fmaf(x[e / 4], y[e % 4], sums[e / 4][e % 4]);
        }
      }
#pragma unroll
      for (int r = 0; r < 4; ++r) write_floats(s.p.last_state + at + r * inner.size, sums[r]);
    }
  }
};

// Finds b, the gate, P and A of the sequence's present head.
template <class Form>
SENNIT_DEVICE void find_scores(const Sequence<Form>& s, bool backward) {
  s.find_steps();
#pragma unroll 1
  for (int first = 0; first < s.in.key_size; first += kBriefThreads) {
    s.stage_keys(first);
    if (s.p.tables) States<Form>(s).record_keys(first + threadIdx.x, backward);
    s.template add_pairs<kScores>(kKeys, first, s.in.key_size);
  }
}

}  // namespace sennit::delta_rule::brief
