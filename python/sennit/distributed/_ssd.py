"""Mamba-2's scan across ranks. Its M is one decay for each head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from .._core.types import Result
from ._arguments import Arguments, refuse_flag, refuse_packing, shard_layout, whole_states
from ._chunks import decays, outer_sums
from ._layout import Piece
from ._ranks import Ranks
from ._scan import Kept, scan


def ssd(context: Ranks, function: Callable[..., Any], arguments: Arguments) -> Result:
    out, final = scan(
        context, function.__name__, arguments, lambda: _Ssd(context, function, arguments)
    )
    return out if final is None else (out, final)


class _Ssd:
    def __init__(self, context: Ranks, function: Callable[..., Any], arguments: Arguments):
        refuse_packing(arguments, "seq_idx", "cu_seqlens")
        refuse_flag(arguments, "return_varlen_states")
        gate = {} if arguments["z"] is None else {"z": 4}
        self.layout = shard_layout(context, arguments, x=4, dt=3, B=4, C=4, **gate)
        self.crossings = self.layout.by_row

        self._function, self._arguments = function, arguments
        heads, head_size = arguments["x"].shape[2:]
        self.state_shape = (heads, head_size, arguments["B"].shape[3])
        self.transition_shape = (heads, 1, 1)
        shape = (self.layout.batch, *self.state_shape)
        self.initial = whole_states(arguments, "initial_states", shape, self.layout.device)
        self.wants_final = bool(arguments["return_final_states"])

    def advance(self, piece: Piece, initial: Tensor | None) -> Tensor:
        tokens = {name: piece.of(self._arguments[name]) for name in ("x", "dt", "B", "C")}
        final: Tensor = self._call(initial, True, **tokens, D=None, z=None)[1]
        return final

    def respond(self, piece: Piece) -> tuple[Tensor, Kept]:
        given = self._arguments
        steps = {name: given[name] for name in ("dt_bias", "dt_softplus", "dt_limit")}
        weights = decays(piece.of(given["dt"]), given["A"], **steps)
        transition = weights[:, :, piece.tokens.stop - 1].T[..., None, None]
        z = None if given["z"] is None else piece.of(given["z"])
        return transition, (weights, piece.of(given["C"]), z)

    @staticmethod
    def pull(dout: Tensor, kept: Kept) -> tuple[Tensor, None]:
        weights, C, z = kept
        assert C is not None
        if z is not None:
            dout = dout * silu(z.to(torch.promote_types(z.dtype, dout.dtype)))
        return outer_sums(dout, C, weights).sum(1), None

    def run(self, initial: Tensor | None, wants_final: bool) -> tuple[Tensor, Tensor | None]:
        seq_idx = self.layout.ids(0, self.layout.length) if self.layout.packed else None
        results = self._call(initial, wants_final, seq_idx=seq_idx)
        out, final = results if wants_final else (results, None)
        return out, final

    def _call(self, initial: Tensor | None, wants_final: bool, **changes: object) -> Any:
        states = {"initial_states": initial, "return_final_states": wants_final}
        return self._function(**self._arguments | changes | states)
