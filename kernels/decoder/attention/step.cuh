// Attention for one new token of each row, in bf16 or fp16, from the raw projections to the gated output.
//
// Block (row, heads, split) takes up to eight query heads of one key head over some of the old keys, and its warps take
// turns with 16 keys each. Keys are the rows of an mma and heads its columns, so a warp keeps few sums:
//   S^T = K Q^T      O^T += V^T P^T
// A warp asks for its first keys before the wait, and for the next ones as soon as it has read them.
#pragma once

#include "decoder/attention/shaping.cuh"
#include "decoder/batch/rows.cuh"
#include "primitives/async_copy.cuh"

namespace sennit::decoder {

constexpr int kAttendWarps = kAttendThreads / 32;
constexpr float kNoScore = -__builtin_inff();

// Each warp's keys and values follow it.
struct alignas(128) AttendHeader {
  HeadTables tables;
  uint16_t heads[kAttendHeads + 2][kLargestHead + 8];  // the queries, the new key and the new value
  float statistics[kAttendWarps][kAttendHeads][2];
};
static_assert(sizeof(AttendHeader) == kAttendHeaderBytes);

// 16 keys or values. Piece c of row r lies at place c ^ (r % 8).
template <int Size>
struct KeyTile {
  static constexpr int kPieces = Size / kRun, kBytes = kWarpKeys * Size * 2;
  uint32_t address;

  SENNIT_DEVICE uint32_t at(int row, int piece) const { return address + row * Size * 2 + (piece ^ row % 8) * 16; }

  // Lane l gives the address of row l % 16. Rows from `count` on become zeros.
  SENNIT_DEVICE void request(const uint8_t* own_row, int count, int size) const {
    if (count > 0) {
#pragma unroll
      for (int i = 0; i < kWarpKeys * kPieces; i += 32) {
        const int row = (i + threadIdx.x % 32) / kPieces, piece = threadIdx.x % kPieces;
        const uint64_t source = shuffle(reinterpret_cast<uint64_t>(own_row), row) + 16 * piece;
        copy_async(at(row, piece), reinterpret_cast<const void*>(source), row < count && piece * kRun < size);
      }
    }
    copy_commit();
  }
};

template <class Order, int Size>
SENNIT_DEVICE void attend_step(const AttendStepParams& p, int dtype) {
  using Tile = KeyTile<Size>;
  constexpr int kNewKey = kAttendHeads, kNewValue = kAttendHeads + 1, kRound = kAttendWarps * kWarpKeys;
  Order::release();
  AttendHeader& header = shared_memory<AttendHeader>();
  const Shaping& s = p.shaping;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = blockIdx.z, split = blockIdx.y;
  const int group = s.heads / s.key_heads, bundles = (group + kAttendHeads - 1) / kAttendHeads;
  const int key_head = blockIdx.x / bundles, bundle = blockIdx.x % bundles;
  const int first_head = key_head * group + bundle * kAttendHeads,
            heads = min(group - bundle * kAttendHeads, kAttendHeads);
  const int slot = p.rows.slots[row], start = p.rows.starts[row], length = p.rows.lengths[row];
  const int position = p.rows.positions[row];
  const int share = ((length - start + kRound - 1) / kRound + gridDim.y - 1) / gridDim.y * kRound;
  const int begin = start + split * share, end = min(begin + share, length);
  const auto part_of = [&](int head, int part) {
    return (int64_t{row} * s.heads + first_head + head) * p.parts.count + part;
  };
  // The last split has the fewest old keys, so it also takes the new one.
  const bool is_last = split == gridDim.y - 1, present = lane * kRun < s.size;
  if (slot < 0 || (!is_last && begin >= end)) {
    Order::wait();
    if (threadIdx.x < heads) write_floats(p.parts.statistics + 2 * part_of(threadIdx.x, split), {kNoScore, 0.0f});
    return;
  }

  uint8_t* const tiles = reinterpret_cast<uint8_t*>(&header + 1);
  const Tile keys{shared_address(tiles) + warp * 2 * Tile::kBytes}, values{keys.address + Tile::kBytes};
  const auto own_place = [&](int first) { return place_of(p.rows, row, min(first + lane % kWarpKeys, length)); };
  int first = begin + warp * kWarpKeys;
  Place place = own_place(first);
  keys.request(address_of(p.keys, place, key_head), end - first, s.size);
  values.request(address_of(p.values, place, key_head), end - first, s.size);
  const Place new_place = place_of(p.rows, row, length);
  fill_tables(header.tables, s, position);
  // A warp takes two queries. The last two warps also take the new key and the new value.
  const uint16_t* sources[3];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int64_t head = int64_t{row} * s.heads + first_head + warp + i * kAttendWarps;
    sources[i] = pinned(static_cast<const uint16_t*>(p.q) + head * s.query_pitch + lane * kRun);
  }
  sources[2] = pinned(static_cast<const uint16_t*>(warp % 2 ? p.v : p.k) +
                      (int64_t{row} * s.key_heads + key_head) * s.size + lane * kRun);
  sync_block();

