// Finds a token's sequence, a sequence's keys, and a channel's last inputs.
#pragma once

#include "decoder/batch/params.cuh"
#include "decoder/common.cuh"

namespace sennit::decoder {

SENNIT_DEVICE int sequence_of(const BatchRows& rows, int token) { return rows.owners ? rows.owners[token] : token; }

// A sequence's tokens end where those of the next begin.
SENNIT_DEVICE int first_token(const BatchRows& rows, int sequence) {
  return rows.offsets ? rows.offsets[sequence] : sequence;
}

struct Place {
  int page;
  int slot;
};

// Where key `index` of the sequence with this home lies.
SENNIT_DEVICE Place place_of(const BatchRows& rows, int home, int index) {
  if (!rows.table) return {home, index};
  const int column = static_cast<uint32_t>(index) / static_cast<uint32_t>(rows.page_size);
  return {rows.table[int64_t{home} * rows.table_pitch + column], index - column * rows.page_size};
}

SENNIT_DEVICE uint8_t* address_of(const TokenRows& pool, Place place, int head) {
  uint8_t* base = static_cast<uint8_t*>(const_cast<void*>(pool.data));
  return base + row_index(pool, place.page, place.slot, head) * element_bytes(pool.dtype);
}

SENNIT_DEVICE uint8_t* key_address(const BatchRows& rows, const TokenRows& pool, int sequence, int index, int head) {
  return address_of(pool, place_of(rows, rows.homes[sequence], index), head);
}

// One channel of a convolution. Taps and inputs are counted by their age, and the missing ones are zero.
struct Channel {
  float taps[kMostTaps];
  float inputs[kMostTaps];
  float bias;

  static SENNIT_DEVICE int64_t index_of(const Filters& f, int slot, int channel, int age) {
    return slot * f.slot_pitch + (f.taps - 1 - age) * f.channels + channel;
  }

  // The input of age 0 is left at zero.
  SENNIT_DEVICE Channel(const Filters& f, int slot, int channel, bool has_past, int dtype) {
    Element weights[kMostTaps], past[kMostTaps];
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) {
      if (age >= f.taps) continue;
      weights[age].fetch(f.weight.data, (channel + 1) * f.taps - 1 - age, f.weight.dtype);
      if (age > 0 && has_past) past[age].fetch(f.history, index_of(f, slot, channel, age), dtype);
    }
    bias = load_or_zero(f.bias, channel);
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) {
      taps[age] = weights[age].value(f.weight.dtype);
      inputs[age] = past[age].value(dtype);
    }
  }

  // Sums from the newest input on, as the public operation does, and then lets all of them age.
  SENNIT_DEVICE float advance(float newest) {
    float sum = bias;
    inputs[0] = newest;
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) sum = fmaf(taps[age], inputs[age], sum);
#pragma unroll
    for (int age = kMostTaps - 1; age > 0; --age) inputs[age] = inputs[age - 1];
    return sum;
  }

  SENNIT_DEVICE void store(const Filters& f, int slot, int channel, int dtype, int youngest = 1) const {
#pragma unroll
    for (int age = 1; age < kMostTaps; ++age) {
      if (age >= youngest && age < f.taps) store_float(f.history, index_of(f, slot, channel, age), dtype, inputs[age]);
    }
  }
};

}  // namespace sennit::decoder
