// One chunk of a scan, for a warp that owns a strip of 16 values. Every matrix is held transposed, with values as rows.
// So each result is the next product's left operand as it lies in registers, and warps exchange nothing.
#pragma once

#include "delta_rule/portable/chunked/scan_stages.cuh"
#include "delta_rule/portable/chunked/strip_walk.cuh"

namespace sennit::delta_rule::portable {

// sums = x M^T for a lower triangular M, added to what they hold.
SENNIT_DEVICE void add_from_earlier(Block (&sums)[4], const Fragment (&x)[4], const Triangle& matrix) {
  Fragment y;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
#pragma unroll
    for (int i = j; i < 4; ++i) load_right(y, matrix.at(i, j)), multiply(sums[i], x[j], y);
  }
}

// The same for x M.
SENNIT_DEVICE void add_from_later(Block (&sums)[4], const Fragment (&x)[4], const Triangle& matrix) {
  Fragment y;
#pragma unroll
  for (int i = 3; i >= 0; --i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) load_right_transposed(y, matrix.at(i, j)), multiply(sums[j], x[i], y);
  }
}

// Adds channel block c's share of state rows^T.
template <class Rows>
SENNIT_DEVICE void read_state(Block (&sums)[4], const Fragment& state, const Rows& rows, int c) {
  Fragment y;
#pragma unroll
  for (int i = 0; i < 4; ++i) load_right(y, rows, i, c), multiply(sums[i], state, y);
}

// state += x rows
template <int Blocks, class Rows>
SENNIT_DEVICE void feed_state(Block (&state)[Blocks], const Fragment (&x)[4], const Rows& rows) {
  Fragment y;
#pragma unroll
  for (int n = 0; n < 4 * Blocks; ++n) {
    load_right_transposed(y, rows, n / Blocks, n % Blocks), multiply(state[n % Blocks], x[n / Blocks], y);
  }
}

// In both steps, round(x, c) gives block c of the state in bf16, and between(c) is called after each. A branch
// would keep the compiler from loading operands ahead of their products, so the stores that need one come last.

// E = T (V - Ks S)      o = Qs S + P E      S <- S * decay + Ws^T E
struct ForwardStep {
  Fragment x[4];  // V, and then V - Ks S
  Block o[4] = {};

  template <class Stage, class Round, class Between>
  SENNIT_DEVICE void first_half(Block (&S)[Stage::kBlocks], Round round, const Stage& stage, Between between) {
    Block recalled[4] = {};
#pragma unroll
    for (int c = 0; c < Stage::kBlocks; ++c) {
      Fragment rounded;
      round(rounded, c);
      read_state(recalled, rounded, stage.k(), c);
      read_state(o, rounded, stage.q(), c);
      stage.decay(S[c], c), between(c);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      stage.weigh_k(recalled[i], i), stage.weigh_q(o[i], i);
#pragma unroll
      for (int e = 0; e < 8; ++e) recalled[i][e] = element(x[i], e) - recalled[i][e];
      pack(x[i], recalled[i]);
    }
  }

  template <class Stage>
  SENNIT_DEVICE void second_half(Block (&S)[Stage::kBlocks], const Stage& stage, const SavedStrip& saved,
                                 const ResultStrip& result) {
    Block errors[4] = {};
    Fragment E[4], written[4];
    add_from_earlier(errors, x, stage.squares().inverse);
#pragma unroll
    for (int i = 0; i < 4; ++i) pack(E[i], errors[i]), stage.weigh_w(errors[i], i), pack(written[i], errors[i]);
    add_from_earlier(o, E, stage.squares().scores);
    feed_state(S, written, stage.w());
    result.store(o);
    saved.store_errors(E);
  }
};

// dV = T^T (P^T dO + Ws Z)      Z <- Z * decay + Qs^T dO - Ks^T dV
struct ReverseStep {
  Fragment x[4];  // dO
  Block dV[4] = {};

  template <class Stage, class Round, class Between>
  SENNIT_DEVICE void first_half(Block (&Z)[Stage::kBlocks], Round round, const Stage& stage, Between between) {
    Block sums[4] = {};
#pragma unroll
    for (int c = 0; c < Stage::kBlocks; ++c) {
      Fragment rounded;
      round(rounded, c), read_state(sums, rounded, stage.w(), c), stage.decay(Z[c], c), between(c);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) stage.weigh_w(sums[i], i);
    add_from_later(sums, x, stage.squares().scores);
    Fragment dE[4];
    pack_all(dE, sums);
    add_from_later(dV, dE, stage.squares().inverse);
  }

  template <class Stage>
  SENNIT_DEVICE void second_half(Block (&Z)[Stage::kBlocks], const Stage& stage, const SavedStrip&,
                                 const ResultStrip& result) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Block read;
      unpack(read, x[i]), stage.weigh_q(read, i), pack(x[i], read);
    }
    feed_state(Z, x, stage.q());
    Fragment packed[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pack(packed[i], dV[i]), stage.weigh_k(dV[i], i), pack(x[i], dV[i]);
      for (uint32_t& pair : x[i]) pair ^= kSigns;
    }
    feed_state(Z, x, stage.k());
    result.store(packed);
  }
};

}  // namespace sennit::delta_rule::portable
