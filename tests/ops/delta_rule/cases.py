"""Seeded KDA and GDN inputs, a way to run them with gradients, and the documented limits."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

import sennit
from ops.delta_rule import reference
from sennit._cli.bench.reference import blocked_scan
from support.checks import (
    assert_within,
    moved,
    named,
    offsets,
    only,
    poisoned_allocations,
    with_gradients,
)
from support.faults import refused

INPUTS = ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")
PER_TOKEN = ("q", "k", "v", "g", "beta")


def limits(outputs, plain, gates, dA_log, ddt_bias):
    return (
        dict.fromkeys(("o", "final_state"), outputs)
        | dict.fromkeys(("dq", "dk", "dv", "dinitial_state"), plain)
        | {"dg": gates, "dbeta": gates, "dA_log": dA_log, "ddt_bias": ddt_bias}
    )


LIMITS = limits(7e-3, 1e-2, 2e-2, 5e-2, 3e-2)
REPEATED_KEY_LIMITS = limits(5e-2, 5e-2, 1e-1, 2e-1, 2e-1)
CPU_FLOAT32_LIMITS = limits(2e-5, 2e-5, 2e-5, 2e-5, 2e-5)


class Regime(NamedTuple):
    lower_bound: float | None
    mean: float  # of dt_bias
    spread: float  # of g


REGIMES = {
    "slow": Regime(-5.0, -8.5, 0.7),
    "usual": Regime(-5.0, -2.5, 1.5),
    "saturated": Regime(-5.0, 6.0, 1.5),
    "mild bound": Regime(-0.5, -2.5, 1.5),
    "strong bound": Regime(-12.0, 0.0, 3.0),
    "unbounded": Regime(None, -3.0, 1.0),
    "unbounded slow": Regime(None, -7.0, 0.7),
    "resets": Regime(None, 0.0, 33.0),
    "steady -20": Regime(None, 20.0, 0.1),
    "mixed paths": Regime(None, -6.0, 10.0),
}


@dataclass(frozen=True)
class Case:
    """One call. The defaults are a real model's settings, on two whole chunks and a ragged one."""

    batch: int = 1
    tokens: int = 150
    lengths: tuple[int, ...] | None = None  # packs the row, in place of `tokens`
    spare: int = 0  # rows past the last offset
    heads: int = 3
    group: int = 1  # value heads to a key head
    K: int = 128
    V: int = 128
    scalar_gate: bool = False  # GDN, whose gate is unbounded in every regime
    regime: str = "usual"
    bias_shift: float = 0.0  # added to the regime's dt_bias
    repeated_keys: bool = False
    keys_differ: float = 0.1  # by how much repeated keys do
    beta_mean: float = 0.0  # before the sigmoid
    norm: bool = True
    gate: bool = True
    sigmoid: bool = True
    neg_eigval: bool = False
    state: bool = True
    v_first: bool = False
    scale: float | None = None
    dtype: torch.dtype = torch.bfloat16
    g_dtype: torch.dtype | None = None
    beta_dtype: torch.dtype | None = None
    parameter_dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int32
    seed: int = 0

    def make(self, device="cpu"):
        """The call's arguments, then the gradients of o and of the final state."""
        generator = torch.Generator().manual_seed(self.seed)

        def normal(*shape):
            return torch.randn(shape, generator=generator)

        B, H, HV, K, V = self.batch, self.heads, self.heads * self.group, self.K, self.V
        T = self.tokens if self.lengths is None else sum(self.lengths) + self.spare
        N = B if self.lengths is None else len(self.lengths)
        state_shape = (N, HV, V, K) if self.v_first else (N, HV, K, V)
        bound, mean, spread = REGIMES[self.regime]
        bound, channels = (None, 1) if self.scalar_gate else (bound, K)

        q, k, v = normal(B, T, H, K), normal(B, T, H, K), normal(B, T, HV, V)
        g, beta = spread * normal(B, T, HV, channels), self.beta_mean + normal(B, T, HV)
        A_log, dt_bias = 0.1 * normal(HV), mean + self.bias_shift + 0.5 * normal(HV, channels)
        if self.repeated_keys:
            k = normal(H, K) + self.keys_differ * k
        if not self.norm:
            q, k = reference.unit(q), reference.unit(k)
        if not self.gate:
            g = reference.log_decay(g, A_log, dt_bias, bound)
        if self.scalar_gate:
            g, dt_bias = g[..., 0], dt_bias[..., 0]
        if not self.sigmoid:
            beta = beta.sigmoid() * (2 if self.neg_eigval else 1)

        arguments = {
            "q": q.to(self.dtype),
            "k": k.to(self.dtype),
            "v": v.to(self.dtype),
            "g": g.to(self.g_dtype or self.dtype),
            "beta": beta.to(self.beta_dtype or self.dtype),
            "scale": self.scale,
            "output_final_state": True,
            "use_qk_l2norm_in_kernel": self.norm,
            "use_gate_in_kernel": self.gate,
            "use_beta_sigmoid_in_kernel": self.sigmoid,
            "allow_neg_eigval": self.neg_eigval and self.sigmoid,
            "state_v_first": self.v_first,
        }
        if self.gate:
            arguments["A_log"] = A_log.to(self.parameter_dtype)
            arguments["dt_bias"] = dt_bias.to(self.parameter_dtype)
        if self.gate and not self.scalar_gate:
            arguments["lower_bound"] = bound
        if self.state:
            arguments["initial_state"] = (0.25 * normal(*state_shape)).to(self.state_dtype)
        if self.lengths is not None:
            arguments["cu_seqlens"] = offsets(self.lengths, self.index_dtype)
        # Sized so that neither gradient drowns an error in what the other contributes.
        do, dstate = normal(B, T, HV, V).to(self.dtype), 0.1 * normal(*state_shape)
        return moved(arguments, device), do.to(device), dstate.to(device)


