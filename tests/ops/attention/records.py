"""What the laws run of softmax attention."""

from dataclasses import replace
from functools import partial

import torch

import sennit
from ops.attention import reference
from ops.attention.cases import (
    CACHES,
    HALVES,
    HINTS,
    LIMITS,
    TRAINED,
    TUNED_SIZES,
    CacheCase,
    Case,
    PagedCase,
    limits_of,
)
from support.calls import Call
from support.checks import only
from support.draws import flag, length, lengths, usually
from support.records import Record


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


def _varied(random, step=1):
    """Half the calls have some of the rarer arguments, or any head sizes in this step."""
    common = _common(random)
    if flag(random):
        return common
    sizes = usually(random, common["sizes"], [tuple(random.choices(range(16, 513, step), k=2))])
    sink = random.choice([None, common["dtype"], torch.float32]) if sizes[1] >= 48 else None
    return common | {"sizes": sizes, "sink": sink, "slopes": random.choice([0, 0, 1, 2])}


def _call(function, exact, arguments, incoming, **more):
    def outputs(return_attn_probs=False, return_softmax_lse=False, **given):
        out, lse = exact(**{name: x for name, x in given.items() if name not in HINTS})
        return (out, lse, out.new_empty(0))[: len(incoming)]

    first = "q" if "q" in arguments else "qkv"
    dtype, more = arguments[first].dtype, {"lowered": tuple("qkv")} | more
    limits = limits_of(dtype, "rotary_cos" in arguments) | {"mask": 0}
    arguments = only(arguments, first) | arguments
    return Call(function, outputs, arguments, incoming, limits, dtype, **more)


def _training(case):
    arguments, do = case.make()
    functions = sennit.flash_attn_varlen_func, reference.packed
    functions = functions if case.lengths else (sennit.flash_attn_func, reference.dense)
    return _call(*functions, arguments, {"out": do}, wrt=TRAINED if case.sink else tuple("qkv"))


def _cached(case, outputs=("out",)):
    more = {"written": CACHES * bool(case.new), "dense_rows": CACHES, "varies_with": ("strides",)}
    if case.rotary:
        more["lowered"] = (*"qkv", "rotary_cos", "rotary_sin")
    functions = sennit.flash_attn_with_kvcache, partial(reference.cached, dtype=case.dtype)
    return _call(*functions, case.make(), dict.fromkeys(outputs), **more)


def _draw_training(random, **shape):
    call = _training(Case(**_varied(random), **shape, deterministic=flag(random)))
    return call if flag(random, 0.8) else call.without_gradients()


def _draw_dense(random):
    shape = {"batch": random.randint(1, 3), "queries": length(random)}
    return _draw_training(random, **shape, keys=length(random) if flag(random) else None)


def _draw_packed(random):
    sides = tuple((n, length(random, 0)) if flag(random, 0.3) else n for n in lengths(random, 260))
    return _draw_training(random, lengths=sides, spare=random.choice([0, 0, 5]))


