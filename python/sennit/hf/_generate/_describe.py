"""A model of a fused family as the list of blocks that the Rust decoder reads.

The description holds the model's own parameters, and is made anew in each call of `generate`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._blocks.plain import _read_module as read_module
from .._fused import FUSED, rotates_otherwise
from .._fused._mlp import activation_of
from .._parts import Parts

Part = dict[str, Any]


class UnfusableError(Exception):
    """The model has something that the decoder lacks."""


class Describer:
    """`dtype` is that of the products. Under autocast the matrices are cast to it, for this call.

    Attributes:
        caches: For each of the decoder's caches, its layer and its name.
    """

    def __init__(self, parts: Parts, family: str, dtype: torch.dtype) -> None:
        self.parts, self.dtype, self.prefix = parts, dtype, FUSED[family][0]
        self.home = f"transformers.models.{family}.modeling_{family}"
        self.casts: dict[int, Tensor] = {}
        self.caches: list[tuple[int, str]] = []

    def model(self, model: Any) -> Part:
        backbone = self.parts.backbone
        for each in *self.parts.wrappers, backbone:
            self._kind(each)
        embedding = backbone.get_input_embeddings()
        if type(embedding) is not nn.Embedding or embedding.max_norm is not None:
            raise UnfusableError(f"the embedding is a {type(embedding).__name__}")
        layers = backbone.layers[: backbone.config.num_hidden_layers]
        return {
            "embedding": self._matrix(embedding.weight),
            "blocks": [block for layer in layers for block in self._blocks(layer)],
            "norm": self._norm(backbone.norm_f if hasattr(backbone, "norm_f") else backbone.norm),
            "head": self._linear(model.lm_head),
        }

    def _kind(self, module: Any) -> str:
        """The class's name without the family's."""
        kind = type(module)
        if kind.__module__ != self.home:
            raise UnfusableError(f"{kind.__name__} is not one of the family's own modules")
        return str(kind.__name__.removeprefix(self.prefix))

    def _blocks(self, layer: Any) -> Iterator[Part]:
        parts = layer._modules
        if self._kind(layer) == "Block":
            pairs = [(parts["norm"], parts["mixer"])]
        else:
            mixer = parts["linear_attn"] if "linear_attn" in parts else parts["self_attn"]
            pairs = [(parts["input_layernorm"], mixer)]
            pairs += [(parts["post_attention_layernorm"], parts["mlp"])]
        for norm, mixer in pairs:
            if (describe := _MIXERS.get(self._kind(mixer))) is None:
                raise UnfusableError(f"the decoder has no {type(mixer).__name__}")
            yield {"norm": self._norm(norm), "mixer": describe(self, mixer)}

    def _keeps(self, mixer: Any, *names: str) -> None:
        self.caches += [(mixer.layer_idx, name) for name in names]

    def _matrix(self, weight: Tensor) -> Tensor:
        if weight.dtype == self.dtype:
            return _held(weight)
        if id(weight) not in self.casts:
            self.casts[id(weight)] = _held(weight.to(self.dtype))
        return self.casts[id(weight)]

    def _linear(self, module: Any) -> Part:
        if type(module) is nn.Linear:  # The head has a forward of ours.
            return {"weight": self._matrix(module.weight), "bias": _held(module.bias), "lora": None}
        if (linear := read_module(module)) is None:
            raise UnfusableError(f"a {type(module).__name__} is neither plain nor plain LoRA")
        lora = None
        if linear.down is not None and linear.up is not None:
            lora = {"a": _held(linear.down), "b": _held(linear.up), "scale": linear.scale}
        return {"weight": self._matrix(linear.weight), "bias": _held(linear.bias), "lora": lora}

    def _linears(self, module: Any, **names: str) -> Part:
        return {ours: self._linear(module._modules[theirs]) for ours, theirs in names.items()}

    def _norm(self, norm: Any, kind: str = "RMSNorm") -> Part:
        if self._kind(norm) != kind:
            raise UnfusableError(f"a norm is a {type(norm).__name__}")
        zero_centered = "variance_epsilon" not in vars(norm)
        eps = norm.eps if zero_centered else norm.variance_epsilon
        return {"weight": _held(norm.weight), "eps": eps, "zero_centered": zero_centered}

    def _convolution(self, mixer: Any) -> Part:
        if type(conv := mixer.conv1d) is not nn.Conv1d:
            raise UnfusableError(f"a convolution is a {type(conv).__name__}")
        _expect("a convolution's activation", mixer.activation, "silu", "swish")
        return {"weight": _held(conv.weight), "bias": _held(conv.bias)}

    def attention(self, layer: Any) -> Part:
        _expect("the sliding window", getattr(layer, "sliding_window", None), None)
        _expect("is_causal", layer.is_causal and getattr(layer.config, "is_causal", True), True)
        if rotates_otherwise(layer):
            raise UnfusableError("the rotary function is not transformers' own")
        self._keeps(layer, "keys", "values")
        norms = {name: layer._modules.get(name) for name in ("q_norm", "k_norm")}
        return {
            "kind": "attention",
            **self._linears(layer, q="q_proj", k="k_proj", v="v_proj", o="o_proj"),
            **{name: norm and self._norm(norm) for name, norm in norms.items()},
            "head_dim": layer.head_dim,
            "gated": self.prefix in ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next"),
            "rotary": self._rotary(),
            "scale": layer.scaling,
        }

    def _rotary(self) -> Part | None:
        if (rotary := self.parts.backbone._modules.get("rotary_emb")) is None:
            return None
        self._kind(rotary)
        return {"inv_freq": rotary.inv_freq.float(), "scale": rotary.attention_scaling}

    def gated_delta(self, mixer: Any) -> Part:
        _expect("the gate's activation", mixer.norm.activation, "silu", "swish")
        names = ("qkvz", "ba") if "in_proj_qkvz" in mixer._modules else ("qkv", "z", "a", "b")
        self._keeps(mixer, "state", "conv")
        return {
            "kind": "gated_delta",
            "projections": self._linears(mixer, **{name: f"in_proj_{name}" for name in names}),
            "conv": self._convolution(mixer),
            "a_log": _held(mixer.A_log),
            "dt_bias": _held(mixer.dt_bias),
            "norm": self._norm(mixer.norm, "RMSNormGated"),
            "out": self._linear(mixer.out_proj),
            "key_heads": mixer.key_dim // mixer.head_k_dim,
            "key_dim": mixer.head_k_dim,
        }

    def mlp(self, mlp: Any) -> Part:
        _expect("an MLP", self._kind(mlp), "MLP")
        gate = mlp._modules.get("gate_proj")
        _expect("an MLP's activation", activation_of(mlp.act_fn), "silu" if gate else "relu2")
        linears = self._linears(mlp, up="up_proj", down="down_proj")
        return {"kind": "mlp", "gate": gate and self._linear(gate), **linears}


_MIXERS: dict[str, Callable[[Describer, Any], Part]] = {
    "Attention": Describer.attention,
    "GatedDeltaNet": Describer.gated_delta,
    "MLP": Describer.mlp,
}


def _held(weight: Any) -> Any:
    """Its memory stays while the call runs, whatever is assigned to the parameter's `data`."""
    if weight is None:
        return None
    weight = weight.detach().contiguous()
    return weight.clone() if weight.data_ptr() % 16 else weight


def _expect(what: str, found: Any, *known: Any) -> None:
    if found not in known:
        raise UnfusableError(f"{what} is {found}")
