"""Seeded Mamba-2 inputs, ways to run them, and the documented accuracy limits."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

import sennit
from ops.ssd import reference
from sennit import ssd_chunk_state
from support.checks import (
    assert_within,
    moved,
    offsets,
    only,
    poisoned_allocations,
    widened,
    with_gradients,
)

INPUTS = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states")
PER_TOKEN = ("x", "dt", "B", "C", "z")

LIMITS = (
    dict.fromkeys(("out", "final_states", "varlen_states", "states", "state"), 7e-3)
    | dict.fromkeys(("dx", "dB", "dC", "dD", "dz", "dinitial_states"), 1e-2)
    | {"ddt": 1.5e-2, "dA": 3e-2, "ddt_bias": 3e-2, "dA_cumsum": 1e-4, "dt_out": 1e-4}
)
FLOAT32_LIMITS = dict.fromkeys(LIMITS, 2e-5)


@dataclass(frozen=True)
class Case:
    """One call. The defaults are a real model's sizes, with a state that outlasts a chunk."""

    batch: int = 1
    tokens: int = 150
    lengths: tuple[int, ...] | None = None  # in place of `tokens`; row i starts with sequence i
    heads: int = 6
    groups: int = 2
    P: int = 64
    N: int = 128
    chunk_size: int = 64
    rates: tuple[float, float] = (0.01, 0.01)  # the typical |dt A| of the first and the last head
    A: tuple[float, float] = (-2.0, -3.0)
    spread: float = 1.0  # of dt
    repeated_keys: bool = False
    D: str | None = "head"  # or "channel"
    z: bool = False
    bias: bool = True
    softplus: bool = True
    limit: tuple[float, float] = (0.0, math.inf)
    state: bool = True
    dtype: torch.dtype = torch.bfloat16
    dt_dtype: torch.dtype | None = None
    parameter_dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int32
    seed: int = 0

    def normal(self, stream, *shape):
        """Each `stream` has numbers of its own, whatever else is drawn."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(16 * self.seed + stream))

    def tensors(self, states):
        b, H, G, P, N = self.batch, self.heads, self.groups, self.P, self.N
        T = self.tokens if self.lengths is None else sum(self.lengths)
        A = torch.linspace(*self.A, H)
        step = torch.logspace(*map(math.log10, self.rates), H) / A.abs().clamp(min=1)
        dt, bias = self.spread * self.normal(0, b, T, H), step.expm1().log()
        if not self.softplus:
            dt, bias = step * dt, step
        B = self.normal(1, b, T, G, N)
        if self.repeated_keys:
            B = self.normal(2, G, N) + 0.1 * B

        tensors = {
            "x": self.normal(3, b, T, H, P).to(self.dtype),
            "dt": (dt if self.bias else dt + bias).to(self.dt_dtype or self.dtype),
            "A": A.to(self.parameter_dtype),
            "B": B.to(self.dtype),
            "C": self.normal(4, b, T, G, N).to(self.dtype),
        }
        if self.D:
            shape = (H,) if self.D == "head" else (H, P)
            tensors["D"] = (0.5 * self.normal(5, *shape)).to(self.parameter_dtype)
        if self.z:
            tensors["z"] = self.normal(6, b, T, H, P).to(self.dtype)
        if self.bias:
            tensors["dt_bias"] = bias.to(self.parameter_dtype)
        if self.state:
            tensors["initial_states"] = (0.1 * self.normal(7, states, H, P, N)).to(self.state_dtype)
        return tensors

    def options(self):
        return {"chunk_size": self.chunk_size, "dt_softplus": self.softplus, "dt_limit": self.limit}

    def scan(self, device="cpu"):
        arguments = self.tensors(self.batch) | self.options() | {"return_final_states": True}
        if self.lengths is not None:
            rows = [torch.tensor(self.lengths).roll(-i) for i in range(self.batch)]
            ids = torch.stack([torch.repeat_interleave(lengths) for lengths in rows])
            arguments["seq_idx"] = ids.to(self.index_dtype)
        return moved(arguments, device)

    def training(self, device="cpu"):
        """The scan's arguments, then the gradients of out and of the final states."""
        arguments = self.scan(device)
        dout = self.normal(8, *arguments["x"].shape).to(self.dtype)
        dstates = self.normal(9, self.batch, self.heads, self.P, self.N)
        return arguments, dout.to(device), dstates.to(device)

    def chunks(self):
        """Chunks end with each sequence and at each multiple of their size, so short ones come
        first as well as last. An empty sequence has one empty chunk."""
        sizes, ids, last, start = [], [], [], 0
        for sequence, left in enumerate(self.lengths):
            while left or sequence == len(last):
                sizes.append(min(left, self.chunk_size - start % self.chunk_size))
                ids.append(sequence)
                last[sequence:] = [len(ids) - 1]
                start, left = start + sizes[-1], left - sizes[-1]
        return {
            "cu_chunk_seqlens": offsets(sizes, self.index_dtype),
            "last_chunk_indices": torch.tensor(last, dtype=self.index_dtype),
            "seq_idx": torch.tensor(ids, dtype=self.index_dtype),
        }

    def varlen(self, device="cpu"):
        tensors = self.tensors(len(self.lengths))
        tensors |= {name: x[0] for name, x in tensors.items() if name in PER_TOKEN}
        tensors["out"] = torch.full_like(tensors["x"], torch.nan)
        return moved(tensors | self.chunks() | self.options(), device)

    def update(self, device="cpu"):
        """The first token of each row, with parameters expanded from one value for each head."""
        arguments = token(moved(self.tensors(self.batch), device), 0)
        return arguments | {"dt_softplus": self.softplus}

    def cumsum(self, device="cpu"):
        varlen = self.varlen(device)
        names = ("dt", "A", "cu_chunk_seqlens", "dt_bias")
        return {name: varlen[name] for name in names if name in varlen} | self.options()

    def chunk_state(self, device="cpu", **chunks):
        steps = self.cumsum() | chunks
        dA_cumsum, dt = reference.chunk_cumsum_fwd(**widened(steps))
        arguments = only(self.varlen(), "B", "x") | only(steps, "cu_chunk_seqlens")
        return moved(arguments | {"dt": dt.float(), "dA_cumsum": dA_cumsum.float()}, device)

    def varlen_state(self, device="cpu", mode="indexed"):
        """In the "fixed" and "shared" modes, sequences share chunks of equal size, and "shared"
        gives them by index. Entries of chunk_states that must not be read hold NaN."""
        Q, cu_seqlens = self.chunk_size, offsets(self.lengths, self.index_dtype)
        chunks, total = self.chunks(), sum(self.lengths)
        if mode != "indexed":
            bounds = torch.tensor([*range(0, total, Q), total], dtype=self.index_dtype)
            last = (cu_seqlens[1:] - 1).clamp(min=0) // Q
            chunks = {"cu_chunk_seqlens": bounds, "last_chunk_indices": last}
        bounds, last = chunks["cu_chunk_seqlens"], chunks["last_chunk_indices"]
        arguments = self.chunk_state(cu_chunk_seqlens=bounds) | {"last_chunk_indices": last}
        if mode == "fixed":
            del arguments["cu_chunk_seqlens"], arguments["last_chunk_indices"]

        entered = last[cu_seqlens[:-1] < bounds[last]]
        states = torch.full((len(bounds) - 1, self.heads, self.P, self.N), torch.nan)
        states[entered] = 0.1 * self.normal(10, len(entered), *states.shape[1:])
        arguments |= {"cu_seqlens": cu_seqlens, "chunk_states": states.to(self.state_dtype)}
        if self.state:
            arguments |= only(self.varlen(), "initial_states")
        return moved(arguments, device)


