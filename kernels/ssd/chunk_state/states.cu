// What a run of one chunk's tokens adds to a state, with a = dA_cumsum and E(u) = exp(min(u, 0)):
//   sum_j E(a_last - a_j) dt_j x_j B_j^T
// A block makes 64 rows and one or two squares of columns (x) for one head (y) of one state (z).
//
// Both kernels wait for memory, mostly for the states that they write. So a block is small and has no pipeline of its
// own: several share an SM, and while one multiplies the others have their loads and stores in flight. Sums leave
// through shared memory, as whole rows. The chunk states take two squares of B to one of x, which saves a quarter of
// the reads from L2. The few sequences' states take one, for more blocks.
#include "ssd/chunk_state/params.cuh"
#include "ssd/squares/product.cuh"
#include "tiles/activations.cuh"

namespace sennit::ssd::chunk_state {

// NaN is passed on.
SENNIT_DEVICE float capped_exp(float u) { return fast_exp(u > 0.0f ? 0.0f : u); }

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

  SENNIT_DEVICE Staging& staging() { return shared.staging[square_warp()]; }

  SENNIT_DEVICE Matrix of_state(const void* states, int dtype, int index, int square = 0) const {
    const int64_t entry = int64_t{index} * in.heads + head;
    return state_matrix(states, entry, row, column + square * kSide, in.head_size, in.state_size, dtype);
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
      if (threadIdx.x < kSide) shared.weights[own] = capped_exp(last_a - own_a) * own_dt;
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
  Integer offsets[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) offsets[i].fetch(p.offsets, part.state + i);
  const int first = clamp_offset(offsets[0].value(p.offsets), in.tokens);
  const int length = min(clamp_offset(offsets[1].value(p.offsets), in.tokens) - first, in.chunk_size);
  part.add_tokens(part.state, first, 0, length, in.chunk_size - 1, [] {}, [] {});
#pragma unroll
  for (int i = 0; i < kChunkStateSquares; ++i) {
    part.staging().store(part.of_state(p.states.data, p.states.dtype, part.state, i), part.sums[i]);
  }
}

// The sums start from the decayed state that enters the sequence's part of its last chunk.
template <class T>
SENNIT_DEVICE void final_state(const VarlenStateParams& p) {
  const ChunkInputs& in = p.inputs;
  Part<T, kVarlenStateSquares> part(in);
  Integer offsets[2], given_chunk;
#pragma unroll
  for (int i = 0; i < 2; ++i) offsets[i].fetch(p.cu_seqlens, part.state + i);
  if (p.last_chunks.data) given_chunk.fetch(p.last_chunks, part.state);
  const int begin = clamp_offset(offsets[0].value(p.cu_seqlens), in.tokens);
  const int end = clamp_offset(offsets[1].value(p.cu_seqlens), in.tokens);
  const int64_t chunk = p.last_chunks.data ? given_chunk.value(p.last_chunks) : (end - 1) / in.chunk_size;
  int first = end;
  if (begin < end && chunk >= 0 && chunk < in.chunks) {
    first = p.last_chunks.data ? load_offset(p.chunk_offsets.data, chunk, p.chunk_offsets.dtype, in.tokens)
                               : chunk * in.chunk_size;
  }
  const int low = max(begin - first, 0), high = end - 1 - first;
  const bool empty = high < 0 || high >= in.chunk_size, continues = !empty && begin < first;

  const DenseArray& source = continues ? p.chunk_states : p.initial_states;
  const Matrix entering = part.of_state(source.data, source.dtype, continues ? chunk : part.state);
  Sums& sums = part.sums[0];
  const float* a = in.da_cumsum + part.of_chunk(empty ? 0 : chunk);
  float last_a = 0.0f, earlier_a = 0.0f;
  if (!empty && source.data) last_a = a[high];
  if (!empty && source.data && low > 0) earlier_a = a[low - 1];
  const auto arrived = [&] {
    const float decay = capped_exp(last_a - earlier_a);
    part.staging().read(sums);
    sums.scale_rows(decay, decay);
  };
  part.add_tokens(
      empty ? 0 : chunk, first, low, empty ? low : high + 1, high, [&] { part.staging().start_load(entering); },
      arrived);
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
