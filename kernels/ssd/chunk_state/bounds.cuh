// A run of tokens between two offsets. Each block checks only the offsets that it reads, so a fault spoils its result
// and no other.
#pragma once

#include "faults/checks.cuh"
#include "ssd/params.cuh"

namespace sennit::ssd {

struct Bounds {
  Integer offsets[2];
  int index;

  SENNIT_DEVICE Bounds(const DenseArray& of, int run) : index(run) {
#pragma unroll
    for (int i = 0; i < 2; ++i) offsets[i].fetch(of, index + i);
  }

  // These two count only if the run is valid.
  SENNIT_DEVICE int begin() const { return offsets[0].low; }
  SENNIT_DEVICE int end() const { return offsets[1].low; }

  // Whether the run lies among the tokens, and has at most `longest`. If not, a thread that `reports` does so, with
  // `kind` for a bad offset.
  SENNIT_DEVICE bool check(const DenseArray& of, int tokens, int longest, const FaultSite& site, int kind,
                           bool reports) const {
    const uint64_t first = offsets[0].value(of), last = offsets[1].value(of), limit = tokens;
    if ((first <= last) & (last <= limit) & (end() <= begin() + int64_t{longest})) return true;
    if (!reports) return false;
    Fault fault{kFaultLongChunk, index, int64_t(last - first), 0, longest};
    if (first > last || last > limit) fault = {kind, index + 1, int64_t(last), int64_t(first), tokens};
    if (first > limit) fault = {kind, index, int64_t(first), 0, tokens};
    report(site, fault);
    return false;
  }
};

}  // namespace sennit::ssd
