"""The five operations on a whole batch, in one process and on shards."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

import sennit
from sennit.distributed import Context
from support.checks import assert_within, offsets, with_gradients
from support.ranks import summed


@dataclass
class Batch:
    """Rows of `width` tokens. With `lengths` they are packed."""

    rows: int
    width: int
    lengths: list[int] | None = None

    def cu_seqlens(self, device="cpu"):
        return None if self.lengths is None else offsets(self.lengths).to(device)

    def seq_idx(self, device):
        if self.lengths is None:
            return None
        return torch.repeat_interleave(torch.tensor(self.lengths)).view(self.rows, -1).to(device)


@dataclass
class Call:
    function: Callable
    alone: Callable  # the same on the whole batch, in one process
    tokens: dict
    others: dict = field(default_factory=dict)
    with_final: bool = False
    token_dim: int = 1


def normal(device, *shape, tokens=False):
    """On a GPU tokens are bf16, and the sizes below are those of the tuned route."""
    dtype = torch.bfloat16 if tokens and device == "cuda" else torch.float32
    return torch.randn(shape).to(device, dtype)


def delta_rule(function, batch, device, states=False, v_first=False):
    """The decay is slow, and on the CPU the steps are small, so that every shard counts."""
    K, V = (128, 128) if device == "cuda" else (16, 8)
    channels = (K,) if function is sennit.chunk_kda else ()
    draw = partial(normal, device, batch.rows, batch.width, tokens=True)
    tokens = {"q": draw(1, K), "k": draw(1, K), "v": draw(3, V), "g": draw(3, *channels)}
    tokens["beta"] = draw(3) - (3 if batch.width > 16 else 1)
    others = {"A_log": normal(device, 3) / 4, "dt_bias": normal(device, 3, *channels) / 4 - 8}
    others |= {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True}
    others |= {"use_beta_sigmoid_in_kernel": True, "state_v_first": v_first}
    if states:
        count = batch.rows if batch.lengths is None else len(batch.lengths)
        others["initial_state"] = normal(device, count, 3, *((V, K) if v_first else (K, V)))
        others["output_final_state"] = True

    def alone(**arguments):
        if batch.lengths is None:
            return function(**arguments)
        row = {name: arguments[name].flatten(0, 1)[None] for name in tokens}
        o, final = function(**arguments | row, cu_seqlens=batch.cu_seqlens(device))
        return o.view_as(tokens["v"]), final

    return Call(function, alone, tokens, others, states)


def ssd(batch, device, states=False):
    P, N = (64, 128) if device == "cuda" else (5, 8)
    draw = partial(normal, device, batch.rows, batch.width, tokens=True)
    tokens = {"x": draw(6, P), "dt": draw(6), "B": draw(2, N), "C": draw(2, N)}
    others = {"A": -normal(device, 6).exp() / batch.width, "dt_bias": normal(device, 6)}
    others |= {"D": normal(device, 6), "chunk_size": 64, "dt_softplus": True, "dt_limit": (0.1, 2)}
    if states:
        tokens["z"] = draw(6, P)
        others["initial_states"] = 4 * normal(device, batch.rows, 6, P, N)
        others["return_final_states"] = True
    function = sennit.mamba_chunk_scan_combined
    return Call(function, partial(function, seq_idx=batch.seq_idx(device)), tokens, others, states)


def conv(batch, device, states=False, width=4):
    x = normal(device, batch.rows, batch.width, 16, tokens=True).mT
    others = {"weight": normal(device, 16, width), "bias": normal(device, 16), "activation": "silu"}
    states = states and batch.lengths is None
    if states:
        others["initial_states"] = normal(device, batch.rows, 16, width - 1, tokens=True)
        others["return_final_states"] = True
    function = sennit.causal_conv1d_fn
    alone = partial(function, seq_idx=batch.seq_idx(device))
    return Call(function, alone, {"x": x}, others, states, token_dim=2)


def attention(batch, device, states=False, heads=4, key_heads=2, **options):
    D, V = (64, 64) if device == "cuda" else (16, 8)
    draw = partial(normal, device, batch.rows, batch.width, tokens=True)
    tokens = {"q": draw(heads, D), "k": draw(key_heads, D), "v": draw(key_heads, V)}

    def alone(q, k, v, **options):
        if batch.lengths is None:
            return sennit.flash_attn_func(q, k, v, **options)
        packing = [batch.cu_seqlens(device)] * 2 + [batch.width] * 2
        row = (x.flatten(0, 1) for x in (q, k, v))
        return sennit.flash_attn_varlen_func(*row, *packing, **options).unflatten(0, q.shape[:2])

    return Call(sennit.flash_attn_func, alone, tokens, {"causal": True} | options)


SCANS = {
    "kda": partial(delta_rule, sennit.chunk_kda),
    "gdn": partial(delta_rule, sennit.chunk_gated_delta_rule),
    "ssd": ssd,
}
OPERATIONS = SCANS | {"conv": conv, "attention": attention}


def sharded(call, context):
    tokens = {name: context.shard(x, call.token_dim) for name, x in call.tokens.items()}
    return tokens | call.others | {"cp_context": context}


def first(results):
    return results[0] if isinstance(results, tuple) else results


def check(call, batch, wrt=None, uses_out=True, wrap=lambda function: function):
    """Compares every result and gradient with one process's. Ranks weigh final states unequally."""
    context, dim = Context(None, batch.cu_seqlens()), call.token_dim
    whole = call.tokens | call.others
    wrt = wrt or [name for name, x in whole.items() if torch.is_tensor(x)]
    sample = call.alone(**whole)
    douts = {"out": torch.randn_like(first(sample)) if uses_out else None}
    mine = {"out": context.shard(douts["out"], dim) if uses_out else None}
    if isinstance(sample, tuple):
        douts["final"] = mine["final"] = None
    if call.with_final:
        parts = torch.randn(context.size, *sample[1].shape).to(sample[1].device)
        douts["final"], mine["final"] = parts.sum(0), parts[context.rank]

    want = with_gradients(call.alone, whole, douts, wrt)
    with sennit.trace() as calls:
        got = with_gradients(wrap(call.function), sharded(call, context), mine, wrt)
    assert {name: x.dtype for name, x in got.items()} == {name: x.dtype for name, x in want.items()}
    for name, x in got.items():
        if name == "out" or name[1:] in call.tokens:
            got[name] = context.gather(x, dim)
        elif name != "final":
            got[name] = summed(x)

    on_gpu = got["out"].is_cuda
    assert_within(got, want, {name: limit(name, on_gpu) for name in want})
    is_hopper = on_gpu and torch.cuda.get_device_capability() == (9, 0)
    assert {c.route for c in calls} == {"hopper" if is_hopper else "portable" if on_gpu else "cpu"}


def limit(name, on_gpu):
    """On a GPU, each operation's own bounds against float64."""
    if not on_gpu:
        return 5e-5
    sums = {"dA_log": 5e-2, "dA": 3e-2, "ddt_bias": 3e-2, "dg": 2e-2, "dbeta": 2e-2, "ddt": 1.5e-2}
    return sums.get(name, 1e-2 if name.startswith("d") else 7e-3)
