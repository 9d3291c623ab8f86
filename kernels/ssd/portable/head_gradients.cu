// The gradients that belong to one head, and the heads' sum of dG. A warp's rows are the earlier tokens j:
//   du = w * (B dS^T) + (G * L)^T dY      dX = d du + D dY      V = (dY X^T) * L * d_j      dG = sum_h V
// The gradient of d_t is <x_t, du_t> + A r_t, where r_t adds up the paths that cross token t. Those inside the piece
// are the entries of Z = V * G with j < t <= i, found as the sums from the end of each token's row less its column.
// Both are taken from the same fp32 values, without the diagonal, or at fast decay nothing of r would be left.
#include "ssd/portable/slab.cuh"
#include "tiles/fragment.cuh"

namespace sennit::ssd::portable {

template <class T>
struct HeadShared {
  Square<T> left, right, x, dy;
  Staging staging[4];
  Steps steps;
  float skips[kSide];
  float as_earlier[kSide];   // a token's sum of Z as j
  float as_later[4][kSide];  // and each warp's share of its sum as i
  float d_skips[4][kSide];   // and of a channel's <x, dy>
};
static_assert(sizeof(HeadShared<float>) <= 4 * kWideSquareBytes + kStagingBytes + kScanVectorBytes);

// The first of several terms replaces what was there.
SENNIT_DEVICE void accumulate(float& total, float term, bool first) { total = first ? term : total + term; }

template <class T>
struct Slab {
  const ScanGradientParams& p;
  const ScanInputs& in;
  const Piece<T>& piece;
  const int head, first;
  HeadShared<T>& shared = shared_memory<HeadShared<T>>();

  SENNIT_DEVICE int64_t of_tokens() const { return int64_t{head} * (in.batch * in.tokens) + piece.row(in); }

  // Adds V^T to `d_scores`, leaves the sums of Z in shared memory, and returns (G * L)^T.
  SENNIT_DEVICE const T* mixing(Sums& d_scores, const Kept<T>& scores) const {
    const Steps& steps = shared.steps;
    Sums v;
    multiply<kAcross, kAcross>(v, shared.x.own_rows(), shared.dy, 0, in.head_size - first);
    const Level<T> own[2] = {{steps, Sums::row(0)}, {steps, Sums::row(1)}};
    const float own_steps[2] = {steps.step[Sums::row(0)], steps.step[Sums::row(1)]};
    float as_earlier[2] = {}, as_later[4];
    const T* mixed =
        shared.staging[square_warp()].template operand<T>(square_warp(), 4, [&](float (&pair)[2], int group, int half) {
          scores.read(pair, group, half);
#pragma unroll
          for (int e = 0; e < 2; ++e) {
            const int i = Sums::column(group) + e, j = Sums::row(half);
            const float decay = i >= j ? Level<T>(steps, i).decay_since(own[half]) : 0.0f;
            const float share = v.at[group][half][e] * decay * own_steps[half], z = i > j ? share * pair[e] : 0.0f;
            d_scores.at[group][half][e] += share;
            as_earlier[half] += z;
            accumulate(as_later[group % 2 * 2 + e], z, half == 0);
            pair[e] *= decay;
          }
          if (group % 2 == 0 || half == 0) return;
          const int which = square_lane() / 8;
          const float sum = column_sum(as_later);
          if (square_lane() % 8 < 4)
            shared.as_later[square_warp()][Sums::column(group - 1 + which / 2) + which % 2] = sum;
        });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_lanes<1, 4>(as_earlier[half]);
      if (square_lane() % 4 == 0) shared.as_earlier[Sums::row(half)] = sum;
    }
    return mixed;
  }

