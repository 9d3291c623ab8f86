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

  const GroupedParams& p;
  Shared& shared;
  const int warp;
  Turn turn = {};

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

  // Columns of 64 rows of `map`, as panels side by side.
  template <int Count>
  SENNIT_DEVICE void load_panels(Panel (&panels)[Count], const TensorMap& map, int column, int row, int expert,
                                 Mbarrier& full) {
#pragma unroll
    for (int i = 0; i < Count; ++i) tma_load(shared_address(&panels[i]), map, column + 64 * i, row, 0, expert, full);
  }

  SENNIT_DEVICE void copy_piece(uint32_t to, const void* data, int width, int token, int column) {
    const bool present = token >= 0 && column < width;
    copy_async(to, static_cast<const uint16_t*>(data) + (present ? int64_t{token} * width + column : 0), present);
  }

  // The steps of a tile of sorted rows. Rows past the job's may hold anything, as their sums are dropped.
  SENNIT_DEVICE void load_by_weight(const Job& job) {
    const GroupedProduct& product = p.product;
    const int left = first_column<K>(p, job), panels = (job.rows + 63) / 64;
    const int row = 4 * warp + lane_index() / 8, piece = lane_index() % 8;
    int tokens[kTileRows / kRowUnit];
#pragma unroll
    for (int i = 0; i < kTileRows / kRowUnit; ++i)
      tokens[i] = kGathers && kRowUnit * i < job.rows ? product.schedule.tokens[job.first + kRowUnit * i + row] : -1;
#pragma unroll 1
    for (int inner = 0; inner < product.a_width; inner += 64) {
      const auto boxes = [&](Stage& stage, Mbarrier& full) {
        if constexpr (K::kForm == kByTransposed) {
          tma_load(shared_address(stage.b), p.b, inner, left, 0, job.expert, full);
        } else {
          load_panels(stage.b, p.b, left, inner, job.expert, full);
        }
        for (int i = 0; i < panels && !kGathers; ++i)
          tma_load(shared_address(&stage.a[i]), p.a, inner, job.first + 64 * i, 0, 0, full);
      };
      fill(sizeof(Stage::b) + (kGathers ? 0 : panels * sizeof(Panel)), boxes, [&](Stage& stage) {
#pragma unroll
        for (int i = 0; i < kTileRows / kRowUnit; ++i) {
          if (kRowUnit * i < job.rows)
            copy_piece(piece_address(stage.a, i, row, piece), product.a, product.a_width, tokens[i], inner + 8 * piece);
        }
      });
    }
  }

  // A warp's 16 rows of a step, whose tokens its lanes hold.
  template <int Count>
  SENNIT_DEVICE void gather_rows(Panel (&panels)[Count], const void* data, int width, int column, int token) {
    constexpr int kPieces = 8 * Count;
    const int piece = lane_index() % kPieces;
#pragma unroll
    for (int first = 0; first < kRowUnit; first += 32 / kPieces) {
      const int row = first + lane_index() / kPieces;
      copy_piece(piece_address(panels, warp, row, piece), data, width, shuffle(token, row), column + 8 * piece);
    }
  }

  // The steps of a tile of a weight's gradient. Rows past the expert's are not summed.
  SENNIT_DEVICE void load_over_rows(const Job& job) {
    const GroupedProduct& product = p.product;
    const int left = first_column<K>(p, job);
    const auto token_at = [&](int inner) {
      const int row = inner + kRowUnit * warp + lane_index() % kRowUnit;
      return row < job.rows ? product.schedule.tokens[job.first + row] : -1;
    };
    int next = token_at(0);
#pragma unroll 1
    for (int inner = 0; inner < job.rows; inner += 64) {
      const int token = next;
      next = token_at(inner + 64);
      const auto boxes = [&](Stage& stage, Mbarrier& full) {
        if constexpr (K::kGather == kGatherA) {
          load_panels(stage.b, p.b, left, job.first + inner, 0, full);
        } else {
          load_panels(stage.a, p.a, job.top, job.first + inner, 0, full);
        }
      };
      fill(K::kGather == kGatherA ? sizeof(Stage::b) : sizeof(Stage::a), boxes, [&](Stage& stage) {
        if (inner + kRowUnit * warp >= job.rows) return;
        if constexpr (K::kGather == kGatherA) {
          gather_rows(stage.a, product.a, product.a_width, job.top, token);
        } else {
          gather_rows(stage.b, product.b, product.out_width, left, token);
        }
      });
    }
  }

  // What the unit's backward reads follows the steps, 64 columns to a stage: the gate's two panels, then the up's.
  SENNIT_DEVICE void load_saved(const Job& job) {
    const int left = first_column<K>(p, job), end = min(left + kTileColumns, p.unit.width);
#pragma unroll 1
    for (int column = left; column < end; column += 64) {
      const auto boxes = [&](Stage& stage, Mbarrier& full) {
        tma_load(shared_address(stage.b), p.saved, column, job.first, 0, 0, full);
      };
      fill(p.unit.gated ? sizeof(Stage::b) : sizeof(Stage::b) / 2, boxes, [](Stage&) {});
    }
  }

  // A block takes its next ticket as late as it can. Jobs that share a weight then start within moments of each other.
  SENNIT_DEVICE void run() {
    if (!kGathers && warp > 0) return;
    for (uint32_t n = 0;; ++n) {
      if (warp == 0) {
        const int ticket = n > 0 && lane_index() == 0 ? gridDim.x + atomic_add(p.tickets, 1) : blockIdx.x;
        const Job found = find_job(p.product, K::kForm, shuffle(ticket, 0));
        if (elect_lane()) shared.jobs[n % kJobs] = found;
      }
      kGathers ? sync_named(kLoadersBarrier, kLoaders) : sync_warp();
      const Job job = shared.jobs[n % kJobs];
      if (job.rows <= 0) {
        fill(0, [](Stage&, Mbarrier&) {}, [](Stage&) {});
        if (job.rows < 0) break;
      } else if constexpr (K::kForm == kOverRows) {
        load_over_rows(job);
      } else {
        load_by_weight(job);
        if constexpr (K::kEnding == kUnitBackward) load_saved(job);
      }
    }
    copy_commit();
    copy_wait<0>();
  }
};

}  // namespace sennit::experts::hopper
