"""KDA's forward and backward as an explicit pair, for callers that do not use torch's autograd.

The norm of q and k, `sigmoid(beta)` and the bounded gate are always fused, and states are fp32
[N, HV, V, K]. Tensors of torch, NumPy and CuPy all work.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._core import dynamo
from ._core.mode import MARK
from ._core.tracing import is_traced
from ._core.types import Arguments, Array, Buffers, Result
from ._ops.delta_rule import CHUNKED

__all__ = [
    "RecurrentKDATrainingContext",
    "recurrent_kda_training_backward",
    "recurrent_kda_training_forward",
]


@dataclass(frozen=True)
class _Forward:
    """What one forward read and left."""

    arguments: Arguments
    state_checkpoints: Result
    beta_active: Result
    route: str
    stream: int

    def tensors(self) -> Iterator[tuple[str, Array | None]]:
        yield from _tensors(self.arguments).items()
        yield "state_checkpoints", self.state_checkpoints
        yield "beta_active", self.beta_active


class RecurrentKDATrainingContext:
    """Route-tagged forward tapes, consumed by the paired backward.

    `recurrent_kda_training_forward` makes one. It holds that call's torch inputs without copying
    them, and the backward raises if one has changed. It copies the inputs whose changes it could
    not see: those of other libraries and of inference mode. Calls on one context take turns.
    """

    __slots__ = ("__weakref__", "_forward", "_lock", "_versions")

    _forward: _Forward
    _lock: threading.Lock
    _versions: dict[str, int | None]

    def __init__(self) -> None:
        raise TypeError("a context is made by recurrent_kda_training_forward")

    @property
    def state_checkpoints(self) -> Result:
        """The tape: a tensor of bytes whose layout belongs to the route."""
        return self._forward.state_checkpoints

    @property
    def beta_active(self) -> Result:
        """`sigmoid(beta)` as fp32 [B * T, HV]."""
        return self._forward.beta_active

    @property
    def route(self) -> str:
        """The route that the forward took and the backward will: hopper, portable or cpu."""
        return self._forward.route.removesuffix(MARK)

    def __repr__(self) -> str:
        return f"RecurrentKDATrainingContext(route={self.route!r})"

    def _note_versions(self) -> None:
        self._versions = {name: _version(x) for name, x in self._forward.tensors()}

    def _require_unchanged(self) -> None:
        for name, x in self._forward.tensors():
            if _version(x) != self._versions[name]:
                raise RuntimeError(f"{name} was modified in place since the forward: run it again")

    def _require_stream(self, arguments: Arguments) -> None:
        q = arguments[CHUNKED.first]
        stream, expected = _native.current_stream("q", q), self._forward.stream
        if stream != expected:
            raise RuntimeError(
                f"the current stream is {stream:#x}, but the context belongs to stream "
                f"{expected:#x}, on which its forward ran"
            )

    def _require_like(self, arguments: Arguments) -> None:
        earlier = _tensors(self._forward.arguments)
        for name, tensor in _tensors(arguments).items():
            pair = earlier[name], tensor
            old, new = ("None" if x is None else _native.describe(name, x) for x in pair)
            if old != new:
                raise ValueError(f"{name} is {new}, but context_out was made for {old}")


def recurrent_kda_training_forward(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array,
    dt_bias: Array,
    initial_state: Array | None,
    cu_seqlens: Array | None = None,
    scale: float | None = None,
    lower_bound: float = -5.0,
    out: Array | None = None,
    final_state_out: Array | None = None,
    context_out: RecurrentKDATrainingContext | None = None,
    *,
    cu_seqlens_cpu: Array | None = None,
) -> tuple[Result, Result, RecurrentKDATrainingContext]:
    """Runs KDA forward, and keeps what `recurrent_kda_training_backward` needs.

    Args:
        q, k: [B, T, H, K].
        v: [B, T, HV, V].
        g: [B, T, HV, K]. The log decay is lower_bound sigmoid(exp(A_log) (g + dt_bias)).
        beta: [B, T, HV], before its sigmoid.
        A_log: [HV].
        dt_bias: [HV, K].
        initial_state: [N, HV, V, K]. Zeros if None.
        cu_seqlens: The N + 1 offsets of sequences that are packed into B = 1. Without it N = B.
        scale: K ** -0.5 if None.
        lower_bound: Negative.
        out, final_state_out: Tensors to fill and return.
        context_out: A context to overwrite and return, reusing its memory. It must come from a call
            with the same shapes, dtypes, device and stream.
        cu_seqlens_cpu: Never needed.

    Returns:
        o, the final state and the context.
    """
    inputs = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    arguments = (*inputs, scale, True, True, True, False, False, lower_bound, True, False, True)
    _require_fused(CHUNKED.by_name(arguments))
    _refuse_tracing(q)

    def run(beta_active: Any, tape: Any) -> tuple[Result, Result, _Forward]:
        kept: Buffers = {"o": _or_new(out), "final_state": _or_new(final_state_out)}
        kept |= {"beta_active": beta_active, "tape": tape}
        o, final_state = CHUNKED.native.forward(arguments, kept, "recurrent_kda_training_forward")
        left = kept["tape"], kept["beta_active"], kept["route"], _native.current_stream("q", q)
        return o, final_state, _Forward(_kept(arguments), *left)

    if context_out is None:
        context = object.__new__(RecurrentKDATrainingContext)
        context._lock = threading.Lock()
        o, final_state, context._forward = run(..., ...)
        context._note_versions()
        return o, final_state, context

    context = _require_context("context_out", context_out)
    with context._lock:
        context._require_like(arguments)
        context._require_stream(arguments)
        o, final_state, context._forward = run(context.beta_active, context.state_checkpoints)
        context._note_versions()
    return o, final_state, context


def recurrent_kda_training_backward(
    context: RecurrentKDATrainingContext,
    do: Array | None,
    dfinal_state: Array | None,
    out: Sequence[Array] | None = None,
) -> tuple[Result, ...]:
    """The gradients of a forward's inputs, on its route and stream. It may be called many times.

    Args:
        context: From `recurrent_kda_training_forward`.
        do: The gradient of o. Zeros if None.
        dfinal_state: The gradient of the final state, fp32. Zeros if None.
        out: Eight tensors to fill and return.

    Returns:
        dq, dk, dv, dg and dbeta in their inputs' dtypes, then dA_log, ddt_bias and dinitial_state
        in fp32.
    """
    _require_context("context", context)
    wanted = (True,) * 8 if out is None else _require_buffers(out)
    with context._lock:
        forward = context._forward
        context._require_stream(forward.arguments)
        context._require_unchanged()
        _refuse_tracing(forward.arguments[CHUNKED.first])
        incoming = (forward.state_checkpoints, do, dfinal_state)
        gradients = CHUNKED.native.backward(
            forward.arguments, incoming, wanted, forward.route, "recurrent_kda_training", widen=True
        )
        if out is not None:
            # A buffer that is cut from the same storage as an input shares its version counter.
            context._note_versions()
    return gradients


def _or_new(buffer: Array | None) -> Any:
    return ... if buffer is None else buffer


def _version(x: Any) -> int | None:
    """How often torch saw a tensor modified. Other libraries and inference mode do not count."""
    return x._version if hasattr(x, "is_inference") and not x.is_inference() else None


def _kept(arguments: Arguments) -> Arguments:
    """The arguments, with a copy in place of each tensor that could change unseen."""
    kept, q = list(arguments), arguments[CHUNKED.first]
    for i in CHUNKED.tensors:
        x = arguments[i]
        if x is not None and _version(x) is None:
            # q's library decides the stream and the results, so its copy must be of that library.
            is_own = x is q and hasattr(x, "copy")
            kept[i] = x.copy() if is_own else _native.copied(CHUNKED.arguments[i].name, x, q)
    return tuple(kept)


def _tensors(arguments: Arguments) -> dict[str, Any]:
    return {CHUNKED.arguments[i].name: arguments[i] for i in CHUNKED.tensors}


def _refuse_tracing(q: Array) -> None:
    """torch.compile breaks its graph here, but another tracer would record constants."""
    if not dynamo.is_compiling() and is_traced(q):
        raise NotImplementedError("kda_training cannot be traced: call chunk_kda")


def _require_fused(given: dict[str, Any]) -> None:
    """Refuses what `chunk_kda` would take, but this pair does not."""
    for name in ("q", "k", "v", "g", "beta", "A_log", "dt_bias"):
        if given[name] is None:
            raise TypeError(f"{name} is None: expected a tensor")
    if given["lower_bound"] is None:
        raise ValueError("lower_bound is None: expected a negative number")


def _require_context(name: str, context: object) -> RecurrentKDATrainingContext:
    if not isinstance(context, RecurrentKDATrainingContext):
        raise TypeError(
            f"{name} has type {type(context).__name__}: expected the RecurrentKDATrainingContext "
            "of a forward"
        )
    return context


def _require_buffers(out: object) -> Arguments:
    if not isinstance(out, Sequence):
        raise TypeError(f"out has type {type(out).__name__}: expected a sequence of 8 tensors")
    if len(out) != 8:
        raise ValueError(f"out has {len(out)} entries: expected a tensor for each of 8 gradients")
    if not all(hasattr(buffer, "__dlpack__") for buffer in out):
        raise TypeError("out holds something else: expected a tensor for each of 8 gradients")
    return tuple(out)