def gdn(**changes):
    """A case of the gated delta rule. Its dA_log and ddt_bias are one sum for each head, which may
    happen to cancel, so their relative error means little with fewer than four heads."""
    return Case(**{"scalar_gate": True, "heads": 2, "group": 2} | changes)


def both_rules(case):
    """Parametrizes `case` over a KDA case and the same for GDN, with at least four heads."""
    heads = max(case.heads, -(-4 // case.group))
    return named({"KDA": case, "GDN": replace(case, scalar_gate=True, heads=heads)})


def chunked(**arguments):
    """The chunked function that takes a gate of this shape."""
    scalar = arguments["g"] is not None and arguments["g"].dim() == 3
    return (sennit.chunk_gated_delta_rule if scalar else sennit.chunk_kda)(**arguments)


def recurrent(**arguments):
    """The same for the token-by-token functions."""
    if arguments["g"].dim() == 3:
        return sennit.fused_recurrent_gated_delta_rule(**arguments)
    return sennit.fused_recurrent_kda(**arguments)


def rows(arguments, start, end):
    """The same call on some of its tokens."""
    return arguments | {name: arguments[name][:, start:end] for name in PER_TOKEN}


def differentiate(function, arguments, do=None, dstate=None, wrt=INPUTS):
    return with_gradients(function, arguments, {"o": do, "final_state": dstate}, wrt)


def run(arguments, do=None, dstate=None, *, function=chunked, wrt=INPUTS):
    with poisoned_allocations():
        return differentiate(function, arguments, do, dstate, wrt)


def exact(arguments, do=None, dstate=None, *, blocked=False):
    """The float64 results: token by token on the CPU, or by blocks where the inputs are."""
    scan = blocked_scan if blocked else reference.recurrence

    def widen(x):
        if not torch.is_tensor(x):
            return x
        x = x if blocked else x.cpu()
        return x.double() if x.is_floating_point() else x

    wide = {name: widen(x) for name, x in arguments.items()}
    function = functools.partial(reference.kda, scan=scan)
    return differentiate(function, wide, widen(do), widen(dstate))


@functools.lru_cache(maxsize=4)
def expected(case, gradients=True):
    arguments, do, dstate = case.make()
    return exact(arguments, do, dstate) if gradients else exact(arguments)


def assert_close(got, want, limits=LIMITS):
    __tracebackhide__ = True
    assert_within(got, want, limits)


def assert_matches_recurrence(case, route, limits=LIMITS):
    """Every output and gradient of the chunked function: its value, shape and dtype."""
    __tracebackhide__ = True
    arguments, do, dstate = case.make(route.device)
    got = run(arguments, do, dstate)
    assert_close(got, expected(case), limits)
    dtypes = {f"d{name}": arguments[name].dtype for name in INPUTS if name in arguments}
    dtypes |= {"o": case.dtype, "final_state": torch.float32}
    assert {name: x.dtype for name, x in got.items()} == dtypes


def assert_training_and_inference(case, route):
    """Both passes, with a reference that stays on the CPU and so out of a sanitizer's way."""
    arguments, do, dstate = case.make()
    want = exact(arguments, do, dstate, blocked=True)
    arguments, do, dstate = (
        moved(arguments, route.device),
        *(x.to(route.device) for x in (do, dstate)),
    )
    with torch.no_grad():
        o, state, _ = chunked(**arguments, return_intermediate_states=True)
    assert_close(moved(run(arguments, do, dstate), "cpu"), want)
    assert_close(moved({"o": o, "final_state": state}, "cpu"), only(want, "o", "final_state"))


def assert_bad_offsets_give_nan(case, offsets):
    """On a GPU, in both passes and in decode. The sanitizer sees any stray access."""
    arguments, do, _ = case.make("cuda")
    arguments["cu_seqlens"] = torch.tensor(offsets, device="cuda")
    with refused("cu_seqlens"):
        decoded = recurrent(**arguments)
    q = arguments["q"].requires_grad_()
    with refused("cu_seqlens"):
        o, state = chunked(**arguments)
    with refused("cu_seqlens"):
        o.backward(do)
    assert all(x.isnan().all() for x in (*decoded, o, state, q.grad))
