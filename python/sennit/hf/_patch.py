"""`patch` and `unpatch`."""

import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from . import _attention, _fused, _generate, _prompts
from ._cache import is_tested_version
from ._forward import Forward, Replacement, has_own_forward, replacement_of
from ._fused import _experts
from ._inputs import Inner, Outer
from ._parts import Parts, find_parts, foreign_mixer, refusal
from ._probe import slow_mixers
from ._proof import find_leak, prove, prove_generation

Model = TypeVar("Model", bound=nn.Module)

_ATTRIBUTE = "_sennit_patch"

_lock = threading.RLock()
_patches: "weakref.WeakSet[_Patch]" = weakref.WeakSet()


def patch(
    model: Model,
    context_parallel: "torch.distributed.ProcessGroup | None" = None,
    *,
    fuse: bool = True,
    lazy_logits: bool = True,
    fast_generate: bool = True,
) -> Model:
    """Runs the model's convolutions, recurrences and attention on sennit's kernels.

    Weights, modules and the state dict stay as they are, and other models are not affected. Each
    sequence of a packed or padded row gets the results that it would get alone. Patching again
    replaces the earlier patch.

    Args:
        model: A transformers model, or a module that holds one, such as PEFT's. If it is on a GPU,
            a `RuntimeWarning` names the mixers that will leave the tuned route.
        context_parallel: A process group whose ranks each hold an equal run of every row's tokens.
        fuse: Also runs the norms, rotary embeddings, MLPs, experts and loss of Qwen3.5, Qwen3-Next,
            Kimi Linear, Nemotron-H, Llama and Qwen3 on our kernels. A projection or a norm is then
            read and not called, for as long as it has no hook, wrapper or subclass.
        lazy_logits: With `labels`, a fused model takes its loss from the hidden states, and
            computes `logits` only if they are read. The loss's gradient does not pass through them.
        fast_generate: On a GPU, greedy and sampled `generate` replay each token's step as a CUDA
            graph. Without it they take transformers' own loop.

    Returns:
        The same model.

    Raises:
        NotImplementedError: For a model or a version of transformers that sennit cannot serve. The
            model is left as it was.
    """
    parts = find_parts(model)
    tested = is_tested_version()
    if context_parallel is not None:
        _check_group(parts, context_parallel)
    if reasons := slow_mixers(parts):
        message = f"{type(parts.top).__name__} will take sennit's slower portable route in "
        message += "; ".join(reasons)
        if parts.top.dtype == torch.float32:
            message += ". It is in float32: load it in bfloat16, or run it under autocast"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if fuse and (unknown := _unknown_forwards(parts)):
        message = f"sennit leaves {unknown} unfused: the forward is not transformers' own"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    install = functools.partial(_install, fuse=fuse)
    policy = _generate.Policy(fuse, None if fast_generate else _generate.OFF)
    with _lock:
        if not tested:
            prove(parts, install, fuse)
            policy = prove_generation(parts, install, policy)
        unpatch(parts.backbone)
        inner = _Patch(parts, context_parallel, fuse, lazy_logits, policy).inner
        inner.group = None
        inner.leak, inner.group = find_leak(parts, install), context_parallel
        _prompts.adopt_later_wrappers()
        for module in model.modules():
            _prompts.adopt(module)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the model. One that is not patched is left as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}: expected a torch module")
    with _lock:
        for module in model.modules():
            if (found := vars(module).pop(_ATTRIBUTE, None)) is not None:
                found.undo(module)
        for module in model.modules():  # PEFT copies modules, and its own may have our forward.
            vars(module).pop(_attention.PATCHED, None)
            vars(module).pop(_experts.FORMER, None)
            if (replacement := replacement_of(module)) is not None:
                replacement.remove(module)
    return model


def _install(twin: Model, fuse: bool) -> Model:
    _Patch(
        find_parts(twin), None, fuse, lazy_logits=True, policy=_generate.Policy(fuse, _generate.OFF)
    )
    return twin


def _check_group(parts: Parts, group: object) -> None:
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(
            f"context_parallel has type {type(group).__name__}: expected a process group that "
            "this rank belongs to, such as torch.distributed.group.WORLD"
        )
    if parts.family is not None and parts.family.attention == "sparse":
        raise refusal(parts.top, "its sparse attention does not support context parallelism")
    if (foreign := foreign_mixer(parts.backbone, parts.family)) is not None:
        raise refusal(parts.top, f"its {foreign} does not support context parallelism")


def _fused_forwards(parts: Parts) -> list[tuple[nn.Module, Forward]]:
    family = _fused.fused_family(parts.backbone)
    return [] if family is None else list(_fused.forwards(parts.backbone, family))


def _is_changed(module: nn.Module) -> bool:
    return has_own_forward(module) or _fused.rotates_otherwise(module)


