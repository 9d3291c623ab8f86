"""The two products of a dense MLP that end in its activation. They need the hopper route.

`dense.rs` in the crate's experts gives their arguments.
"""

from typing import Any

from .._core.op import declared
from .._core.signature import Signature


def _up_sizes(arguments: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    return {"both": sizes["I"] * (1 if arguments["up_weight"] is None else 2)}


mlp_up = declared(Signature("mlp_up", _up_sizes))
mlp_down_gradients = declared(Signature("mlp_down_gradients"))
