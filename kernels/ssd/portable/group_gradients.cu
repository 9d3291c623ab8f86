// 64 columns (z) of a group's (y) dB and dC in one window (x):
//   dC = dG B + sum_h e * (dY S)      dB = dG^T C + sum_h w d * (X dS)
// The two mirror each other, so each half of the block takes one. It visits the heads in order and sums in registers,
// which needs no atomics and repeats bit for bit. A head's terms also give these columns' share of the paths that cross
// token t and an end of the piece:
//   r_t += sum_(i >= t) <C_i, e_i dy_i S> + sum_(j < t) <B_j, w_j d_j x_j dS> + e_last <S, dS>
#include "ssd/portable/steps.cuh"
#include "ssd/squares/product.cuh"

namespace sennit::ssd::portable {

constexpr int kOfC = 0, kOfB = 1;

template <class T>
struct GroupShared {
  union {
    struct {
      Square<T> tokens[2], states[2];  // dY and X, S and dS
    } squares;
    Staging staging[8];
  };
  Steps steps;
  float paths[2][kSide];
  float through[8];
};
static_assert(sizeof(GroupShared<Bf16>) <= 4 * kNarrowSquareBytes + kScanVectorBytes);

SENNIT_DEVICE int own_side() { return threadIdx.x / kSquareThreads; }

// Calls visit(row, column) for the thread's runs of a square, which both halves share.
template <class Visit>
SENNIT_DEVICE void for_shared_runs(Visit visit) {
#pragma unroll
  for (int run = 0; run < kLaneRuns / 2; ++run) visit(run, run_row(2 * run + own_side()), run_column());
}

template <class T>
SENNIT_DEVICE void load_d_scores(Square<T>& square, const ScanGradientParams& p, const Piece<T>& piece) {
  const ScanInputs& in = p.inputs;
  float sums[kLaneRuns / 2][4] = {};
#pragma unroll 1
  for (int set = 0; set < in.head_sets; ++set) {
    const int64_t first = (int64_t{blockIdx.y} * in.head_sets + set) * (in.batch * in.tokens) + piece.row(in);
    for_shared_runs([&](int run, int row, int column) {
      float share[4];
      read_floats(share, p.d_scores + (first + min(row, piece.count - 1)) * kSide + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[run][i] += row < piece.count ? share[i] : 0.0f;
    });
  }
  for_shared_runs([&](int run, int row, int column) { write_values(&square.at[row][column], sums[run]); });
}

template <class T>
SENNIT_DEVICE float own_share_of_product(const Square<T> (&states)[2]) {
  float sum = 0.0f;
  for_shared_runs([&](int, int row, int column) {
    float s[4], ds[4];
    read_values(s, &states[kOfC].at[row][column]);
    read_values(ds, &states[kOfB].at[row][column]);
    sum += dot(s, ds);
  });
  return sum;
}

// By one warp, after a barrier.
template <class T>
SENNIT_DEVICE void write_crossing(const ScanGradientParams& p, const Piece<T>& piece, int head) {
  const ScanInputs& in = p.inputs;
  const auto& shared = shared_memory<GroupShared<T>>();
  const int own = 2 * square_lane();
  float through = 0.0f, late[2];
#pragma unroll
  for (int warp = 0; warp < 8; ++warp) through += shared.through[warp];
  float early[2] = {own == 0 ? through : shared.paths[kOfB][own - 1], shared.paths[kOfB][own]};
  read_floats(late, shared.paths[kOfC] + own);
  running_sums(early);
  sum_from_end(late);
  float* r = p.crossing + (int64_t{blockIdx.z + 1} * in.heads + head) * (in.batch * in.tokens) + piece.row(in);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (own + i < piece.count) r[own + i] = early[i] + late[i];
  }
}

template <class T>
SENNIT_DEVICE void group_gradients(const ScanGradientParams& p) {
  const ScanInputs& in = p.inputs;
  auto& shared = shared_memory<GroupShared<T>>();
  auto &tokens = shared.squares.tokens, &states = shared.squares.states;
  const int side = own_side(), group = blockIdx.y, column = blockIdx.z * kSide;
  for_pieces<T>(in, [&](const Piece<T>& piece) {
    sync_block();
    load(states[side], piece.of_group(in, side == kOfC ? in.c : in.b, group, column));
    load_d_scores(tokens[0], p, piece);
    finish_loads();
    const Kept<T> keys(states[side]);
    Sums gradient;
    if (side == kOfC) multiply<kDown, kDown>(gradient, tokens[0].own_columns(), states[kOfB], 0, piece.count);
    if (side == kOfB) multiply<kAcross, kDown>(gradient, tokens[0].own_rows(), states[kOfC], 0, piece.count);
    sync_block();

#pragma unroll 1
    for (int head = group * in.group; head < (group + 1) * in.group; ++head) {
      Sums term;
      float through = 0.0f;
#pragma unroll 1
      for (int first = 0; first < in.head_size; first += kSide) {
        if (first > 0) sync_block();
        const Corner at = {head, first, column};
        load(tokens[side], piece.of_head(in, side == kOfC ? p.retreat.dy : in.x, head, first));
        load(states[side], side == kOfC ? piece.entering(in, at) : piece.leaving(in, p.retreat, at));
        if (first == 0) load_steps(shared.steps, in, piece, head);
        finish_loads();
        multiply<kAcross, kDown>(term, tokens[side].own_rows(), states[side], 0, in.head_size - first);
        through += own_share_of_product(states);
      }
      const float* factors = side == kOfC ? shared.steps.entering : shared.steps.written;
      term.scale_rows(factors[Sums::row(0)], factors[Sums::row(1)]);
      term.for_pairs([&](float (&pair)[2], int at, int half) {
        gradient.at[at][half][0] += pair[0];
        gradient.at[at][half][1] += pair[1];
      });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = keys.row_product(term, half);
        if (square_lane() % 4 == 0) shared.paths[side][Sums::row(half)] = sum;
      }
      through = sum_lanes<1, 32>(through) * shared.steps.whole_decay();
      if (square_lane() == 0) shared.through[threadIdx.x / 32] = through;
      sync_block();
      if (threadIdx.x / 32 == 1) write_crossing(p, piece, head);
    }
    shared.staging[threadIdx.x / 32].store(piece.of_group(in, side == kOfC ? p.dc : p.db, group, column), gradient);
  });
}

}  // namespace sennit::ssd::portable

using namespace sennit::ssd;
using namespace sennit::ssd::portable;

SENNIT_KERNEL(2 * kSquareThreads, 2) ssd_portable_groups_bf16(SENNIT_PARAMS(ScanGradientParams) p) {
  group_gradients<Bf16>(p);
}
SENNIT_KERNEL(2 * kSquareThreads, 1) ssd_portable_groups_fp32(SENNIT_PARAMS(ScanGradientParams) p) {
  group_gradients<float>(p);
}
