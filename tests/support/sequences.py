"""Takes one sequence out of a recorded call, by the sizes and the names of its arguments."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch

OFFSETS = "cu_seqlens", "cu_seqlens_q", "query_start_loc"
# They choose a slot of the written tensors, which are then pools and stay whole.
SLOTS = "_indices", "cache_batch_idx", "block_table", "slots"
# Those that may by chance begin with the number of sequences.
SHARED = "weight", "bias", "A", "A_log", "D", "banned"


class Sequence(NamedTuple):
    number: int  # among all of the call's
    row: int
    tokens: slice


class Layout:
    """Where the sequences of a call with so many tokens lie. No other size may equal that."""

    def __init__(self, call, tokens):
        self.call, self.tokens, given = call, tokens, call.tensors
        first = next(iter(given.values()))
        self.has_tokens = tokens in first.shape
        self.offsets = next((given[name] for name in OFFSETS if name in given), None)
        self.is_packed = self.offsets is not None or "seq_idx" in given
        self.rows = 1 if first.shape[0] == tokens or self.offsets is not None else len(first)
        self.sequences = [Sequence(i, *each) for i, each in enumerate(self._spans())]

    def _spans(self):
        for row in range(self.rows):
            ends = [0, self.tokens]
            if self.offsets is not None:
                ends = self.offsets.tolist()
            elif self.is_packed:
                counts = self.call.tensors["seq_idx"][row].unique_consecutive(return_counts=True)[1]
                ends = [0, *counts.cumsum(0).tolist()]
            yield from ((row, slice(*span)) for span in pairwise(ends))

    def tokens_of(self, x, sequence, length):
        """The sequence's first tokens in a tensor that has an axis of them."""
        axis = list(x.shape).index(self.tokens)
        x = x.narrow(axis, sequence.tokens.start, length)
        return x[sequence.row : sequence.row + 1] if axis and len(x) == self.rows > 1 else x

    def entry_of(self, name, x, sequence):
        """Of a tensor that has one for each sequence or for each row, or else None."""
        if x.ndim and not (name in SHARED or name.endswith(("_weight", "_bias"))):
            if self.offsets is not None and len(x) == len(self.sequences):
                return x[sequence.number : sequence.number + 1]
            if len(x) == self.rows:
                return x[sequence.row : sequence.row + 1]
        return None

    def alone(self, sequence, length):
        """A call of the sequence's first tokens. It is dense, if the function takes such a call."""
        call = self.call.to(self.call.device).without_gradients()
        has_pools = any(name.endswith(SLOTS) for name in call.tensors)
        # Mamba-2 has one state for each row, which only its first sequence gets.
        states = call.arguments.get("initial_states")
        is_later = states is not None and len(states) == self.rows and sequence.tokens.start > 0

        def part(name, x):
            if name == "cu_seqlens_k":  # The queries are the last of the keys.
                dropped = sequence.tokens.stop - sequence.tokens.start - length
                return x.new_tensor([0, max(int(x.diff()[sequence.number]) - dropped, 0)])
            if name in OFFSETS:
                is_needed = next(iter(call.tensors.values())).shape[0] != 1
                is_needed |= bool(call.arguments.get("return_varlen_states"))
                return x.new_tensor([0, length]) if is_needed else None
            if name == "seq_idx" or (name == "initial_states" and is_later):
                return None
            if self.tokens in x.shape:
                return self.tokens_of(x, sequence, length).clone()
            is_pool = has_pools and name in call.written and name != "out"
            entry = None if is_pool else self.entry_of(name, x, sequence)
            return x if entry is None else entry

        parts = {name: part(name, x) for name, x in call.tensors.items()}
        if "max_seqlen_q" in call.arguments:
            parts |= {"max_seqlen_q": length, "max_seqlen_k": int(parts["cu_seqlens_k"][1])}
        return replace(call, arguments=call.arguments | parts)


def outputs_of(call):
    """With those that the call writes to `out`."""
    found = call.outputs() | {name: call.tensors[name] for name in call.written if name == "out"}
    return {name: x.detach() for name, x in found.items() if torch.is_tensor(x) and x.numel()}
