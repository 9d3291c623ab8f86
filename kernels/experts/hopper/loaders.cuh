// The warpgroup that takes the jobs and fills the stages. One thread drives the copy engine. That cannot gather, so all
// 128 copy a gathered factor's rows in pieces.
#pragma once

#include "experts/hopper/pipeline.cuh"
#include "primitives/atomic.cuh"

namespace sennit::experts::hopper {

constexpr int kLoadersBarrier = 1;

template <class K>
struct Loader {
  static constexpr bool kGathers = K::kGather != kGatherNone;
  // A lane's tokens for the coming steps over rows. Its warp has 16 rows of each, so two steps fill a register.
  using Tokens = int[3];

  const GroupedParams& p;
  Shared& shared;
  const int warp;
  Turn turn = {};
  uint32_t jobs = 0;
  int ticket = static_cast<int>(blockIdx.x - gridDim.x);  // counted from the end of the blocks' first

  // The answer is not awaited before next_job().
  SENNIT_DEVICE void ask() {
    const int thread = thread_index() % kLoaders;
    if (afresh(thread) == 0) ticket = atomic_add(p.tickets + thread, 1);
  }

  SENNIT_DEVICE Job next_job() {
    Job& job = shared.jobs[jobs++ % kJobs];
    if (warp == 0) {
      const int number = gridDim.x + shuffle(ticket, 0);
      const Job found =
          K::kDense ? tile_of_rows(p.product, 0, 0, p.unit.rows, number) : find_job(p.product, K::kForm, number);
      if (elect_lane()) job = found;
    }
    kGathers ? sync_named(kLoadersBarrier, kLoaders) : sync_warp();
    return job;
  }

  // Fills the next stage. boxes(stage, barrier) brings `bytes`, and every thread calls gather(stage).
  template <class Boxes, class Gather>
  SENNIT_DEVICE void fill(int bytes, Boxes boxes, Gather gather) {
    Stage& stage = shared.stages[turn.stage()];
    Mbarrier& full = shared.full[turn.stage()];
    mbarrier_wait(shared.empty[turn.stage()], turn.parity() ^ 1);
    if (warp == 0 && elect_lane()) {
      mbarrier_arrive_expecting(full, bytes);
      boxes(stage, full);
    }
    if constexpr (kGathers) {
      gather(stage);
      mbarrier_arrive_after_copies(full);
    }
    ++turn.count;
  }

  // For a job without steps.
  SENNIT_DEVICE void announce() {
    fill(0, [](Stage&, Mbarrier&) {}, [](Stage&) {});
  }

  // Columns of 64 rows of `map`, as panels side by side.
  template <int Count>
  SENNIT_DEVICE void load_panels(Panel (&panels)[Count], const TensorMap& map, int column, int row, int expert,
                                 Mbarrier& full) {
#pragma unroll
    for (int i = 0; i < Count; ++i) tma_load(shared_address(&panels[i]), map, column + 64 * i, row, expert, 0, full);
  }

  // Rows of a weight. Those of a gate and an up take turns, so that a worker holds both for its columns.
  SENNIT_DEVICE void load_rows(Stage& stage, const Term& term, int inner, int first, int expert, Mbarrier& full) {
    const bool gated = K::kEnding == kUnit && p.unit.gated;
#pragma unroll
    for (int i = 0; i < kTileColumns / 64; ++i) {
      const TensorMap& map = gated && i % 2 ? term.b_up : term.b;
      tma_load(shared_address(&stage.b[i]), map, inner, first + 64 * (i >> gated), expert, 0, full);
    }
  }

  SENNIT_DEVICE void copy_piece(uint32_t to, const void* data, int width, int token, int column) {
    const bool present = token >= 0 && column < width;
    copy_async(to, static_cast<const uint16_t*>(data) + (present ? int64_t{token} * width + column : 0), present);
  }