  Order::wait();
  const bool takes[3] = {warp < heads, warp + kAttendWarps < heads, is_last && warp >= 2};
  Run<kRun> runs[3];
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (takes[i] && present) runs[i].fetch(sources[i], 0, dtype);
  }
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (i == 2 && !takes[i]) break;
    uint16_t* own = header.heads[i < 2 ? warp + i * kAttendWarps : kNewKey + warp % 2];
    float x[kRun];
    runs[i].unpack(x, dtype);
    if (takes[i] && (i < 2 || warp == 2)) shape_head(x, own, header.tables, s, i == 2, dtype);
    store_run(own, lane * kRun, dtype, x);
  }
  sync_block();

  uint32_t queries[Size / 8];
#pragma unroll
  for (int i = 0; i < Size / 8; ++i) {
    queries[i] = *reinterpret_cast<const uint32_t*>(&header.heads[lane / 4][8 * i + lane % 4 * 2]);
  }
  // A lane has two heads, and keys or features l / 4 and l / 4 + 8 of each 16.
  const float scale = p.scale * kLog2E;
  float sums[Size / 16][4] = {}, largest[2] = {kNoScore, kNoScore}, totals[2] = {};
#pragma unroll 1
  for (; first < end; first += kRound) {
    place = own_place(first + kRound);
    copy_wait<1>();
    sync_warp();
    float scores[2][4] = {};
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      load_matrices(a, keys.at(lane % 16, 2 * i + lane / 16));
      mma_in(dtype, scores[i % 2], a, queries[2 * i], queries[2 * i + 1]);
    }
    sync_warp();
    keys.request(address_of(p.keys, place, key_head), end - first - kRound, s.size);

    float weights[4], kept[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = first + lane / 4 + i / 2 * 8 < end ? (scores[0][i] + scores[1][i]) * scale : kNoScore;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float most = fmaxf(largest[h], fmaxf(weights[h], weights[h + 2]));
#pragma unroll
      for (int bit = 4; bit < 32; bit *= 2) most = fmaxf(most, shuffle_xor(most, bit));
      kept[h] = fast_exp2(largest[h] - most);
      weights[h] = fast_exp2(weights[h] - most), weights[h + 2] = fast_exp2(weights[h + 2] - most);
      totals[h] = fmaf(totals[h], kept[h], weights[h] + weights[h + 2]);
      largest[h] = most;
    }
    const uint32_t low = transpose_matrix(pack_pair(weights[0], weights[1], dtype));
    const uint32_t high = transpose_matrix(pack_pair(weights[2], weights[3], dtype));
    copy_wait<1>();
    sync_warp();
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      load_matrices_transposed(a, values.at(lane % 8 + lane / 16 * 8, 2 * i + lane / 8 % 2));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i][j] *= kept[j % 2];
      mma_in(dtype, sums[i], a, low, high);
    }
    sync_warp();
    values.request(address_of(p.values, place, key_head), end - first - kRound, s.size);
  }
  copy_wait<0>();

  // A warp's tiles now take its sums, [heads, kPitch].
  constexpr int kPitch = Size + 4;
  const auto sums_of = [&](int w, int head) {
    return reinterpret_cast<float*>(tiles + w * 2 * Tile::kBytes) + head * kPitch;
  };
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int head = lane % 4 * 2 + h;
    const float total = sum_lanes<4, 32>(totals[h]);
    if (lane < 4) write_floats(header.statistics[warp][head], {largest[h], total});
