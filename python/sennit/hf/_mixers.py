"""The convolution and the recurrences, under the names by which transformers' mixers call them.

A mixer passes on all of the model's keywords, so each function here discards those it has no use
for. The decode kernels have no backward: a step that needs one is a sequence of one token.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import sennit

from ._batch import Batch

_ONE_EACH = Batch()


class _Whole(Tensor):
    """A convolution's result, of which mixers take `[:, :, -T:]` even when that is all of it.

    The backward of that slice would copy the gradient with time last, and ours copy it back.
    """

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __getitem__(self, index: Any) -> Tensor:
        plain = self.as_subclass(Tensor)
        everything = slice(None), slice(None), slice(-self.shape[-1], None)
        is_slices = isinstance(index, tuple) and all(isinstance(each, slice) for each in index)
        return plain if is_slices and index == everything else plain[index]


def _wants_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def _kept(state: Tensor | None) -> Tensor | None:
    """The cache overwrites its state after the call, and the backward needs the old one."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def _sharing(batch: Batch) -> dict[str, Any]:
    return {} if batch.context is None else {"cp_context": batch.context}


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    sennit_batch: Batch = _ONE_EACH,
    **_: Any,
) -> Any:
    if x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if x.stride(1) != 1:  # Cached columns were put in front. The scan wants channels last too.
        x = x.mT.contiguous().mT
    ids = sennit_batch.ids
    if ids is not None:
        ids = ids.to(x.device)
        if spare := x.shape[2] - ids.shape[1]:  # A cache pads a short row with zeros.
            ids = torch.cat([ids[:, :1].expand(-1, spare), ids], 1)
    out = sennit.causal_conv1d_fn(
        x, weight, bias, ids, activation=activation, **_sharing(sennit_batch)
    )
    return out.as_subclass(_Whole) if not torch.compiler.is_compiling() else out


def convolve_step(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Any:
    if not _wants_gradient(x, conv_state, weight, bias):
        return sennit.causal_conv1d_update(x, conv_state, weight, bias, activation)
    joined = torch.cat([conv_state, x], 2)
    conv_state.copy_(joined[:, :, -conv_state.shape[2] :])
    return convolve(joined, weight, bias, activation)[:, :, -x.shape[2] :]


def _delta_rule(chunked: str, recurrent: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The functions for whole sequences and for a step, from the names of two of sennit's."""

    def scan(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        sennit_batch: Batch = _ONE_EACH,
        **_: Any,
    ) -> Any:
        function = getattr(sennit, chunked)
        options = {
            "output_final_state": output_final_state,
            "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        }
        ids, offsets = sennit_batch.ids, sennit_batch.offsets
        if ids is None or offsets is None:
            options |= _sharing(sennit_batch)
            return function(q, k, v, g, beta, initial_state=_kept(initial_state), **options)
        one_row = (x.flatten(0, 1)[None] for x in (q, k, v, g, beta))
        o, states = function(*one_row, cu_seqlens=offsets.to(q.device), **options)
        # The cache has room for one state in a row: that of its last sequence.
        return o.view(v.shape), None if states is None else states[ids[:, -1].to(q.device)]

    def step(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> Any:
        options: dict[str, Any] = {
            "initial_state": initial_state,
            "output_final_state": output_final_state,
            "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        }
        if _wants_gradient(q, k, v, g, beta, initial_state):
            return scan(q, k, v, g, beta, **options)
        return getattr(sennit, recurrent)(q, k, v, g, beta=beta, **options)

    return scan, step


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    sennit_batch: Batch = _ONE_EACH,
    **_: Any,
) -> Any:
    ids = sennit_batch.ids
    return sennit.mamba_chunk_scan_combined(
        *(x, dt, A, B, C, chunk_size, D, z, dt_bias),
        initial_states=_kept(initial_states),
        seq_idx=None if ids is None else ids.to(x.device),
        dt_softplus=dt_softplus,
        dt_limit=(dt_limit[0], dt_limit[1]),
        return_final_states=return_final_states,
        **_sharing(sennit_batch),
    )


def ssd_step(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor,
    dt_softplus: bool = False,
    **_: Any,
) -> Any:
    if not _wants_gradient(state, x, dt, A, B, C, D, z, dt_bias):
        return sennit.selective_state_update(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus)
    # dt, A, D and dt_bias are expanded from one value for each head.
    out, final_state = ssd_scan(
        *(x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], 1, D[:, 0]),
        z=None if z is None else z[:, None],
        dt_bias=dt_bias[:, 0],
        initial_states=state,
        dt_softplus=dt_softplus,
        return_final_states=True,
    )
    state.copy_(final_state)
    return out[:, 0]


def _decline(*_: Any, **__: Any) -> None:
    """The fused block is handed out_proj's weight, so it would bypass an adapter on that module.

    On None the mixer goes on to the convolution and the scan.
    """


gdn_scan, gdn_step = _delta_rule("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule")
kda_scan, kda_step = _delta_rule("chunk_kda", "fused_recurrent_kda")

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": convolve,
    "causal_conv1d_update": convolve_step,
    "torch_chunk_gated_delta_rule": gdn_scan,
    "torch_recurrent_gated_delta_rule": gdn_step,
    "chunk_kimi_delta_attention": kda_scan,
    "recurrent_kimi_delta_attention": kda_step,
    "mamba2_chunk_scan": ssd_scan,
    "mamba2_selective_state_update": ssd_step,
    "mamba2_split_conv1d_scan_combined": _decline,
}
