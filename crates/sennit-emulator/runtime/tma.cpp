// The copy engine: boxes of tensor maps, runs of bytes, and groups of stores.
#include "primitives/tma.cuh"

#include <string.h>

#include <algorithm>

#include "copy.h"
#include "memory.h"
#include "primitives/math.cuh"

namespace emulator {
namespace {

// Written by src/tensor_map.rs.
struct Map {
  static constexpr uint64_t kTag = 0x70616d726f736e65;
  uint64_t tag;
  uint8_t* base;
  uint64_t swizzle;
  int64_t sizes[4], strides[4], box[4];  // strides in bytes; the first is the size of an element
};

const Map& map_of(const sennit::TensorMap& opaque, int x) {
  const Map& map = reinterpret_cast<const Map&>(opaque);
  if (uintptr_t(&map) - uintptr_t(block->launch.params) >= block->launch.params_bytes) {
    fault("a tensor map must be used where it lies in the kernel's parameters, not copied");
  }
  if (map.tag != Map::kTag) fault("the tensor map was never encoded");
  if (x * map.strides[0] % 16) fault("a box at x = %d is misaligned: it must start on a multiple of 16 bytes", x);
  return map;
}

Copy box_copy(const char* what, uint32_t shared, const Map& map, int64_t x, int64_t y, int64_t z, int64_t w) {
  const int64_t element = map.strides[0], row_bytes = map.box[0] * element;
  shared_pointer(what, shared, row_bytes * map.box[1] * map.box[2] * map.box[3], 128);
  auto inside = [&](int64_t index, int axis) { return index >= 0 && index < map.sizes[axis]; };
  Copy copy;
  for (int64_t l = w; l < w + map.box[3]; ++l) {
    for (int64_t k = z; k < z + map.box[2]; ++k) {
      for (int64_t j = y; j < y + map.box[1]; ++j) {
        for (int64_t i = x; i < x + map.box[0]; i += 16 / element, shared += 16) {
          const uint32_t to = map.swizzle ? swizzled(shared) : shared;
          uint32_t bytes = 0;
          if (inside(i, 0) && inside(j, 1) && inside(k, 2) && inside(l, 3)) {
            // Offsets wrap around at 2^64.
            const uint64_t offset =
                i * element + j * map.strides[1] + uint64_t(k) * map.strides[2] + l * map.strides[3];
            uint8_t* global = map.base + int64_t(offset);
            bytes = std::min<int64_t>(16, (map.sizes[0] - i) * element);
            check_global(what, uintptr_t(global), bytes);
            copy.push_back({to, bytes, global});
          }
          if (bytes < 16) copy.push_back({to + bytes, 16 - bytes, nullptr});
        }
      }
    }
  }
  return copy;
}

void check_run(const char* what, const void* global, int bytes) {
  if (bytes <= 0 || bytes % 16) fault("%s of %d bytes: it must be a positive multiple of 16", what, bytes);
  if (uintptr_t(global) % 16) fault("%s at %p is misaligned: it needs 16 bytes", what, global);
  check_global(what, uintptr_t(global), bytes);
}

Copy bulk_copy(const char* what, uint32_t shared, const void* global, int bytes) {
  check_run(what, global, bytes);
  shared_pointer(what, shared, bytes, 16);
  return {{shared, uint32_t(bytes), static_cast<uint8_t*>(const_cast<void*>(global))}};
}

enum Effect { kReplace, kAddFloats, kAddBf16 };

struct Store {
  Copy copy;
  int group;
  Stamp stamp;
  Site site;
  Effect effect;
};

struct Issuer {
  std::vector<Store> stores;
  int groups;
};

// A store reads shared memory when it is waited for, and reaches global memory when the block ends or a thread finishes
// its stores.
struct Stores {
  std::vector<Issuer> threads;
  Stamp warps[kMaxWarps];
  std::vector<uint8_t> data;
  Copy read[3];  // by effect, with `shared` as an offset into `data`
};
thread_local Stores stores;

void issue_store(Copy copy, Effect effect = kReplace) {
  Stamp& stamp = stores.warps[self->warp];
  if (stamp.time++ == 0) stamp.agent = new_agent("an asynchronous store");
  copy.erase(std::remove_if(copy.begin(), copy.end(), [](const Run& run) { return !run.global; }), copy.end());
  for (const Run& run : copy) {
    record_read(run.shared, run.bytes, stamp);
    if (effect == kReplace) memset(run.global, kPoison, run.bytes);
  }
  Issuer& issuer = stores.threads[self->id];
  issuer.stores.push_back({std::move(copy), issuer.groups, stamp, self->site, effect});
}

}  // namespace

void store_wait(int pending) {
  Issuer& issuer = stores.threads[self->id];
  auto store = issuer.stores.begin();
  for (; store != issuer.stores.end() && store->group < issuer.groups - pending; ++store) {
    for (const Run& run : store->copy) {
      const uint8_t* from = shared_bytes + run.shared - kSharedBase;
      stores.read[store->effect].push_back({uint32_t(stores.data.size()), run.bytes, run.global});
      stores.data.insert(stores.data.end(), from, from + run.bytes);
    }
    acquire(self->warp, store->stamp);
  }
  issuer.stores.erase(issuer.stores.begin(), store);
}

void reset_stores() {
  stores = {};
  stores.threads.resize(block->thread_count);
}

void thread_left_stores() {
  const Issuer& issuer = stores.threads[self->id];
  if (!issuer.stores.empty()) fault("it exits, but has not waited for the store @%x", issuer.stores[0].site);
}

void finish_stores() {
  for (const Run& run : stores.read[kReplace]) memcpy(run.global, &stores.data[run.shared], run.bytes);
  for (const Run& run : stores.read[kAddFloats]) {
    const float* terms = reinterpret_cast<const float*>(&stores.data[run.shared]);
    for (uint32_t i = 0; i < run.bytes / 4; ++i) reinterpret_cast<float*>(run.global)[i] += terms[i];
  }
  for (const Run& run : stores.read[kAddBf16]) {
    const uint32_t* terms = reinterpret_cast<const uint32_t*>(&stores.data[run.shared]);
    uint32_t* sums = reinterpret_cast<uint32_t*>(run.global);
    for (uint32_t i = 0; i < run.bytes / 4; ++i) sums[i] = sennit::fma_bf16(terms[i], 0x3f803f80, sums[i]);
  }
  for (Copy& copy : stores.read) copy.clear();
  stores.data.clear();
}

}  // namespace emulator

