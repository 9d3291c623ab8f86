"""The mixers on Mamba-2's scan."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import silu, softplus

import sennit

from ..._blocks.block import Block
from ..._blocks.convolved import Shapes, cut, mamba
from ..._blocks.plain import call as call_projection
from ..._blocks.plain import lowered
from ..._blocks.projections import take
from ..._blocks.values import Bound, bind
from ..._core.mode import is_invariant
from .._cache.open_chunk import PackedScan
from . import _replay
from ._conv import convolve, filter_of, postponed
from ._frame import Call, Mixer

_NO_LIMIT = 0.0, float("inf")


def _widths(mixer: Any) -> list[int]:
    """Those of the gate, of x with B and C, and of dt."""
    return [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]


def _shapes(mixer: Any) -> Shapes:
    group = mixer.n_groups, mixer.ssm_state_size
    return (mixer.num_heads, mixer.head_dim), group, group


def _options(mixer: Any, call: Call) -> dict[str, Any]:
    """The scan's arguments, but for those of each token."""
    # In fp32, libraries and their vector widths disagree on the last bit.
    rates = mixer.A_log.double().exp().float() if is_invariant() else mixer.A_log.float().exp()
    options = {"A": -rates, "D": mixer.D, "dt_bias": mixer.dt_bias}
    options |= {"dt_softplus": mixer.dt_bias is not None, "dt_limit": tuple(mixer.time_step_limit)}
    options |= {"chunk_size": mixer.chunk_size, "seq_idx": call.batch.ids}
    return options | {"return_final_states": call.memory is not None}


def _scan(mixer: Any, mixed: Tensor, dt: Tensor, call: Call) -> Tensor:
    """Convolves x, B and C, and scans them. Returns [B, T, heads P]."""
    batch, idle, memory = call.batch, call.idle, call.memory
    shapes, options = _shapes(mixer), _options(mixer, call)
    if _replay.replays(mixer, call):
        del options["seq_idx"], options["return_final_states"]
        packed = PackedScan(_replay.mamba, options | {"shapes": shapes})
        return _replay.replay(mixer, packed, mixed, [dt], call).flatten(2)
    if mixed.shape[1] == 1 and memory is not None and memory.past:
        options["dt_limit"] = _NO_LIMIT  # transformers' decode step has none.
    if idle is not None:
        dt = softplus(dt.float() + mixer.dt_bias).clamp(*options["dt_limit"]) * ~idle[..., None]
        options |= {"dt_bias": None, "dt_softplus": False, "dt_limit": _NO_LIMIT}
    A, D, bias = options["A"], options["D"], options["dt_bias"]

    conv = None
    if call.real is None:  # Else the convolution's bias must be taken off the pads.
        conv = postponed(mixer.conv1d, mixed, mixer.activation, call, dt, A, D, bias)
    if conv is None:
        mixed = call.masked(convolve(mixer.conv1d, mixed, mixer.activation, call))

    def scan(tokens: Sequence[Tensor], state: Tensor | None, step: bool) -> Any:
        mixed, dt = tokens
        if conv is not None:
            return Block(mixed.shape[:2], scan=mamba(shapes, conv, dt=dt, **options))(conv)
        x, B, C = cut(mixed, shapes)
        if step and state is not None:
            heads = x.shape[2:]
            D_each, bias_each = (y if y is None else y[:, None].expand(heads) for y in (D, bias))
            inputs = x[:, 0], dt.mT.expand(-1, *heads), A[:, None, None].expand(state.shape[1:])
            out = sennit.selective_state_update(
                state, *inputs, B[:, 0], C[:, 0], D_each, None, bias_each, bias is not None
            )
            return out[:, None], state
        results = sennit.mamba_chunk_scan_combined(
            x, dt, B=B, C=C, initial_states=state, **options, **batch.sharing()
        )
        return (results, None) if memory is None else results

    return call.recur(scan, (mixed, dt), (A, D, bias)).flatten(2)


