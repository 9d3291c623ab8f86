"""A small call of every public function, as a function of its tensors, at any length."""

import math

import torch

import sennit
from sennit import ssd_chunk_state
from support.checks import offsets

CASES = {}


class Maker:
    """On a GPU, tensors are bf16 and have the head sizes of the tuned kernels."""

    def __init__(self, device, length):
        self.device, self.length = device, length
        self.dtype, self.size = (torch.bfloat16, 128) if device == "cuda" else (torch.float32, 16)
        self.generator = torch.Generator().manual_seed(length)

    def __call__(self, *shape, grad=False, fp32=False):
        x = torch.randn(shape, generator=self.generator)
        return x.to(self.device, torch.float32 if fp32 else self.dtype).requires_grad_(grad)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self):
        return offsets([7, 0, self.length - 12, 5]).to(self.device)

    def ids(self):
        return (torch.arange(self.length, device=self.device) >= 7).int()[None]

    def delta_rule(self, batch, scalar_gate, grad):
        rows, gate = (batch, self.length), () if scalar_gate else (self.size,)
        q, k, v = (self(*rows, heads, self.size, grad=grad) for heads in (2, 2, 4))
        g, beta = self(*rows, 4, *gate, grad=grad), self(*rows, 4, grad=grad)
        return q, k, v, g, beta, *(self(4, *more, grad=grad, fp32=True) for more in ((), gate))

    def delta_states(self, count, grad=False):
        return self(count, 4, self.size, self.size, grad=grad, fp32=True)

    def ssd(self, *rows, grad=False):
        x, dt = self(*rows, 4, self.size // 2, grad=grad), self(*rows, 4, grad=grad)
        B, C = (self(*rows, 2, self.size, grad=grad) for _ in range(2))
        return x, dt, (-self(4, fp32=True).exp()).requires_grad_(grad), B, C

    def ssd_states(self, count, grad=False):
        return self(count, 4, self.size // 2, self.size, grad=grad, fp32=True)

    def attention(self, *rows, grad=False):
        return tuple(self(*rows, heads, self.size, grad=grad) for heads in (4, 2, 2))


def case(inputs):
    """Names a function of the tensors that `inputs` makes from a `Maker`."""

    def register(function):
        CASES[function.__name__] = (function, inputs)

    return register


def fused(function, q, k, v, g, beta, A_log, dt_bias, **options):
    flags = {f"use_{name}_in_kernel": True for name in ("qk_l2norm", "gate", "beta_sigmoid")}
    return function(q, k, v, g, beta=beta, A_log=A_log, dt_bias=dt_bias, **flags, **options)


@case(lambda new: (new.delta_states(2, grad=True), *new.delta_rule(2, False, grad=True)))
def kda(state, *inputs):
    options = {"initial_state": state, "output_final_state": True, "lower_bound": -5}
    return fused(sennit.chunk_kda, *inputs, scale=0.3, **options)


@case(lambda new: (new.offsets(), *new.delta_rule(1, True, grad=True)))
def packed_gated_delta_rule(cu_seqlens, *inputs):
    return fused(sennit.chunk_gated_delta_rule, *inputs, cu_seqlens=cu_seqlens)


@case(lambda new: (new(2, new.length, 4, 24, grad=True), *new.delta_rule(2, True, False)[:2]))
def only_v_and_the_final_state(v, q, k):
    options = {"output_final_state": True, "state_v_first": 1, "use_qk_l2norm_in_kernel": True}
    return sennit.chunk_kda(q, k, v, None, None, **options)[1]


@case(lambda new: new.delta_rule(2, False, grad=False))
def intermediate_states(*inputs):
    with torch.no_grad():
        return fused(sennit.chunk_kda, *inputs, return_intermediate_states=True)


@case(lambda new: (new.offsets(), *new.delta_rule(1, True, grad=False)))
def packed_intermediate_states(cu_seqlens, *inputs):
    with torch.no_grad():
        options = {"cu_seqlens": cu_seqlens, "return_intermediate_states": True}
        return fused(sennit.chunk_gated_delta_rule, *inputs, output_final_state=True, **options)


@case(lambda new: (new.delta_states(2), *new.delta_rule(2, False, grad=False)))
def recurrent_kda(state, *inputs):
    return fused(sennit.fused_recurrent_kda, *inputs, initial_state=state, output_final_state=True)


@case(lambda new: (new.delta_states(3), new.ints(2, 0), *new.delta_rule(2, True, grad=False)))
def recurrent_gated_delta_rule_in_a_pool(pool, slots, *inputs):
    options = {"initial_state": pool, "ssm_state_indices": slots, "out": inputs[2].clone()}
    return fused(sennit.fused_recurrent_gated_delta_rule, *inputs, **options)[0]


@case(
    lambda new: (
        *new.ssd(2, new.length, grad=True),
        new(4, grad=True),
        new(2, new.length, 4, new.size // 2, grad=True),
        new(4, grad=True),
        new.ssd_states(2, grad=True),
    )
)
def mamba(x, dt, A, B, C, *others):
    options = {"dt_softplus": True, "return_final_states": True}
    return sennit.mamba_chunk_scan_combined(x, dt, A, B, C, 64, *others, **options)


@case(lambda new: (new.ids(), *new.ssd(1, new.length, grad=True)))
def packed_mamba(seq_idx, *inputs):
    return sennit.mamba_chunk_scan_combined(*inputs, 64, seq_idx=seq_idx, dt_limit=(0.1, 1))


@case(lambda new: (new.ids(), new.ints(0, 7, new.length), *new.ssd(1, new.length)))
def mamba_with_varlen_states(seq_idx, cu_seqlens, *inputs):
    options = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens, "return_varlen_states": True}
    return sennit.mamba_chunk_scan_combined(*inputs, 64, dt_softplus=True, **options)


@case(lambda new: (new.offsets(), new.ints(1, 3), new.ints(0, 0, 1, 1), *new.ssd(new.length)))
def mamba_varlen(chunks, last, ids, *inputs):
    out = torch.empty_like(inputs[0])
    call = (*inputs, 256, chunks, last, ids, out)
    some = {"intermediate_chunk_indices": last[:1], "state_dtype": torch.float16}
    states = sennit.mamba_chunk_scan_combined_varlen(*call, **some)
    every = sennit.mamba_chunk_scan_combined_varlen(*call, return_intermediate_states=True)
    return out, *states, every


@case(lambda new: (new.ssd_states(3), new.ints(2, 0), *new.ssd(2)))
def mamba_update(pool, slots, x, dt, A, B, C):
    dt, A = dt[..., None].expand_as(x), A[:, None, None].expand_as(pool[0])
    return sennit.selective_state_update(
        pool, x, dt, A, B, C, dt_softplus=True, state_batch_indices=slots
    )


@case(lambda new: (new.offsets(), new.ints(0, 1, 2, 3), *new.ssd(new.length)))
def chunk_functions(chunks, last, x, dt, A, B, _):
    sums, steps = ssd_chunk_state.chunk_cumsum_fwd(dt, A, 256, chunks, dt_limit=(0.0, math.inf))
    rows = (B, x, steps, sums, chunks)
    states = ssd_chunk_state.chunk_state_fwd(*rows, states_in_fp32=False)
    filled = ssd_chunk_state.chunk_state_fwd(*rows, torch.empty_like(states, dtype=torch.float32))
    return states, filled, ssd_chunk_state.chunk_state_varlen(*rows, filled, None, last, chunks)


@case(lambda new: new.attention(2, new.length, grad=True))
def attention(q, k, v):
    options = {"window_size": (20, -1), "softcap": 9.0, "return_attn_probs": True}
    return sennit.flash_attn_func(q, k, v, causal=True, deterministic=True, **options)


@case(lambda new: (new.offsets(), *new.attention(new.length, grad=True)))
def packed_attention(cu_seqlens, q, k, v):
    bounds = (cu_seqlens, cu_seqlens, len(q), len(k))
    return sennit.flash_attn_varlen_func(q, k, v, *bounds, softmax_scale=0.2, deterministic=True)


@case(lambda new: tuple(new(2, new.length, 256, grad=True) for _ in range(3)))
def attention_struct(q, k, v):
    return sennit.FlashAttention(256, 2, causal=True).forward(q, k, v)


@case(lambda new: tuple(new(2, new.length, 256) for _ in range(4)))
def attention_struct_backward(q, k, v, d_out):
    layer = sennit.FlashAttention(256, 2, causal=True)
    gradients = layer.backward(q, k, v, layer.forward(q, k, v), d_out)
    return gradients.grad_q, gradients.grad_k, gradients.grad_v


@case(lambda new: (new.ints(3, 9), *new.attention(2, new.length)[1:], *new.attention(2, 3)))
def attention_with_cache(lengths, keys, values, q, k, v):
    out = sennit.flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=lengths, causal=True)
    options = {"cache_seqlens": keys.shape[1] - 2, "return_softmax_lse": True}
    return out, *sennit.flash_attn_with_kvcache(q, keys, values, **options)


@case(
    lambda new: tuple(
        new(*shape, grad=True) for shape in ((2, new.length, 48), (24, 4), (24,), (2, 24, 3))
    )
)
def convolution(x, weight, bias, states):
    x, last = x[..., 8:32].transpose(1, 2), torch.empty_like(states)
    return sennit.causal_conv1d_fn(x, weight, bias, None, states, True, last, "silu")


@case(lambda new: (new(1, 24, new.length, grad=True), new(24, 3), new.ids()))
def packed_convolution(x, weight, seq_idx):
    return sennit.causal_conv1d_fn(x, weight, seq_idx=seq_idx)


@case(lambda new: (new(2, new.length, 24), new(3, 24, 3), new(24, 4), new.ints(2, 0)))
def convolution_update(x, pool, weight, slots):
    return sennit.causal_conv1d_update(x.transpose(1, 2), pool, weight, conv_state_indices=slots)


@case(
    lambda new: tuple(
        new(*shape, grad=True) for shape in ((new.length, 2, 32), (32,), (2, new.length, 32))
    )
)
def norm(x, weight, z):
    return sennit.rmsnorm_fn(x.transpose(0, 1), weight, None, z, 1e-5, 16, norm_before_gate=False)


def tensors(results):
    return [x for x in (results if isinstance(results, tuple) else (results,)) if x is not None]


def run(function, inputs):
    """The results, the inputs afterwards and every gradient, by name."""
    results = tensors(function(*inputs))
    losses = [x.float().sin().sum() for x in results if x.requires_grad]
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(losses, leaves) if leaves else ()
    groups = {"result": results, "input": inputs, "gradient": gradients}
    return {f"{name} {i}": x.detach() for name, xs in groups.items() for i, x in enumerate(xs)}
