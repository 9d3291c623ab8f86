"""What happens to the arguments of a patched model before its layers run."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import _attention
from ._batch import KEYWORD, Batch, find_batch, find_shared_batch
from ._families import Parts

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Hook = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Arguments]

_PACKING = "seq_idx", "cu_seq_lens_q", "position_ids"


class _Carried(NamedTuple):
    """Takes the place of `use_cache` through Mamba2ForCausalLM, which drops all extra keywords."""

    use_cache: bool | None
    keywords: dict[str, Any]


class _Hook:
    def __init__(self, module: nn.Module) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        self.names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.names):
            raise TypeError(f"forward takes {len(self.names)} arguments by position, not more")
        return dict(**dict(zip(self.names, args, strict=False)), **kwargs)


class Carry(_Hook):
    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments:
        kwargs = self.by_name(args, kwargs)
        packing = {name: kwargs.get(name) for name in _PACKING}
        return (), kwargs | {"use_cache": _Carried(kwargs.get("use_cache"), packing)}


class Prepare(_Hook):
    """Adds the `Batch` to the backbone's keywords."""

    def __init__(self, parts: Parts, group: Any, witness: _attention.Witness) -> None:
        super().__init__(parts.backbone)
        self.group, self.witness = group, witness
        self.has_attention = parts.family is None or parts.family.name != "mamba2"
        self.recurrent_layer = parts.mixers[0].layer_idx if parts.mixers else None

    def __call__(self, backbone: Any, args: Any, kwargs: dict[str, Any]) -> Arguments:
        kwargs = inputs = self.by_name(args, kwargs)
        if isinstance(carried := kwargs.get("use_cache"), _Carried):
            kwargs["use_cache"] = carried.use_cache
            inputs = kwargs | carried.keywords
        tokens = kwargs.get("input_ids")
        tokens = kwargs.get("inputs_embeds") if tokens is None else tokens
        if tokens is None or tokens.ndim < 2:  # The model has its own answer to this.
            return (), kwargs | {KEYWORD: Batch()}

        ours = backbone.config._attn_implementation == _attention.NAME
        mask = kwargs.get("attention_mask")
        if ours and isinstance(mask, Tensor) and mask.ndim > 2:
            raise _attention.prepared_mask_error(mask)
        rows, length = tokens.shape[:2]
        if self.group is None:
            batch = find_batch(rows, length, tokens.device, inputs)
        else:
            batch = find_shared_batch(self.group, rows, length, tokens.device, inputs)
            kwargs["use_cache"] = False

        self.witness.saw_boundaries = batch.offsets is not None or batch.context is not None
        if self.witness.saw_boundaries:
            if self.has_attention and not ours:
                raise NotImplementedError(
                    "packed rows and context parallelism need sennit's attention, but this model "
                    f"runs {backbone.config._attn_implementation!r}"
                )
            if self._has_past(kwargs):
                raise NotImplementedError(
                    "the rows are packed, but the cache is not empty: pass a new one, or none"
                )
            if kwargs.get("position_ids") is None and "position_ids" in self.names:
                kwargs["position_ids"] = batch.positions(rows, length, tokens.device)
        return (), kwargs | {KEYWORD: batch}

    def _has_past(self, kwargs: dict[str, Any]) -> bool:
        cache = kwargs.get("past_key_values" if self.has_attention else "cache_params")
        if cache is None:
            return False
        if self.recurrent_layer is None:
            return bool(cache.get_seq_length())
        return bool(cache.has_previous_state(self.recurrent_layer))


class WrappedForward:
    """A hook that also runs when `forward` is called directly, as PEFT does to the outermost model.

    It keeps the signature, which `generate` and `Trainer` inspect.
    """

    def __init__(self, module: nn.Module, hook: Hook) -> None:
        self.module, self.inner = module, module.forward
        self.hook: Hook | None = hook
        self.was_set = "forward" in vars(module)
        module.forward = functools.update_wrapper(
            functools.partial(WrappedForward.run, self), self.inner, assigned=("__name__",)
        )
        self.wrapper = module.forward

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.hook is not None:
            args, kwargs = self.hook(self.module, args, kwargs)
        return self.inner(*args, **kwargs)

    def remove(self) -> None:
        """If another library has wrapped this wrapper since, it stays and does nothing."""
        self.hook = None
        if vars(self.module).get("forward") is self.wrapper:
            del self.module.forward
            if self.was_set:
                self.module.forward = self.inner
