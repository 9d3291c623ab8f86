// A warpgroup's products, and its share of the registers.
//
// Each warp works out its 16 rows when it issues the product, but the result is held back until the wait: till then the
// accumulators hold NaN, the A registers must not change, and the operands in shared memory count as being read.
#include "primitives/wgmma.cuh"

#include <string.h>

#include <algorithm>
#include <tuple>

#include "memory.h"
#include "primitives/math.cuh"
#include "races.h"

namespace emulator {
namespace {

using sennit::bits_float, sennit::float_bits, sennit::fp16_to_float, sennit::low_bf16;

constexpr int kWidest = 256;

// An accumulator in flight holds this NaN plus its index in `Lane::results`.
constexpr uint32_t kInFlight = 0x7fd50000;

struct Result {
  float* accumulator;
  float value;
  uint32_t product;  // the last to write it, counted from 1
};

struct HeldOperand {
  const uint32_t* registers;
  uint32_t values[4], product;
};

struct Lane {
  std::vector<Result> results;
  std::vector<HeldOperand> operands;
};

struct WarpState {
  uint32_t issued;
  std::vector<uint32_t> groups;  // `issued` at each commit
  bool fenced;
  int registers;
};

struct Issued {
  Product product;
  Site site;
};

struct Warpgroup {
  int agent;
  std::vector<Issued> products;
  Sleepers sleepers;
};

struct Products {
  std::vector<Lane> lanes;
  WarpState warps[kMaxWarps];
  Warpgroup groups[kMaxWarps / 4];
  int spare_registers;  // for each lane of a warp
  Sleepers growing;
};
thread_local Products state;

bool same(const Product& x, const Product& y) {
  auto fields = [](const Product& p) {
    return std::tie(p.n, p.sign, p.a_outer_major, p.b_outer_major, p.fp16, p.add, p.a, p.b);
  };
  return fields(x) == fields(y);
}

float widened(uint16_t bits, bool fp16) { return fp16 ? fp16_to_float(bits) : low_bf16(bits); }

// Reads `count` rows of A or columns of B, from `first` on, into to[k][row or column].
void read_operand(float (*to)[kWidest], uint64_t descriptor, bool outer_major, bool fp16, int first, int count,
                  Stamp stamp) {
  constexpr uint64_t kField = 0x3fff;
  if ((descriptor & ~(kField | kField << 16 | kField << 32)) != 1ull << 62) {
    fault("descriptor %#lx: only the 128-byte swizzle with no base offset is emulated", descriptor);
  }
  const uint32_t start = (descriptor & kField) << 4;
  const uint32_t leading = (descriptor >> 16 & kField) << 4, stride = (descriptor >> 32 & kField) << 4;
  const int row_bytes = outer_major ? std::min(2 * (first + count), 128) : 32;
  if (start % 1024 + row_bytes > 128 || stride % 1024 || (outer_major && count > 64 && leading % 1024)) {
    fault(
        "descriptor %#lx: the operand must start in the first row of a 1024-byte swizzle pattern, fit in the rest of "
        "that row, and go on in steps of whole patterns",
        descriptor);
  }
  auto eight = [&](uint32_t address, float* to, int step) {
    uint16_t values[8];
    memcpy(values, shared_pointer("a wgmma operand", swizzled(address), 16, 16), 16);
    record_read(swizzled(address), 16, stamp);
    for (int i = 0; i < 8; ++i) to[i * step] = widened(values[i], fp16);
  };
  for (int o = first; o < first + count; o += outer_major ? 8 : 1) {
    for (int k = 0; k < 16; k += outer_major ? 1 : 8) {
      if (outer_major) {
        eight(start + o / 64 * leading + o % 64 * 2 + k / 8 * stride + k % 8 * 128, &to[k][o - first], 1);
      } else {
        eight(start + o / 8 * stride + o % 8 * 128 + 2 * k, &to[k][o - first], kWidest);
      }
    }
  }
}

void accumulate(Lane& lane, float* accumulator, float term, bool add, uint32_t product) {
  uint32_t index = float_bits(*accumulator) - kInFlight;
  if (index >= lane.results.size() || lane.results[index].accumulator != accumulator) {
    index = lane.results.size();
    lane.results.push_back({accumulator, *accumulator, 0});
    *accumulator = bits_float(kInFlight + index);
  }
  Result& result = lane.results[index];
  result.value = add ? result.value + term : term;
  result.product = product;
}

struct Operands {
  Product product;
  float* d;
  const uint32_t* a;
};

void issue(Operands** lanes) {
  const Product& product = lanes[0]->product;
  WarpState& warp = state.warps[self->warp];
  Warpgroup& group = state.groups[self->warp / 4];
  if (!warp.fenced) fault("the first wgmma needs a wgmma_fence() before it");
  if (group.products.empty()) group.agent = new_agent("a wgmma");
  if (warp.issued == group.products.size()) group.products.push_back({product, self->site});
  const Issued& first = group.products[warp.issued];
  for (int l = 0; l < 32; ++l) {
    if (!same(lanes[l]->product, first.product)) fault("the warpgroup's threads differ on the wgmma @%x", first.site);
  }
  const Stamp stamp{group.agent, ++warp.issued};
  wake(group.sleepers);

  Lane* held = &state.lanes[32 * self->warp];
  float a[16][kWidest], b[16][kWidest];
  read_operand(b, product.b, product.b_outer_major, product.fp16, 0, product.n, stamp);
  if (!lanes[0]->a) read_operand(a, product.a, product.a_outer_major, product.fp16, self->warp % 4 * 16, 16, stamp);
  for (int l = 0; l < 32 && lanes[l]->a; ++l) {
    const uint32_t* r = lanes[l]->a;
    held[l].operands.push_back({r, {r[0], r[1], r[2], r[3]}, stamp.time});
    for (int i = 0; i < 4; ++i) {
      const int row = l / 4 + i % 2 * 8, k = l % 4 * 2 + i / 2 * 8;
      a[k][row] = widened(r[i], product.fp16), a[k + 1][row] = widened(r[i] >> 16, product.fp16);
    }
  }
  for (int row = 0; row < 16; ++row) {
    float sums[kWidest] = {};
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < product.n; ++n) sums[n] += a[k][row] * product.sign * b[k][n];
    }
    for (int n = 0; n < product.n; ++n) {
      const int l = row % 8 * 4 + n % 8 / 2;
      accumulate(held[l], lanes[l]->d + n / 8 * 4 + row / 8 * 2 + n % 2, sums[n], product.add, stamp.time);
    }
  }
}