#pragma unroll
    for (int i = 0; i < Size / 8; ++i) sums_of(warp, head)[8 * i + lane / 4] = sums[i / 2][i % 2 * 2 + h];
  }
  sync_block();
  for (int i = threadIdx.x; i < heads * (Size / 4); i += kAttendThreads) {
    const int head = i / (Size / 4), column = i % (Size / 4) * 4;
    float most = kNoScore, total = 0.0f, sum[4] = {};
#pragma unroll
    for (int w = 0; w < kAttendWarps; ++w) most = fmaxf(most, header.statistics[w][head][0]);
#pragma unroll
    for (int w = 0; w < kAttendWarps; ++w) {
      const float own = header.statistics[w][head][0], weight = own == kNoScore ? 0.0f : fast_exp2(own - most);
      float share[4];
      read_floats(share, sums_of(w, head) + column);
      total = fmaf(header.statistics[w][head][1], weight, total);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[j] = fmaf(share[j], weight, sum[j]);
    }
    if (column == 0) write_floats(p.parts.statistics + 2 * part_of(head, split), {most, total});
    if (column < s.size) write_floats(p.parts.sums + part_of(head, split) * s.size + column, sum);
  }
  if (!is_last) return;

  // The new key is a part of its own, and joins the cache.
  float key[kRun] = {}, value[kRun], query[kRun] = {};
  if (present) load_run(key, header.heads[kNewKey], lane * kRun, dtype);
  if (present) load_run(value, header.heads[kNewValue], lane * kRun, dtype);
  for (int head = warp; head < heads; head += kAttendWarps) {
    const int64_t part = part_of(head, p.parts.count - 1);
    if (present) load_run(query, header.heads[head], lane * kRun, dtype);
    const float score = sum_lanes<1, 32>(dot(query, key)) * scale;
    if (lane == 0) write_floats(p.parts.statistics + 2 * part, {score, 1.0f});
    if (present) write_floats(p.parts.sums + part * s.size + lane * kRun, value);
  }
  if (bundle == 0 && warp < 2 && present) {
    Piece* target = reinterpret_cast<Piece*>(address_of(warp ? p.values : p.keys, new_place, key_head));
    target[lane] = reinterpret_cast<const Piece*>(header.heads[kNewKey + warp])[lane];
  }
}

// Joins the parts and applies the gate. Neighbouring lanes have the same four features of one head, each for its part.
template <class Order>
SENNIT_DEVICE void join_parts(const JoinParams& p, int dtype) {
  Order::release();
  const int lanes = 1 << p.shift, part = threadIdx.x & lanes - 1, row = blockIdx.y;
  const int feature = (blockIdx.x * kJoinThreads + threadIdx.x >> p.shift) * 4, head = feature / p.size;
  const int64_t own = int64_t{row} * p.heads + head, column = feature - head * p.size;
  const bool is_present = head < p.heads, has_part = is_present && part < p.parts.count && p.slots[row] >= 0;
  const float* const statistics = pinned(p.parts.statistics + 2 * (own * p.parts.count + part));
  const float* const terms = pinned(p.parts.sums + (own * p.parts.count + part) * p.size + column);
  const uint16_t* const gates = pinned(static_cast<const uint16_t*>(p.gates) + (2 * own + 1) * p.size + column);
  uint16_t* const out = pinned(static_cast<uint16_t*>(p.out) + own * p.size + column);

  Order::wait();
  float largest_and_total[2] = {kNoScore, 0.0f}, sums[4] = {};
  Run<4> gate;
  if (has_part) read_floats(largest_and_total, statistics), read_floats(sums, terms);
  if (is_present && p.gates) gate.fetch(gates, 0, dtype);
  float most = largest_and_total[0], total = largest_and_total[1];
#pragma unroll 1
  for (int bit = 1; bit < lanes; bit *= 2) most = fmaxf(most, shuffle_xor(most, bit));
  // An empty part has left its sums unwritten.
  const float weight = fast_exp2(largest_and_total[0] - most);
#pragma unroll
  for (float& sum : sums) sum = total == 0.0f ? 0.0f : sum * weight;
  total = total == 0.0f ? 0.0f : total * weight;
#pragma unroll 1
  for (int bit = 1; bit < lanes; bit *= 2) {
    total += shuffle_xor(total, bit);
#pragma unroll
    for (float& sum : sums) sum += shuffle_xor(sum, bit);
  }
  if (!is_present || part > 0) return;
  const float scale = has_part ? fast_reciprocal(total) : 0.0f;
  float logits[4];
  gate.unpack(logits, dtype);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] = rounded(sums[i] * scale, dtype) * (p.gates ? rounded(sigmoid(logits[i]).value, dtype) : 1.0f);
  }
  store_run(out, 0, dtype, sums);
}

}  // namespace sennit::decoder
