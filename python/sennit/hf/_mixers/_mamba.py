"""The mixers on Mamba-2's scan."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import silu, softplus

import sennit

from ._conv import convolve
from ._frame import Call, Mixer

_NO_LIMIT = 0.0, float("inf")


def _scan(mixer: Any, projected: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    """Returns the scan's output and its gate, each [B, T, heads P]."""
    batch, idle = call.batch, call.idle
    inner, groups = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    gate, mixed, dt = projected.split([inner, mixer.conv_dim, mixer.num_heads], -1)
    mixed = call.masked(convolve(mixer.conv1d, mixed, mixer.activation, call))
    x, B, C = mixed.split([inner, groups, groups], -1)
    x = x.unflatten(-1, (-1, mixer.head_dim))
    B, C = (each.unflatten(-1, (mixer.n_groups, -1)) for each in (B, C))

    A, D, bias = -mixer.A_log.float().exp(), mixer.D, mixer.dt_bias
    # transformers' decode step has no limits.
    decoding = x.shape[1] == 1 and call.memory is not None and call.memory.past
    limit = _NO_LIMIT if decoding else (mixer.time_step_limit[0], mixer.time_step_limit[1])
    if idle is not None:
        dt = softplus(dt.float() + bias).clamp(*limit) * ~idle[..., None]
        bias, limit = None, _NO_LIMIT

    def scan(tokens: Sequence[Tensor], state: Tensor | None, step: bool) -> Any:
        x, dt, B, C = tokens
        if step and state is not None:
            heads = x.shape[2:]
            D_each, bias_each = (y if y is None else y[:, None].expand(heads) for y in (D, bias))
            inputs = x[:, 0], dt.mT.expand(-1, *heads), A[:, None, None].expand(state.shape[1:])
            out = sennit.selective_state_update(
                state, *inputs, B[:, 0], C[:, 0], D_each, None, bias_each, bias is not None
            )
            return out[:, None], state
        results = sennit.mamba_chunk_scan_combined(
            *(x, dt, A, B, C, mixer.chunk_size, D, None, bias, state, batch.ids),
            dt_softplus=bias is not None,
            dt_limit=limit,
            return_final_states=call.memory is not None,
            **batch.sharing(),
        )
        return (results, None) if call.memory is None else results

    return call.recur(scan, (x, dt, B, C), (A, D, bias)).flatten(2), gate


def _mamba2(mixer: Any, x: Tensor, call: Call) -> Tensor:
    y, gate = _scan(mixer, mixer.in_proj(x), call)
    out: Tensor = mixer.out_proj(mixer.norm(y, gate).to(y.dtype))
    return out


def _falcon_h1(mixer: Any, x: Tensor, call: Call) -> Tensor:
    projected = mixer.in_proj(x * mixer.ssm_in_multiplier)
    y, gate = _scan(mixer, (projected * mixer.mup_vector).to(projected.dtype), call)
    out: Tensor = mixer.out_proj(mixer.norm(y, gate) if mixer.mamba_rms_norm else y * silu(gate))
    return out


def _norm(norm: Any, earlier: Any, /, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    """Older norms have one group, and no attribute for it."""
    size, eps = getattr(norm, "group_size", None), norm.variance_epsilon
    return sennit.rmsnorm_fn(hidden_states, norm.weight, None, gate, eps, size, False)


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
