"""The mixers on the gated delta rule and on KDA. They differ in their projections."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

import sennit

from ..._blocks.block import Block
from ..._blocks.convolved import Shapes, cut, delta_rule
from ..._blocks.linear import Linear
from ..._blocks.plain import call as call_projection
from ..._blocks.plain import lowered, parameter, read
from ..._blocks.project import project_linears
from ..._blocks.projections import take
from ..._blocks.values import Bound, bind
from ..._core import mode
from ..._ops.norm import is_sigmoid
from .._cache.open_chunk import PackedScan
from .._forward import is_plain
from . import _replay
from ._conv import convolve, filter_of, postponed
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
    mixer: Any,
    mixed: Tensor,
    shapes: Shapes,
    decay: _Decay,
    beta: Tensor,
    call: Call,
    reflects: bool = False,
) -> Tensor:
    """Convolves q, k and v, and scans them. `beta` is a logit. KDA decays each channel."""
    batch, idle, each_channel = call.batch, call.idle, decay.g.ndim == 4
    options: dict[str, Any] = {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": reflects}
    if _replay.replays(mixer, call):
        options |= {"use_qk_l2norm_in_kernel": True, "shapes": shapes, **decay.options()}
        return _replay.replay(
            mixer, PackedScan(_replay.delta_rule, options), mixed, (decay.g, beta), call
        )

    def where(tokens: Tensor) -> Tensor:
        return tokens[..., None, None] if each_channel else tokens[..., None]

    if idle is not None:
        decay = _Decay(decay.logarithm().masked_fill(where(idle), 0))
        beta, options = (1 + reflects) * beta.float().sigmoid() * ~idle[..., None], {}
    if batch.restarts is not None:  # To forget all is to begin a sequence.
        decay = _Decay(decay.logarithm().masked_fill(where(batch.restarts), -torch.inf))
    options |= {"use_qk_l2norm_in_kernel": True, **decay.options()}

    weights = decay.A_log, decay.dt_bias
    conv = postponed(mixer.conv1d, mixed, mixer.activation, call, decay.g, beta, *weights)
    mixed = convolve(mixer.conv1d, mixed, mixer.activation, call) if conv is None else conv["mixed"]
    chunks: Callable[..., Any] = sennit.chunk_kda if each_channel else sennit.chunk_gated_delta_rule
    steps: Callable[..., Any] = (
        sennit.fused_recurrent_kda if each_channel else sennit.fused_recurrent_gated_delta_rule
    )

    def whole(mixed: Tensor, g: Tensor, beta: Tensor, **more: Any) -> Any:
        more |= {"output_final_state": call.memory is not None, **options}
        if conv is None:
            return chunks(*cut(mixed, shapes), g, beta, **more, **batch.sharing())
        values = conv | {"mixed": mixed, "g": g, "beta": beta}
        if batch.ids is not None:
            values["seq_idx"] = batch.ids.view(mixed.shape[:2])
        scan = delta_rule(shapes, values, scalar_gate=not each_channel, **more)
        return Block(mixed.shape[:2], scan=scan)(values)

    def scan(tokens: Sequence[Tensor], state: Tensor | None, step: bool) -> Any:
        mixed, g, beta = tokens
        if step:
            in_place = {"initial_state": state, "inplace_final_state": True}
            return steps(*cut(mixed, shapes), g, beta=beta, **in_place, **options)[0], state
        if batch.ids is None or batch.restarts is not None:
            return whole(mixed, g, beta, initial_state=state)
        o, states = whole(*(x.flatten(0, 1)[None] for x in tokens), cu_seqlens=batch.offsets)
        last = None if states is None else states[batch.ids[:, -1]]
        return o.view(*mixed.shape[:2], *shapes[2]), last

    return call.recur(scan, (mixed, decay.g, beta), weights)


def _shapes(mixer: Any) -> Shapes:
    key = mixer.key_dim // mixer.head_k_dim, mixer.head_k_dim
    return key, key, (mixer.value_dim // mixer.head_v_dim, mixer.head_v_dim)


def _gated_delta_rule(
    mixer: Any, mixed: Tensor, a: Tensor, b: Tensor, call: Call, reflects: bool = False
) -> Tensor:
    decay = _Decay(a, mixer.A_log, mixer.dt_bias)
    return _delta_rule(mixer, mixed, _shapes(mixer), decay, b, call, reflects)


@functools.lru_cache(64)
def _parts_and_scan(shapes: Shapes) -> tuple[dict[str, tuple[int, ...]], Any]:
    (heads, size), channels = shapes[2], sum(n * size for n, size in shapes)
    parts = {"mixed": (channels,), "gate": (heads, size), "beta": (heads,), "g": (heads,)}
    fused = dict.fromkeys(("use_qk_l2norm", "use_gate", "use_beta_sigmoid", "scalar_gate"), True)
    return parts, delta_rule(shapes, {}, **fused)


def _in_one_node(mixer: Any, x: Tensor, linears: list[Linear], call: Call) -> Tensor | None:
    """A whole mixer of Qwen. Its first projections give q, k and v, the gate, beta and then g."""
    (*inner, last), own, batch = linears, mixer._modules, call.batch
    norm, conv = own["norm"], own["conv1d"]
    weights = parameter(mixer, "A_log"), parameter(mixer, "dt_bias"), parameter(norm, "weight")
    if (values := filter_of(conv, mixer.activation, call, *weights)) is None:
        return None
    values["A_log"], values["dt_bias"], values["norm_weight"] = weights
    values["input"] = lowered(x, inner)
    if batch.ids is not None:  # The scan takes packed rows end to end.
        values["input"], values["seq_idx"] = (
            values["input"].flatten(0, 1)[None],
            batch.ids.view(1, -1),
        )
        values["cu_seqlens"] = batch.offsets
    stages = take("first", inner, values), *_parts_and_scan(_shapes(mixer)), _step(norm)
    out: Tensor = Block(values["input"].shape[:2], *stages, take("last", [last], values))(values)
    return out if batch.ids is None else out.view(*x.shape[:2], -1)


def _project_out(norm: Any, last: Any, o: Tensor, gate: Tensor, call: Call, rank: int) -> Tensor:
    """o is [B, T, heads, V]. A norm that is called gets so many dimensions, as in transformers."""
    gate = gate.reshape(o.shape)
    out = call.finish(norm, _step, o, gate, last)
    if out is None:
        normed = norm(o.flatten(0, -rank), gate.flatten(0, -rank))
        out = call_projection(last, normed.reshape(*o.shape[:2], -1))
    return out


def _qwen3_5(mixer: Any, x: Tensor, call: Call) -> Tensor:
    own = mixer._modules  # As attributes, they take several times as long to find.
    projections = own["in_proj_qkv"], own["in_proj_z"], own["in_proj_b"], own["in_proj_a"]
    linears = call.read_whole(x, own["norm"], *projections, own["out_proj"])
    if linears is not None and (out := _in_one_node(mixer, x, linears, call)) is not None:
        return out
    mixed, z, b, a = call.project(x, *projections)
    o = _gated_delta_rule(mixer, mixed, a, b, call)
    return _project_out(mixer.norm, mixer.out_proj, o, z, call, 2)


def _qwen3_next(mixer: Any, x: Tensor, call: Call) -> Tensor:
    """Its projections hold each key head's q, k, v and z together, and likewise b and a."""
    heads, values = mixer.num_k_heads, mixer.value_dim // mixer.head_v_dim
    sizes = 2 * [mixer.head_k_dim] + 2 * [mixer.value_dim // heads], 2 * [values // heads]
    projections = mixer.in_proj_qkvz, mixer.in_proj_ba
    widths = [2 * mixer.key_dim + mixer.value_dim, mixer.value_dim, values, values]

    def regroup(y: Any, dim: int, sizes: list[int]) -> Any:
        if y is None:
            return None
        parts = y.unflatten(dim, (heads, -1)).split(sizes, dim + 1)
        return torch.cat([part.flatten(dim, dim + 1) for part in parts], dim)

    # With many tokens the weights are the smaller thing to put in order.
    linears = read(projections, x) if call.fuse else None
    if linears is not None and x.shape[0] * x.shape[1] > x.shape[2]:
        for i, old in enumerate(linears):
            weight, bias, up = (regroup(y, 0, sizes[i]) for y in (old.weight, old.bias, old.up))
            linears[i] = old._replace(weight=weight, bias=bias, up=up)
        last = call.read_whole(x, mixer.norm, mixer.out_proj)
        if last is not None and (out := _in_one_node(mixer, x, linears + last, call)) is not None:
            return out
        mixed, z, b, a = project_linears(x, linears, widths)
    else:
        qkvz, ba = (regroup(y, 2, sizes[i]) for i, y in enumerate(call.project(x, *projections)))
        (mixed, z), (b, a) = qkvz.split(widths[:2], -1), ba.chunk(2, -1)
    o = _gated_delta_rule(mixer, mixed, a, b, call)
    return _project_out(mixer.norm, mixer.out_proj, o, z, call, 2)


def _olmo(mixer: Any, x: Tensor, call: Call) -> Tensor:
    mixed = torch.cat([mixer.q_proj(x), mixer.k_proj(x), mixer.v_proj(x)], -1)
    b, a = mixer.b_proj(x), mixer.a_proj(x)
    o = _gated_delta_rule(mixer, mixed, a, b, call, bool(mixer.allow_neg_eigval))
    return _project_out(mixer.o_norm, mixer.o_proj, o, mixer.g_proj(x), call, 2)


def _kda(
    mixer: Any, x: Tensor, call: Call, forget: list[str], gate: list[Any], bound: str | None
) -> Tensor:
    """Each gate is one projection or two in a row. `bound` names the forget gate's lower bound."""
    module, size = mixer.forget_gate, mixer.head_dim
    heads, reads_gate = mixer.qkv_dim // size, is_plain(module)
    chains = [gate, [getattr(module, name) for name in forget]] if reads_gate else [gate]
    projections = mixer.q_proj, mixer.k_proj, mixer.v_proj, *(c[0] for c in chains), mixer.b_proj
    widths = [3 * mixer.qkv_dim, *(size if len(c) > 1 else mixer.qkv_dim for c in chains), heads]
    mixed, *gates, b = call.project(x, *projections, widths=widths)
    z, *g = (call.project(y, c[1])[0] if c[1:] else y for y, c in zip(gates, chains, strict=True))
    if reads_gate:
        lowest = None if bound is None else getattr(module, bound)
        decay = _Decay(
            g[0].unflatten(-1, (-1, size)), module.A_log.flatten(), module.dt_bias, lowest
        )
    else:
        mode.forbid(f"{type(module).__name__} has a hook or another forward")
        decay = _Decay(module(x))
    o = _delta_rule(mixer, mixed, 3 * [(heads, size)], decay, b, call)
    return _project_out(mixer.o_norm, mixer.o_proj, o, z, call, 4)


def _kimi(mixer: Any, x: Tensor, call: Call, bound: str | None = None) -> Tensor:
    return _kda(mixer, x, call, ["f_a_proj", "f_b_proj"], [mixer.g_a_proj, mixer.g_b_proj], bound)


def _glm5(mixer: Any, x: Tensor, call: Call) -> Tensor:
    return _kimi(mixer, x, call, "safe_gate_lower_bound")


def _bailing(mixer: Any, x: Tensor, call: Call) -> Tensor:
    bound = "lower_bound" if mixer.forget_gate.safe_gate else None
    return _kda(mixer, x, call, ["f_proj"], [mixer.g_proj], bound)


def _step(norm: Any) -> Bound:
    return _bound_norm(norm.variance_epsilon, norm.activation)


@functools.lru_cache(64)
def _bound_norm(eps: float, activation: str) -> Bound:
    options = {"eps": eps, "sigmoid": is_sigmoid(activation)}
    return bind("rms_norm_gated", x="o", weight="norm_weight", z="gate", **options)


def _norm(norm: Any, earlier: Any, /, hidden_states: Tensor, gate: Tensor) -> Any:
    weight, eps = norm.weight, norm.variance_epsilon
    return sennit.rms_norm_gated(hidden_states, gate, weight, None, norm.activation, eps=eps)


def _probe_gdn(mixer: Any, zeros: Callable[..., Tensor]) -> Any:
    k, v = zeros(1, mixer.head_k_dim), zeros(1, mixer.head_v_dim)
    return sennit.chunk_gated_delta_rule(k, k, v, zeros(1), zeros(1))


def _probe_kda(mixer: Any, zeros: Callable[..., Tensor]) -> Any:
    k = zeros(1, mixer.head_dim)
    return sennit.chunk_kda(k, k, k, k, zeros(1))


_GDN = "activation", "key_dim", "value_dim", "head_k_dim", "head_v_dim", "A_log", "dt_bias"
_QWEN = *_GDN, "out_proj", "norm.activation", "norm.variance_epsilon"
_NORM = "o_norm.activation", "o_norm.variance_epsilon"
_APART = *_NORM, "q_proj", "k_proj", "v_proj", "b_proj", "o_proj"
_KDA = *_APART, "activation", "qkv_dim", "head_dim", "forget_gate.A_log", "forget_gate.dt_bias"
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
    (*_GDN, *_APART, "a_proj", "g_proj", "allow_neg_eigval"),
    _probe_gdn,
    norm=("o_norm", _norm),
)
KIMI = Mixer(_kimi, _KIMI, _probe_kda, norm=("o_norm", _norm))
GLM5 = Mixer(
    _glm5, (*_KIMI, "forget_gate.safe_gate_lower_bound"), _probe_kda, norm=("o_norm", _norm)
)
BAILING = Mixer(
    _bailing,
    (*_KDA, "g_proj", "forget_gate.f_proj", "forget_gate.safe_gate", "forget_gate.lower_bound"),
    _probe_kda,
    norm=("o_norm", _norm),
)
