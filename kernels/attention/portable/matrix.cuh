// A kernel's tile sizes, its matrices in shared memory, and how rows get into them.
#pragma once

#include "attention/portable/params.cuh"
#include "primitives/async_copy.cuh"
#include "tiles/fragment.cuh"

namespace sennit::attention::portable {

// A block owns `Own` rows and visits `Step` at a time, for heads of up to `Size` numbers. `Slices` warps share each
// row.
template <int Dtype, int Size, int Own, int Step, int Warps, int Slices, bool Varied>
struct Tiles {
  static constexpr int kDtype = Dtype;
  static constexpr int kElementBytes = Dtype == kFloat32 ? 4 : 2;
  static constexpr int kPanels = Size * kElementBytes / 128;
  static constexpr int kOwn = Own, kStep = Step, kWarps = Warps, kSlices = Slices;
  // Whether the kernel has ALiBi and dropout. In fp32 their branches cost nothing beside the products.
  static constexpr bool kVaried = Varied, kBiases = Varied || Dtype == kFloat32, kDrops = kBiases && Warps > 1;
  // Whether it has sinks, and walks that start before a window. A plain decode is too brief to spare their time.
  static constexpr bool kSinks = kBiases || Warps > 1;

  // If a step has too few rows for all threads, they copy it in runs of panels.
  static constexpr int kCopyRuns = 4 * Warps > Step ? 4 * Warps / Step : 1;

  // What one warp holds, in blocks of 16 x 16.
  static constexpr int kRowBlocks = kOwn / 16 * Slices / kWarps;
  static constexpr int kStepBlocks = kStep / 16;
  static constexpr int kColumnBlocks = Size / 16 / Slices;
  using Scores = Block[kRowBlocks][kStepBlocks];
  using Sums = Block[kRowBlocks][kColumnBlocks];

  // A lane has two rows in each block. This is where the r-th of them lies among the rows that the block owns.
  static constexpr int kLaneRows = 2 * kRowBlocks;
  static SENNIT_DEVICE int warp_row() { return kWarps == 1 ? 0 : thread_index() / 32 / Slices * 16 * kRowBlocks; }
  static SENNIT_DEVICE int lane_row(int r) { return warp_row() + 8 * r + lane_index() / 4; }

  static SENNIT_DEVICE int slice() { return Slices == 1 ? 0 : threadIdx.x / 32 % Slices; }
  static SENNIT_DEVICE int first_column() { return slice() * 16 * kColumnBlocks; }
};

// The rows that one of the tables in params.cuh gives.
constexpr int rows_in(int table, int dtype, int size) {
  const int panels = size / (dtype == kFloat32 ? 32 : 64);
  return table / (panels == 1 ? 1000 : panels == 2 ? 100 : panels == 4 ? 10 : 1) % 10 * 16;
}

template <int Dtype, int Size, int Own, int Step, bool Varied>
using WholeRows = Tiles<Dtype, Size, Own, Step, Own / 16 < kMostWarps ? Own / 16 : kMostWarps, 1, Varied>;

template <int Dtype, int Size, int OwnTable, int StepTable, bool Varied = false>
using Tiling = WholeRows<Dtype, Size, rows_in(OwnTable, Dtype, Size), rows_in(StepTable, Dtype, Size), Varied>;

template <int Dtype, int Slices, int Step, bool Varied, int Warps = Dtype == kFloat32 ? kWideWarps / 2 : kWideWarps>
using WideTiling = Tiles<Dtype, kWideSize, 16 * Warps / Slices, Step, Warps, Slices, Varied>;

// Calls visit(element, r, block, e) for each element of a lane, which is in its r-th row.
template <int Rows, int Columns, class Visit>
SENNIT_DEVICE void for_elements(Block (&x)[Rows][Columns], Visit visit) {
#pragma unroll
  for (int block = 0; block < Columns; ++block) {
#pragma unroll
    for (int i = 0; i < 8 * Rows; ++i) visit(x[i / 8][block][i % 8], i / 8 * 2 + own_row(i % 8), block, i % 8);
  }
}

using Piece = Vector<uint32_t, 4>;

// Rows are cut into panels of 128 bytes. Piece c of row r is at place c ^ (r % 8), so that neither eight pieces of a
// row nor eight of a column share a bank.
template <class T, int Rows>
struct alignas(128) Matrix {
  Piece pieces[T::kPanels][Rows][8];

  SENNIT_DEVICE const Piece& at(int row, int piece) const { return pieces[piece >> 3][row][(piece ^ row) & 7]; }

  // The same matrix from a column on at which a panel starts.
  SENNIT_DEVICE const Matrix& from(int column) const {
    return *reinterpret_cast<const Matrix*>(pieces[uint32_t(column) / (128 / T::kElementBytes)]);
  }

