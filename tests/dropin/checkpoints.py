"""Mixers that make the calls of Kimi Linear's and Nemotron-H's own code. It needs the drop-in.

Each is compared with its float64 twin, which sees one whole sequence at a time.
"""

import copy

import torch
from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from fla.layers.utils import get_unpad_data, index_first_axis, pad_input
from fla.modules import FusedRMSNormGated, ShortConvolution
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.kda.gate import fused_kda_gate
from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
from mamba_ssm.ops.triton.selective_state_update import selective_state_update
from mamba_ssm.ops.triton.ssd_combined import (
    mamba_chunk_scan_combined,
    mamba_split_conv1d_scan_combined,
)
from torch import nn

from dropin import reference
from support.checks import assert_within

WIDTH, HEADS, SIZE, GROUPS, STATE = 24, 4, 16, 2, 8
INNER = HEADS * SIZE


def heads(x):
    return x.unflatten(-1, (HEADS, SIZE))


class Kimi(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 5 * INNER + HEADS), nn.Linear(INNER, WIDTH)
        self.convs = nn.ModuleList(
            ShortConvolution(hidden_size=INNER, kernel_size=4, activation="silu") for _ in "qkv"
        )
        self.A_log = nn.Parameter(-3 * torch.rand(1, 1, HEADS, 1))
        self.dt_bias = nn.Parameter(torch.randn(INNER))
        self.norm = FusedRMSNormGated(SIZE, eps=1e-5, activation="sigmoid")

    def forward(self, x, mask, cache):
        (batch, length), keeps = mask.shape, cache is not None
        indices, ends, _ = get_unpad_data(mask)
        x = index_first_axis(x.flatten(0, 1), indices)[None]
        *qkv, g, gate, beta = self.project(x).split(INNER, -1)
        cache = {} if cache is None else cache
        for i, conv in enumerate(self.convs):
            qkv[i], cache[i] = conv(
                x=qkv[i], cache=cache.get(i), output_final_state=keeps, cu_seqlens=ends
            )
        o, cache["state"] = (chunk_kda if self.training else fused_recurrent_kda)(
            **dict(zip("qkv", map(heads, qkv), strict=True)),
            g=fused_kda_gate(g, self.A_log, SIZE, g_bias=self.dt_bias),
            beta=beta.float().sigmoid(),
            initial_state=cache.get("state"),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=ends,
        )
        return pad_input(self.out(self.norm(o, heads(gate)).flatten(2))[0], indices, batch, length)

    def exact(self, x):
        *qkv, g, gate, beta = self.project(x).split(INNER, -1)
        qkv = [
            heads(reference.causal_conv1d(own, conv.weight[:, 0], activation="silu")[0])
            for own, conv in zip(qkv, self.convs, strict=True)
        ]
        g = reference.fused_kda_gate(heads(g), self.A_log, self.dt_bias)
        o, _ = reference.chunk_kda(*qkv, g, beta.sigmoid(), use_qk_l2norm_in_kernel=True)
        o = reference.rms_norm_gated(o, heads(gate), self.norm.weight, None, "sigmoid", eps=1e-5)
        return self.out(o.flatten(2))


class Nemotron(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = INNER, INNER + 2 * GROUPS * STATE, HEADS
        self.project = nn.Linear(WIDTH, sum(self.sizes), bias=False)
        self.conv = nn.Conv1d(self.sizes[1], self.sizes[1], 4, groups=self.sizes[1])
        self.A_log, self.D, self.dt_bias = (nn.Parameter(-3 * torch.rand(HEADS)) for _ in range(3))
        self.weight, self.out = nn.Parameter(torch.rand(INNER)), nn.Linear(INNER, WIDTH)

    def whole(self, function, x):
        return function(
            *(self.project(x), self.conv.weight.squeeze(1), self.conv.bias, self.dt_bias),
            -self.A_log.exp(),
            **{"D": self.D, "chunk_size": 128, "seq_idx": None, "rmsnorm_weight": self.weight},
            **{"rmsnorm_eps": 1e-5, "outproj_weight": self.out.weight, "headdim": SIZE},
            **{"outproj_bias": self.out.bias, "ngroups": GROUPS, "norm_before_gate": False},
        )

    def exact(self, x):
        return self.whole(reference.mamba_split_conv1d_scan_combined, x)

    def forward(self, x, mask, cache):
        if cache is None:
            return self.whole(mamba_split_conv1d_scan_combined, x)
        z, xBC, dt = self.project(x * mask[..., None]).split(self.sizes, -1)
        filters, A = (self.conv.weight.squeeze(1), self.conv.bias), -self.A_log.exp()
        if cache:
            xBC = causal_conv1d_update(xBC[:, 0], cache["conv"], *filters, "silu")
        else:
            cache["conv"] = nn.functional.pad(xBC.mT, (4 - x.shape[1], 0))
            xBC = causal_conv1d_fn(x=xBC.mT, weight=filters[0], bias=filters[1], activation="silu")
            xBC = xBC.mT * mask[..., None]
        x, (B, C) = (
            heads(xBC[..., :INNER]),
            xBC[..., INNER:].unflatten(-1, (2, GROUPS, -1)).unbind(-3),
        )
        if "state" in cache:
            dt, D, bias = (
                y[..., None].expand(*y.shape, SIZE) for y in (dt[:, 0], self.D, self.dt_bias)
            )
            A = A[:, None, None].expand(-1, SIZE, STATE)
            y = selective_state_update(
                cache["state"], x, dt, A, B, C, D, z=None, dt_bias=bias, dt_softplus=True
            )[:, None]
        else:
            y, cache["state"] = mamba_chunk_scan_combined(
                *(x, dt, A, B, C),
                **{"chunk_size": 128, "D": self.D, "z": None, "seq_idx": None},
                **{"return_final_states": True, "dt_bias": self.dt_bias, "dt_softplus": True},
            )
        options = {"eps": 1e-5, "group_size": INNER // GROUPS, "norm_before_gate": False}
        return self.out(rmsnorm_fn(x=y.flatten(2), weight=self.weight, bias=None, z=z, **options))


def gradients(model, out):
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(out.sin().sum(), parameters)
    return {"out": out.detach().cpu()} | {n: d.cpu() for n, d in zip(names, found, strict=True)}


def check(model, device):
    twin, model = copy.deepcopy(model).double(), model.to(device)
    x, mask = torch.randn(3, 73, WIDTH), torch.ones(3, 73, device=device)
    want = gradients(twin, twin.exact(x.double()))
    assert_within(
        gradients(model, model(x.to(device), mask, None)), want, dict.fromkeys(want, 1e-4)
    )

    pads, cache = (0, 9, 68), {}
    for row, count in enumerate(pads):
        mask[row, :count] = 0
    with torch.inference_mode():
        pieces = (y.split([70, 1, 1, 1], 1) for y in (x.to(device), mask))
        got = torch.cat([model.eval()(*piece, cache) for piece in zip(*pieces, strict=True)], 1)
        want = [twin.exact(x[row, None, count:].double())[0] for row, count in enumerate(pads)]
    assert_within({"out": got[mask.bool()].cpu()}, {"out": torch.cat(want)}, {"out": 1e-5})


def main():
    torch.manual_seed(0)
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        check(Kimi(), device)
        check(Nemotron(), device)
