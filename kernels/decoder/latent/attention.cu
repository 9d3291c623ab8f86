// Causal attention of many heads on one latent for each token, which is both key and value.
//
// A block owns 16 heads of one token, and one split of its keys. The heads are the rows of its products, so a step and
// a prefill are the same work. In each turn a warp scores 8 of 32 keys, and then sums a quarter of the latent's
// columns.
#include "decoder/batch/rows.cuh"
#include "decoder/latent/params.cuh"
#include "decoder/latent/tile.cuh"
#include "faults/checks.cuh"
#include "primitives/async_copy.cuh"
#include "primitives/vote.cuh"

namespace sennit::decoder::latent {

constexpr int kWarps = kLatentThreads / 32;
constexpr int kStrips = kMostRank / 8 / kWarps;  // of 8 columns, in one warp
constexpr float kNoScore = -1e30f;

// The 4 threads of a row copy its two parts, and zeros after them. A row that is not present is all zeros.
SENNIT_DEVICE void request_row(const LatentParams& p, const Rows& tile, const TokenRows (&from)[2], Place place,
                               int head, bool present) {
  const int size = element_bytes(p.dtype), first_bytes = p.rank * size;
  const uint8_t *first = address_of(from[0], place, head), *second = address_of(from[1], place, head) - first_bytes;
  const uint32_t target = shared_address(tile.at(threadIdx.x / 4));
  for (int at = threadIdx.x % 4 * 16; at < tile.width * size; at += 64) {
    copy_async(target + at, (at < first_bytes ? first : second) + at, present && at < p.width * size);
  }
}

// sums += weights latents, for this warp's strips.
SENNIT_DEVICE void add_weighted(float (&sums)[kStrips][4], const float (&weights)[4][4], const Rows& keys, int rank) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 8;
  if (keys.dtype == kFloat32) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll 1
      for (int owner = 0; owner < 4; ++owner) {
        const float* latent = reinterpret_cast<const float*>(keys.at(i / 2 * 8 + 2 * owner + i % 2, first));
        const int source = (lane & ~3) + owner;
        const float weight[2] = {shuffle(weights[i / 2][i % 2], source), shuffle(weights[i / 2][i % 2 + 2], source)};
#pragma unroll
        for (int j = 0; j < 4 * kStrips; ++j) {
          const int column = j / 4 * 8 * kWarps;
          if (first + column < rank) sums[j / 4][j % 4] += weight[j % 4 / 2] * latent[column + sum_column(j)];
        }
      }
    }
    return;
  }
  uint32_t packed[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    packed[i / 4][i % 4] = pack_pair(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1], keys.dtype);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    if (first + strip * 8 * kWarps >= rank) break;
    uint32_t latents[4];
    load_matrices_transposed(latents, shared_address(keys.at(lane, first)) + strip * 16 * kWarps);
    mma_in(keys.dtype, sums[strip], packed[0], latents[0], latents[1]);
    mma_in(keys.dtype, sums[strip], packed[1], latents[2], latents[3]);
  }
}

