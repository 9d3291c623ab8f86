// Checks one sequence's indices into a cache. A sequence that is refused stores nothing, and its results are NaN.
#pragma once

#include "attention/cache/slots.cuh"
#include "faults/checks.cuh"

namespace sennit::attention::cache {

// What a thread has found. It keeps its first fault.
struct Finding {
  int kind = -1;
  int value = 0;
  int place = 0;

  SENNIT_DEVICE void note(bool is_fault, Finding found) { *this = is_fault & (kind < 0) ? found : *this; }
  SENNIT_DEVICE explicit operator bool() const { return kind >= 0; }
};

SENNIT_DEVICE bool has_room(const CacheSlots& c, int filled) {
  return uint32_t(filled) <= uint32_t(c.capacity - c.added);
}

// Of the faults that one thread sees by itself.
SENNIT_DEVICE Finding own_fault(const CacheSlots& c, int sequence, int home) {
  const int filled = given_count(c, sequence), pad = c.leftpad ? c.leftpad[sequence] : 0;
  Finding finding;
  finding.note(c.entries && home >= c.entry_count, {kFaultRow, home});
  finding.note(pad < 0, {kFaultPad, pad});
  finding.note(!has_room(c, filled), {kFaultFilled, filled, c.added});
  return finding;
}

// The columns of the block table that a sequence with `given` slots needs. It writes those from `written` on.
struct Columns {
  uint32_t first, written, end;
};

SENNIT_DEVICE Columns columns_of(const CacheSlots& c, int given) {
  const uint32_t filled = has_room(c, given) ? given : 0, end = has_room(c, given) ? given + c.added : 0;
  const uint32_t size = max(c.page_size, 1), first = min(max(int(end) - c.reach, 0), int(filled));
  return {first / size, filled / size, (end + size - 1) / size};
}

// Looks for a page that one sequence writes and another needs. In the same column, as with a common prefix, it is the
// writer's fault. In any other it is found by the one that needs it, since the writer would have to read the whole
// table.
SENNIT_DEVICE void find_shared_page(Finding& finding, const CacheSlots& c, int sequence, Columns own) {
  constexpr int kAtOnce = 8;
  const uint32_t each = uint32_t(c.added + c.page_size - 2) / c.page_size + 1, all = each * c.sequences;
  // Each thread of a team takes some of the written pages. If there are few, several teams divide the columns.
  uint32_t team = blockDim.x, teams = 1;
  while (team >= 2 * all) team /= 2, teams *= 2;
  const auto page_at = [&](uint32_t row, uint32_t column, bool is_wanted) {
    const int page = c.block_table[row * c.pages + (is_wanted ? column : 0)];
    return is_wanted ? page : -1;
  };
#pragma unroll 1
  for (uint32_t first = threadIdx.x / teams; first < all; first += kAtOnce * team) {
    // A load may queue behind the block's copies for microseconds, so there are two rounds of them and no branch.
    const auto number = [&](int i) { return min(int(first + i * team), int(all - 1)); };
    int given[kAtOnce], written[kAtOnce];
    uint32_t written_at[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) given[i] = given_count(c, number(i) / each);
    int shared = -1;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t other = number(i) / each, step = number(i) % each, column = own.written + step;
      const Columns its = columns_of(c, given[i]);
      const bool pads = (given[i] == 0) & (page_at(other, 0, true) < 0);
      written_at[i] = its.written + step, written[i] = page_at(other, written_at[i], written_at[i] < its.end);
      written[i] = pads ? -1 : written[i];
      const bool both_need = (other != sequence) & (column < own.end) & (column >= its.first) & (column < its.end);
      const int page = page_at(other, column, both_need);
      shared = both_need & !pads & (page == page_at(sequence, column, both_need)) ? page : shared;
    }
#pragma unroll 4
    for (uint32_t column = own.first + threadIdx.x % teams; column < own.end; column += teams) {
      const int page = page_at(sequence, column, true);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) shared = (written[i] == page) & (written_at[i] != column) ? page : shared;
    }
    finding.note(shared >= 0, {kFaultSharedPage, shared});
  }
}

// Whether the sequence is refused. All threads of a block call it together. With `writes` it also compares the places
// of the new keys with the other sequences'.
SENNIT_DEVICE bool judge(const CacheSlots& c, int sequence, bool writes, bool reports) {
  const int home = home_of(c, sequence);
  if (is_padding(c, sequence, home)) return false;
  Finding finding = own_fault(c, sequence, home);
  bool is_refused = bool(finding);
  if (!is_refused && c.block_table) {
    const Columns own = columns_of(c, given_count(c, sequence));
    // One warp may have thousands of pages to read, so it waits for many at once.
    constexpr int kAtOnce = 16;
#pragma unroll 1
    for (uint32_t first = own.first + threadIdx.x; first < own.end; first += kAtOnce * blockDim.x) {
      const auto column = [&](int i) { return min(int(first + i * blockDim.x), int(own.end - 1)); };
      int pages[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) pages[i] = c.block_table[sequence * c.pages + column(i)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) finding.note(!is_valid(c, pages[i]), {kFaultPage, pages[i], column(i)});
    }
    is_refused = any_in_block(bool(finding));
    if (!is_refused && writes) find_shared_page(finding, c, sequence, own), is_refused = any_in_block(bool(finding));
  } else if (!is_refused && c.entries && writes) {
#pragma unroll 8
    for (int other = threadIdx.x; other < c.sequences; other += blockDim.x) {
      finding.note((c.entries[other] == home) & (other != sequence), {kFaultSharedRow, home});
    }
    is_refused = any_in_block(bool(finding));
  }
  if (reports && finding) {
    const int bound = finding.kind == kFaultFilled ? c.capacity : c.entry_count;
    report(c.faults, {finding.kind, sequence, finding.value, finding.place, bound});
  }
  return is_refused;
}

}  // namespace sennit::attention::cache
