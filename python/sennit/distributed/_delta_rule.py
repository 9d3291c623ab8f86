"""KDA and the gated delta rule across ranks. States are [K, V] here, whatever the caller's are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._delta_rule import read_keywords
from ._arguments import Arguments, refuse_flag, refuse_packing, shard_layout, whole_states
from ._chunks import outer_sums
from ._context import Context
from ._layout import Piece
from ._scan import Kept, scan

_SET_HERE = ("initial_state", "output_final_state", "state_v_first", "cu_seqlens", "kwargs")


def delta_rule(
    context: Context, function: Callable[..., Any], arguments: Arguments
) -> tuple[Tensor, Tensor | None]:
    with context._sharing_errors():
        keywords, v_first = arguments["kwargs"], arguments["state_v_first"]
        v_first = arguments["state_v_first"] = read_keywords(function.__name__, keywords, v_first)
    o, final = scan(
        context, function.__name__, arguments, lambda: _DeltaRule(context, function, arguments)
    )
    return o, final.mT.contiguous() if v_first and final is not None else final


class _DeltaRule:
    def __init__(self, context: Context, function: Callable[..., Any], arguments: Arguments):
        refuse_packing(arguments, "cu_seqlens", "cu_seqlens_cpu")
        refuse_flag(arguments, "return_intermediate_states")
        gates = {"g": 4 if function.__name__ == "chunk_kda" else 3, "beta": 3}
        shapes = {"q": 4, "k": 4, "v": 4} | {
            n: d for n, d in gates.items() if arguments[n] is not None
        }
        self.layout = shard_layout(context, arguments, **shapes)
        self.crossings = self.layout.by_sequence

        self._function = function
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
        final: Tensor = self._call(self._cut(piece), initial, True)[1]
        return final

    def respond(self, piece: Piece) -> tuple[Tensor, Kept]:
        """Without values, an identity state ends as M, and o is what each token reads of it."""
        tokens = self._cut(piece)
        v, (heads, keys, _) = tokens["v"], self.transition_shape
        tokens["v"] = v.new_zeros(*v.shape[:3], keys)
        identity = torch.eye(keys, dtype=torch.float32, device=v.device)
        reads, transition = self._call(tokens, identity.repeat(len(v), heads, 1, 1), True)
        return transition, (reads,)

    @staticmethod
    def pull(dout: Tensor, kept: Kept) -> Tensor:
        (reads,) = kept
        assert reads is not None
        return outer_sums(reads, dout)

    def run(self, initial: Tensor | None, wants_final: bool) -> tuple[Tensor, Tensor | None]:
        tokens, offsets = self._tokens, None
        if self.layout.packed:
            tokens = {name: x.reshape(1, -1, *x.shape[2:]) for name, x in tokens.items()}
            offsets = self.layout.local_offsets
        o, final = self._call(tokens, initial, wants_final, offsets)
        return o.view(self._tokens["v"].shape), final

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
