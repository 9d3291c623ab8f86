"""Which models and inputs `batch_invariant` covers. Projections are checked where they run."""

from typing import Any

from torch import nn

from .._core.mode import refuse
from . import _attention
from ._forward import has_own_forward, runs_ours
from ._fused import _experts, fused_family

# The classes of forwards that never run in a fused model, or only pass a call on.
_IDLE = frozenset(
    {
        "ActivationWrapper",
        "CheckpointWrapper",
        "Conv1d",
        "Dropout",
        "FullyShardedDataParallel",
        "Identity",
        "Linear",
        "OptimizedModule",
        "ParamWrapper",
        "ReLUSquaredActivation",
        "SiLU",
        "SiLUActivation",
        "AuxiliaryTrainingWrapper",
        "_forward_unimplemented",
    }
)
# The endings of transformers' own classes that only add up what our forwards give, or are read.
_GLUE = "Experts", "ForgetGate", "LinearMoE"
_MEDIA = "pixel_values", "pixel_values_videos"


def require_backbone(backbone: Any, group: Any) -> None:
    if group is not None:
        raise refuse("context parallelism is on")
    if fused_family(backbone) is None:
        raise refuse(f"{type(backbone).__name__} is not of a family that sennit fuses")
    if backbone.config._attn_implementation != _attention.NAME:
        raise refuse(f"the model runs {backbone.config._attn_implementation!r} attention")
    waiting = [backbone]
    while waiting:  # `modules()` would take as long as the checks.
        if (module := waiting.pop()) is not None:
            waiting += module.__dict__["_modules"].values()
            if reason := _obstacle(module, backbone):
                raise refuse(f"{type(module).__name__} {reason}")


def require_wrapper(model: Any, backbone: nn.Module, keywords: dict[str, Any]) -> None:
    """For a model around the backbone."""
    if any(keywords.get(name) is not None for name in _MEDIA):
        raise refuse("there are images, and the vision tower is not sennit's")
    if fused_family(backbone) is None:
        return  # The backbone says so.
    for name, child in model.named_children():
        if name == "visual" or child is backbone or hasattr(child, "config"):
            continue
        heads = getattr(child, "modules_to_save", {}).values() or [child]
        if name != "lm_head" or not all(map(runs_ours, heads)):
            raise refuse(f"the model's {name} has an adapter, or the patch has fuse=False")


def _obstacle(module: Any, backbone: Any) -> str | None:
    kind, attributes = type(module), module.__dict__
    if attributes.get("sliding_window") is not None:
        return "has a sliding window, from which a cache drops keys"
    if isinstance(module, nn.Dropout) and module.training and module.p:
        return "is active"
    if kind.forward is nn.Embedding.forward:
        return None if module.max_norm is None else "has max_norm"
    if kind.forward.__qualname__.partition(".")[0] in _IDLE:
        return None
    if "has_gate" in attributes and backbone.config._experts_implementation != _experts.NAME:
        return f"runs {backbone.config._experts_implementation!r} experts"
    if module is backbone or kind.__name__.endswith(_GLUE):
        return "has a forward that is not transformers' own" if has_own_forward(module) else None
    return None if runs_ours(module) else "is not fused: it is unknown or adapted, or fuse is False"