  // The steps of a tile of sorted rows. Rows past the job's may hold anything, as their sums are dropped.
  //
  // The next ticket is taken late. Jobs that share a weight then start within moments of each other.
  SENNIT_DEVICE void load_by_weight(const Job& job) {
    const GroupedProduct& product = p.product;
    const int left = job.across * tile_width<K>(p), panels = (job.rows + 63) / 64;
    const int row = 4 * warp + lane_index() / 8, piece = lane_index() % 8;
    int tokens[kTileRows / kRowUnit];
#pragma unroll
    for (int i = 0; i < kTileRows / kRowUnit; ++i)
      tokens[i] = kGathers && kRowUnit * i < job.rows ? product.schedule.tokens[job.first + kRowUnit * i + row] : -1;
#pragma unroll 1
    for (int which = 0; which <= K::kDense; ++which) {
      const Term& term = p.terms[which];
#pragma unroll 1
      for (int inner = 0; inner < term.depth; inner += 64) {
        const auto boxes = [&](Stage& stage, Mbarrier& full) {
          K::kForm == kByTransposed ? load_rows(stage, term, inner, left, job.expert, full)
                                    : load_panels(stage.b, term.b, left, inner, job.expert, full);
          for (int i = 0; i < panels && !kGathers; ++i)
            tma_load(shared_address(&stage.a[i]), term.a, inner, job.first + 64 * i, 0, 0, full);
        };
        fill(sizeof(Stage::b) + (kGathers ? 0 : panels * sizeof(Panel)), boxes, [&](Stage& stage) {
#pragma unroll
          for (int i = 0; i < kTileRows / kRowUnit; ++i) {
            if (kRowUnit * i < job.rows)
              copy_piece(piece_address(stage.a, i, row, piece), product.a, product.a_width, tokens[i],
                         inner + 8 * piece);
          }
        });
      }
    }
    ask();
  }

  // A warp's 16 rows of a step, whose tokens its lanes hold from `first_lane` on.
  template <int Count>
  SENNIT_DEVICE void gather_rows(Panel (&panels)[Count], const void* data, int width, int column, int token,
                                 int first_lane) {
    constexpr int kPieces = 8 * Count;
    const int piece = lane_index() % kPieces;
#pragma unroll
    for (int first = 0; first < kRowUnit; first += 32 / kPieces) {
      const int row = first + lane_index() / kPieces;
      copy_piece(piece_address(panels, warp, row, piece), data, width, shuffle(token, first_lane + row),
                 column + 8 * piece);
    }
  }

  SENNIT_DEVICE int token_at(const Job& job, int inner) {
    const int row = inner + lane_index() / kRowUnit * 64 + kRowUnit * warp + lane_index() % kRowUnit;
    return row < job.rows ? p.product.schedule.tokens[job.first + row] : -1;
  }

  // The steps of a tile of a weight's gradient. Rows past the expert's are not summed.
  SENNIT_DEVICE void load_over_rows(const Job& job, Tokens& tokens) {
    const GroupedProduct& product = p.product;
    const int left = job.across * kTileColumns;
#pragma unroll 1
    for (int inner = 0; inner < job.rows; inner += 64) {
      const auto boxes = [&](Stage& stage, Mbarrier& full) {
        K::kGather == kGatherA ? load_panels(stage.b, p.terms[0].b, left, job.first + inner, 0, full)
                               : load_panels(stage.a, p.terms[0].a, job.top, job.first + inner, 0, full);
      };
      const int first_lane = inner / 64 % 2 * kRowUnit;
      fill(K::kGather == kGatherA ? sizeof(Stage::b) : sizeof(Stage::a), boxes, [&](Stage& stage) {
        if (inner + kRowUnit * warp >= job.rows) return;
        K::kGather == kGatherA ? gather_rows(stage.a, product.a, product.a_width, job.top, tokens[0], first_lane)
                               : gather_rows(stage.b, product.b, product.out_width, left, tokens[0], first_lane);
      });
      if (first_lane) tokens[0] = tokens[1], tokens[1] = tokens[2], tokens[2] = token_at(job, inner + 5 * 64);
    }
  }

  // These jobs have few steps. So the next one's tokens, and the ticket after it, are on their way during each.
  SENNIT_DEVICE void run_over_rows() {
    Job next;
    Tokens coming;
    const auto look_ahead = [&] {
      next = next_job();
      ask();
#pragma unroll
      for (int i = 0; i < 3; ++i) coming[i] = token_at(next, 128 * i);
    };
    for (look_ahead(); next.rows >= 0;) {
      const Job job = next;
      Tokens tokens = {coming[0], coming[1], coming[2]};
      look_ahead();
      job.rows > 0 ? load_over_rows(job, tokens) : announce();
    }
  }

  SENNIT_DEVICE void run() {
    if (!kGathers && warp > 0) return;
    if constexpr (K::kForm == kOverRows) {
      run_over_rows();
    } else {
      for (Job job = next_job(); job.rows >= 0; job = next_job()) load_by_weight(job);
    }
    announce();
    copy_commit();
    copy_wait<0>();
  }
};

}  // namespace sennit::experts::hopper
