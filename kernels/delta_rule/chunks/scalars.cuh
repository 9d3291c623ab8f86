// What the chunked kernels know about each of a chunk's 64 tokens.
#pragma once

namespace sennit::delta_rule {

// One number for each token, placed by column_slot(). All are finite, and b is 0, past the end of a sequence.
struct alignas(16) TokenScalars {
  float q_norm[64];  // 1 / |q|, or 1 without the fused norm
  float k_norm[64];
  float b[64];
};

}  // namespace sennit::delta_rule
