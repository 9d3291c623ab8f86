// What a run of one chunk's tokens adds to a state, with a = dA_cumsum:
//   sum_j exp(a_last - a_j) dt_j x_j B_j^T
// A block makes 64 rows and one or two squares of columns (x) for one head (y) of one state (z).
//
// Both kernels wait for memory, mostly for the states that they write. So a block is small and has no pipeline of its
// own: several share an SM, and while one multiplies the others have their loads and stores in flight. Sums leave
// through shared memory, as whole rows. The chunk states take two squares of B to one of x, which saves a quarter of
// the reads from L2. The few sequences' states take one, for more blocks.
#include "ssd/chunk_state/bounds.cuh"
#include "ssd/chunk_state/params.cuh"
#include "ssd/squares/product.cuh"
#include "tiles/activations.cuh"

namespace sennit::ssd::chunk_state {

// The decay between two running sums. A rise that is no more than their rounding counts as none. NaN is passed on.
SENNIT_DEVICE float decay_between(float earlier, float later) {
  const float rise = later - earlier;
  return fast_exp(rise > 0.0f && rise <= fabsf(later) * (1.0f / kRoundingRatio) ? 0.0f : rise);
}

template <class T, int Squares>
struct Part {
  struct Shared {
    Square<T> x, b[Squares];
    Staging staging[4];
    float weights[kSide];
  };
  static_assert(sizeof(Shared) == sizeof(Square<T>) * (1 + Squares) + kChunkStateFixedBytes);

  const ChunkInputs& in;
  Shared& shared = shared_memory<Shared>();
  const int state, head, row, column;
  Sums sums[Squares];

  static SENNIT_DEVICE uint32_t across(const ChunkInputs& in) { return (in.state_size - 1u) / (Squares * kSide) + 1; }

  SENNIT_DEVICE explicit Part(const ChunkInputs& inputs)
      : in(inputs),
        state(in.first_state + blockIdx.z),
        head(blockIdx.y),
        row(blockIdx.x / across(in) * kSide),
        column(blockIdx.x % across(in) * Squares * kSide) {}

  static SENNIT_DEVICE bool reports() { return (blockIdx.x | blockIdx.y | threadIdx.x) == 0; }

  SENNIT_DEVICE Staging& staging() { return shared.staging[square_warp()]; }

  SENNIT_DEVICE Matrix of_state(const void* states, int dtype, int index, int square = 0) const {
    const int64_t entry = int64_t{index} * in.heads + head;
    return state_matrix(states, entry, row, column + square * kSide, in.head_size, in.state_size, dtype);
  }

  SENNIT_DEVICE void spoil(void* states, int dtype) const {
    const int64_t entry = int64_t{state} * in.heads + head;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < kSide * Squares * kSide; i += kSquareThreads) {
      const int p = row + i / (Squares * kSide), n = column + i % (Squares * kSide);
      if (p >= in.head_size || n >= in.state_size) continue;
      store_float(states, (entry * in.head_size + p) * in.state_size + n, dtype, kNaN);
    }
  }

  // Where the head's values for a chunk start in dt and dA_cumsum.
  SENNIT_DEVICE int64_t of_chunk(int chunk) const { return (int64_t{head} * in.chunks + chunk) * in.chunk_size; }

  // Adds the tokens from `begin` to before `end`, if any, of a chunk whose first token is `first`, as seen from
  // position `last`. start() runs while the first of them load, and arrived() before they are added.
  template <class Start, class Arrived>
  SENNIT_DEVICE void add_tokens(int chunk, int first, int begin, int end, int last, Start start, Arrived arrived) {
    const float *dt = in.dt + of_chunk(chunk), *a = in.da_cumsum + of_chunk(chunk);
    const int group = head / static_cast<uint32_t>(in.group);
    int position = begin;
#pragma unroll 1
    do {
      const int token = first + position, count = end - position, own = threadIdx.x % kSide;
      if (position > begin) sync_block();
      float own_dt = 0.0f, own_a = 0.0f, last_a = 0.0f;
      if (own < count) own_dt = dt[position + own], own_a = a[position + own], last_a = a[last];
      load(shared.x, token_matrix(in.x, 0, token, head, row, count, in.head_size, kDtypeOf<T>));
#pragma unroll
      for (int i = 0; i < Squares; ++i) {
        load(shared.b[i], token_matrix(in.b, 0, token, group, column + i * kSide, count, in.state_size, kDtypeOf<T>));
      }
      if (position == begin) start();
      if (threadIdx.x < kSide) shared.weights[own] = decay_between(own_a, last_a) * own_dt;
      finish_loads();
      if (position == begin) arrived();
#pragma unroll
      for (int i = 0; i < Squares; ++i) {
        multiply<kDown, kDown, true>(sums[i], shared.x.own_columns(), shared.b[i], 0, count, shared.weights);
      }
      position += kSide;
    } while (position < end);
  }
};

