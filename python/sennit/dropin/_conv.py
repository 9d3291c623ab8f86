"""FLA's short convolution: channels come last, and a cache holds each sequence's last W inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops import layer
from ._keywords import ignore_hints
from ._padding import tensor_cache


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last tokens of each sequence in x [T, D], as [N, D, state_len]. Zeros go before those of
    a shorter one."""
    if x.ndim != 2:
        raise ValueError(f"x has shape {list(x.shape)}: expected [T, D]")
    return _last_tokens(x, layer.packing(cu_seqlens, 1, len(x))[0], state_len).mT


def _last_tokens(x: Tensor, offsets: Tensor, count: int) -> Tensor:
    """[N, count, D]. Offsets that a GPU is yet to refuse read nothing outside x."""
    places = offsets[1:, None] + torch.arange(-count, 0, device=x.device)
    if not len(x):
        return x.new_zeros(*places.shape, x.shape[1])
    is_before = places < offsets[:-1, None]
    return x[places.clamp(0, len(x) - 1)].masked_fill(is_before[..., None], 0)


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """A causal convolution of x [B, T, D], and then the residual, with autograd.

    Args:
        weight: [D, W], with W from 2 to 4.
        initial_state: [N, D, W], each sequence's last inputs, oldest first. Zeros if None.
        cu_seqlens: The N + 1 offsets of packed sequences. Without it N = B.
        cp_context: A `sennit.distributed.Context`, which excludes states and holds the offsets.

    Returns:
        The output in x's shape, and the final state or None.
    """
    ignore_hints("causal_conv1d", kwargs)
    weight = _require_weight(weight)
    if x.ndim != 3:
        raise ValueError(f"x has shape {list(x.shape)}: expected [B, T, D]")
    if cp_context is not None and (initial_state is not None or output_final_state):
        raise NotImplementedError("causal_conv1d supports no state with a cp_context")
    if initial_state is not None:
        _check_cache(initial_state, len(x) if cu_seqlens is None else len(cu_seqlens) - 1, weight)

    arguments = weight, bias, initial_state, bool(output_final_state), activation
    if cu_seqlens is None or cp_context is not None:
        out, state = _in_rows(x, *arguments, cp_context)
    else:
        out, state = _packed(x, *arguments, cu_seqlens)
    return _with_residual(out, residual), state


def _in_rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: Tensor | None,
    with_state: bool,
    activation: str | None,
    cp_context: object,
) -> tuple[Tensor, Tensor | None]:
    history, width = None if cache is None else cache[..., 1:], weight.shape[1]
    out = layer.causal_conv1d_fn(
        x.mT, weight, bias, None, history, activation=activation, cp_context=cp_context
    )
    if not with_state:
        return out.mT, None
    before = x.new_zeros(len(x), *weight.shape) if cache is None else cache.to(x.dtype)
    return out.mT, torch.cat([before[..., x.shape[1] :], x[:, -width:].mT], 2).contiguous()


