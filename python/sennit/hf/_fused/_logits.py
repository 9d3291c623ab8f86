"""Logits that are computed when they are first read."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class Source:
    """What logits are made from.

    Attributes:
        inputs: The hidden states, the weight and the bias with their history, until the model's
            forward returns. The loss is taken from them.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.inputs: tuple[Tensor, Tensor, Tensor | None] | None = hidden, weight, bias
        self.hidden, self.weight = hidden.detach(), weight.detach()
        self.bias = None if bias is None else bias.detach().clone()
        self.versions = self._versions()

    def close(self, copies_weight: bool) -> None:
        """An optimizer changes a trained weight, and sharding frees it."""
        self.inputs = None
        if copies_weight:
            self.weight = self.weight.clone()
            self.versions = self._versions()

    def checked(self) -> tuple[Tensor, Tensor]:
        if self.versions != self._versions():
            raise RuntimeError(
                "the logits are computed when they are first read, but the head's weight or its "
                "input was overwritten since: read them earlier, or patch with lazy_logits=False"
            )
        return self.hidden, self.weight

    def compute(self) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            return nn.functional.linear(*self.checked(), self.bias)

    def _versions(self) -> list[int]:
        return [x._version for x in (self.hidden, self.weight) if not x.is_inference()]


class LazyLogits(Tensor):
    """Any operation but a cast computes them, once, and then acts on that tensor."""

    source: Source
    value: Tensor | None

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, source: Source, dtype: torch.dtype) -> "LazyLogits":
        shape, device = (*source.hidden.shape[:-1], len(source.weight)), source.hidden.device
        logits = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        logits.source, logits.value = source, None
        return logits

    def computed(self) -> Tensor:
        if self.value is None:
            self.value = self.source.compute().to(self.dtype)
        return self.value

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if op is torch.ops.aten._to_copy.default and first.value is None:
            dtype, device = kwargs.get("dtype"), kwargs.get("device", first.device)
            if dtype in (torch.float32, torch.float64) and device == first.device:
                return cls(first.source, dtype)
        plain, keywords = tree_map_only(cls, cls.computed, (args, kwargs))
        result = op(*plain, **keywords)
        return first if isinstance(first, cls) and result is first.value else result

    def retain_grad(self) -> NoReturn:
        raise RuntimeError(
            "the loss was computed without the logits, so its gradient does not pass through "
            "them: patch the model with lazy_logits=False"
        )

    def _with_history(self) -> Tensor:
        return self.view(self.shape)

    # These read memory, and never reach the dispatcher.
    def data_ptr(self) -> int:
        return self.computed().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.computed().untyped_storage()

    def tolist(self) -> Any:
        return self.computed().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._with_history().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._with_history().__dlpack__(**options)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.computed().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self, **options: Any) -> str:
        return repr(self._with_history())


def lazy_logits(source: Source) -> Tensor:
    apply: Any = _Logits.apply
    logits: Tensor = apply(source, *(source.inputs or ()))
    return logits


class _Logits(torch.autograd.Function):
    """The way back for a second loss, which the user puts on the logits."""

    @staticmethod
    def forward(ctx: Any, source: Source, *inputs: Any) -> Tensor:
        ctx.source = source
        ctx.set_materialize_grads(False)
        return LazyLogits(source, source.hidden.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        if dy is None:
            return None, None, None, None
        (hidden, weight), needed, rows = (
            ctx.source.checked(),
            ctx.needs_input_grad,
            dy.flatten(0, -2),
        )
        return (
            None,
            dy @ weight if needed[1] else None,
            rows.T @ hidden.flatten(0, -2) if needed[2] else None,
            rows.sum(0) if needed[3] else None,
        )
