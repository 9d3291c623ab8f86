"""One random call, and what must hold of it."""

import re
from dataclasses import replace

import torch

from support.checks import REFUSALS, moved
from support.draws import INDICES
from support.faults import faults_raised
from support.placement import place

_WILD_INDICES = [-(2**31), -(2**20), -2, -1, 0, 1, 3, 63, 64, 1000, 2**20, 2**31 - 1]
# Where the exact result is 0, such as dq for a single key, fp32 sums of terms near 1 leave this.
_RESIDUE = 2e-6


def valid(call, random, device):
    """The results are right."""
    _assert_right(call, _attempt(call, random, device, allowed=()))


def misshapen(call, random, device):
    """One tensor is changed. The call is refused, or else still means something and is right."""
    name = random.choice(_tensors(call))
    changed = _changed(call.arguments[name], random)
    call = call.changed(**{name: changed}).without_gradients()
    got = _attempt(call, random, device, allowed=REFUSALS)
    if got is not None:
        _assert_right(call, got)


def wild_indices(call, random, device):
    """Offsets, ids and slots hold anything. They may be refused, and nothing strays."""
    names = [name for name in _tensors(call) if call.arguments[name].dtype in INDICES]
    if not names:
        return valid(call, random, device)
    arguments = dict(call.arguments)
    for name in random.sample(names, random.randint(1, len(names))):
        arguments[name] = x = arguments[name].clone()
        wild = _WILD_INDICES + [-(2**63), 2**32 + 1, 2**63 - 1] * (x.dtype == torch.int64)
        for _ in range(random.choice([1, 3, x.numel()])):
            x.view(-1)[random.randrange(x.numel())] = random.choice(wild)
    _attempt(replace(call, arguments=arguments), random, device, allowed=ValueError)
    return valid(call, random, device)


def _tensors(call):
    return [name for name, x in call.arguments.items() if torch.is_tensor(x) and x.numel()]


def _changed(x, random):
    axis = random.randrange(x.dim())
    changes = [
        lambda: x.narrow(axis, 0, x.shape[axis] - 1),
        lambda: torch.cat([x, x.narrow(axis, -1, 1)], axis),
        lambda: x.narrow(axis, 0, 0),
        lambda: x.select(axis, 0),
        lambda: x[None, None, None],
        lambda: x.to(random.choice([torch.int16, torch.bool, torch.complex64])),
        lambda: x.nan_to_num().int() if x.is_floating_point() else x.float(),
        lambda: "text",
    ]
    return random.choice(changes)()


def _attempt(call, random, device, allowed):
    """The results, or None after a clear error. Only the tensors to be written may change."""
    placed = {
        name: place(x, random, device, dense_rows=name in call.dense_rows)
        for name, x in call.arguments.items()
        if torch.is_tensor(x)
    }
    arguments = call.arguments | {name: each.tensor for name, each in placed.items()}
    incoming = {
        name: None if d is None else place(d, random, device).tensor
        for name, d in call.incoming.items()
    }
    got, message = None, None
    try:
        with faults_raised():
            got = replace(call, arguments=arguments, incoming=incoming).run_poisoned()
        got = moved(got, "cpu")
    except allowed as error:
        got, message = None, str(error)
    if got is None:
        assert set(re.findall(r"\w+", message)) & arguments.keys(), f"names nothing: {message}"
    for name, each in placed.items():
        may_change = (got is not None or "an earlier call" in message) and name in call.written
        assert each.is_untouched(outside_only=may_change), f"a stray write to {name}"
    return got


def _exact(call, noise=None):
    """With `noise`, a generator, each input is first moved by about one rounding."""

    def widen(x):
        if not x.is_floating_point():
            return x
        x = x.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        if noise is None:
            return x
        return x * (1 + torch.finfo(call.dtype).eps / 2 * torch.randn(x.shape, generator=noise))

    return replace(call.converted(widen), function=call.reference).run()


def _assert_right(call, got):
    """The documented limits, which are relative. A random sum can cancel so far that rounding its
    inputs moves it by more than that. It may then be off by as much as such a rounding does."""
    want = _exact(call)
    assert {n: x.shape for n, x in got.items()} == {n: x.shape for n, x in want.items()}
    limits = {name: call.limit(name, x) for name, x in got.items()}
    errors = {name: (got[name].double() - x).norm() for name, x in want.items()}
    allowed = {
        name: limits[name] * x.double().norm() + _RESIDUE * x.numel() ** 0.5 * (limits[name] > 0)
        for name, x in want.items()
    }
    for seed in range(8):
        over = [name for name in want if not errors[name] <= allowed[name]]
        if not over:
            return
        shaken = _exact(call, torch.Generator().manual_seed(seed))
        for name in over:
            if limits[name]:
                allowed[name] = max(allowed[name], (shaken[name] - want[name]).norm())
    figures = (
        f"{n} {errors[n]:.1e} > {allowed[n]:.1e} of {want[n].double().norm():.1e}" for n in over
    )
    raise AssertionError(f"wrong: {', '.join(figures)}")
