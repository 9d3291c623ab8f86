"""Why a call of `generate` must take transformers' own loop."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from .. import _attention, _cache
from .._cache import fixed
from .._forward import is_foreign, is_wrapped
from .._parts import Parts

# Code from elsewhere may keep count of its calls, which a replay would skip.
_HOMES = "torch", "transformers", "peft"

_TENSORS = nn.Parameter, Tensor

# Hooks that do nothing in a decode step: transformers' recorders, and those by which transformers,
# PEFT and TRL make embeddings want a gradient.
_IDLE_HOOKS = "output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads"


def in_model(model: Any, parts: Parts) -> str | None:
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        return "there is a global forward hook"
    if parts.family is not None and parts.family.attention == "sparse":
        return "the model's sparse attention is not sennit's"
    if parts.attentions and parts.backbone.config._attn_implementation != _attention.NAME:
        return "the model's attention is not sennit's"
    if model.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "a graph is being captured"
    device, checked, waiting = model.device, set(), [model]
    while waiting:  # `modules()` would take as long as all the checks.
        if (module := waiting.pop()) is None:
            continue
        waiting += module.__dict__["_modules"].values()
        if (kind := type(module)) not in checked:
            checked.add(kind)
            if not _is_library_code(kind.forward) or _home(kind) not in _HOMES:
                return f"{kind.__name__} is not wholly the code of torch, transformers or PEFT"
        if reason := _in_module(module, device):
            return f"{kind.__name__} {reason}"
    return None


def _home(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_library_code(forward: Any) -> bool:
    return getattr(forward, "__globals__", {}).get("__name__", "").startswith("peft.") or (
        not is_foreign(forward)
    )


def _in_module(module: nn.Module, device: torch.device) -> str | None:
    attributes = module.__dict__
    for weight in attributes["_parameters"].values():
        if weight is not None and (type(weight) not in _TENSORS or weight.device != device):
            return "has a weight that is sharded, quantized or on another device"
    if attributes["_forward_pre_hooks"] or attributes["_forward_hooks"]:
        for hook in *module._forward_pre_hooks.values(), *module._forward_hooks.values():
            if getattr(hook, "__name__", None) not in _IDLE_HOOKS:
                return "has a forward hook"
    if "forward" in attributes and is_wrapped(module):
        return "is dispatched by accelerate" if "_hf_hook" in attributes else "has another forward"
    if attributes.get("_compiled_call_impl") is not None:
        return "is compiled"
    if "rope_type" in attributes and any(x in str(module.rope_type) for x in ("dynamic", "long")):
        return "changes its frequencies with the length"
    if attributes["training"]:
        if isinstance(module, nn.Dropout) and module.p:
            return "is active"
        if "is_causal" in attributes and _drops_weights(module):
            return "has active dropout"
        if attributes.get("gradient_checkpointing") and _cache.checkpoints_drop_it():
            return "drops its cache, as it is checkpointed"
    return None


def _drops_weights(attention: nn.Module) -> bool:
    """Whether it has a rate of dropout, which it would pass to its function in training."""
    rates = [x for name, x in vars(attention).items() if "drop" in name]
    rates.append(getattr(getattr(attention, "config", None), "attention_dropout", None))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def in_request(config: Any, arguments: dict[str, Any]) -> str | None:
    for name in "custom_generate", "assistant_model", "synced_gpus":
        if arguments.get(name) is not None and arguments[name] is not False:
            return f"{name} is given"
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        return f"the mode is {mode}"
    for name in (
        "output_attentions",
        "output_hidden_states",
        "token_healing",
        "is_assistant",
        "penalty_alpha",
    ):
        if getattr(config, name, False):
            return f"{name} is on"
    if config.compile_config is not None and not config.disable_compile:
        return "compile_config is given"
    if config.cache_implementation == "paged":
        return "the cache is paged"
    return "use_cache is off" if config.use_cache is False else None


def in_inputs(
    model: Any, input_ids: Tensor, processors: Any, keywords: dict[str, Any]
) -> str | None:
    if input_ids.device != model.device:
        return f"input_ids is on the {input_ids.device.type}, and not on the model's device"
    if any("Guidance" in type(each).__name__ for each in processors):
        return "guidance calls the model itself"
    return fixed.obstacle(_cache.given_cache(keywords), keywords.get("attention_mask"))
