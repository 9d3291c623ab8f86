// Host twin of kernels/primitives/mma.cuh.
#pragma once

#include "primitives/base.cuh"

namespace sennit {

void load_matrices(uint32_t (&m)[4], uint32_t row);
void load_matrices_transposed(uint32_t (&m)[4], uint32_t row);
void store_matrices(uint32_t row, const uint32_t (&m)[4]);
void store_matrices_transposed(uint32_t row, const uint32_t (&m)[4]);
uint32_t transpose_matrix(uint32_t m);
void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_fp16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace sennit
