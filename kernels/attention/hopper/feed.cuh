// What all passes share: a persistent block whose first warpgroup feeds the others, the workers, through rings.
//   warp 0 takes items by ticket and loads the first walked tensor; warp 1 loads the second; warp 2 the kept rows
// No block ever waits for another.
#pragma once

#include "attention/hopper/key_tiles.cuh"
#include "attention/hopper/result.cuh"
#include "attention/hopper/ring.cuh"
#include "primitives/atomic.cuh"
#include "primitives/grid.cuh"

namespace sennit::attention::hopper {

// The sizes of a pass. The first tensor of a side is q or k, and the second is dO or v.
template <Format F, Side Kept, int KeySize, int ValueSize, int Rows, int Step, int FirstStages, int SecondStages>
struct Tiling {
  static constexpr Format kFormat = F;
  static constexpr Side kKept = Kept;
  static constexpr int kKeySize = KeySize, kValueSize = ValueSize, kRows = Rows, kStep = Step, kBlocks = Step / 16;
  static constexpr int kFirstStages = FirstStages, kSecondStages = SecondStages;
  static constexpr int kParts = Rows / kPartRows, kWorkers = kParts < 2 ? 2 : kParts;
  static constexpr bool kBackward = true;
  static constexpr bool kKeeps = true;    // if not, the pass has no kept rows and loads its second tensor itself
  static constexpr int kPartReaders = 4;  // warps

  using KeptFirst = Strip<F, Rows, KeySize>;
  using KeptSecond = Strip<F, Rows, ValueSize>;
  using First = Buffers<Strip<F, Step, KeySize>, FirstStages>;
  using Second = Buffers<Strip<F, Step, ValueSize>, SecondStages>;
};

template <class T>
struct Control {
  Ring<T::kFirstStages> first;
  Ring<T::kSecondStages> second;
  Ring<1> kept[T::kParts];
  Ring<4> items;
  Buffers<Work, 4> work;

  SENNIT_DEVICE void init() {
    first.init(4 * T::kWorkers);
    second.init(4 * T::kWorkers);
#pragma unroll
    for (int part = 0; part < T::kParts; ++part) kept[part].init(T::kPartReaders);
    items.init(4 * T::kWorkers + 2);
  }

  // Waits for an item and returns its tiles, in a way that shows the compiler that the warp stays together.
  SENNIT_DEVICE int wait_item(uint32_t item) {
    items.wait_full(item);
    return shuffle(work[item].tiles, 0);
  }
};

// Workers take turns to issue their products, so that one's arithmetic lies under the others' products.
template <int Workers>
struct Turns {
  int worker;

