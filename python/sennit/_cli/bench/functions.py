"""The smaller functions, each with the torch code that it replaces, which is also its reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import sennit

from .implementations import Implementation, ours
from .workloads import Call, Case, Random, Tensors

_HIDDEN, _TOP_K, _WIDTH = 1024, 8, 4


class _Function(NamedTuple):
    """`shapes` takes the rows and the size. Both calls also take one class for each row."""

    shapes: Callable[[int, int], dict[str, tuple[int, ...]]]
    sennit: Callable[..., Any]
    torch: Callable[..., Tensor]
    trains: bool = True


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _log_probs(x: Tensor, target: Tensor) -> Tensor:
    return -functional.cross_entropy(_wide(x), target, reduction="none")


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    return functional.silu(functional.conv1d(x, weight[:, None], groups=len(weight)))


def _shift_and_convolve(x: Tensor, state: Tensor, weight: Tensor) -> Tensor:
    window = torch.cat([state, x[..., None]], -1)
    state.copy_(window[..., 1:])
    return _convolve(window, weight)[..., 0]


FUNCTIONS = {
    "rms_norm": _Function(
        lambda rows, size: {"x": (rows, size), "weight": (size,)},
        lambda _, x, weight: sennit.rms_norm(x, weight, eps=1e-6),
        lambda _, x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    ),
    "rms_norm_gated": _Function(
        lambda rows, size: {"x": (rows, size), "y": (rows, size), "weight": (size,)},
        lambda _, x, y, weight: sennit.rms_norm_gated(x, y, weight),
        lambda _, x, y, weight: (
            functional.rms_norm(x, weight.shape, weight, 1e-6) * functional.silu(y)
        ),
    ),
    "swiglu": _Function(
        lambda rows, size: dict.fromkeys("xy", (rows, size)),
        lambda _, x, y: sennit.swiglu(x, y),
        lambda _, x, y: functional.silu(x) * y,
    ),
    "sigmoidglu": _Function(
        lambda rows, size: dict.fromkeys("xy", (rows, size)),
        lambda _, x, y: sennit.sigmoidglu(x, y),
        lambda _, x, y: x.sigmoid() * y,
    ),
    "sqrelu": _Function(
        lambda rows, size: {"x": (rows, size)},
        lambda _, x: sennit.sqrelu(x),
        lambda _, x: x.relu().square(),
    ),
    "causal_conv1d_fn": _Function(
        lambda rows, size: {"x": (1, rows, size), "weight": (size, _WIDTH)},
        lambda _, x, weight: sennit.causal_conv1d_fn(x.mT, weight, activation="silu").mT,
        lambda _, x, weight: _convolve(functional.pad(x.mT, (_WIDTH - 1, 0)), weight).mT,
    ),
    "causal_conv1d_update": _Function(
        lambda rows, size: {
            "x": (rows, size),
            "state": (rows, size, _WIDTH - 1),
            "weight": (size, _WIDTH),
        },
        lambda _, x, state, weight: sennit.causal_conv1d_update(x, state, weight, None, "silu"),
        lambda _, x, state, weight: _shift_and_convolve(x, state, weight),
        trains=False,
    ),
    "cross_entropy": _Function(
        lambda rows, size: {"x": (rows, size)},
        lambda target, x: sennit.cross_entropy(x, target, reduction="none"),
        lambda target, x: -_log_probs(x, target),
    ),
    "selective_log_softmax": _Function(
        lambda rows, size: {"x": (rows, size)},
        lambda target, x: sennit.selective_log_softmax(x, target),
        lambda target, x: _log_probs(x, target),
    ),
    "linear_cross_entropy": _Function(
        lambda rows, size: {"x": (rows, _HIDDEN), "up": (size, _HIDDEN)},
        lambda target, x, up: sennit.linear_cross_entropy(x, up, target)[None],
        lambda target, x, up: functional.cross_entropy(_wide(x @ up.T), target)[None],
    ),
    "linear_log_probs": _Function(
        lambda rows, size: {"x": (rows, _HIDDEN), "up": (size, _HIDDEN)},
        lambda target, x, up: sennit.linear_log_probs(x, up, target)[0],
        lambda target, x, up: _log_probs(x @ up.T, target),
    ),
    "mlp": _Function(
        lambda rows, size: {
            "x": (rows, _HIDDEN),
            **dict.fromkeys(("up", "gate"), (size, _HIDDEN)),
            "down": (_HIDDEN, size),
        },
        lambda _, x, up, gate, down: sennit.mlp(x, up, down, gate),
        lambda _, x, up, gate, down: (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T,
    ),
    # Tied logits leave the choice open, so these two give what does not depend on it.
    "moe_routing": _Function(
        lambda rows, size: {"x": (rows, size)},
        lambda _, x: sennit.moe_routing(x, _TOP_K)[0].amax(-1),
        lambda _, x: _wide(x.topk(_TOP_K).values).softmax(-1).amax(-1),
        trains=False,
    ),
    "sample": _Function(
        lambda rows, size: {"x": (rows, size)},
        lambda _, x: sennit.sample(x, with_log_probs=True)[1],
        lambda _, x: _wide(x).log_softmax(-1).max(-1).values,
        trains=False,
    ),
}
_MATRICES = "up", "gate", "down"
_INPUTS = "x", "y", "weight", "state", *_MATRICES


@dataclass(frozen=True, kw_only=True)
class Rows(Case):
    """One of `FUNCTIONS` on `tokens` rows, all of which are checked."""

    function: str
    size: int

    head_axes: ClassVar[Mapping[str, int]] = dict.fromkeys(("out", *_INPUTS), 0)
    limits: ClassVar[Mapping[str, float]] = dict.fromkeys(
        ("out", *(f"d{name}" for name in _INPUTS)), 1e-2
    )

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, 1

    @property
    def has_floor(self) -> bool:
        return "up" not in FUNCTIONS[self.function].shapes(1, 1)

    def inputs(self, random: Random) -> Tensors:
        shapes = FUNCTIONS[self.function].shapes(self.tokens, self.size)
        return {
            name: random.normal(*shape).mul_(shape[1] ** -0.5 if name in _MATRICES else 1)
            for name, shape in shapes.items()
        }

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        function = FUNCTIONS[self.function]
        if not function.trains:
            return ()
        with torch.device("meta"):
            shapes = function.shapes(self.tokens, self.size)
            out = self.reference({name: torch.empty(shape) for name, shape in shapes.items()})[0]
        return (random.normal(*out.shape, dtype=torch.float32 if out.ndim == 1 else None),)

    def target(self, device: str | torch.device) -> Tensor:
        return torch.arange(self.tokens, device=device) * 7919 % self.size

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        return (FUNCTIONS[self.function].torch(self.target(x["x"].device), **x),)


def _call(function: Callable[..., Tensor], target: Tensor) -> Call:
    return lambda x: (function(target, **x),)


SENNIT = ours(lambda case, device: _call(FUNCTIONS[case.function].sennit, case.target(device)))
TORCH = Implementation(
    "torch",
    "torch",
    "torch",
    lambda case, device: _call(FUNCTIONS[case.function].torch, case.target(device)),
)
