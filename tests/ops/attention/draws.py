"""Random calls of softmax attention."""

from dataclasses import astuple
from functools import partial

import torch

import sennit
from ops.attention import reference
from ops.attention.cases import CACHES, HALVES, HINTS, LIMITS, TUNED_SIZES, CacheCase, Case
from support.calls import Call, flag, length, lengths, usually


def _common(random):
    key_heads, any_sizes = random.randint(1, 3), tuple(random.choices(range(8, 257, 8), k=2))
    sides = [-1, 0, 1, 17, 64, 200]
    return {
        "heads": key_heads * random.choice([1, 1, 2, 3, 4]),
        "key_heads": key_heads,
        "sizes": usually(random, random.choice(TUNED_SIZES), [any_sizes]),
        "dtype": usually(random, random.choice(HALVES), [torch.float32]),
        "causal": flag(random),
        "window": tuple(random.choices(sides, k=2)) if flag(random, 0.3) else (-1, -1),
        "softcap": usually(random, 0.0, [2.0, 30.0]),
        "scale": usually(random, None, [0.02, 0.1, -0.05]),
        "seed": random.randrange(1000),
    }


def _limits(dtype):
    names = "out", "dq", "dk", "dv"
    return dict.fromkeys(names, LIMITS[dtype]) | dict.fromkeys(CACHES, 0)


def _output_of(exact, **arguments):
    return exact(**{name: x for name, x in arguments.items() if name not in HINTS})[0]


def _training(random, function, exact, **shape):
    case = Case(**_common(random), **shape, deterministic=flag(random))
    arguments, do = case.make()
    incoming, exact = {"out": do if flag(random, 0.8) else None}, partial(_output_of, exact)
    return Call(function, exact, arguments, incoming, _limits(case.dtype), case.dtype, tuple("qkv"))


def dense(random):
    shape = {"batch": random.randint(1, 3), "queries": length(random)}
    shape["keys"] = length(random) if flag(random) else None
    return _training(random, sennit.flash_attn_func, reference.dense, **shape)


def packed(random):
    sides = tuple((n, length(random, 0)) if flag(random, 0.3) else n for n in lengths(random, 260))
    shape = {"lengths": sides, "spare": random.choice([0, 0, 5])}
    return _training(random, sennit.flash_attn_varlen_func, reference.packed, **shape)


def cached(random):
    queries = usually(random, 1, [2, 5, 70])
    filled = tuple(length(random, 0, 600) for _ in range(random.randint(1, 4)))
    addressing = [{}, {"indexed": True}, {"page": random.choice([1, 7, 16, 256])}]
    addressing.append({"leftpad": tuple(random.randint(0, n) for n in filled)})
    case = CacheCase(
        **_common(random),
        **random.choice(addressing),
        queries=queries,
        new=random.choice([0, queries, queries]),
        filled=filled,
        spare=random.choice([1, 9]),
        splits=usually(random, 0, [1, 3, 100]),
    )
    return Call(
        sennit.flash_attn_with_kvcache,
        partial(_output_of, reference.cached),
        case.make(),
        {"out": None},
        _limits(case.dtype),
        case.dtype,
        written=CACHES,
        dense_rows=CACHES,
    )


def struct(random):
    common = _common(random)
    common["sizes"] = common["sizes"][:1] * 2
    case = Case(**common, batch=random.randint(1, 3), queries=length(random))
    given, do = case.make()
    layer = sennit.FlashAttention(case.heads * case.sizes[0], case.heads, case.causal)

    def both_passes(q, k, v, grad_output):
        out = layer.forward(q, k, v)
        return out, *astuple(layer.backward(q, k, v, out, grad_output))

    def exact(q, k, v, grad_output):
        leaves = [x.requires_grad_() for x in (q, k, v)]
        out = reference.dense(*leaves, causal=case.causal)[0]
        return out, *torch.autograd.grad(out, leaves, grad_output)

    arguments = {name: given[name] for name in "qkv"} | {"grad_output": do}
    incoming = dict.fromkeys(("out", "dq", "dk", "dv"))
    return Call(both_passes, exact, arguments, incoming, _limits(case.dtype), case.dtype)


DRAWS = {
    "flash_attn_func": dense,
    "flash_attn_varlen_func": packed,
    "flash_attn_with_kvcache": cached,
    "FlashAttention": struct,
}