  SENNIT_DEVICE void start() const {
    if (worker == Workers - 1) pass();
  }
  SENNIT_DEVICE void take() const { sync_named(1 + worker, 256); }
  SENNIT_DEVICE void pass() const { arrive_named(worker == Workers - 1 ? 1 : 2 + worker, 256); }
};

// Loads one walked tensor for an item. Queries come for each head of the group, and bring a value for each row.
template <class T, int Which, class Shared, class Tiles, int Stages>
SENNIT_DEVICE void load_walked(Shared& shared, Tiles& tiles, Ring<Stages>& ring, const PassParams& p, const Work& work,
                               uint32_t& n) {
  const int heads = T::kKept == kKeys ? p.batch.group : 1;
#pragma unroll 1
  for (int tile = 1; tile <= work.tiles; ++tile) {
    const int row = work.end - (T::kKept == kKeys && work.rising ? work.tiles + 1 - tile : tile) * T::kStep;
#pragma unroll 1
    for (int head = 0; head < heads; ++head, ++n) {
      if (!T::kBackward) {
        load_key_tile<Which>(tiles[n], p, work, row, 0, tiles[n].kPanels,
                             [&]() -> auto& { return ring.wait_empty(n); });
        continue;
      }
      Mbarrier& full = ring.wait_empty(n);
      if (!elect_lane()) continue;
      auto& strip = tiles[n];
      mbarrier_arrive_expecting(full, sizeof(strip) + (T::kKept == kKeys ? 4 * T::kStep : 0));
#pragma unroll
      for (int panel = 0; panel < strip.kPanels; ++panel) {
        tma_load(strip.address(panel, 0), p.walked[Which], kPanelColumns * panel, work.walked_head + head, row,
                 work.walked_at, full);
      }
      if constexpr (T::kKept == kKeys) {
        const float* values = (Which ? p.deltas : p.shifts) + (work.padded + head * p.batch.padded_queries + row);
        bulk_load(shared_address(Which ? shared.deltas[n] : shared.shifts[n]), values, 4 * T::kStep, full);
      }
    }
  }
}

// Calls visit(map, shared address, column, row) for each box of one part of the kept rows.
template <class T, class Shared, class Visit>
SENNIT_DEVICE void for_kept_boxes(Shared& shared, const PassParams& p, int part, Visit visit) {
#pragma unroll
  for (int panel = 0; panel < T::KeptFirst::kPanels; ++panel) {
    visit(p.kept[0], shared.kept_first.address(panel, kPartRows * part), kPanelColumns * panel, kPartRows * part);
  }
  if constexpr (T::kBackward) {
#pragma unroll
    for (int panel = 0; panel < T::KeptSecond::kPanels; ++panel) {
      visit(p.kept[1], shared.kept_second.address(panel, kPartRows * part), kPanelColumns * panel, kPartRows * part);
    }
  }
}

// The kept rows have one buffer, which is free only shortly before it is needed, so they wait in the L2 cache.
template <class T, class Shared>
SENNIT_DEVICE void load_kept(Shared& shared, const PassParams& p, const Work& work, uint32_t n) {
  const int head = T::kKept == kKeys ? uint32_t(work.kept_head) / p.parts : work.kept_head;
#pragma unroll 1
  for (int part = 0; part < T::kParts && n > 0; ++part) {
    if (!elect_lane()) continue;
    for_kept_boxes<T>(shared, p, part, [&](const TensorMap& map, uint32_t, int column, int row) {
      tma_prefetch(map, column, head, work.first_row + row, work.kept_at);
    });
  }
#pragma unroll 1
  for (int part = 0; part < T::kParts; ++part) {
    Mbarrier& full = shared.control.kept[part].wait_empty(n);
    if (!elect_lane()) continue;
    constexpr int kBytes = sizeof(typename T::KeptFirst) + (T::kBackward ? sizeof(typename T::KeptSecond) : 0);
    mbarrier_arrive_expecting(full, kBytes / T::kParts);
    for_kept_boxes<T>(shared, p, part, [&](const TensorMap& map, uint32_t address, int column, int row) {
      tma_load(address, map, column, head, work.first_row + row, work.kept_at, full);
    });
  }
}

// The next ticket is taken late, when the block is nearly done, so that it goes to the block that is free first.
template <class T, class Shared>
SENNIT_DEVICE void lead(Shared& shared, const PassParams& p) {
  Control<T>& control = shared.control;
  uint32_t ticket = blockIdx.x, n = 0;
  bool second = false;
  for (uint32_t item = 0;; ++item) {
    Mbarrier& full = control.items.wait_empty(item);
    if (elect_lane()) {
      if (item > 0 && !second) ticket = p.tickets ? gridDim.x + atomic_add(p.tickets, 1) : ticket + gridDim.x;
      Work& work = control.work[item];
      second = describe<T::kBackward, T::kKept, T::kRows, T::kStep>(work, p, ticket, second);
      mbarrier_arrive(full);
    }
    sync_warp();
    if (control.wait_item(item) < 0) return;
    load_walked<T, 0>(shared, shared.first, control.first, p, control.work[item], n);
  }
}

template <class T, class Shared>
SENNIT_DEVICE void follow(Shared& shared, const PassParams& p, int warp) {
  Control<T>& control = shared.control;
  uint32_t n = 0;
  for (uint32_t item = 0;; ++item) {
    const int tiles = control.wait_item(item);
    if (tiles < 0) return;
    if constexpr (!T::kKeeps) {
      if (warp == 1) shared.load_second(p, control.work[item], n);
    } else if (warp == 1) {
      load_walked<T, 1>(shared, shared.second, control.second, p, control.work[item], n);
    } else if (tiles > 0) {
      load_kept<T>(shared, p, control.work[item], n++);
    }
    control.items.release(item);
  }
}

// A kernel starts with this. One that runs beside its predecessor waits later, so that its end implies that one's.
SENNIT_DEVICE void await_inputs(const PassParams& p) {
  if (!p.runs_beside) wait_for_previous_grid();
  release_next_grid();
}

// The rest of a kernel. Each warp of a worker calls work(shared, its number from 0).
template <class T, class Shared, class Worker>
SENNIT_DEVICE void run_block(const PassParams& p, Worker work) {
  static_assert(sizeof(Shared) <= kSharedBytes);
  Shared& shared = fixed_shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.control.init();
    fence_async_proxy();
  }
  sync_block();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<T::kWorkers == 2 ? 24 : 32>();
    if (warp == 0) lead<T>(shared, p);
    if (warp == 1 || warp == 2) follow<T>(shared, p, warp);
    if (warp == 3 && blockIdx.x == 0) wait_for_previous_grid();
  } else {
    grow_registers<T::kWorkers == 2 ? 240 : 160>();
    work(shared, warp - 4);
  }
}

}  // namespace sennit::attention::hopper
