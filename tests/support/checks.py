"""What the tests of every family share: running a call with gradients, and comparing results."""

import contextlib
import os
import subprocess
import sys
from itertools import accumulate

import pytest
import torch

from sennit._cli.bench.reference import relative_error

REFUSALS = ValueError, TypeError, NotImplementedError


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype)


def ids(*lengths, dtype=torch.int32):
    return torch.repeat_interleave(torch.tensor(lengths))[None].to(dtype)


def moved(arguments, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}


DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


def named(cases):
    """Parametrizes `case` over a dict of cases by name."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


@contextlib.contextmanager
def poisoned_allocations():
    """In deterministic mode torch fills new tensors with NaN, so memory left unwritten shows."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


class _Poisoning(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def new_empty(self, *arguments, **options):
        with poisoned_allocations():
            return super().new_empty(*arguments, **options)


def poisoning(function):
    """The same for attention, which would obey the mode and never run its faster backward.

    What a call allocates comes from the `new_empty` of a subclass, if q is one.
    """
    return lambda q, **arguments: function(q=q.as_subclass(_Poisoning), **arguments)


def with_gradients(function, arguments, incoming, wrt):
    """The outputs by name and, given a gradient of any, those of the inputs in `wrt` as "d" + name.

    `incoming` has an entry for each output in order: its name, and its gradient or None.
    """
    used = {name: d for name, d in incoming.items() if d is not None}
    leaves = {
        name: arguments[name].detach().requires_grad_()
        for name in wrt
        if used and arguments.get(name) is not None
    }
    returned = function(**arguments | leaves)
    returned = returned if isinstance(returned, tuple) else (returned,)
    outputs = dict(zip(incoming, returned, strict=True))
    results = {name: x.detach() for name, x in outputs.items() if x is not None}
    if used:
        gradients = torch.autograd.grad(
            [outputs[name] for name in used],
            list(leaves.values()),
            [d.to(outputs[name].dtype) for name, d in used.items()],
            materialize_grads=True,
        )
        results |= {f"d{name}": d for name, d in zip(leaves, gradients, strict=True)}
    return results


def only(results, *names):
    return {name: results[name] for name in names}


def assert_within(got, want, limits):
    """Relative L2 errors by name. A failure lists them all on one line."""
    __tracebackhide__ = True
    shapes = [{name: tuple(x.shape) for name, x in results.items()} for results in (got, want)]
    assert shapes[0] == shapes[1]
    errors = {name: relative_error(got[name], want[name]) for name in want}
    over = [name for name, error in errors.items() if not error <= limits[name]]
    if over:
        line = " ".join(f"{n}={e:.1e}{'!' * (n in over)}" for n, e in errors.items())
        pytest.fail(f"over the limit (!): {line}", pytrace=False)


def assert_same_bits(got, want):
    """Also fails on NaN, which equals nothing."""
    __tracebackhide__ = True
    assert got.keys() == want.keys()
    differing = [
        f"{name}={relative_error(got[name], x):.1e}"
        for name, x in want.items()
        if got[name].dtype != x.dtype or not torch.equal(got[name], x)
    ]
    if differing:
        pytest.fail(f"bits differ: {' '.join(differing)}", pytrace=False)


def assert_repeats_under_load(function):
    """100 calls give the same bits, while another stream takes a varying share of the GPU."""
    first = function()
    differing = {name: torch.zeros((), dtype=torch.bool, device="cuda") for name in first}
    load, side = torch.zeros(2**24, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())  # the load may lie where the first call works
    for repeat in range(100):
        with torch.cuda.stream(side):
            for _ in range(repeat % 4):
                load.sin_()
        for name, x in function().items():
            differing[name] |= (x != first[name]).any()
    side.synchronize()
    assert [name for name, flag in differing.items() if flag] == []


def captured(function):
    """A graph of `function` and its results. Capture fails on any host synchronisation."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    with torch.cuda.graph(graph, stream=side):
        results = function()
    return graph, results


def require_memory(gigabytes):
    if torch.cuda.get_device_properties(0).total_memory < gigabytes * 1e9:
        pytest.skip(f"needs a GPU with {gigabytes} GB")


def sliced(x, offset, spare):
    """x as some columns of a wider projection, whose other columns hold NaN."""
    flat = x.flatten(2) if x.dim() > 2 else x
    width = flat.shape[-1]
    wide = flat.new_full((*flat.shape[:-1], offset + width + spare), torch.nan)
    return wide[..., offset : offset + width].copy_(flat).view(x.shape)


def swapped(x, first, second):
    if x.dim() < 3:
        return x
    return x.transpose(first, second).contiguous().transpose(first, second)


LAYOUTS = {
    "aligned slice": lambda x: sliced(x, 64, 128),
    "odd offset and pitch": lambda x: sliced(x, 3, 2),
    "heads before tokens": lambda x: swapped(x, 1, 2),
    "tokens before batch": lambda x: swapped(x, 0, 1),
    "channels not last": lambda x: swapped(x, -1, -2),
    "every other element": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
    "lazily negated": lambda x: torch._neg_view(-x),
}


def laid_out(x, layout):
    """Floats get one of `LAYOUTS`, with their innermost axis as channels. Integers get gaps."""
    if not x.is_floating_point():
        return torch.stack([x, x], -1)[..., 0]
    if x.dim() > 1 and x.stride(-2) == 1 and x.stride(-1) > 1:
        return LAYOUTS[layout](x.mT).mT
    return LAYOUTS[layout](x)


def converted(arguments, convert):
    return {name: convert(x) if torch.is_tensor(x) else x for name, x in arguments.items()}


def widened(arguments):
    return converted(arguments, lambda x: x.double() if x.is_floating_point() else x)


def assert_last_rows_are_close(call, axis, names):
    """For a call too large for its reference, whose rows along `axis` read only near ones."""
    rows = next(iter(call.tensors.values())).shape[axis]

    def last(count):
        return lambda x: x.narrow(axis, -count, count) if rows in x.shape else x

    got, want = call.run(), call.converted(last(64)).exact()
    call.assert_close(*({n: x[n].narrow(axis, -40, 40) for n in names} for x in (got, want)))


def run_python(code, **environment):
    """In a new process, which imports what this one does."""
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{code}"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
