// Parameters of the kernel that zeroes what a packed batch leaves unused of its tape.
#pragma once

#include "delta_rule/portable/params.cuh"

namespace sennit::delta_rule {

constexpr int kSpareThreads = 256;

// An array with a row for each chunk. Both sizes are multiples of 16 bytes.
struct ChunkRows {
  uint8_t* data;
  int64_t row_bytes;
  int64_t bytes;
};

struct SpareParams {
  PortableStart* table;
  int32_t sequences;
  int32_t table_room;  // in entries
  ChunkRows rows[2];
};

}  // namespace sennit::delta_rule
