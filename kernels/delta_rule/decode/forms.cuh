// What a decode kernel may assume. At a small batch the time is that of one warp's instructions, most of which would be
// bounds, dtypes and 64-bit addresses, so the sizes and dtypes of real models get a form in which they are constants.
#pragma once

#include "delta_rule/decode/params.cuh"
#include "delta_rule/recurrence/inputs.cuh"

namespace sennit::delta_rule::decode {

// Any sizes and dtypes. With `Vectors`, the layout's runs are contiguous, aligned and not fp64 in both states.
template <bool Vectors>
struct General {
  static constexpr bool kVectors = Vectors;
  static constexpr bool kTuned = false;
  static constexpr bool kOneToken = false;
  using Index = int64_t;
  using Scalar = Element;

  static SENNIT_DEVICE int dtype(const Recurrence& in) { return in.q.dtype; }
  static SENNIT_DEVICE int state_dtype(const DecodeStates& states) { return states.dtype; }
  static SENNIT_DEVICE int size(int size) { return size; }
};

// K = V = 128. q, k and v are bf16, and the other inputs bf16 or fp32, all within reach of a 32-bit index. There is an
// initial state, and each entry of a state is dense, aligned and of this dtype. `OneToken` is a dense batch with T = 1.
template <int StateDtype, bool OneToken = false>
struct Tuned {
  static constexpr bool kVectors = true;
  static constexpr bool kTuned = true;
  static constexpr bool kOneToken = OneToken;
  using Index = uint32_t;

  // As Element, for bf16 and fp32.
  struct Scalar {
    uint32_t top = 0;
    uint32_t second = 0;

    SENNIT_DEVICE void fetch(const void* base, Index index, int dtype) {
      const Index wide = dtype == kFloat32;
      top = static_cast<const uint16_t*>(base)[(index << wide) + wide];
      second = static_cast<const uint16_t*>(base)[index << wide];
    }
    SENNIT_DEVICE float value(int dtype) const {
      return bits_float(permute_bytes(top, second, dtype == kFloat32 ? 0x1054 : 0x1022));
    }
  };

  static SENNIT_DEVICE int dtype(const Recurrence&) { return kBFloat16; }
  static SENNIT_DEVICE int state_dtype(const DecodeStates&) { return StateDtype; }
  static SENNIT_DEVICE int size(int) { return kDecodeTunedSize; }
};

}  // namespace sennit::delta_rule::decode
