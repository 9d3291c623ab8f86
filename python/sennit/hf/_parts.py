"""Where a model's parts are, and whether we can serve them."""

import inspect
import operator
import sys
from dataclasses import dataclass
from typing import Any

from torch import nn

from ._families import FAMILIES, Family, other_layers
from ._forward import has_own_forward

_SEQUENCE_MODULES = (
    nn.Conv1d,
    nn.ConvTranspose1d,
    nn.Conv2d,
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.AvgPool1d,
    nn.MaxPool1d,
)


@dataclass(frozen=True)
class Parts:
    """A model that has only attention has no family.

    Attributes:
        wrappers: The transformers models around the backbone, outermost first.
        backbone: The one that runs the layers.
    """

    wrappers: list[Any]
    backbone: Any
    family: Family | None
    mixers: list[Any]
    attentions: list[Any]

    @property
    def top(self) -> Any:
        return [*self.wrappers, self.backbone][0]

    def keywords_of_functions(self) -> set[str]:
        """Those that the model's own functions would read, if its layers passed them on."""
        found: set[str] = set()
        home = self.family.module if self.family else type(self.backbone).__module__
        for name, value in vars(sys.modules[home]).items():
            # One that a hub kernel could replace is a module.
            function = value.forward if isinstance(value, nn.Module) else value
            if inspect.isroutine(function) and _is_replaced(name):
                parameters = inspect.signature(function).parameters.values()
                found |= {each.name for each in parameters if each.default is not each.empty}
        return found


def find_parts(model: nn.Module) -> Parts:
    """Raises for a model that we cannot serve."""
    top, *inner = models = _transformers_models(model)
    if not set(inner) <= set(top.modules()):
        raise ValueError("model holds several transformers models: patch each of them")

    family, mixers = _find_mixers(top)
    if mixers:
        backbone = [each for each in models if mixers[0] in each.modules()][-1]
    else:
        text = top.config.get_text_config(decoder=True)
        backbone = ([each for each in models if each.config is text] or models)[-1]
    wrappers = [each for each in models if each is not backbone and backbone in each.modules()]
    attentions = []
    if family is None or family.attention == "ours":
        attentions = [each for each in backbone.modules() if hasattr(each, "is_causal")]
    if family is None and (obstacle := _obstacle_to_attention(top, backbone, attentions)):
        raise refusal(top, obstacle)
    return Parts(wrappers, backbone, family, mixers, attentions)


def foreign_mixer(backbone: nn.Module, family: Family | None) -> str | None:
    """The name and the class of a convolution or a recurrence that is not one of ours."""
    ours: set[nn.Module] = set()
    for name, module in backbone.named_modules():
        if family is not None and _is_mixer(module, family):
            ours |= set(getattr(module, family.mixer.conv).modules())
        if isinstance(module, _SEQUENCE_MODULES) and module not in ours:
            return f"{name} ({type(module).__name__})"
    return None


def refusal(model: nn.Module, reason: str) -> NotImplementedError:
    return NotImplementedError(f"sennit cannot patch {type(model).__name__}: {reason}")


def _is_replaced(function: str) -> bool:
    return any(part in function for part in ("attention_forward", "conv1d", "delta_", "mamba2"))


def _transformers_models(model: nn.Module) -> list[Any]:
    """Outermost first. PEFT, DDP and torch.compile wrap a model in modules of their own."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("sennit.hf needs transformers, which the extra `hf` brings") from error

    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [each for each in modules if isinstance(each, transformers.PreTrainedModel)]:
        return found
    raise TypeError(
        f"model has type {type(model).__name__}: "
        "expected a transformers model, or a module that holds one"
    )


def _is_mixer(module: nn.Module, family: Family) -> bool:
    return isinstance(module, getattr(sys.modules.get(family.module), family.layer, ()))


def _find_mixers(top: nn.Module) -> tuple[Family | None, list[Any]]:
    for family in FAMILIES:
        if family.module not in sys.modules:
            continue
        if mixers := [each for each in top.modules() if _is_mixer(each, family)]:
            for mixer in mixers:
                _check_mixer(top, family, mixer)
            return family, mixers
    return None, []


def _check_mixer(top: nn.Module, family: Family, mixer: nn.Module) -> None:
    if has_own_forward(mixer):
        raise refusal(top, f"its {family.layer} has a forward that is not transformers' own")
    for name in ("layer_idx", family.mixer.conv, *family.mixer.reads):
        try:
            operator.attrgetter(name)(mixer)
        except AttributeError:
            raise refusal(top, f"its {family.layer} has no attribute {name}") from None
    conv = getattr(mixer, family.mixer.conv)
    conv = getattr(conv, "base_layer", conv)
    for name, usual in ("dilation", (1,)), ("stride", (1,)), ("groups", conv.weight.shape[0]):
        if (value := getattr(conv, name, usual)) != usual and conv.weight.ndim == 3:
            raise refusal(top, f"the convolution of its {family.layer} has {name} {value}")


def _obstacle_to_attention(top: Any, backbone: Any, attentions: list[Any]) -> str | None:
    """Why a model outside the families is not a plain causal decoder."""
    if others := other_layers(backbone.config):
        names = ", ".join(family.name for family in FAMILIES)
        layers = " and ".join(others)
        return f"it has {layers} layers, and is not transformers' own model for any of {names}"
    if backbone.config.get_text_config() is not backbone.config:
        return "it has several towers: patch its language model alone"
    if top.config.is_encoder_decoder or not all(each.is_causal for each in attentions):
        return "it is not a causal decoder"
    # A model that takes flash-attn needs no mask but causality, padding and a window.
    takes_flash = backbone._supports_flash_attn or top._supports_flash_attn
    if not (attentions and takes_flash and backbone._can_set_attn_implementation()):
        return "its attention cannot be replaced by a fused kernel through AttentionInterface"
    return None
