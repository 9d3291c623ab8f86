"""How cuDNN-frontend's KDA and gated delta rule are called.

On an H100 they fuse the norm, the gate and the sigmoid only in KDA's forward, and take no grouped
heads in training. That work counts as theirs, in kernels that `torch.compile` makes.
"""

import importlib
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .implementations import Builder, Implementation
from .workloads import Call, Case, Tensors


def peer(build: Builder, adapt: Callable[[Any], Case] = lambda case: case) -> Implementation:
    return Implementation("cudnn-frontend", "cudnn", "nvidia-cudnn-frontend", build, adapt=adapt)


def kda(case: Any, device: str) -> Call:
    function, offsets = _operations().kimi_delta_attention, _offsets(case, device)
    activate = torch.compile(_activate)

    def call(x: Tensors) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = (x[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta"))
        bias = x["dt_bias"].view(case.heads, -1)
        options: dict[str, object] = {}
        if torch.is_grad_enabled():
            q, k, g, beta = activate(q, k, g, beta, x["A_log"], bias, case.lower_bound)
        else:
            options = {"a_log": x["A_log"], "dt_bias": bias, "gate_lower_bound": case.lower_bound}
            fused = "use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "safe_gate"
            options |= dict.fromkeys(fused, True)
        options |= {"initial_state": x["initial_state"], "output_final_state": True}
        o, state = function(q, k, v, g, beta, offsets, **options)
        return o.view_as(x["v"]), state

    return call


def gated_delta_rule(case: Case, device: str) -> Call:
    function, offsets = _operations().gated_delta_net, _offsets(case, device)
    spread = torch.compile(_spread)

    def call(x: Tensors) -> tuple[Tensor]:
        q, k, v, g, beta = (x[name].flatten(0, 1) for name in ("q", "k", "v", "g", "beta"))
        q, k = spread(q, k, case.heads // q.shape[1])
        return (function(q, k, v, g, beta.float(), offsets)[0].view_as(x["v"]),)

    return call


def _operations() -> Any:
    return importlib.import_module("cudnn.linear_attention.ops")


def _offsets(case: Case, device: str) -> Tensor:
    lengths = case.lengths or case.batch * (case.tokens,)
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _unit(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().sum(-1, True) + 1e-6).rsqrt()).to(x.dtype)


def _activate(
    q: Tensor, k: Tensor, g: Tensor, beta: Tensor, a_log: Tensor, bias: Tensor, bound: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    log_decay = bound * (a_log.exp()[:, None] * (g.float() + bias)).sigmoid()
    return _unit(q), _unit(k), log_decay, beta.float().sigmoid()


def _spread(q: Tensor, k: Tensor, copies: int) -> tuple[Tensor, Tensor]:
    return _unit(q).repeat_interleave(copies, 1), _unit(k).repeat_interleave(copies, 1)
