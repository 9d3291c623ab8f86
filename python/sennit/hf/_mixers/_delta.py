"""The mixers on the gated delta rule and on KDA. They differ in their projections."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

import sennit

from .._forward import is_plain
from ._conv import convolve
from ._frame import Call, Mixer


class _Decay(NamedTuple):
    """The input of the forget gate and its parameters, or without those the log decay itself."""

    g: Tensor
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None

    def logarithm(self) -> Tensor:
        if self.A_log is None or self.dt_bias is None:
            return self.g
        g = self.g.float() + self.dt_bias.float().view(self.g.shape[2:])
        rate = self.A_log.float().exp().view(-1, *[1] * (g.ndim - 3))
        if self.lower_bound is None:
            return -rate * softplus(g)
        return self.lower_bound * torch.sigmoid(rate * g)

    def options(self) -> dict[str, Any]:
        if self.A_log is None:
            return {}
        bound = {} if self.lower_bound is None else {"lower_bound": self.lower_bound}
        return {"use_gate_in_kernel": True, "A_log": self.A_log, "dt_bias": self.dt_bias, **bound}


def _delta_rule(
    qkv: Sequence[Tensor], decay: _Decay, beta: Tensor, call: Call, reflects: bool = False
) -> Tensor:
    """`beta` is a logit. A decay for each channel makes it KDA."""
    batch, idle, each_channel = call.batch, call.idle, decay.g.ndim == 4
    options = {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": reflects}

    def where(tokens: Tensor) -> Tensor:
        return tokens[..., None, None] if each_channel else tokens[..., None]

    if idle is not None:
        decay = _Decay(decay.logarithm().masked_fill(where(idle), 0))
        beta, options = (1 + reflects) * beta.float().sigmoid() * ~idle[..., None], {}
    if batch.restarts is not None:  # To forget all is to begin a sequence.
        decay = _Decay(decay.logarithm().masked_fill(where(batch.restarts), -torch.inf))
    options |= {"use_qk_l2norm_in_kernel": True, **decay.options()}
    chunks: Callable[..., Any] = sennit.chunk_kda if each_channel else sennit.chunk_gated_delta_rule
    steps: Callable[..., Any] = (
        sennit.fused_recurrent_kda if each_channel else sennit.fused_recurrent_gated_delta_rule
    )

    def scan(tokens: Sequence[Tensor], state: Tensor | None, step: bool) -> Any:
        if step:
            in_place = {"initial_state": state, "inplace_final_state": True}
            return steps(*tokens[:4], beta=tokens[4], **in_place, **options)[0], state
        more = {"output_final_state": call.memory is not None, **options}
        if batch.ids is None or batch.restarts is not None:
            return chunks(*tokens, initial_state=state, **more, **batch.sharing())
        o, states = chunks(
            *(x.flatten(0, 1)[None] for x in tokens), cu_seqlens=batch.offsets, **more
        )
        return o.view(tokens[2].shape), None if states is None else states[batch.ids[:, -1]]

    return call.recur(scan, (*qkv, decay.g, beta), (decay.A_log, decay.dt_bias))


def _gated_delta_rule(
    mixer: Any, mixed: Tensor, a: Tensor, b: Tensor, call: Call, reflects: bool = False
) -> Tensor:
    """Returns [B T heads, V], the shape that these mixers give their norm."""
    mixed = convolve(mixer.conv1d, mixed, mixer.activation, call)
    q, k, v = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    q, k = (x.unflatten(-1, (-1, mixer.head_k_dim)) for x in (q, k))
    qkv = q, k, v.unflatten(-1, (-1, mixer.head_v_dim))
    o = _delta_rule(qkv, _Decay(a, mixer.A_log, mixer.dt_bias), b, call, reflects)
    return o.flatten(0, 2)


def _project_out(norm: Any, projection: Any, o: Tensor, gate: Tensor, x: Tensor) -> Tensor:
    out: Tensor = projection(norm(o, gate.reshape(o.shape)).reshape(*x.shape[:2], -1))
    return out


def _qkv(mixer: Any, x: Tensor) -> Tensor:
    return torch.cat([mixer.q_proj(x), mixer.k_proj(x), mixer.v_proj(x)], -1)


def _qwen3_5(mixer: Any, x: Tensor, call: Call) -> Tensor:
    mixed, z = mixer.in_proj_qkv(x), mixer.in_proj_z(x)
    b, a = mixer.in_proj_b(x), mixer.in_proj_a(x)
    o = _gated_delta_rule(mixer, mixed, a, b, call)
    return _project_out(mixer.norm, mixer.out_proj, o, z, x)


def _qwen3_next(mixer: Any, x: Tensor, call: Call) -> Tensor:
    """Its projections hold each key head's q, k, v and z together."""
    by_key_head = mixer.num_k_heads, -1
    sizes = 2 * [mixer.head_k_dim] + 2 * [mixer.value_dim // mixer.num_k_heads]
    *qkv, z = mixer.in_proj_qkvz(x).unflatten(-1, by_key_head).split(sizes, -1)
    b, a = (y.flatten(2) for y in mixer.in_proj_ba(x).unflatten(-1, by_key_head).chunk(2, -1))
    o = _gated_delta_rule(mixer, torch.cat([y.flatten(2) for y in qkv], -1), a, b, call)
    return _project_out(mixer.norm, mixer.out_proj, o, z, x)


def _olmo(mixer: Any, x: Tensor, call: Call) -> Tensor:
    mixed, b, a = _qkv(mixer, x), mixer.b_proj(x), mixer.a_proj(x)
    o = _gated_delta_rule(mixer, mixed, a, b, call, bool(mixer.allow_neg_eigval))
    return _project_out(mixer.o_norm, mixer.o_proj, o, mixer.g_proj(x), x)


def _kda(
    mixer: Any, x: Tensor, call: Call, read_gate: Callable[[Any, Tensor], tuple[Tensor, Any]]
) -> Tensor:
    """`read_gate` gives the input of the forget gate, and its lower bound."""
    mixed = convolve(mixer.conv1d, _qkv(mixer, x), mixer.activation, call)
    heads, gate = (-1, mixer.head_dim), mixer.forget_gate
    # A wrapper, such as PEFT's for a module that is trained whole, lives in another package.
    if is_plain(gate) and type(gate).__module__.startswith("transformers."):
        g, bound = read_gate(gate, x)
        decay = _Decay(g.unflatten(-1, heads), gate.A_log.flatten(), gate.dt_bias, bound)
    else:
        decay = _Decay(gate(x))
    qkv = [each.unflatten(-1, heads) for each in mixed.chunk(3, -1)]
    return _delta_rule(qkv, decay, mixer.b_proj(x), call)


def _kimi_gate(gate: Any, x: Tensor) -> tuple[Tensor, float | None]:
    return gate.f_b_proj(gate.f_a_proj(x)), getattr(gate, "safe_gate_lower_bound", None)


def _kimi(mixer: Any, x: Tensor, call: Call) -> Tensor:
    o = _kda(mixer, x, call, _kimi_gate)
    return _project_out(mixer.o_norm, mixer.o_proj, o, mixer.g_b_proj(mixer.g_a_proj(x)), x)


def _bailing_gate(gate: Any, x: Tensor) -> tuple[Tensor, float | None]:
    return gate.f_proj(x), gate.lower_bound if gate.safe_gate else None


def _bailing(mixer: Any, x: Tensor, call: Call) -> Tensor:
    o = _kda(mixer, x, call, _bailing_gate)
    return _project_out(mixer.o_norm, mixer.o_proj, o, mixer.g_proj(x), x)


def _norm(norm: Any, earlier: Any, /, hidden_states: Tensor, gate: Tensor) -> Any:
    if norm.activation not in ("silu", "swish"):
        return earlier(hidden_states, gate)
    return sennit.rmsnorm_fn(hidden_states, norm.weight, None, gate, norm.variance_epsilon)


def _probe_gdn(mixer: Any, zeros: Callable[..., Tensor]) -> Any:
    k, v = zeros(1, mixer.head_k_dim), zeros(1, mixer.head_v_dim)
    return sennit.chunk_gated_delta_rule(k, k, v, zeros(1), zeros(1))


def _probe_kda(mixer: Any, zeros: Callable[..., Tensor]) -> Any:
    k = zeros(1, mixer.head_dim)
    return sennit.chunk_kda(k, k, k, k, zeros(1))


_GDN = "activation", "key_dim", "value_dim", "head_k_dim", "head_v_dim", "A_log", "dt_bias"
_QWEN = *_GDN, "out_proj", "norm.activation", "norm.variance_epsilon"
_APART = "q_proj", "k_proj", "v_proj", "b_proj", "o_proj", "o_norm"
_KDA = *_APART, "activation", "head_dim", "forget_gate.A_log", "forget_gate.dt_bias"
_KIMI = *_KDA, "g_a_proj", "g_b_proj", "forget_gate.f_a_proj", "forget_gate.f_b_proj"

QWEN3_5 = Mixer(
    _qwen3_5,
    (*_QWEN, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    _probe_gdn,
    norm=("norm", _norm),
)
QWEN3_NEXT = Mixer(
    _qwen3_next,
    (*_QWEN, "num_k_heads", "in_proj_qkvz", "in_proj_ba"),
    _probe_gdn,
    norm=("norm", _norm),
)
OLMO = Mixer(
    _olmo,
    (*_GDN, *_APART, "a_proj", "g_proj", "allow_neg_eigval", "o_norm.activation"),
    _probe_gdn,
    norm=("o_norm", _norm),
)
KIMI = Mixer(_kimi, _KIMI, _probe_kda)
GLM5 = Mixer(_kimi, (*_KIMI, "forget_gate.safe_gate_lower_bound"), _probe_kda)
BAILING = Mixer(
    _bailing,
    (*_KDA, "g_proj", "forget_gate.f_proj", "forget_gate.safe_gate", "forget_gate.lower_bound"),
    _probe_kda,
)
