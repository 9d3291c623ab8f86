"""`patch` and `unpatch`."""

import threading
import warnings
import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from . import _attention, _binding
from ._families import Parts, find_parts, refusal
from ._inputs import Carry, Prepare, WrappedForward
from ._probe import slow_mixers

Model = TypeVar("Model", bound=nn.Module)

_ATTRIBUTE = "_sennit_patch"

_lock = threading.RLock()
_patches: "weakref.WeakSet[_Patch]" = weakref.WeakSet()


def patch(model: Model, context_parallel: "torch.distributed.ProcessGroup | None" = None) -> Model:
    """Runs the model's convolutions, recurrences and attention on sennit's kernels.

    Weights, modules and the state dict stay as they are, and other models are not affected. A row
    that `position_ids`, `seq_idx` or `cu_seq_lens_q` mark as packed runs as separate sequences.
    Patching again replaces the earlier patch.

    Args:
        model: A transformers model, or a module that holds one, such as PEFT's. If it is on a GPU,
            a `RuntimeWarning` names the mixers that will leave the tuned route.
        context_parallel: A process group whose ranks each hold an equal run of every row's tokens.

    Returns:
        The same model.

    Raises:
        NotImplementedError: For a model or a version of transformers that sennit cannot serve. The
            model is left as it was.
    """
    parts = find_parts(model)
    if context_parallel is not None:
        _check_group(parts, context_parallel)
    if reasons := slow_mixers(parts):
        message = f"{type(parts.top).__name__} will take sennit's slower portable route in "
        message += "; ".join(reasons)
        if parts.top.dtype == torch.float32:
            message += ". It is in float32: load it in bfloat16, or run it under autocast"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    with _lock:
        unpatch(parts.backbone)
        setattr(parts.backbone, _ATTRIBUTE, _Patch(parts, context_parallel))
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the model. One that is not patched is left as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}: expected a torch module")
    with _lock:
        for module in model.modules():
            if (found := vars(module).pop(_ATTRIBUTE, None)) is not None:
                found.undo(module)
    return model


def _check_group(parts: Parts, group: object) -> None:
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(
            f"context_parallel has type {type(group).__name__}: expected a process group that "
            "this rank belongs to, such as torch.distributed.group.WORLD"
        )
    if parts.family is not None and parts.family.name == "glm5_next":
        raise refusal(parts.top, "its sparse attention does not support context parallelism")


class _Patch:
    """What was done to one model. It is copied and pickled along with that model."""

    def __init__(self, parts: Parts, group: object) -> None:
        top, backbone, self.family = parts.top, parts.backbone, parts.family
        self.config, self.previous_attention = backbone.config, None
        self._enlist()
        if parts.attentions:
            shared = [each.previous_attention for each in self._sharing_config()]
            self.previous_attention = shared[0] if shared else self.config._attn_implementation
            backbone.set_attn_implementation(_attention.NAME)

        witness = _attention.Witness(parts.attentions)
        prepare = Prepare(parts, group, witness)
        self.handles: list[Any] = [witness]
        if top is backbone:
            self.handles.append(WrappedForward(top, prepare))
        else:
            self.handles.append(backbone.register_forward_pre_hook(prepare, with_kwargs=True))
            if self.family is not None and self.family.name == "mamba2":
                self.handles.append(WrappedForward(top, Carry(top)))
        for mixer in parts.mixers:
            self.handles += _binding.mark_decoding(mixer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enlist()

    def _enlist(self) -> None:
        with _lock:
            _attention.register()
            if self.family is not None:
                _binding.bind(self.family)
            _patches.add(self)

    def _sharing_config(self) -> "list[_Patch]":
        return [each for each in _patches if each is not self and each.config is self.config]

    def undo(self, backbone: Any) -> None:
        _patches.discard(self)
        for handle in self.handles:
            handle.remove()
        ours = self.config._attn_implementation == _attention.NAME
        if ours and self.previous_attention is not None and not self._sharing_config():
            backbone.set_attn_implementation(self.previous_attention)
        if self.family is not None and all(each.family != self.family for each in _patches):
            _binding.unbind(self.family)
