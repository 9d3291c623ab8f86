// A step of the convolution in bf16, at a width of 4. A warp takes 256 channels (x) of one sequence (z).
//
// A step lasts a few round trips to memory, so there are only two. The first brings the filter and all indices, at
// which the block glances: it runs the checks only if that leaves a doubt. The second brings the history and the
// tokens. They stay pairs of bf16 until they are multiplied, which leaves room for twice the warps.
#pragma once

#include "layer/channels.cuh"
#include "layer/conv_slots/params.cuh"
#include "slots/null.cuh"
#include "slots/passage.cuh"
#include "tiles/activations.cuh"

namespace sennit::layer {

constexpr int kPairs = kPieceChannels / 2;  // of a thread
constexpr int kPast = kTaps - 1;

SENNIT_DEVICE int warp_channel() { return (blockIdx.x * kConvThreads + threadIdx.x) / 32 * kStepWarpChannels; }

// A thread's pairs of channels lie 32 pairs apart, so that a warp also reads their weights [dim, 4] in whole lines.
struct Pairs {
  // Among the warp's pairs.
  static SENNIT_DEVICE int place(int pair) { return 32 * pair + threadIdx.x % 32; }
  static SENNIT_DEVICE uint32_t* row(const ChannelRows& of, int batch, int t) {
    const int64_t index = Pieces<kBFloat16>::index(of, batch, t, warp_channel());
    return reinterpret_cast<uint32_t*>(static_cast<uint16_t*>(of.data) + index) + threadIdx.x % 32;
  }
  static SENNIT_DEVICE Piece load(const ChannelRows& of, int batch, int t) {
    const uint32_t* from = row(of, batch, t);
    Piece x;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) x.at[i] = from[32 * i];
    return x;
  }
  static SENNIT_DEVICE void store(const ChannelRows& of, int batch, int t, const Piece& x) {
    uint32_t* to = row(of, batch, t);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) to[32 * i] = x.at[i];
  }
};

// A slot [L, dim].
struct RowSlot {
  const ChannelRows& pool;
  const int slot, length;

  SENNIT_DEVICE RowSlot(const ConvSlotParams& p, int source) : pool(p.state), slot(source), length(p.length) {}
  SENNIT_DEVICE void open() const {}
  SENNIT_DEVICE Piece load(int column) const { return Pairs::load(pool, slot, column); }
  SENNIT_DEVICE void store(int column, const Piece& x) const { Pairs::store(pool, slot, column, x); }
  SENNIT_DEVICE void close() const {}
};

// A dense slot [dim, L]. The warp moves its part in whole lines, and takes it apart in shared memory.
// Length is L, or 0 for any.
template <int Length>
struct ColumnSlot {
  const int length;
  Piece* const pieces;
  Piece* const staged;

  SENNIT_DEVICE ColumnSlot(const ConvSlotParams& p, int slot)
      : length(Length ? Length : p.length),
        pieces(reinterpret_cast<Piece*>(static_cast<uint16_t*>(p.state.data) + slot * p.state.batch_stride +
                                        warp_channel() * length)),
        staged(&shared_memory<Piece>() + threadIdx.x / 32 * 32 * length) {
#pragma unroll 3
    for (int j = 0; j < length; ++j)
      copy_async(shared_address(staged + Pairs::place(j)), pieces + Pairs::place(j), true);
    copy_commit();
  }

  SENNIT_DEVICE uint16_t* element(int pair, int column) const {
    return reinterpret_cast<uint16_t*>(staged) + 2 * Pairs::place(pair) * length + column;
  }
  SENNIT_DEVICE void open() const {
    copy_wait<0>();
    sync_warp();
  }
  SENNIT_DEVICE Piece load(int column) const {
    Piece x;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) x.at[i] = element(i, column)[0] | uint32_t{element(i, column)[length]} << 16;
    return x;
  }
  SENNIT_DEVICE void store(int column, const Piece& x) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) element(i, column)[0] = x.at[i], element(i, column)[length] = x.at[i] >> 16;
  }
  SENNIT_DEVICE void close() const {
    open();
#pragma unroll 3
    for (int j = 0; j < length; ++j) pieces[Pairs::place(j)] = staged[Pairs::place(j)];
  }
};

// A sequence's passage as its indices give it. `doubt` is set in some thread unless the checks would give the same.
// Offsets and counts are int32. Of the other sequences' slots it reads only the low words.
template <bool OneToken>
SENNIT_DEVICE slots::Passage glance(const slots::SlotRequest& r, int n, bool& doubt) {
  const int32_t* sources = static_cast<const int32_t*>(r.sources.data);
  const int32_t* counts = OneToken ? nullptr : static_cast<const int32_t*>(r.counts.data);
  const int32_t* offsets = OneToken ? nullptr : static_cast<const int32_t*>(r.offsets.data);
  const int wide = r.sources.bytes / 8;
  const auto source = [&](int m, int word = 0) {
    return sources ? sources[m * (r.sources.row_stride << wide) + word] : m;
  };
  const int slot = source(n), top = source(n, wide), count = counts ? counts[n * r.counts.row_stride] : 1;
  const int start = offsets ? offsets[n] : 0, end = offsets ? offsets[n + 1] : OneToken ? 1 : r.tokens;
  const auto is_suspect = [&](int m) {
    const int other = source(m), low = offsets ? offsets[m] : 0, high = offsets ? offsets[m + 1] : 0;
    return ((other == slot) & (m != n)) | (low > high) | (high > r.tokens) | ((m == 0) & (low != 0));
  };
  const int last = r.sequences - 1, thread = threadIdx.x;
  doubt = is_suspect(min(thread, last)) | is_suspect(min(thread + kConvThreads, last));
#pragma unroll 1
  for (int m = thread + 2 * kConvThreads; m <= last; m += kConvThreads) doubt |= is_suspect(m);
  const uint32_t length = static_cast<uint32_t>(end) - start, column = count - 1u;
  doubt |= (slot < 0) | (wide & (top != 0)) | (slot >= r.pool_size) | (sources && slot == r.null_slot) |
           (column >= static_cast<uint32_t>(r.most_count)) | (length - 1 >= static_cast<uint32_t>(r.most_tokens));
  return {start, end, slot, slot, static_cast<int>(column)};
}

