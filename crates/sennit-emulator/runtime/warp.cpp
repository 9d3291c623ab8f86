// A warp's exchanges and matrix instructions.
#include "primitives/warp.cuh"

#include <string.h>

#include "memory.h"
#include "primitives/math.cuh"
#include "primitives/mma.cuh"
#include "races.h"

using namespace emulator;

namespace {

struct Exchange {
  uint64_t bits, result;
  int source;
};

// An 8 x 8 matrix of 16-bit values. Lane l holds word l.
struct Matrix {
  uint32_t words[32];

  uint16_t at(int row, int column) const { return words[4 * row + column / 2] >> 16 * (column % 2); }

  Matrix transposed() const {
    Matrix t;
    for (int l = 0; l < 32; ++l) t.words[l] = at(l % 4 * 2, l / 4) | uint32_t(at(l % 4 * 2 + 1, l / 4)) << 16;
    return t;
  }
};

template <class Word>
struct Move {
  Word* m;
  uint32_t row;
};

void load(const char* name, Move<uint32_t> mine, bool transpose) {
  warp_instruction(name, mine, [&](Move<uint32_t>** lanes) {
    for (int i = 0; i < 4; ++i) {
      Matrix matrix;
      for (int r = 0; r < 8; ++r) {
        const uint32_t address = lanes[8 * i + r]->row;
        memcpy(&matrix.words[4 * r], shared_pointer(name, address, 16, 16), 16);
        record_read(address, 16, warp_stamp());
      }
      if (transpose) matrix = matrix.transposed();
      for (int l = 0; l < 32; ++l) lanes[l]->m[i] = matrix.words[l];
    }
  });
}

void store(const char* name, Move<const uint32_t> mine, bool transpose) {
  warp_instruction(name, mine, [&](Move<const uint32_t>** lanes) {
    for (int i = 0; i < 4; ++i) {
      Matrix matrix;
      for (int l = 0; l < 32; ++l) matrix.words[l] = lanes[l]->m[i];
      if (transpose) matrix = matrix.transposed();
      for (int r = 0; r < 8; ++r) {
        const uint32_t address = lanes[8 * i + r]->row;
        memcpy(shared_pointer(name, address, 16, 16), &matrix.words[4 * r], 16);
        record_write(address, 16, warp_stamp());
      }
    }
  });
}

struct Mma {
  float* d;
  const uint32_t* a;
  uint32_t b[2];
};

template <float Low(uint32_t), float High(uint32_t)>
void multiply(const char* name, Mma mine) {
  warp_instruction(name, mine, [](Mma** lanes) {
    float a[16][16], b[16][8], d[16][8] = {};
    for (int l = 0; l < 32; ++l) {
      const int group = l / 4, pair = l % 4 * 2;
      for (int i = 0; i < 4; ++i) {
        float* to = &a[group + i % 2 * 8][pair + i / 2 * 8];
        to[0] = Low(lanes[l]->a[i]), to[1] = High(lanes[l]->a[i]);
      }
      for (int i = 0; i < 2; ++i) {
        b[pair + 8 * i][group] = Low(lanes[l]->b[i]);
        b[pair + 8 * i + 1][group] = High(lanes[l]->b[i]);
      }
    }
    for (int m = 0; m < 16; ++m) {
      for (int k = 0; k < 16; ++k) {
        for (int n = 0; n < 8; ++n) d[m][n] += a[m][k] * b[k][n];
      }
    }
    for (int l = 0; l < 32; ++l) {
      for (int i = 0; i < 4; ++i) lanes[l]->d[i] += d[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2];
    }
  });
}

}  // namespace

int emulator::lane() { return self->lane; }

uint64_t emulator::shuffle(const char* name, uint64_t bits, int lane) {
  ENTER();
  Exchange mine{bits, 0, lane};
  warp_instruction(name, mine, [](Exchange** lanes) {
    for (int l = 0; l < 32; ++l) lanes[l]->result = lanes[lanes[l]->source]->bits;
  });
  return mine.result;
}

uint32_t sennit::ballot(bool vote) {
  ENTER();
  uint32_t mine = vote;
  warp_instruction("ballot", mine, [](uint32_t** lanes) {
    uint32_t votes = 0;
    for (int l = 0; l < 32; ++l) votes |= *lanes[l] << l;
    for (int l = 0; l < 32; ++l) *lanes[l] = votes;
  });
  return mine;
}

void sennit::sync_warp() {
  ENTER();
  if (gather_warp("sync_warp", nullptr)) release_warp();
}

void sennit::load_matrices(uint32_t (&m)[4], uint32_t row) {
  ENTER();
  load("load_matrices", {m, row}, false);
}

void sennit::load_matrices_transposed(uint32_t (&m)[4], uint32_t row) {
  ENTER();
  load("load_matrices_transposed", {m, row}, true);
}

void sennit::store_matrices(uint32_t row, const uint32_t (&m)[4]) {
  ENTER();
  store("store_matrices", {m, row}, false);
}

void sennit::store_matrices_transposed(uint32_t row, const uint32_t (&m)[4]) {
  ENTER();
  store("store_matrices_transposed", {m, row}, true);
}

uint32_t sennit::transpose_matrix(uint32_t m) {
  ENTER();
  warp_instruction("transpose_matrix", m, [](uint32_t** lanes) {
    Matrix matrix;
    for (int l = 0; l < 32; ++l) matrix.words[l] = *lanes[l];
    matrix = matrix.transposed();
    for (int l = 0; l < 32; ++l) *lanes[l] = matrix.words[l];
  });
  return m;
}

void sennit::mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  ENTER();
  multiply<low_bf16, high_bf16>("mma", {d, a, {b0, b1}});
}

void sennit::mma_fp16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  ENTER();
  multiply<low_fp16, high_fp16>("mma_fp16", {d, a, {b0, b1}});
}
