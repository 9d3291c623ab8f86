"""The mixers on Mamba-2's scan."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import silu, softplus

import sennit

from ..._blocks.convolved import cut, mamba
from ..._blocks.finish import Activation, mamba_norm
from ._conv import convolve, postponed
from ._frame import Call, Mixer

_NO_LIMIT = 0.0, float("inf")


def _widths(mixer: Any) -> list[int]:
    """Those of the gate, of x with B and C, and of dt."""
    return [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]


def _scan(mixer: Any, mixed: Tensor, dt: Tensor, call: Call) -> Tensor:
    """Convolves x, B and C, and scans them. Returns [B, T, heads P]."""
    batch, idle, memory = call.batch, call.idle, call.memory
    group = mixer.n_groups, mixer.ssm_state_size
    shapes = (mixer.num_heads, mixer.head_dim), group, group
    A, D, bias = -mixer.A_log.float().exp(), mixer.D, mixer.dt_bias
    # transformers' decode step has no limits.
    decoding = mixed.shape[1] == 1 and memory is not None and memory.past
    limit = _NO_LIMIT if decoding else (mixer.time_step_limit[0], mixer.time_step_limit[1])
    if idle is not None:
        dt = softplus(dt.float() + bias).clamp(*limit) * ~idle[..., None]
        bias, limit = None, _NO_LIMIT

    conv = None
    if call.real is None:  # Else the convolution's bias must be taken off the pads.
        conv = postponed(mixer.conv1d, mixed, mixer.activation, call, dt, A, D, bias)
    if conv is None:
        mixed = call.masked(convolve(mixer.conv1d, mixed, mixer.activation, call))
    options = {"A": A, "D": D, "dt_bias": bias, "dt_softplus": bias is not None, "dt_limit": limit}
    options |= {"chunk_size": mixer.chunk_size, "seq_idx": batch.ids}
    options["return_final_states"] = memory is not None

    def scan(tokens: Sequence[Tensor], state: Tensor | None, step: bool) -> Any:
        mixed, dt = tokens
        if conv is not None:
            return mamba(conv, shapes, dt=dt, **options)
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


def _mamba2(mixer: Any, x: Tensor, call: Call) -> Tensor:
    gate, mixed, dt = call.project(x, mixer.in_proj, widths=_widths(mixer))
    y = _scan(mixer, mixed, dt, call)
    out = call.finish(mixer.norm, _step, y, gate, mixer.out_proj)
    if out is None:
        out = mixer.out_proj(mixer.norm(y, gate).to(y.dtype))
    return out


def _falcon_h1(mixer: Any, x: Tensor, call: Call) -> Tensor:
    projected = mixer.in_proj(x * mixer.ssm_in_multiplier)
    gate, mixed, dt = (projected * mixer.mup_vector).to(projected.dtype).split(_widths(mixer), -1)
    y = _scan(mixer, mixed, dt, call)
    out: Tensor = mixer.out_proj(mixer.norm(y, gate) if mixer.mamba_rms_norm else y * silu(gate))
    return out


def _step(norm: Any) -> Activation:
    """Older norms have one group, and no attribute for it."""
    return mamba_norm(norm.variance_epsilon, getattr(norm, "group_size", None), False)


def _norm(norm: Any, earlier: Any, /, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    return _step(norm).forward(hidden_states, norm.weight, gate)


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