  // For a `row` and a `piece` below 8 that depend on the lane, and steps to add to them that do not. All but one
  // exclusive or is then the same for every access, or a constant. The two pieces have no bit in common.
  SENNIT_DEVICE uint32_t address(int row, int piece, int more_rows, int more_pieces) const {
    const uint32_t of_lane = row * 128 + ((piece ^ row) & 7) * 16;
    return shared_address(this) + (of_lane ^ ((more_pieces ^ more_rows) & 7) * 16) +
           (more_pieces / 8 * Rows + more_rows) * 128;
  }
};

// The row and the panel at which a thread's share of a step's copy starts.
template <class T>
SENNIT_DEVICE uint32_t copied_row(uint32_t thread) {
  return T::kCopyRuns == 1 ? thread / 8 : thread / 8 % T::kStep;
}
template <class T>
SENNIT_DEVICE uint32_t copied_panel(uint32_t thread) {
  return T::kCopyRuns == 1 ? 0 : thread / 8 / T::kStep * (T::kPanels / T::kCopyRuns);
}

// Its address, for rows that are `stride` numbers apart.
template <class T>
SENNIT_DEVICE const uint8_t* thread_start(const uint8_t* first_row, int64_t stride) {
  const uint32_t thread = thread_index();
  return first_row + copied_row<T>(thread) * stride * T::kElementBytes + thread % 8 * 16 +
         copied_panel<T>(thread) * 128;
}

// Starts to copy `count` rows of `width` numbers from a thread_start(). The rest of the matrix becomes zeros, so that
// nothing of a neighbour, which may be NaN, enters a product.
template <class T, int Rows>
SENNIT_DEVICE void copy_rows(Matrix<T, Rows>& to, const uint8_t* from, int64_t stride, int count, int width) {
  constexpr int kPass = 4 * T::kWarps;
  const int thread = thread_index(), row = copied_row<T>(thread), piece = thread % 8, first = copied_panel<T>(thread);
  const int rows_left = count - row, bytes_left = width * T::kElementBytes - 16 * piece - 128 * first;
#pragma unroll
  for (int more = 0; more < Rows; more += kPass, from += stride * (kPass * T::kElementBytes)) {
#pragma unroll
    for (int panel = 0; panel < T::kPanels / T::kCopyRuns; ++panel) {
      copy_async(to.address(row, piece, more, 8 * panel) + first * Rows * 128, from + 128 * panel,
                 more < rows_left && 128 * panel < bytes_left);
    }
  }
}

// The same for rows that lie anywhere: find(row) is an address, or null for zeros. Each lane finds one row for its
// warp, so that look-ups do not wait for each other. Rows that are not `aligned` to 16 bytes go through registers.
template <class T, int Rows, class Find>
SENNIT_DEVICE void gather_rows(Matrix<T, Rows>& to, int count, int width, bool aligned, Find find) {
  constexpr int kPass = 4 * T::kWarps, kPasses = Rows / kPass < 8 ? Rows / kPass : 8;
  const int thread = thread_index(), lane = thread % 32, piece = thread % 8;
#pragma unroll 1
  for (int first = 0; first < Rows; first += kPasses * kPass) {
    const int own = first + lane / 4 * kPass + thread / 32 * 4 + lane % 4, row = first + thread / 8;
    const uint64_t found = own < min(count, Rows) ? reinterpret_cast<uint64_t>(find(own)) : 0;
    auto source = [&](int pass) { return reinterpret_cast<const uint8_t*>(shuffle(found, 4 * pass + lane / 8)); };
    if (aligned) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint8_t* from = source(pass);
#pragma unroll
        for (int panel = 0; panel < T::kPanels; ++panel) {
          const int offset = 128 * panel + 16 * piece;
          copy_async(to.address(row, piece, pass * kPass, 8 * panel), from + offset,
                     from && offset < width * T::kElementBytes);
        }
      }
      continue;
    }
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint16_t* from = reinterpret_cast<const uint16_t*>(source(pass));
#pragma unroll 1
      for (int i = piece; i < 64 * T::kPanels; i += 8) {
        uint16_t* halves = reinterpret_cast<uint16_t*>(const_cast<Piece*>(&to.at(row + pass * kPass, i / 8)));
        halves[piece] = from && 2 * i < width * T::kElementBytes ? from[i] : 0;
      }
    }
  }
}

template <int Dtype>
SENNIT_DEVICE uint32_t pack_pair(float low, float high) {
  return Dtype == kBFloat16 ? pack_bf16(low, high) : pack_fp16(low, high);
}

// Writes the lane's r-th row, times `factor`, as row `index` of a dense tensor of `Dtype` with `width` columns. It
// starts at column `first`.
template <int Dtype, int Rows, int Columns>
SENNIT_DEVICE void store_row(void* base, int64_t index, int width, const Block (&x)[Rows][Columns], int r, float factor,
                             int first = 0) {
  const int64_t start = index * width / 2 + first / 2 + lane_index() % 4;
#pragma unroll
  for (int i = 0; i < 2 * Columns; ++i) {
    const float* pair = &x[r / 2][i / 2][i % 2 * 4 + r % 2 * 2];
    if (8 * i >= width - first) continue;
    if constexpr (Dtype == kFloat32) {
      (static_cast<Vector<float, 2>*>(base) + start)[4 * i] = {pair[0] * factor, pair[1] * factor};
    } else {
      (static_cast<uint32_t*>(base) + start)[4 * i] = pack_pair<Dtype>(pair[0] * factor, pair[1] * factor);
    }
  }
}

}  // namespace sennit::attention::portable
