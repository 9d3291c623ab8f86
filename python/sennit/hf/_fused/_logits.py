"""Logits that are computed when they are first read."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._blocks.ordered import ordered_linear
from ..._core.mode import is_invariant

_BYPASSED = "the loss was computed without the logits, so its gradient does not pass through them"


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"{reason}: patch the model with lazy_logits=False")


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
        self.version = self._version()
        self.linear: Any = ordered_linear if is_invariant() else nn.functional.linear
        self.fingerprint: Tensor | None = None

    def close(self, copies_weight: bool) -> None:
        """An optimizer changes a trained weight, and sharding frees it. A write to any other is
        found by its sums, since one through `.data` leaves no trace."""
        self.inputs = None
        if copies_weight:
            self.weight = self.weight.clone()
        else:
            self.fingerprint = self._sums()

    def compute(self) -> Tensor:
        same_weight = self.fingerprint is None or torch.equal(self.fingerprint, self._sums())
        if self.version != self._version() or not same_weight:
            raise RuntimeError(
                "the logits are computed when they are first read, but the head's weight or its "
                "input was overwritten since: read them earlier, or patch with lazy_logits=False"
            )
        with torch.autocast(self.hidden.device.type, enabled=False):
            logits: Tensor = self.linear(self.hidden, self.weight, self.bias)
        return logits

    def _version(self) -> int:
        return 0 if self.hidden.is_inference() else self.hidden._version

    def _sums(self) -> Tensor:
        return self.weight.sum(1, dtype=torch.float32).nan_to_num()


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
        value: Tensor = self._compute() if self.value is None else self.value
        return value

    # torch 2.8 would trace this from within the dispatcher, and fail.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _compute(self) -> Tensor:
        with torch.inference_mode(self.is_inference()), torch.no_grad():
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
        if torch.Tag.inplace_view in op.tags and isinstance(first, cls):
            _refuse(f"{op.__name__} cannot change the shape of logits that are computed late")
        plain, keywords = tree_map_only(cls, cls.computed, (args, kwargs))
        result = op(*plain, **keywords)
        return first if isinstance(first, cls) and result is first.value else result

    def retain_grad(self) -> NoReturn:
        _refuse(_BYPASSED)

    def register_hook(self, hook: Any) -> Any:
        """Sharding libraries hook every output, only to learn that a backward has begun."""
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not home.startswith(("torch.distributed", "deepspeed")):
            _refuse(_BYPASSED)
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    @property
    def data(self) -> Tensor:
        return self.computed().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.computed().copy_(value.detach())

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

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self._with_history())


def lazy_logits(source: Source) -> Tensor:
    apply: Any = _Logits.apply
    logits: Tensor = apply(source, *(source.inputs or ()))
    return logits


class _Logits(torch.autograd.Function):
    """The way back for a second loss, which the user puts on the logits."""

    @staticmethod
    def forward(ctx: Any, source: Source, hidden: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return LazyLogits(source, source.hidden.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        if dy is None:
            return None, None, None, None
        (hidden, weight), rows = ctx.saved_tensors, dy.flatten(0, -2)
        _, for_hidden, for_weight, for_bias = ctx.needs_input_grad
        return (
            None,
            dy @ weight if for_hidden else None,
            rows.T @ hidden.flatten(0, -2) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )
