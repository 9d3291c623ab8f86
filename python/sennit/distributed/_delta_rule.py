"""KDA and the gated delta rule across ranks. States are [K, V] here, whatever the caller's are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.delta_rule import read_keywords
from ._arguments import Arguments, refuse_flag, refuse_packing, shard_layout, whole_states
from ._chunks import CHUNK, cut, outer_sums
from ._layout import Piece
from ._ranks import Ranks
from ._relay import carry
from ._scan import Kept, scan

_SET_HERE = ("initial_state", "output_final_state", "state_v_first", "cu_seqlens", "kwargs")
_FOR_ENGINES = ("ssm_state_indices", "has_initial_state", "checkpoint_offsets", "checkpoint_state")
_MOST_PARTS = 8


def delta_rule(
    context: Ranks, function: Callable[..., Any], arguments: Arguments
) -> tuple[Tensor, Tensor | None]:
    with context._sharing_errors():
        keywords, v_first = arguments["kwargs"], arguments["state_v_first"]
        v_first = arguments["state_v_first"] = read_keywords(function.__name__, keywords, v_first)
    o, final = scan(
        context, function.__name__, arguments, lambda: _DeltaRule(context, function, arguments)
    )
    return o, final.mT.contiguous() if v_first and final is not None else final


class _DeltaRule:
    """A piece with too few heads to fill the device is summarized in parts, which run at once.

    The operation would divide it too, but by finding summaries of its own before each pass.
    """

    def __init__(self, context: Ranks, function: Callable[..., Any], arguments: Arguments):
        refuse_packing(arguments, "cu_seqlens", "cu_seqlens_cpu")
        refuse_flag(arguments, "return_intermediate_states")
        for name in _FOR_ENGINES:
            if arguments[name] is not None:
                raise NotImplementedError(f"{name} is not supported with cp_context")
        gates = {"g": 4 if function.__name__ == "chunk_kda" else 3, "beta": 3}
        shapes = {"q": 4, "k": 4, "v": 4} | {
            n: d for n, d in gates.items() if arguments[n] is not None
        }
        self.layout = shard_layout(context, arguments, **shapes)
        self.crossings = self.layout.by_sequence

        self._function = function
        self._responses: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}
        self._tokens: dict[str, Tensor] = {name: arguments[name] for name in shapes}
        self._options = {n: x for n, x in arguments.items() if n not in (*shapes, *_SET_HERE)}
        keys, (heads, values) = arguments["k"].shape[3], arguments["v"].shape[2:]
        self.state_shape, self.transition_shape = (heads, keys, values), (heads, keys, keys)

        v_first, self.wants_final = (
            arguments["state_v_first"],
            bool(arguments["output_final_state"]),
        )
        shape = (self.crossings.states, *((heads, values, keys) if v_first else self.state_shape))
        initial = whole_states(arguments, "initial_state", shape, self.layout.device)
        self.initial = initial.mT if v_first and initial is not None else initial

    def advance(self, piece: Piece, initial: Tensor | None) -> Tensor:
        tokens = self._cut(piece)
        if _part_size(tokens["v"]) >= tokens["v"].shape[1]:
            final: Tensor = self._call(tokens, initial, True)[1]
            return final
        state = None if initial is None else initial.float()
        added, transitions = self._in_parts(tokens, None)[1], self._response(piece)[1]
        for own, transition in zip(added.unbind(1), transitions.unbind(1), strict=True):
            state = own if state is None else own + carry(transition, state)
        assert state is not None
        return state

    def respond(self, piece: Piece) -> tuple[Tensor, Kept]:
        reads, transitions = self._response(piece)
        whole, *later = transitions.unbind(1)
        for transition in later:
            whole = carry(transition, whole)
        return whole, (reads, transitions if later else None)

    @staticmethod
    def pull(dout: Tensor, kept: Kept) -> Tensor:
        reads, transitions = kept
        assert reads is not None
        chunks = outer_sums(reads, dout)
        if transitions is None:
            return chunks.sum(1)
        *earlier, pulled = (
            part.sum(1) for part in torch.split(chunks, _part_size(dout) // CHUNK, 1)
        )
        for index in reversed(range(len(earlier))):
            pulled = earlier[index] + carry(transitions[:, index].mT, pulled)
        return pulled

    def run(self, initial: Tensor | None, wants_final: bool) -> tuple[Tensor, Tensor | None]:
        tokens, offsets = self._tokens, None
        if self.layout.packed:
            tokens, offsets = _end_to_end(tokens), self.layout.local_offsets
        o, final = self._call(tokens, initial, wants_final, offsets)
        return o.view(self._tokens["v"].shape), final

    def _response(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """Without values, an identity state ends as M, and o is what each token reads of it."""
        key = (piece.rows.start, piece.tokens.start, piece.tokens.stop)
        if key not in self._responses:
            tokens, keys = self._cut(piece), self.transition_shape[2]
            v = tokens["v"] = tokens["v"].new_zeros(*tokens["v"].shape[:3], keys)
            identity = torch.eye(keys, dtype=torch.float32, device=v.device)
            self._responses[key] = self._in_parts(tokens, identity)
        return self._responses[key]

    def _in_parts(self, tokens: dict[str, Tensor], start: Tensor | None) -> tuple[Tensor, Tensor]:
        """o, and the final states [rows, parts, HV, K, V] of parts that each begin with `start`."""
        v, size, offsets = tokens["v"], _part_size(tokens["v"]), None
        rows, length, heads, _ = v.shape
        parts = -(-length // size)
        if parts > 1:
            tokens, offsets = _end_to_end(tokens), cut(rows, length, size, v.device)
        initial = None if start is None else start.repeat(rows * parts, heads, 1, 1)
        o, final = self._call(tokens, initial, True, offsets)
        return o.view(v.shape), final.unflatten(0, (rows, parts))

    def _cut(self, piece: Piece) -> dict[str, Tensor]:
        return {name: piece.of(x) for name, x in self._tokens.items()}

    def _call(
        self,
        tokens: dict[str, Tensor],
        initial: Tensor | None,
        wants_final: bool,
        offsets: Tensor | None = None,
    ) -> Any:
        states = {"initial_state": initial, "output_final_state": wants_final}
        return self._function(**tokens, **self._options, **states, cu_seqlens=offsets)


def _end_to_end(tokens: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.flatten(0, 1)[None] for name, x in tokens.items()}


def _part_size(v: Tensor) -> int:
    """In whole chunks of `outer_sums`."""
    rows, length, heads, _ = v.shape
    parts = min(max(_processors(v.device) // max(rows * heads, 1), 1), _MOST_PARTS)
    return -(-length // (parts * CHUNK)) * CHUNK


def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count
