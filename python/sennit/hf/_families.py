"""The hybrid families that we serve."""

from dataclasses import dataclass
from typing import Any, Literal

from . import _mixers


@dataclass(frozen=True)
class Family:
    """One of transformers' models.

    Attributes:
        layer: The class of its recurrent layers, for which `mixer` is our forward.
        attention: Whose attention it runs. We have no sparse one.
        carrier: The argument that takes our keywords past a module which drops the others.
    """

    name: str
    layer: str
    mixer: _mixers.Mixer
    attention: Literal["ours", "sparse", "none"] = "ours"
    carrier: Literal["use_cache", "seq_idx"] | None = None

    @property
    def module(self) -> str:
        return f"transformers.models.{self.name}.modeling_{self.name}"


FAMILIES = (
    Family("qwen3_5", "Qwen3_5GatedDeltaNet", _mixers.QWEN3_5),
    Family("qwen3_5_moe", "Qwen3_5MoeGatedDeltaNet", _mixers.QWEN3_5),
    Family("qwen3_next", "Qwen3NextGatedDeltaNet", _mixers.QWEN3_NEXT),
    Family("qwen4", "Qwen4TextGatedDeltaNet", _mixers.QWEN3_5, "sparse"),
    Family("qwen4_moe", "Qwen4MoeTextGatedDeltaNet", _mixers.QWEN3_5, "sparse"),
    Family("qwen4_exp", "Qwen4ExpTextGatedDeltaNet", _mixers.QWEN3_5, "sparse"),
    Family("lara_mini", "LaraMiniGatedDeltaNet", _mixers.QWEN3_5),
    Family("olmo_hybrid", "OlmoHybridGatedDeltaNet", _mixers.OLMO),
    Family("kimi_linear", "KimiLinearDeltaAttention", _mixers.KIMI),
    Family("glm5_next", "Glm5NextTextLinearAttention", _mixers.GLM5, "sparse"),
    Family("bailing_hybrid", "BailingHybridDeltaAttention", _mixers.BAILING),
    Family("mamba2", "Mamba2Mixer", _mixers.MAMBA2, "none", "use_cache"),
    Family("bamba", "BambaMixer", _mixers.MAMBA2),
    Family("falcon_h1", "FalconH1Mixer", _mixers.FALCON_H1),
    Family("granitemoehybrid", "GraniteMoeHybridMambaLayer", _mixers.MAMBA2),
    Family("nemotron_h", "NemotronHMamba2Mixer", _mixers.MAMBA2),
    Family("zamba2", "Zamba2MambaMixer", _mixers.MAMBA2),
    Family("lfm2", "Lfm2ShortConv", _mixers.LFM2, carrier="seq_idx"),
    Family("lfm2_moe", "Lfm2MoeShortConv", _mixers.LFM2, carrier="seq_idx"),
)


def other_layers(config: Any) -> list[str]:
    """The kinds of layer in a config that are not plain attention."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return sorted(set(kinds or ()) - {"full_attention", "sliding_attention"})


def has_only_attention(config: Any) -> bool:
    return not other_layers(config)