def token(arguments, t):
    """The state update for token t of a scan, whose initial states it will overwrite."""
    *_, H, P, N = arguments["initial_states"].shape
    update = {name: x[:, t] for name, x in arguments.items() if name in PER_TOKEN}
    update["dt"] = update["dt"][..., None].expand(-1, H, P)
    for name in {"D", "dt_bias"} & arguments.keys():
        update[name] = arguments[name].view(H, -1).expand(H, P)
    A = arguments["A"][:, None, None].expand(H, P, N)
    return update | {"A": A, "state": arguments["initial_states"]}


def rows(arguments, start, end):
    """The same scan on some of its tokens."""
    names = {*PER_TOKEN, "seq_idx"} & arguments.keys()
    return arguments | {name: arguments[name][:, start:end] for name in names}


def widen(x):
    return x.double() if torch.is_tensor(x) and x.is_floating_point() else x


def differentiate(function, arguments, dout=None, dstates=None, wrt=INPUTS):
    incoming = {"out": dout} | (
        {"final_states": dstates} if arguments["return_final_states"] else {}
    )
    return with_gradients(function, arguments, incoming, wrt)


def run(arguments, dout=None, dstates=None, *, function=None, wrt=INPUTS):
    """Our results, from `sennit.mamba_chunk_scan_combined` unless another function is given."""
    with poisoned_allocations():
        function = function or sennit.mamba_chunk_scan_combined
        return differentiate(function, arguments, dout, dstates, wrt)