def _unknown_forwards(parts: Parts) -> str:
    names = {type(each).__name__ for each, _ in _fused_forwards(parts) if _is_changed(each)}
    return " and ".join(sorted(names))


def _layer_forwards(parts: Parts, fuse: bool) -> Iterator[tuple[nn.Module, Forward]]:
    others = _fused_forwards(parts) if fuse else []
    if parts.family is not None:
        ours = dataclasses.replace(parts.family.mixer, fuse=bool(others))
        for mixer in parts.mixers:
            yield mixer, ours
            if ours.norm is not None and hasattr(mixer, ours.norm[0]):
                others.append((getattr(mixer, ours.norm[0]), ours.norm[1]))
    yield from ((module, forward) for module, forward in others if not _is_changed(module))


def _refuse_continuous_batching(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "continuous batching needs transformers' paged attention: call sennit.hf.unpatch(model) "
        "first, or use generate"
    )


class _Patch:
    """What was done to one model. It is copied and pickled along with that model."""

    def __init__(
        self, parts: Parts, group: object, fuse: bool, lazy_logits: bool, policy: _generate.Policy
    ) -> None:
        backbone = parts.backbone
        self.config, self.previous_attention = backbone.config, None
        self.inner = Inner(parts, group)
        self._enlist()
        if parts.attentions:
            shared = [each.previous_attention for each in self._sharing_config()]
            self.previous_attention = shared[0] if shared else self.config._attn_implementation
            backbone.set_attn_implementation(_attention.NAME)

        # While they are on, each `train()` and `eval()` would set the layers' forwards again.
        layers = list(_layer_forwards(parts, fuse))
        self.had_hub_kernels = None
        if layers and getattr(parts.top, "use_kernels", False):
            self.had_hub_kernels = parts.top
            parts.top.use_kernels = False

        forwards: list[tuple[nn.Module, Forward]] = [(backbone, self.inner)]
        self.added: list[tuple[nn.Module, str, Any]] = []
        heads: list[tuple[nn.Module, Replacement]] = []
        fuse = fuse and _fused.fused_family(backbone) is not None
        for model in parts.wrappers:
            fuses_loss = fuse and _fused.has_usual_loss(model)
            if fuses_loss and "_loss_function" not in vars(model):
                self._add(model, "_loss_function", _fused.loss_function)
            head = getattr(model, "lm_head", None) if fuse else None
            fuses_head = isinstance(head, nn.Linear) and not has_own_forward(head)
            is_lazy = fuses_head and fuses_loss and lazy_logits
            forwards.append((model, Outer(model, parts, group, is_lazy)))
            if head is not None and fuses_head:
                heads.append((head, Replacement(head, _fused.head, True)))
            if model.can_generate() and "generate" not in vars(model):
                self._add(model, "generate", _generate.wrap(model, parts, policy))
        self.inner.layers = [(each, Replacement(each, f, True)) for each, f in layers]
        self.replaced = [(each, Replacement(each, f)) for each, f in forwards]
        self.replaced += self.inner.layers + heads

        self.previous_experts = None
        if fuse and (experts := _experts.find_experts(backbone)):
            shared = [x for each in self._sharing_config() if (x := each.previous_experts)]
            self.previous_experts = shared[0] if shared else self.config._experts_implementation
            backbone.set_experts_implementation(_experts.NAME)
            for each in experts:
                self._add(each, _experts.FORMER, self.previous_experts)
        for layer in parts.attentions:
            self._add(layer, _attention.PATCHED, True)
        if hasattr(parts.top, "init_continuous_batching"):
            self._add(parts.top, "init_continuous_batching", _refuse_continuous_batching)
        setattr(backbone, _ATTRIBUTE, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enlist()

    def _add(self, module: nn.Module, name: str, value: Any) -> None:
        setattr(module, name, value)
        self.added.append((module, name, value))

    def _enlist(self) -> None:
        with _lock:
            _attention.register()
            _experts.register()
            _patches.add(self)

    def _sharing_config(self) -> "list[_Patch]":
        return [each for each in _patches if each is not self and each.config is self.config]

    def undo(self, backbone: Any) -> None:
        _patches.discard(self)
        for module, replacement in self.replaced:
            replacement.remove(module)
        for module, name, value in self.added:
            if vars(module).get(name) is value:
                del vars(module)[name]
        ours = self.config._attn_implementation == _attention.NAME
        if ours and self.previous_attention is not None and not self._sharing_config():
            backbone.set_attn_implementation(self.previous_attention)
        ours = self.previous_experts and self.config._experts_implementation == _experts.NAME
        if ours and not any(each.previous_experts for each in self._sharing_config()):
            backbone.set_experts_implementation(self.previous_experts)
        if self.had_hub_kernels is not None:
            self.had_hub_kernels.use_kernels = True