using namespace emulator;

void sennit::tma_load(uint32_t shared, const TensorMap& map, int x, int y, int z, int w, Mbarrier& barrier) {
  ENTER();
  issue_load(box_copy("tma_load", shared, map_of(map, x), x, y, z, w), barrier);
}

void sennit::tma_store(const TensorMap& map, int x, int y, int z, int w, uint32_t shared) {
  ENTER();
  if (std::min({x, y, z, w}) < 0) fault("tma_store at (%d, %d, %d, %d): only loads may start below 0", x, y, z, w);
  issue_store(box_copy("tma_store", shared, map_of(map, x), x, y, z, w));
}

void sennit::tma_add(const TensorMap& map, int x, int y, int z, int w, uint32_t shared) {
  ENTER();
  if (std::min({x, y, z, w}) < 0) fault("tma_add at (%d, %d, %d, %d): only loads may start below 0", x, y, z, w);
  issue_store(box_copy("tma_add", shared, map_of(map, x), x, y, z, w), kAddBf16);
}

void sennit::tma_prefetch(const TensorMap& map, int x, int, int, int) {
  ENTER();
  map_of(map, x);
}

void sennit::bulk_load(uint32_t shared, const void* global, int bytes, Mbarrier& barrier) {
  ENTER();
  issue_load(bulk_copy("bulk_load", shared, global, bytes), barrier);
}

void sennit::bulk_store(void* global, uint32_t shared, int bytes) {
  ENTER();
  issue_store(bulk_copy("bulk_store", shared, global, bytes));
}

void sennit::bulk_add(float* global, uint32_t shared, int bytes) {
  ENTER();
  issue_store(bulk_copy("bulk_add", shared, global, bytes), kAddFloats);
}

void sennit::bulk_prefetch(const void* global, int bytes) {
  ENTER();
  check_run("bulk_prefetch", global, bytes);
}

void sennit::store_commit() { ++stores.threads[self->id].groups; }

void sennit::store_finish() {
  emulator::store_wait(0);
  finish_stores();
}
