"""Seeded calls of the convolution and the norm, and their comparison with float64."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

import sennit
from ops.layer import reference
from support.checks import assert_within, converted, moved, poisoned_allocations, with_gradients

# Each result is rounded once, so its own dtype sets its limit.
LIMITS = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-5, torch.float64: 1e-5}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in LIMITS}


def assert_close(got, want):
    __tracebackhide__ = True
    limits = {name: LIMITS[x.dtype] for name, x in got.items()}
    assert_within(moved(got, "cpu"), moved(want, "cpu"), limits)


def widened(arguments):
    return converted(arguments, lambda x: x.double() if x.is_floating_point() else x)


def normal(device, dtype):
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)


@dataclass(frozen=True)
class Call:
    function: Callable
    reference: Callable
    arguments: dict
    incoming: dict
    wrt: tuple

    def to(self, device):
        arguments, incoming = moved(self.arguments, device), moved(self.incoming, device)
        return replace(self, arguments=arguments, incoming=incoming)

    def changed(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)

    def forward(self):
        return self.function(**self.arguments)

    def run(self):
        return with_gradients(self.function, self.arguments, self.incoming, self.wrt)

    def exact(self):
        return with_gradients(self.reference, widened(self.arguments), self.incoming, self.wrt)

    def check(self, device):
        __tracebackhide__ = True
        with poisoned_allocations():
            got = self.to(device).run()
        assert_close(got, self.exact())


def conv(batch=2, tokens=70, dim=40, width=4, *, dtype=torch.bfloat16, device="cpu", **options):
    """With states unless `seq_idx` is given. `options` replace arguments."""
    draw, states = normal(device, dtype), "seq_idx" not in options
    arguments = {
        "x": draw(batch, tokens, dim).mT,
        "weight": draw(dim, width),
        "bias": draw(dim),
        "initial_states": draw(batch, dim, width - 1) if states else None,
        "return_final_states": states,
        "activation": "silu",
    } | options
    incoming = {"out": draw(batch, tokens, dim).mT}
    if arguments["return_final_states"]:
        incoming["final_states"] = draw(batch, dim, width - 1)
    wrt = "x", "weight", "bias", "initial_states"
    return Call(sennit.causal_conv1d_fn, reference.conv, arguments, incoming, wrt)


def norm(*shape, dtype=torch.bfloat16, device="cpu", **options):
    """`options` replace arguments."""
    draw, shape = normal(device, dtype), shape or (2, 35, 384)
    arguments = {"x": draw(*shape), "weight": draw(shape[-1]), "bias": draw(shape[-1])}
    arguments |= {"z": draw(*shape)} | options
    wrt = "x", "weight", "bias", "z"
    return Call(sennit.rmsnorm_fn, reference.norm, arguments, {"out": draw(*shape)}, wrt)


def ids(*lengths, dtype=torch.int32):
    return torch.repeat_interleave(torch.tensor(lengths))[None].to(dtype)
