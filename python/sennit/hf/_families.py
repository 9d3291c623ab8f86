"""Which models we serve, and where their parts are."""

import inspect
import re
import sys
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

_OLDEST, _TOO_NEW = (5, 17), (6, 0)

Rule = Literal["gdn", "kda", "ssd"]

# What the mixers look up in their module at each call, beside the two convolutions.
_FUNCTIONS: dict[Rule, tuple[str, ...]] = {
    "gdn": ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    "kda": ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
    "ssd": (
        "mamba2_chunk_scan",
        "mamba2_selective_state_update",
        "mamba2_split_conv1d_scan_combined",
    ),
}


@dataclass(frozen=True)
class Family:
    """`mixer` names the class of its recurrent layers. `attention` says whether we run that too."""

    name: str
    mixer: str
    rule: Rule
    attention: bool = True

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"

    @property
    def functions(self) -> tuple[str, ...]:
        return "causal_conv1d_fn", "causal_conv1d_update", *_FUNCTIONS[self.rule]


FAMILIES = (
    Family("qwen3_5", "Qwen3_5GatedDeltaNet", "gdn"),
    Family("qwen3_5_moe", "Qwen3_5MoeGatedDeltaNet", "gdn"),
    Family("qwen3_next", "Qwen3NextGatedDeltaNet", "gdn"),
    Family("olmo_hybrid", "OlmoHybridGatedDeltaNet", "gdn"),
    Family("kimi_linear", "KimiLinearDeltaAttention", "kda"),
    Family("glm5_next", "Glm5NextTextLinearAttention", "kda", attention=False),
    Family("mamba2", "Mamba2Mixer", "ssd", attention=False),
    Family("bamba", "BambaMixer", "ssd"),
    Family("falcon_h1", "FalconH1Mixer", "ssd"),
    Family("granitemoehybrid", "GraniteMoeHybridMambaLayer", "ssd"),
    Family("nemotron_h", "NemotronHMamba2Mixer", "ssd"),
)


@dataclass(frozen=True)
class Parts:
    """`top` is the outermost transformers model, and `backbone` the one that runs the layers.

    A model that has only attention has no family.
    """

    top: Any
    backbone: Any
    family: Family | None
    mixers: list[Any]
    attentions: list[Any]


def find_parts(model: nn.Module) -> Parts:
    """Raises for a model that we cannot serve."""
    top, *inner = _transformers_models(model)
    if not set(inner) <= set(top.modules()):
        raise ValueError("model holds several transformers models: patch each of them")
    if getattr(top, "use_kernels", False):
        raise refusal(top, "its layers were replaced by hub kernels: load it without use_kernels")

    for family in FAMILIES:
        mixer_class = getattr(sys.modules.get(family.module), family.mixer, None)
        if mixer_class and (mixers := [m for m in top.modules() if isinstance(m, mixer_class)]):
            _check_mixers(top, family, mixer_class, mixers)
            backbone = [each for each in (top, *inner) if mixers[0] in each.modules()][-1]
            attentions = _attentions(backbone) if family.attention else []
            return Parts(top, backbone, family, mixers, attentions)

    backbone = (top, *inner)[-1]
    attentions = _attentions(backbone)
    if obstacle := _obstacle_to_attention(top, attentions):
        raise refusal(top, obstacle)
    return Parts(top, backbone, None, [], attentions)


def refusal(model: nn.Module, reason: str) -> NotImplementedError:
    return NotImplementedError(f"sennit cannot patch {type(model).__name__}: {reason}")


def _transformers_models(model: nn.Module) -> list[Any]:
    """Outermost first. PEFT, DDP and torch.compile wrap a model in modules of their own."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("sennit.hf needs transformers: pip install 'sennit[hf]'") from error

    version = tuple(int(part) for part in re.findall(r"\d+", transformers.__version__)[:2])
    if not _OLDEST <= version < _TOO_NEW:
        raise NotImplementedError(
            f"transformers is version {transformers.__version__}: "
            f"sennit.hf needs {_OLDEST[0]}.{_OLDEST[1]} or later, before {_TOO_NEW[0]}"
        )
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [each for each in modules if isinstance(each, transformers.PreTrainedModel)]:
        return found
    raise TypeError(
        f"model has type {type(model).__name__}: "
        "expected a transformers model, or a module that holds one"
    )


def _attentions(backbone: nn.Module) -> list[Any]:
    return [each for each in backbone.modules() if hasattr(each, "is_causal")]


def _check_mixers(top: nn.Module, family: Family, mixer_class: Any, mixers: list[Any]) -> None:
    called = inspect.unwrap(mixer_class.forward).__code__.co_names
    if missing := [name for name in family.functions if name not in called]:
        raise refusal(
            top, f"in this version of transformers, {family.mixer} does not call {missing[0]}"
        )
    if any(type(each).forward is not mixer_class.forward for each in mixers):
        raise refusal(top, f"a subclass of {family.mixer} has a forward of its own")


def _obstacle_to_attention(top: Any, attentions: list[Any]) -> str | None:
    """Why a model outside the families is not a plain causal decoder."""
    config = top.config
    kinds = set(getattr(config, "layer_types", None) or ())
    others = sorted(kinds - {"full_attention", "sliding_attention"})
    if others or top._is_stateful:
        layers = " and ".join(others) or "recurrent"
        names = ", ".join(family.name for family in FAMILIES)
        return f"it has {layers} layers, and is not transformers' own model for any of {names}"
    if config.get_text_config() is not config:
        return "it has several towers: patch its language model alone"
    if config.is_encoder_decoder or not all(each.is_causal for each in attentions):
        return "it is not a causal decoder"
    if any(hasattr(each, "sinks") for each in attentions):
        return "its attention has sinks"
    # A model that takes flash-attn needs no mask but causality, padding and a window.
    if not (attentions and top._supports_flash_attn and top._can_set_attn_implementation()):
        return "its attention cannot be replaced by a fused kernel through AttentionInterface"
    return None