  SENNIT_DEVICE void write_direct(const Sums& du) const {
    const Kept<T> x(shared.x);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = x.row_product(du, half);
      const int token = Sums::row(half);
      if (square_lane() % 4 == 0 && token < piece.count) accumulate(p.direct[of_tokens() + token], sum, first == 0);
    }
  }

  SENNIT_DEVICE void write_dx(Sums& du) const {
    const Matrix dx = piece.of_head(in, p.dx, head, first);
    const int column = run_column();
    float skips[4], d_skips[4] = {};
    read_floats(skips, shared.skips + column);
    du.scale_rows(shared.steps.step[Sums::row(0)], shared.steps.step[Sums::row(1)]);
    shared.staging[square_warp()].for_runs(du, [&](int row, float (&run)[4]) {
      float x[4], dy[4];
      read_values(x, &shared.x.at[row][column]);
      read_values(dy, &shared.dy.at[row][column]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        run[i] = fmaf(skips[i], dy[i], run[i]);
        d_skips[i] = fmaf(x[i], dy[i], d_skips[i]);
      }
      dx.write(row, column, run);
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) d_skips[i] += shuffle_xor(d_skips[i], 16);
    if (square_lane() < 16) write_floats(&shared.d_skips[square_warp()][column], d_skips);
  }

  // After a barrier. The first warp is left out, as it is about to make the next steps.
  SENNIT_DEVICE void write_sums() const {
    if (square_warp() == 1) {
      const int own = 2 * square_lane();
      float r[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float as_later = 0.0f;
        for (int warp = 0; warp <= own / 16; ++warp) as_later += shared.as_later[warp][own + i];
        r[i] = as_later - shared.as_earlier[own + i];
      }
      sum_from_end(r);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (own + i < piece.count) accumulate(p.crossing[of_tokens() + own + i], own + i ? r[i] : 0.0f, first == 0);
      }
    }
    const int own = threadIdx.x - (kSquareThreads - kSide);
    if (!p.d_skips || own < 0 || first + own >= in.head_size) return;
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) sum += shared.d_skips[warp][own];
    const int64_t window = int64_t{head} * gridDim.x + piece.window;
    accumulate(p.d_skips[window * in.head_size + first + own], sum, piece.token % kSide == 0);
  }

  SENNIT_DEVICE void run(int group, Sums& d_scores, const Kept<T>& scores) const {
    const auto load_state = [&](int column) {
      load(shared.left, piece.of_group(in, in.b, group, column));
      load(shared.right, piece.leaving(in, p.retreat, {head, first, column}));
    };
    load(shared.x, piece.of_head(in, in.x, head, first));
    load(shared.dy, piece.of_head(in, p.retreat.dy, head, first));
    copy_commit();
    load_state(0);
    copy_commit();
    load_steps(shared.steps, in, piece, head);
    load_skips(shared.skips, in, head, first);
    copy_wait<1>();
    sync_block();
    const T* mixed = mixing(d_scores, scores);

    Sums du;
    multiply_along_state(du, in, shared.left, shared.right, load_state, true);
    du.scale_rows(shared.steps.leaving[Sums::row(0)], shared.steps.leaving[Sums::row(1)]);
    multiply<kAcross, kDown>(du, mixed, shared.dy, 16 * square_warp(), piece.count);
    write_direct(du);
    write_dx(du);
    sync_block();
    write_sums();
  }
};

template <class T>
SENNIT_DEVICE void head_gradients(const ScanGradientParams& p) {
  const ScanInputs& in = p.inputs;
  auto& shared = shared_memory<HeadShared<T>>();
  const HeadSet heads(in);
  for_pieces<T>(in, [&](const Piece<T>& piece) {
    const Kept<T> scores = find_scores(in, piece, heads.group, in.b, in.c, shared.left, shared.right);
    Sums d_scores;
    sync_block();
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll 1
      for (int first = 0; first < in.head_size; first += kSide) {
        Slab<T>{p, in, piece, head, first}.run(heads.group, d_scores, scores);
      }
    }
    const int64_t row = int64_t{blockIdx.y} * (in.batch * in.tokens) + piece.row(in);
    shared.staging[square_warp()].store({p.d_scores, row * kSide, kSide, piece.count, kSide, kFloat32}, d_scores);
  });
}

}  // namespace sennit::ssd::portable

using namespace sennit::ssd;
using namespace sennit::ssd::portable;

SENNIT_KERNEL(kSquareThreads, 3) ssd_portable_heads_bf16(SENNIT_PARAMS(ScanGradientParams) p) {
  head_gradients<Bf16>(p);
}
SENNIT_KERNEL(kSquareThreads, 2) ssd_portable_heads_fp32(SENNIT_PARAMS(ScanGradientParams) p) {
  head_gradients<float>(p);
}
