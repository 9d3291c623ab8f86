// The merge for every GPU.
#include "attention/cache/merge.cuh"

namespace sennit::attention::cache {

SENNIT_KERNEL(kMergeThreads, 1) cache_merge(SENNIT_PARAMS(CacheMergeParams) p) {
  merge(p, [] {});
}

}  // namespace sennit::attention::cache