def _packed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: Tensor | None,
    with_state: bool,
    activation: str | None,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """The convolution takes no states beside ids, so a cache's inputs go before their sequence."""
    offsets, ids, verdict = layer.packing(cu_seqlens, *x.shape[:2])
    tokens, places, width = x.flatten(0, 1), None, weight.shape[1]
    if cache is not None:
        count, device = len(cache), x.device
        shifts = width * torch.arange(count + 1, device=device)
        offsets = offsets.clamp(0, len(tokens)) + shifts
        places = torch.arange(len(tokens), device=device) + shifts[(ids + 1).where(ids >= 0, count)]
        held = (offsets[:-1, None] + torch.arange(width, device=device)).flatten()
        joined = x.new_zeros(len(tokens) + count * width, x.shape[2])
        joined.index_copy_(0, held, cache.mT.flatten(0, 1).to(x.dtype))
        tokens = joined.index_copy_(0, places, tokens)
        ids = layer.packing(offsets, 1, len(tokens))[1]
    out = layer.causal_conv1d_fn(
        tokens[None].mT, weight + verdict, bias, ids[None], activation=activation
    ).mT
    out = out if places is None else out.index_select(1, places)
    state = _last_tokens(tokens, offsets, width).mT.contiguous() if with_state else None
    return out.reshape(x.shape), state


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for one new token of each sequence. It has no backward.

    Args:
        x: [N, D], [N, 1, D] or [1, N, D]. Its channels may be split into heads.
        cache: [N, D, W], which is updated in place.

    Returns:
        The output in x's shape, and the cache.
    """
    weight = _require_weight(weight)
    tokens = x if x.shape[-1:] == weight.shape[:1] or x.ndim < 4 else x.flatten(2)
    if tokens.ndim != 2 and (tokens.ndim != 3 or 1 not in tokens.shape[:2]):
        raise ValueError(f"x has shape {list(x.shape)}: expected [N, D], [N, 1, D] or [1, N, D]")
    tokens = tokens.flatten(0, -2)
    _check_cache(cache, len(tokens), weight)
    out = layer.causal_conv1d_update(tokens, cache, weight, bias, activation)
    return _with_residual(out.view(x.shape), residual), cache


def _require_weight(weight: Tensor | None) -> Tensor:
    if weight is None:
        raise NotImplementedError("weight is None: a convolution without one is not supported")
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {list(weight.shape)}: expected [D, W]")
    return weight


def _check_cache(cache: Tensor, sequences: int, weight: Tensor) -> None:
    if cache.shape != (sequences, *weight.shape):
        raise ValueError(
            f"the cache has shape {list(cache.shape)}, but x has {sequences} sequences: "
            f"expected [N, D, W] = {[sequences, *weight.shape]}"
        )


def _with_residual(out: Tensor, residual: Tensor | None) -> Tensor:
    if residual is not None and residual.shape != out.shape:
        raise ValueError(f"residual has shape {list(residual.shape)}: expected {list(out.shape)}")
    return out if residual is None else (out + residual).to(out.dtype)


@tensor_cache
def _has_single_tokens(cu_seqlens: Tensor) -> bool:
    return cu_seqlens.tolist() == list(range(len(cu_seqlens)))


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with a weight [D, 1, W] and an optional bias."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        ignore_hints("ShortConvolution", kwargs)
        if kernel_size not in (2, 3, 4):
            raise NotImplementedError(f"kernel_size is {kernel_size!r}: expected 2, 3 or 4")
        if activation not in (None, "silu", "swish"):
            raise NotImplementedError(f"activation is {activation!r}: expected None or 'silu'")
        super().__init__(
            *(hidden_size, hidden_size, kernel_size),
            padding=kernel_size - 1,
            groups=hidden_size,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        cp_context: object = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The mask [B, T] zeroes x first. One token for each sequence, with gradients disabled,
        updates the cache in place."""
        ignore_hints("ShortConvolution.forward", kwargs)
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("mask and cu_seqlens are both given: expected at most one")
            x = x.masked_fill(mask[..., None] == 0, 0)
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        may_step = x.ndim == 3 and x.shape[:2].numel() == sequences and cp_context is None
        may_step = may_step and not torch.is_grad_enabled()
        if may_step and (cu_seqlens is None or _has_single_tokens(cu_seqlens)):
            return self.step(x, residual, cache, output_final_state)
        return causal_conv1d(
            *(x, self.weight[:, 0], self.bias, residual, cache, output_final_state),
            activation=self.activation,
            cu_seqlens=cu_seqlens,
            cp_context=cp_context,
        )

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`causal_conv1d_update`, from zeros if there is no cache."""
        weight = self.weight[:, 0]
        cache = x.new_zeros(x.shape[:2].numel(), *weight.shape) if cache is None else cache
        out, _ = causal_conv1d_update(x, cache, residual, weight, self.bias, self.activation)
        return out, cache if output_final_state else None

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]
