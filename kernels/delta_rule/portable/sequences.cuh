// Where sequences and their chunks lie, in dense and packed batches alike. Chunks restart with each sequence.
#pragma once

#include "delta_rule/portable/params.cuh"

namespace sennit::delta_rule::portable {

SENNIT_DEVICE int count_chunks(int tokens) { return (tokens + kPortableChunk - 1) / kPortableChunk; }

// The blocks of gradients.cu that share a chunk and a head.
SENNIT_DEVICE int count_key_slabs(const Recurrence& in) { return (in.key_size + kPortableLines - 1) / kPortableLines; }

// Tokens `start` to `end` of one batch entry, whose chunks are numbered from `first_chunk`.
struct Span {
  int sequence;
  int batch;
  int start;
  int end;
  int first_chunk;
};

SENNIT_DEVICE Span sequence_span(const Recurrence& in, const PortableStart* table, int sequence) {
  if (!table) return {sequence, sequence, 0, in.tokens, sequence * count_chunks(in.tokens)};
  const PortableStart own = table[sequence], next = table[sequence + 1];
  return {sequence, 0, own.token, next.chunk > own.chunk ? next.token : own.token, own.chunk};
}

SENNIT_DEVICE int total_chunks(const Recurrence& in, const PortableStart* table) {
  return table ? table[in.sequences].chunk : in.sequences * count_chunks(in.tokens);
}

// For a chunk below total_chunks().
SENNIT_DEVICE int sequence_of(const Recurrence& in, const PortableStart* table, int chunk) {
  if (!table) return chunk / count_chunks(in.tokens);
  int sequence = 0;
  for (int after = in.sequences; after - sequence > 1;) {
    const int middle = (sequence + after) / 2;
    if (table[middle].chunk <= chunk) {
      sequence = middle;
    } else {
      after = middle;
    }
  }
  return sequence;
}

// `count` of a span's chunks, from chunk `first` on.
SENNIT_DEVICE Span some_chunks(const Span& whole, int first, int count) {
  const int start = whole.start + (first - whole.first_chunk) * kPortableChunk;
  return {whole.sequence, whole.batch, start, min(start + count * kPortableChunk, whole.end), first};
}

SENNIT_DEVICE Span chunk_span(const Recurrence& in, const PortableStart* table, int chunk) {
  return some_chunks(sequence_span(in, table, sequence_of(in, table, chunk)), chunk, 1);
}

// The number of a (row, head) pair in a dense tensor with `heads` heads.
SENNIT_DEVICE int64_t dense_index(const Recurrence& in, int batch, int token, int heads, int head) {
  return static_cast<int64_t>(batch * in.tokens + token) * heads + head;
}

}  // namespace sennit::delta_rule::portable