// With `mends` it computes the first tokens only, and then goes on to the last ones for the slot.
template <class Slot, int Ahead>
SENNIT_DEVICE void convolve_step(const ConvSlotParams& p) {
  constexpr bool kOneToken = Ahead == 1;
  const slots::SlotRequest& r = p.request;
  const int n = p.first_sequence + blockIdx.z;
  const bool active = warp_channel() < p.filter.channels, packed = !kOneToken && r.offsets.data;
  const int batch = packed ? 0 : n;

  Piece weights[kPairs] = {}, bias = {}, window[kPast + Ahead] = {};
  if (active) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      weights[i] = static_cast<const Piece*>(p.filter.weight.data)[warp_channel() / 2 + Pairs::place(i)];
    if (p.filter.bias.data) bias = Pairs::load(p.filter.bias, 0, 0);
    if (kOneToken) window[kPast] = Pairs::load(p.x, n, 0);
  }
  const auto fill = [&](int from, int to, int step, bool spoilt) {
    const uint32_t filler = spoilt ? 0x7fff7fff : 0;
#pragma unroll 1
    for (int t = from; active && t < to; t += step) Pairs::store(p.out, batch, t, {{filler, filler, filler, filler}});
  };
  bool doubt;
  const slots::Passage own = glance<kOneToken>(r, n, doubt);
  const int spare = packed ? static_cast<const int32_t*>(r.offsets.data)[r.sequences] : r.tokens;
  const bool resumed = kOneToken || !p.mends || slots::entry_of(r.resumed, n, 0, r.resumes);
  int source = own.source;
  if (__builtin_expect(any_in_block(doubt), false)) {
    const bool reports = blockIdx.x == 0;
    if (!kOneToken && !slots::has_valid_offsets(r, reports && n == 0)) return fill(n, r.tokens, r.sequences, true);
    static_assert(kPaddingSlot == slots::kNowhere && kFaultySlot == slots::kSpoilt);
    const DenseArray sources = {const_cast<void*>(r.sources.data), r.sources.bytes == 4 ? kInt32 : kInt64};
    source = p.slides ? checked_slot_or_null(r.faults, sources, r.sequences, n, r.pool_size, r.null_slot, reports)
                      : slots::checked_passage(r, n, reports).source;
  }
  if (!kOneToken) fill(spare + n, r.tokens, r.sequences, false);
  if (source < 0) return fill(own.start, own.end, 1, source == slots::kSpoilt);
  if (!active) return;

  const int length = kOneToken ? 1 : own.end - own.start;
  const auto load_tokens = [&](int first) {
#pragma unroll
    for (int k = 0; k < Ahead; ++k) window[kPast + k] = Pairs::load(p.x, batch, own.start + min(first + k, length - 1));
  };
  const Slot slot(p, own.source);
  if (!kOneToken) load_tokens(0);
  slot.open();
#pragma unroll
  for (int k = 0; k < kPast; ++k) window[k] = slot.load((p.slides ? slot.length - kPast : own.column) + k);
  if (!resumed) window[0] = window[1] = window[2] = {};

  // Token t goes to column t + shift. With counts, all new tokens stay.
  const int shift = (p.slides ? slot.length : kPast) - (!kOneToken && r.counts.data ? 1 : length);
  const auto keep = [&](int t, const Piece& x) {
    if (t + shift >= 0) slot.store(t + shift, x);
  };
#pragma unroll
  for (int k = 0; k < kPast; ++k) keep(k - kPast, window[k]);
#pragma unroll 1
  for (int first = 0;;) {
    Piece y[Ahead];
#pragma unroll
    for (int k = 0; k < Ahead; ++k) {
      if (first + k < length) keep(first + k, window[kPast + k]);
    }
    const bool is_last = first + Ahead >= length;
    if (is_last) slot.close();
    if (p.mends && first > 0) break;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const auto half = [](uint32_t pair, int high) { return high ? high_bf16(pair) : low_bf16(pair); };
#pragma unroll
      for (int k = 0; k < Ahead; ++k) {
        float v[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          v[j] = half(bias.at[i], j);
#pragma unroll
          for (int tap = kPast; tap >= 0; --tap)
            v[j] = fmaf(half(weights[i].at[2 * j + tap / 2], tap % 2), half(window[k + tap].at[i], j), v[j]);
          v[j] = p.filter.silu ? silu(v[j]).value : v[j];
        }
        y[k].at[i] = pack_bf16(v[0], v[1]);
      }
    }
#pragma unroll
    for (int k = 0; k < Ahead; ++k) {
      if (first + k < length) Pairs::store(p.out, batch, own.start + first + k, y[k]);
    }
    if (is_last) break;
    first = p.mends ? max(Ahead, length - Ahead) : first + Ahead;
#pragma unroll
    for (int k = 0; k < kPast; ++k) window[k] = window[Ahead + k];
    load_tokens(first);
    // Otherwise all weights are unpacked ahead of the loop, and spilled.
#pragma unroll
    for (int i = 0; i < 4 * kPairs; ++i) weights[i / 4].at[i % 4] = afresh(weights[i / 4].at[i % 4]);
  }
}

}  // namespace sennit::layer
