// Reads a projection in a kernel whose block (key head, row) owns that head's columns.
#pragma once

#include "decoder/common.cuh"
#include "decoder/delta/params.cuh"

namespace sennit::decoder {

SENNIT_DEVICE float load_column(const KeyHeadColumns& columns, int column, int dtype) {
  const int64_t index = int64_t{blockIdx.y} * columns.token_pitch + blockIdx.x * columns.head_pitch + column;
  return load_float(columns.data, index, dtype);
}

}  // namespace sennit::decoder
