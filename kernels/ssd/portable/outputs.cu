// y = e * (C S^T) + (G * L * d_j) X + D X, and its gate. The backward runs this again to undo the gate, as dz needs y.
#include "ssd/portable/slab.cuh"

namespace sennit::ssd::portable {

template <class T>
struct OutputShared {
  Square<T> left, right, x;
  Staging staging[4];
  Steps steps;
  float skips[kSide];
};
static_assert(sizeof(OutputShared<float>) <= 3 * kWideSquareBytes + kStagingBytes + kScanVectorBytes);

// G * L * d_j. The entries above the diagonal are chosen, not multiplied, because their decay can be infinite.
template <class T>
SENNIT_DEVICE const T* mixing(Staging& staging, const Kept<T>& scores, const Steps& steps) {
  const Level<T> own[2] = {{steps, Sums::row(0)}, {steps, Sums::row(1)}};
  return staging.operand<T>(0, square_warp() + 1, [&](float (&pair)[2], int group, int half) {
    scores.read(pair, group, half);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int j = Sums::column(group) + i;
      const float weighted = pair[i] * own[half].decay_since({steps, j}) * steps.step[j];
      pair[i] = j <= Sums::row(half) ? weighted : 0.0f;
    }
  });
}

template <class T>
SENNIT_DEVICE void write_slab(const ScanOutputParams& p, const Piece<T>& piece, int head, int first, Sums& y) {
  auto& shared = shared_memory<OutputShared<T>>();
  const Matrix out = piece.of_head(p.inputs, p.out, head, first), dy = piece.of_head(p.inputs, p.dy, head, first);
  const int column = run_column();
  float skips[4];
  read_floats(skips, shared.skips + column);
  shared.staging[square_warp()].for_runs(y, [&](int row, float (&run)[4]) {
    float x[4], z[4], d_out[4];
    read_values(x, &shared.x.at[row][column]);
#pragma unroll
    for (int i = 0; i < 4; ++i) run[i] = fmaf(skips[i], x[i], run[i]);
    if (p.d_out.data) {
      read_values(z, &shared.left.at[row][column]);
      read_values(d_out, &shared.right.at[row][column]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Activation gate = silu(z[i]);
        run[i] *= d_out[i] * gate.slope;
        d_out[i] *= gate.value;
      }
      dy.write(row, column, d_out);
    } else if (p.z.data) {
      read_values(z, &shared.left.at[row][column]);
#pragma unroll
      for (int i = 0; i < 4; ++i) run[i] *= silu(z[i]).value;
    }
    out.write(row, column, run);
  });
}

template <class T>
SENNIT_DEVICE void outputs(const ScanOutputParams& p) {
  const ScanInputs& in = p.inputs;
  auto& shared = shared_memory<OutputShared<T>>();
  const HeadSet heads(in);
  for_pieces<T>(in, [&](const Piece<T>& piece) {
    if (in.span_ids.data && (piece.token < in.span_offsets[0] || piece.token >= in.span_offsets[in.spans])) return;
    const Kept<T> scores = find_scores(in, piece, heads.group, in.c, in.b, shared.left, shared.right);
#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
#pragma unroll 1
      for (int first = 0; first < in.head_size; first += kSide) {
        Sums y;
        multiply_along_state(y, in, shared.left, shared.right, [&](int column) {
          load(shared.left, piece.of_group(in, in.c, heads.group, column));
          load(shared.right, piece.entering(in, {head, first, column}));
          if (column > 0) return;
          load(shared.x, piece.of_head(in, in.x, head, first));
          load_steps(shared.steps, in, piece, head);
          load_skips(shared.skips, in, head, first);
        });
        if (p.z.data) {
          sync_block();
          load(shared.left, piece.of_head(in, p.z, head, first));
          if (p.d_out.data) load(shared.right, piece.of_head(in, p.d_out, head, first));
        }
        y.scale_rows(shared.steps.entering[Sums::row(0)], shared.steps.entering[Sums::row(1)]);
        const T* mixed = mixing(shared.staging[square_warp()], scores, shared.steps);
        multiply<kAcross, kDown>(y, mixed, shared.x, 0, min(16 * square_warp() + 16, piece.count));
        if (p.z.data) finish_loads();
        write_slab(p, piece, head, first, y);
      }
    }
  });
}

}  // namespace sennit::ssd::portable

using namespace sennit::ssd;
using namespace sennit::ssd::portable;

SENNIT_KERNEL(kSquareThreads, 4) ssd_portable_outputs_bf16(SENNIT_PARAMS(ScanOutputParams) p) { outputs<Bf16>(p); }
SENNIT_KERNEL(kSquareThreads, 3) ssd_portable_outputs_fp32(SENNIT_PARAMS(ScanOutputParams) p) { outputs<float>(p); }