template <class T>
SENNIT_DEVICE void own_state(const ChunkStateParams& p) {
  const ChunkInputs& in = p.inputs;
  Part<T, kChunkStateSquares> part(in);
  const Bounds chunk(p.offsets, part.state);
  if (!chunk.check(p.offsets, in.tokens, in.chunk_size, in.faults, kFaultChunkOffset, part.reports())) {
    return part.spoil(p.states.data, p.states.dtype);
  }
  part.add_tokens(part.state, chunk.begin(), 0, chunk.end() - chunk.begin(), in.chunk_size - 1, [] {}, [] {});
#pragma unroll
  for (int i = 0; i < kChunkStateSquares; ++i) {
    part.staging().store(part.of_state(p.states.data, p.states.dtype, part.state, i), part.sums[i]);
  }
}

// A sequence's tokens, and the chunk in which it ends.
struct Ending {
  int begin, end, chunk, chunk_start;

  // Returns false after a fault.
  SENNIT_DEVICE bool find(const VarlenStateParams& p, int sequence, bool reports) {
    const ChunkInputs& in = p.inputs;
    const Bounds own(p.cu_seqlens, sequence);
    Integer given;
    if (p.last_chunks.data) given.fetch(p.last_chunks, sequence);
    if (!own.check(p.cu_seqlens, in.tokens, in.tokens, in.faults, kFaultOffset, reports)) return false;
    begin = own.begin(), end = own.end(), chunk = 0, chunk_start = end;
    if (begin == end) return true;
    if (!p.last_chunks.data) {
      chunk = (end - 1) / in.chunk_size, chunk_start = chunk * in.chunk_size;
      if (chunk < in.chunks) return true;
      if (reports) report(in.faults, {kFaultUncovered, sequence + 1, end, in.chunks, in.chunk_size});
      return false;
    }
    const int64_t index = given.value(p.last_chunks);
    if (index >= 0 && index < in.chunks) {
      const Bounds last(p.chunk_offsets, index);
      if (!last.check(p.chunk_offsets, in.tokens, in.chunk_size, in.faults, kFaultChunkOffset, reports)) return false;
      chunk = index, chunk_start = last.begin();
      if (last.begin() < end && end <= last.end()) return true;
    }
    if (reports) report(in.faults, {kFaultWrongChunk, sequence, index, 0, end - 1});
    return false;
  }
};

// The sums start from the decayed state that enters the sequence's part of its last chunk.
template <class T>
SENNIT_DEVICE void final_state(const VarlenStateParams& p) {
  const ChunkInputs& in = p.inputs;
  Part<T, kVarlenStateSquares> part(in);
  Ending ending;
  // A report ahead of the products makes them spill registers, so only a faulty block looks again and reports.
  if (!ending.find(p, part.state, false)) {
    ending.find(p, part.state, part.reports());
    return part.spoil(p.states, p.chunk_states.dtype);
  }
  const int chunk = ending.chunk, first = ending.chunk_start;
  const int low = max(ending.begin - first, 0), high = ending.end - 1 - first;
  const bool empty = high < 0, continues = !empty && ending.begin < first;

  const DenseArray& source = continues ? p.chunk_states : p.initial_states;
  const Matrix entering = part.of_state(source.data, source.dtype, continues ? chunk : part.state);
  Sums& sums = part.sums[0];
  const float* a = in.da_cumsum + part.of_chunk(chunk);
  float last_a = 0.0f, earlier_a = 0.0f;
  if (!empty && source.data) last_a = a[high];
  if (!empty && source.data && low > 0) earlier_a = a[low - 1];
  const auto arrived = [&] {
    const float decay = decay_between(earlier_a, last_a);
    part.staging().read(sums);
    sums.scale_rows(decay, decay);
  };
  part.add_tokens(chunk, first, low, high + 1, high, [&] { part.staging().start_load(entering); }, arrived);
  part.staging().store(part.of_state(p.states, p.chunk_states.dtype, part.state), sums);
}

}  // namespace sennit::ssd::chunk_state

using namespace sennit::ssd;
using namespace sennit::ssd::chunk_state;

SENNIT_KERNEL(kSquareThreads, 4) ssd_chunk_state_bf16(SENNIT_PARAMS(ChunkStateParams) p) { own_state<Bf16>(p); }
SENNIT_KERNEL(kSquareThreads, 4) ssd_chunk_state_fp16(SENNIT_PARAMS(ChunkStateParams) p) { own_state<Fp16>(p); }
SENNIT_KERNEL(kSquareThreads, 3) ssd_chunk_state_fp32(SENNIT_PARAMS(ChunkStateParams) p) { own_state<float>(p); }

SENNIT_KERNEL(kSquareThreads, 6) ssd_varlen_state_bf16(SENNIT_PARAMS(VarlenStateParams) p) { final_state<Bf16>(p); }
SENNIT_KERNEL(kSquareThreads, 6) ssd_varlen_state_fp16(SENNIT_PARAMS(VarlenStateParams) p) { final_state<Fp16>(p); }
SENNIT_KERNEL(kSquareThreads, 4) ssd_varlen_state_fp32(SENNIT_PARAMS(VarlenStateParams) p) { final_state<float>(p); }
