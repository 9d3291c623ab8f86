// Attention's kernels in a decoder.
#pragma once

#include "decoder/batch/params.cuh"

namespace sennit::decoder {

constexpr int kLargestHead = 256;
constexpr int kBankSize = 32;
constexpr int kTableBytes = 4 * kLargestHead * 4;
constexpr int kShapeSharedBytes = kTableBytes + kRowThreads / 32 * kLargestHead * 4;

struct FrequencyBank {
  float at[kBankSize];
};

// The norms and the rotation that queries and keys get.
struct Shaping {
  NormWeight q_norm;
  NormWeight k_norm;
  const float* frequencies;  // or null, and they are in the banks
  FrequencyBank banks[4];
  float magnitude;  // of every sine and cosine
  int32_t pairs;
  int32_t size;
  int32_t heads;
  int32_t key_heads;
  int32_t query_pitch;  // from one head to the next. With an output gate, that lies in between.
  int32_t dtype;
};

struct ShapeHeadsParams {
  Shaping shaping;
  const void* q;
  const void* k;
  void* q_out;
  void* k_out;
  const int32_t* positions;  // or null, for zeros
  int32_t first_position;    // is added to them
  bool is_one_run;           // only the first token has an entry, and the others follow it
};

// The tables that the public rotation takes, each [tokens, 2 pairs].
struct AnglesParams {
  Shaping shaping;
  const int32_t* positions;
  void* cosines;
  void* sines;
};

struct AppendParams {
  BatchRows rows;
  Shaping shaping;
  const uint16_t* inputs[3];  // the projections q, k and v
  uint16_t* q;
  TokenRows pools[2];
};

struct OutputGateParams {
  const uint16_t* gates;  // [rows, heads, 2, size] with the gates second
  uint16_t* out;
  int64_t count;
  int32_t size;
};

constexpr int kAttendThreads = 128;
constexpr int kAttendHeads = 8;  // of one block
constexpr int kWarpKeys = 16;
constexpr int kMostParts = 32;
constexpr int kAttendHeaderBytes = kTableBytes + (kAttendHeads + 2) * (2 * kLargestHead + 16) + 352;

// A part is attention over some of a row's keys. The last is that over the new key alone.
struct Parts {
  float* sums;        // [rows, heads, parts, size], not yet divided by the total
  float* statistics;  // [rows, heads, parts, 2]: the largest score, in powers of 2, and the total of the weights
  int32_t count;
};

struct AttendStepParams {
  BatchRows rows;
  Shaping shaping;
  const void* q;
  const void* k;
  const void* v;
  TokenRows keys;
  TokenRows values;
  Parts parts;
  float scale;
};

constexpr int kJoinThreads = 256;

struct JoinParams {
  const int32_t* slots;
  Parts parts;
  const void* gates;  // [rows, heads, 2, size] with the gates second, or null
  void* out;
  int32_t shift;  // 2 to this power is at least the number of parts
  int32_t heads;
  int32_t size;
  int32_t dtype;
};

}  // namespace sennit::decoder