def _in_one_node(mixer: Any, x: Tensor, call: Call) -> Tensor | None:
    if (linears := call.read_whole(x, mixer.norm, mixer.in_proj, mixer.out_proj)) is None:
        return None
    (first, last), weights = linears, (mixer.A_log, mixer.D, mixer.dt_bias)
    if (values := filter_of(mixer.conv1d, mixer.activation, call, *weights)) is None:
        return None
    values |= {"input": lowered(x, linears), "norm_weight": mixer.norm.weight}
    parts = {name: (n,) for name, n in zip(("gate", "mixed", "dt"), _widths(mixer), strict=True)}
    scan, row = mamba(_shapes(mixer), values, **_options(mixer, call)), _step(mixer.norm)
    stages = take("first", [first], values), parts, scan, row, take("last", [last], values)
    return Block(x.shape[:2], *stages)(values)  # type: ignore[no-any-return]


def _mamba2(mixer: Any, x: Tensor, call: Call) -> Tensor:
    if (out := _in_one_node(mixer, x, call)) is not None:
        return out
    gate, mixed, dt = call.project(x, mixer.in_proj, widths=_widths(mixer))
    y = _scan(mixer, mixed, dt, call)
    out = call.finish(mixer.norm, _step, y, gate, mixer.out_proj)
    if out is None:
        out = call_projection(mixer.out_proj, mixer.norm(y, gate).to(y.dtype))
    return out


def _falcon_h1(mixer: Any, x: Tensor, call: Call) -> Tensor:
    projected = mixer.in_proj(x * mixer.ssm_in_multiplier)
    gate, mixed, dt = (projected * mixer.mup_vector).to(projected.dtype).split(_widths(mixer), -1)
    y = _scan(mixer, mixed, dt, call)
    out: Tensor = mixer.out_proj(mixer.norm(y, gate) if mixer.mamba_rms_norm else y * silu(gate))
    return out


def _norm_options(norm: Any) -> dict[str, Any]:
    """Older norms have one group, and no attribute for it."""
    size = getattr(norm, "group_size", None)
    return {"eps": norm.variance_epsilon, "group_size": size, "norm_before_gate": False}


def _step(norm: Any) -> Bound:
    return bind("rms_norm", x="o", weight="norm_weight", z="gate", **_norm_options(norm))


def _norm(norm: Any, earlier: Any, /, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    return sennit.rmsnorm_fn(hidden_states, norm.weight, None, gate, **_norm_options(norm))


def _falcon_norm(
    norm: Any, earlier: Any, /, hidden_states: Tensor, gate: Tensor | None = None
) -> Any:
    size, eps = hidden_states.shape[-1] // norm.n_groups, norm.variance_epsilon
    first = bool(norm.norm_before_gate)
    return sennit.rmsnorm_fn(hidden_states, norm.weight, None, gate, eps, size, first)


def _probe(mixer: Any, zeros: Callable[..., Tensor]) -> Any:
    x, dt, B = zeros(1, mixer.head_dim), zeros(1), zeros(1, mixer.ssm_state_size)
    return sennit.mamba_chunk_scan_combined(x, dt, dt[0, 0].float(), B, B, mixer.chunk_size)


_SIZES = "intermediate_size", "conv_dim", "num_heads", "head_dim", "n_groups", "ssm_state_size"
_SCAN = *_SIZES, "chunk_size", "time_step_limit", "activation", "A_log", "D", "dt_bias"
_READS = *_SCAN, "in_proj", "out_proj"

MAMBA2 = Mixer(_mamba2, (*_READS, "norm.variance_epsilon"), _probe, norm=("norm", _norm))
FALCON_H1 = Mixer(
    _falcon_h1,
    (*_READS, "ssm_in_multiplier", "mup_vector", "mamba_rms_norm"),
    _probe,
    norm=("norm", _falcon_norm),
)
