#pragma once

#include "tiles/params.cuh"

namespace sennit::decoder::mamba {

constexpr int kRatesThreads = 128;

struct RatesParams {
  DenseArray a_log;
  float* rates;      // [heads]
  int32_t* numbers;  // [sequences]
  int32_t heads;
  int32_t sequences;
};

}  // namespace sennit::decoder::mamba