def exact(arguments, dout=None, dstates=None, *, scan=reference.blocked):
    """The float64 results, computed where the inputs are."""
    function = functools.partial(reference.mamba_chunk_scan_combined, scan=scan)
    return differentiate(function, widened(arguments), widen(dout), widen(dstates))


def assert_close(got, want, limits=LIMITS):
    __tracebackhide__ = True
    assert_within(got, want, limits)


def assert_trains_and_infers(case, route, limits=LIMITS, scan=reference.blocked):
    """Every output and gradient of the scan: its value, shape and dtype."""
    __tracebackhide__ = True
    arguments, dout, dstates = case.training(route.device)
    got, want = run(arguments, dout, dstates), exact(arguments, dout, dstates, scan=scan)
    assert_close(got, want, limits)
    assert_close(run(arguments), only(want, "out", "final_states"), limits)
    dtypes = {f"d{name}": arguments[name].dtype for name in INPUTS if name in arguments}
    dtypes |= {"out": case.dtype, "final_states": torch.float32}
    assert {name: x.dtype for name, x in got.items()} == dtypes


def exact_varlen(out, last_chunk_indices, return_intermediate_states=False, **arguments):
    arguments.pop("state_dtype", None)
    y, states = reference.mamba_chunk_scan_combined_varlen(**arguments, scan=reference.blocked)
    return states if return_intermediate_states else states[last_chunk_indices], y


class Operation(NamedTuple):
    """A function without its backward. Its results are what it returns, then what it writes."""

    function: Callable
    make: Callable  # of a case and a device
    reference: Callable
    returned: tuple[str, ...]
    written: tuple[str, ...] = ()

    def call(self, arguments):
        """Unlike `run`, this touches no global setting, so threads may call it together."""
        returned = self.function(**arguments)
        returned = returned if isinstance(returned, tuple) else (returned,)
        return dict(zip(self.returned, returned, strict=True)) | only(arguments, *self.written)

    def run(self, arguments):
        with poisoned_allocations():
            return self.call(arguments)

    def exact(self, arguments):
        results = self.reference(**widened(arguments))
        results = results if isinstance(results, tuple) else (results,)
        return dict(zip(self.returned + self.written, results, strict=True))

    def check(self, arguments, limits=LIMITS):
        """Runs it, compares it with float64, and returns its results."""
        __tracebackhide__ = True
        want = self.exact(arguments)
        got = self.run(arguments)
        assert_close(got, want, limits)
        return got


SCAN = Operation(
    sennit.mamba_chunk_scan_combined,
    Case.scan,
    functools.partial(reference.mamba_chunk_scan_combined, scan=reference.blocked),
    ("out", "final_states"),
)
VARLEN = Operation(
    sennit.mamba_chunk_scan_combined_varlen, Case.varlen, exact_varlen, ("states",), ("out",)
)
UPDATE = Operation(
    sennit.selective_state_update,
    Case.update,
    reference.selective_state_update,
    ("out",),
    ("state",),
)
CUMSUM = Operation(
    ssd_chunk_state._chunk_cumsum_fwd,
    Case.cumsum,
    reference.chunk_cumsum_fwd,
    ("dA_cumsum", "dt_out"),
)
CHUNK_STATE = Operation(
    ssd_chunk_state._chunk_state_fwd, Case.chunk_state, reference.chunk_state_fwd, ("states",)
)
VARLEN_STATE = Operation(
    ssd_chunk_state.chunk_state_varlen, Case.varlen_state, reference.chunk_state_varlen, ("states",)
)

OPERATIONS = {
    "scan": SCAN,
    "varlen": VARLEN,
    "update": UPDATE,
    "cumsum": CUMSUM,
    "chunk state": CHUNK_STATE,
    "varlen state": VARLEN_STATE,
}