def _draw_cached(random):
    queries = usually(random, 1, [2, 5, 70])
    filled = tuple(length(random, 0, 600) for _ in range(random.randint(1, 4)))
    addressing = [{}, {"indexed": True}, {"page": random.choice([1, 7, 16, 256])}]
    addressing.append({"leftpad": tuple(random.randint(0, n) for n in filled)})
    common, new = _varied(random, 8), random.choice([0, queries, queries])
    case = CacheCase(
        **common,
        **random.choice(addressing),
        queries=queries,
        new=new,
        rotary=usually(random, 0, [common["sizes"][0] // 16 * 16, common["sizes"][0] // 32 * 16])
        if new
        else 0,
        interleaved=flag(random),
        filled=filled,
        spare=random.choice([1, 9]),
        splits=usually(random, 0, [1, 3, 100]),
    )
    return _cached(case)


def _struct(case):
    """Both passes of `FlashAttention`, without autograd."""
    given, do = case.make()
    layer = sennit.FlashAttention(case.heads * case.sizes[0], case.heads, case.causal)

    def both_passes(q, k, v, grad_output):
        out = layer.forward(q, k, v)
        grads = layer.backward(q, k, v, out, grad_output)
        return out, grads.grad_q, grads.grad_k, grads.grad_v

    def exact(q, k, v, grad_output):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = reference.dense(*leaves, causal=case.causal)[0]
        return out, *torch.autograd.grad(out, leaves, grad_output)

    arguments = only(given, *"qkv") | {"grad_output": do}
    incoming = dict.fromkeys(("out", "dq", "dk", "dv"))
    limits = dict.fromkeys(incoming, LIMITS[case.dtype])
    return Call(both_passes, exact, arguments, incoming, limits, case.dtype)


def _draw_struct(random):
    common = _common(random)
    common["sizes"] = common["sizes"][:1] * 2
    return _struct(Case(**common, batch=random.randint(1, 3), queries=length(random)))


def _case(size, kind=Case, **changes):
    return kind(sizes=(size.head,) * 2, dtype=size.dtype, seed=size.seed, causal=True, **changes)


def _dense(size):
    call = _training(_case(size, batch=2, queries=size.tokens, deterministic=True))
    arguments = call.arguments | {"return_attn_probs": True}
    incoming = call.incoming | {"lse": None, "mask": None}
    return _call(call.function, reference.dense, arguments, incoming, wrt=call.wrt)


def _packed(size):
    options = {"window": (50, -1), "softcap": 9.0, "scale": 0.1, "deterministic": True}
    call = _training(_case(size, lengths=size.lengths, **options))
    return call.changed(max_seqlen_q=size.tokens, max_seqlen_k=size.tokens)


def _with_terms(size):
    case = _case(
        size, batch=2, queries=size.tokens, deterministic=True, sink=torch.float32, slopes=2
    )
    return _training(replace(case, sizes=(size.head - 3, size.head + 33)))


def _joined(size):
    given, do = _case(size, batch=2, queries=size.tokens, deterministic=True).make()
    given["kv"] = torch.stack([given.pop("k"), given.pop("v")], 2)

    def exact(q, kv, **options):
        return reference.dense(q, *kv.unbind(2), **options)

    names = {"wrt": ("q", "kv"), "lowered": ("q", "kv")}
    return _call(sennit.flash_attn_kvpacked_func, exact, given, {"out": do}, **names)


def _paged(size):
    keys = (size.tokens, 0, 9, 30) if size.seed % 2 else (5, size.tokens, 40, 0)
    given = _case(size, PagedCase, lengths=tuple(zip(size.lengths, keys, strict=True))).make()
    given |= {"max_seqlen_q": size.tokens, "deterministic": True}
    more = {"lowered": ("q",), "dense_rows": ("k", "v"), "varies_with": ("strides",)}
    return _call(sennit.flash_attn_varlen_func, reference.packed, given, {"out": None}, **more)


def _append(size, **addressing):
    filled = (size.tokens, 0, 9) if size.seed % 2 else (5, size.tokens, 0)
    return _cached(_case(size, CacheCase, filled=filled, queries=3, new=3, **addressing))


def _read(size):
    call = _cached(_case(size, CacheCase, filled=(size.tokens,) * 2, new=0), ("out", "lse"))
    return call.changed(cache_seqlens=size.tokens - 2, return_softmax_lse=True)


def _struct_forward(size):
    given, do = _case(size, batch=2, queries=size.tokens, key_heads=4).make()

    def exact(**merged):
        out, _ = reference.dense(*(merged[n].unflatten(2, (4, -1)) for n in "qkv"), causal=True)
        return out.flatten(2), None

    forward = sennit.FlashAttention(4 * size.head, 4, causal=True).forward
    arguments = {name: given[name].flatten(2) for name in "qkv"}
    return _call(forward, exact, arguments, {"out": do.flatten(2)}, wrt=tuple("qkv"))


def _struct_backward(size):
    call = _struct(_case(size, batch=2, queries=size.tokens))
    layer = sennit.FlashAttention(4 * size.head, 4, causal=True)

    def backward(q, k, v, output, grad_output):
        grads = layer.backward(q, k, v, output, grad_output)
        return grads.grad_q, grads.grad_k, grads.grad_v

    output = reference.dense(**only(call.arguments, *"qkv"), causal=True)[0]
    return replace(
        call.changed(output=output.to(size.dtype).contiguous()),
        function=backward,
        reference=lambda output, **given: call.reference(**given)[1:],
        incoming=dict.fromkeys(("dq", "dk", "dv")),
        op="FlashAttention_backward",
        lowered=(*call.arguments, "output"),
    )


RECORDS = {
    "flash_attn_func": Record(
        _draw_dense, {"every result": _dense, "terms": _with_terms, "joined": _joined}
    ),
    "flash_attn_varlen_func": Record(_draw_packed, {"packed": _packed, "paged": _paged}),
    "flash_attn_with_kvcache": Record(
        _draw_cached,
        {
            "rows": partial(_append, indexed=True),
            "pages": partial(_append, page=16),
            "turned": partial(_append, rotary=16, sink=torch.float32, slopes=1),
            "read": _read,
        },
    ),
    "FlashAttention": Record(
        _draw_struct, {"forward": _struct_forward, "backward": _struct_backward}
    ),
}
