"""The sweep: each function away from its usual shape, along one axis at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.dlpack import from_dlpack

from . import attention, functions, gdn, kda, ssd
from .implementations import Implementation, ours
from .workloads import Call, Case, Tensors

Scan = TypeVar("Scan", bound=Case)

_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
_UNEVEN = 17, 1500, 230, 1, 901, 1447


def _around(usual: Scan, packs: bool = True) -> Iterator[Scan]:
    """Lengths, batches, packings and dtypes."""
    yield usual
    for batch, tokens in (1, 1), (1, 100), (1, 1000), (1, 131072), (7, 1111), (64, 128):
        yield replace(usual, name=f"{batch}x{tokens}", batch=batch, tokens=tokens)
    for name, dtype in _DTYPES.items():
        yield replace(usual, name=name, dtype=dtype)
    if packs:
        yield replace(usual, name="packed-6", lengths=_UNEVEN)
        yield replace(usual, name="packed-64x64", lengths=(64,) * 64)


def _gdn() -> Iterator[Case]:
    usual = gdn.Scan("1x4096x16/32", 1, 4096, 32)
    yield from _around(usual)
    for heads, keys, values in (
        (4, 128, 128),
        (16, 32, 32),
        (16, 64, 128),
        (16, 100, 100),
        (6, 256, 512),
    ):
        sized = replace(usual, heads=heads, key_heads=heads, key_size=keys, value_size=values)
        yield replace(sized, name=f"{heads} heads of {keys}/{values}")


def _kda() -> Iterator[Case]:
    usual = kda.Scan("1x4096x16", 1, 4096, 16)
    yield from _around(usual)
    for size in 64, 96, 256:
        yield replace(usual, name=f"heads of {size}", size=size, gate_channels=size)


def _ssd() -> Iterator[Case]:
    usual = ssd.Scan("1x4096x32/8", 1, 4096, 32)
    yield from _around(usual)
    for p, n in (32, 16), (48, 128), (64, 32), (96, 192), (256, 128):
        yield replace(usual, name=f"P {p}, N {n}", head_size=p, state_size=n)


def _attention() -> Iterator[Case]:
    usual = attention.Attention("1x4096x16/4x128", 1, 4096, 16, key_heads=4)
    for case in _around(usual, packs=False):
        # Checking takes the square of the length, in float64.
        yield replace(case, heads=2, key_heads=2) if case.tokens > usual.tokens else case
    for size in 16, 32, 40, 64, 72, 80, 96, 112, 160, 192, 256, 320, 512:
        yield replace(usual, name=f"heads of {size}", size=size)
    yield replace(usual, name="not causal", causal=False)
    yield replace(usual, name="one key head", key_heads=1)


def _steps() -> Iterator[Case]:
    for batch in 1, 7, 512:
        yield gdn.Step(f"gated delta rule, batch {batch}", batch, 1, 32, graph=True)
        yield kda.Scan(f"KDA, batch {batch}", batch, 1, 16, graph=True)
        yield ssd.Step(f"Mamba-2, batch {batch}", batch, 1, 64, graph=True)
    for keys, values in (64, 64), (96, 192), (256, 512):
        step = gdn.Step(f"gated delta rule, {keys}/{values}", 64, 1, 16, graph=True)
        yield replace(step, key_size=keys, value_size=values)


def _attention_steps() -> Iterator[Case]:
    for batch, keys in (1, 256), (1, 4096), (1, 131072), (7, 1280), (256, 512):
        yield attention.Step(f"{batch}x{keys}x32/8x128", batch, 1, 32, graph=True, keys=keys)
    for heads, size in (32, 64), (32, 80), (8, 96), (8, 256), (16, 512):
        step = attention.Step(f"16x2048x{heads}/8x{size}", 16, 1, heads, graph=True, keys=2048)
        yield replace(step, size=size)


def _rows(name: str, rows: int, size: int, dtype: str | None = None) -> Case:
    case = functions.Rows(f"{name}, {rows}x{size}", 1, rows, 1, function=name, size=size)
    return replace(case, name=f"{case.name}, {dtype}", dtype=_DTYPES[dtype]) if dtype else case


def _functions() -> Iterator[Case]:
    for name in "rms_norm", "rms_norm_gated", "swiglu", "sigmoidglu", "sqrelu", "causal_conv1d_fn":
        yield from (_rows(name, *shape) for shape in ((1, 4096), (1000, 1001), (131072, 128)))
        yield _rows(name, 4096, 5120, "fp32" if "norm" in name else "fp16")
    for name in (
        "cross_entropy",
        "selective_log_softmax",
        "linear_cross_entropy",
        "linear_log_probs",
    ):
        yield from (_rows(name, *shape) for shape in ((1, 151936), (1000, 50257), (131072, 256)))
    yield from (_rows("mlp", *shape) for shape in ((1, 4096), (1000, 2816), (32768, 1000)))
    yield from (_rows("moe_routing", *shape) for shape in ((1, 256), (1000, 60), (131072, 512)))
    yield from (_rows("sample", *shape) for shape in ((1, 248320), (7, 50257), (512, 32000)))
    yield from (_rows("causal_conv1d_update", rows, 6144) for rows in (1, 7, 512))


def _numpy() -> Iterator[Case]:
    for tokens in 1, 1000:
        cases = [
            gdn.Scan(f"gated delta rule, {tokens}x4", 1, tokens, 4, key_heads=4),
            kda.Scan(f"KDA, {tokens}x4", 1, tokens, 4),
            ssd.Scan(f"Mamba-2, {tokens}x8", 1, tokens, 8),
            attention.Attention(f"attention, {tokens}x8", 1, tokens, 8),
            *(_rows(name, tokens, 1024) for name in _TAKE_ANY_ARRAY),
        ]
        yield from (replace(case, dtype=torch.float32) for case in cases)


_TAKE_ANY_ARRAY = (
    "rms_norm",
    "rms_norm_gated",
    "swiglu",
    "sigmoidglu",
    "sqrelu",
    "cross_entropy",
    "selective_log_softmax",
    "causal_conv1d_update",
)


def _sennit(case: Case, device: str) -> Call:
    """The call of whichever family the case is from."""
    if isinstance(case, kda.Scan):
        return (kda.DECODERS[0] if case.graph else kda.SENNIT).build(case, device)
    families = {
        attention.Step: attention.DECODERS[0],
        attention.Attention: attention.SENNIT,
        gdn.Step: gdn.DECODERS[0],
        gdn.Scan: gdn.SENNIT,
        ssd.Step: ssd.DECODERS[0],
        ssd.Scan: ssd.SENNIT,
        functions.Rows: functions.SENNIT,
    }
    return families[type(case)].build(case, device)


def _through_numpy(case: Case, device: str) -> Call:
    """The conversions of the results count, and those of the inputs do not."""
    call = _sennit(case, device)
    arrays: dict[str, Any] = {}

    def on_arrays(x: Tensors) -> Sequence[Tensor]:
        if not arrays:
            arrays.update((name, tensor.numpy()) for name, tensor in x.items())
        return [from_dlpack(result) for result in call(arrays)]

    return on_arrays


def _torch_attention(case: attention.Attention, device: str) -> Call:
    """On the back end that torch chooses."""

    def call(x: Tensors) -> Sequence[Tensor]:
        q, k, v = x["q"], x["k"], x["v"]
        if cached := "k_cache" in x:
            x["k_cache"][:, -1:], x["v_cache"][:, -1:] = k, v
            k, v = x["k_cache"], x["v_cache"]
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        o = scaled_dot_product_attention(
            q,
            k,
            v,
            is_causal=case.causal and not cached,
            enable_gqa=case.heads != case.key_heads,
        )
        return (o.transpose(1, 2),)

    return call


SENNIT = ours(_sennit)
NUMPY = ours(_through_numpy, "sennit-numpy")
TORCH_ATTENTION = Implementation("torch", "torch", "torch", _torch_attention)

GDN, KDA, SSD, ATTENTION = list(_gdn()), list(_kda()), list(_ssd()), list(_attention())
STEPS, ATTENTION_STEPS = list(_steps()), list(_attention_steps())
FUNCTIONS, ON_THE_CPU = list(_functions()), list(_numpy())