SENNIT_KERNEL(kLatentThreads, 3) decoder_latent(SENNIT_PARAMS(LatentParams) p) {
  const Rows queries = {&shared_memory<uint8_t>(), (p.width + 31) / 32 * 32, p.dtype},
             keys = queries.from(kLatentHeads);
  float* scores = reinterpret_cast<float*>(keys.at(kLatentKeys));
  // The latest tokens have the most keys, so they start first.
  const int token = gridDim.x - 1 - blockIdx.x, first_head = blockIdx.y * kLatentHeads, warp = threadIdx.x / 32;
  const int own_row = threadIdx.x / 4, sequence = sequence_of(p.rows, token), home = p.rows.homes[sequence];
  const int start = p.rows.starts[sequence];
  const int last = min(p.rows.ends[sequence], p.rows.lengths[sequence] + token - first_token(p.rows, sequence) + 1);
  const int share = (last - start + kLatentKeys * p.splits - 1) / (kLatentKeys * p.splits) * kLatentKeys;
  const int begin = start + blockIdx.z * share, end = min(begin + share, last);
  if (begin < end && own_row < kLatentHeads) {
    request_row(p, queries, p.queries, {0, token}, first_head + own_row, first_head + own_row < p.heads);
  }

  float sums[kStrips][4] = {}, top[2] = {kNoScore, kNoScore}, total[2] = {};
  bool is_lost = false;
#pragma unroll 1
  for (int first = begin; first < end; first += kLatentKeys) {
    const int key = min(first + own_row, end - 1);
    const Place place = place_of(p.rows, home, key);
    const bool is_valid = place.page >= 0 && place.page < p.rows.pages;
    if (!is_valid) report(p.faults, {kFaultTable, home, place.page, key / p.rows.page_size, p.rows.pages});
    is_lost |= !is_valid;
    request_row(p, keys, p.keys, place, 0, is_valid && first + own_row < end);
    copy_commit();
    copy_wait<0>();
    sync_block();

    float own[4] = {};
    add_product(own, queries, keys.from(8 * warp));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 8 * warp + sum_column(i);
      scores[sum_row(i) * kScorePitch + column] = first + column < end ? own[i] * (p.scale * kLog2E) : 2 * kNoScore;
    }
    sync_block();

    float weights[4][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = top[half];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float score = scores[sum_row(2 * half) * kScorePitch + i / 2 * 8 + sum_column(i)];
        highest = fmaxf(highest, weights[i / 2][2 * half + i % 2] = score);
      }
      highest = fmaxf(highest, shuffle_xor(highest, 1));
      highest = fmaxf(highest, shuffle_xor(highest, 2));
      const float kept = fast_exp2(top[half] - highest);
      top[half] = highest;
      total[half] *= kept;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& weight = weights[i / 2][2 * half + i % 2];
        total[half] += weight = fast_exp2(weight - highest);
      }
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) sums[i / 2][2 * half + i % 2] *= kept;
    }
    add_weighted(sums, weights, keys, p.rank);
    sync_block();
  }

  const float unit = any_in_block(is_lost) ? bits_float(0x7fc00000) : 1.0f;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float weight = sum_lanes<1, 4>(total[half]), factor = begin < end ? unit * fast_reciprocal(weight) : 0.0f;
    const int head = first_head + sum_row(2 * half);
    if (head >= p.heads) continue;
    const int64_t part = (int64_t{token} * p.heads + head) * p.splits + blockIdx.z;
    if (p.splits > 1 && warp == 0 && threadIdx.x % 4 == 0)
      p.sizes[part] = begin < end ? top[half] + fast_log2(weight) : kNoScore;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int column = (strip * kWarps + warp) * 8 + sum_column(0);
      const float pair[2] = {sums[strip][2 * half] * factor, sums[strip][2 * half + 1] * factor};
      if (column >= p.rank) continue;
      store_run(p.splits > 1 ? p.parts : p.out, part * p.rank + column, p.splits > 1 ? kFloat32 : p.dtype, pair);
    }
  }
}

// A block joins the splits of one head of one token, and a thread owns 4 columns.
SENNIT_KERNEL(kLatentThreads, 1) decoder_latent_merge(SENNIT_PARAMS(LatentParams) p) {
  static_assert(4 * kLatentThreads >= kMostRank);
  const int64_t row = blockIdx.x;
  const int column = 4 * threadIdx.x;
  if (column >= p.rank) return;
  float top = kNoScore, total = 0.0f, sums[4] = {};
#pragma unroll 8
  for (int split = 0; split < p.splits; ++split) top = fmaxf(top, p.sizes[row * p.splits + split]);
#pragma unroll 8
  for (int split = 0; split < p.splits; ++split) {
    float part[4];
    read_floats(part, p.parts + (row * p.splits + split) * p.rank + column);
    const float weight = fast_exp2(p.sizes[row * p.splits + split] - top);
    total += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(weight, part[i], sums[i]);
  }
#pragma unroll
  for (float& sum : sums) sum *= fast_reciprocal(total);
  store_run(p.out, row * p.rank + column, p.dtype, sums);
}

}  // namespace sennit::decoder::latent