void retire(Lane& lane, uint32_t last, const Warpgroup& group) {
  size_t kept = 0;
  for (size_t i = 0; i < lane.results.size(); ++i) {
    const Result result = lane.results[i];
    if (float_bits(*result.accumulator) != kInFlight + i) {
      fault("an accumulator was written before the wait for the wgmma @%x", group.products[result.product - 1].site);
    }
    *result.accumulator = result.product <= last ? result.value : bits_float(kInFlight + kept);
    if (result.product > last) lane.results[kept++] = result;
  }
  lane.results.resize(kept);
  auto operand = lane.operands.begin();
  for (; operand != lane.operands.end() && operand->product <= last; ++operand) {
    if (memcmp(operand->registers, operand->values, 16)) {
      fault("A registers were reused before the wait for the wgmma @%x", group.products[operand->product - 1].site);
    }
  }
  lane.operands.erase(lane.operands.begin(), operand);
}

}  // namespace

void wgmma(Product product, float* d, const uint32_t* a) {
  ENTER();
  Operands mine{product, d, a};
  warp_instruction("wgmma", mine, issue);
}

void wgmma_wait(int pending) {
  ENTER();
  if (gather_warp("wgmma_wait", nullptr)) release_warp();
  WarpState& warp = state.warps[self->warp];
  Warpgroup& group = state.groups[self->warp / 4];
  const uint32_t last = int(warp.groups.size()) > pending ? warp.groups.end()[-1 - pending] : 0;
  // A product ends for the whole warpgroup at once.
  const WarpState* four = &state.warps[self->warp & ~3];
  while (std::any_of(four, four + 4, [&](const WarpState& other) { return other.issued < last; })) {
    sleep(group.sleepers, [] { return "for the rest of the warpgroup to issue its wgmma"; });
  }
  retire(state.lanes[self->id], last, group);
  if (last) acquire(self->warp, Stamp{group.agent, last});
}

void set_registers(int count, bool grow) {
  ENTER();
  if (count < 24 || count > 256 || count % 8) fault("%d registers: it must be a multiple of 8 from 24 to 256", count);
  if (!gather_warp("a change of registers", nullptr)) return;
  int& registers = state.warps[self->warp].registers;
  if (grow ? count < registers : count > registers) {
    fault("cannot %s from %d registers to %d", grow ? "grow" : "shrink", registers, count);
  }
  while (count - registers > state.spare_registers) {
    sleep(state.growing, [&] { return format("to grow from %d registers to %d", registers, count); });
  }
  state.spare_registers -= count - registers;
  registers = count;
  wake(state.growing);
  release_warp();
}

void reset_products() {
  state = {};
  state.lanes.resize(block->thread_count);
  // The most that the launch bounds allow.
  const int threads = (block->kernel.threads + 127) / 128 * 128 * std::max(block->kernel.min_blocks, 1);
  for (WarpState& warp : state.warps) warp.registers = std::min(65536 / threads / 8 * 8, 256);
}

void thread_left_products() {
  const Lane& lane = state.lanes[self->id];
  if (lane.results.empty()) return;
  const Site site = state.groups[self->warp / 4].products[lane.results[0].product - 1].site;
  fault("it exits, but has not waited for the wgmma @%x", site);
}

}  // namespace emulator

using namespace emulator;

void sennit::wgmma_fence() {
  ENTER();
  if (gather_warp("wgmma_fence", nullptr)) release_warp();
  state.warps[self->warp].fenced = true;
}

void sennit::wgmma_commit() {
  ENTER();
  if (!gather_warp("wgmma_commit", nullptr)) return;
  WarpState& warp = state.warps[self->warp];
  warp.groups.push_back(warp.issued);
  release_warp();
}
