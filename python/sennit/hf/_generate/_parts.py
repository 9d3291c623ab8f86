"""A model's projections and norms, as the Rust decoder reads them: dicts of its own parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..._blocks.plain import read_module
from ..._core.mode import is_invariant
from .._fused import FUSED
from .._fused._norm import has_own_formula

Part = dict[str, Any]

_SILU = "silu", "swish"


class UnfusableError(Exception):
    """The model has something that the decoder lacks."""


def expect(what: str, found: Any, *known: Any) -> None:
    if found not in known:
        raise UnfusableError(f"{what} is {found}")


def name_of(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


class Reader:
    """`dtype` is that of the products. Under autocast the matrices are cast to it, for this call.

    It goes through `_modules` and `_parameters`, since attributes would take a millisecond.

    Attributes:
        caches: The decoder's, each by its mixer and its name. Open chunks are left out.
    """

    def __init__(self, backbone: Any, family: str, dtype: torch.dtype) -> None:
        self.backbone, self.dtype, self.prefix = backbone, dtype, FUSED[family][0]
        self.home = f"transformers.models.{family}.modeling_{family}"
        self.casts: dict[int, Tensor] = {}
        self.caches: list[tuple[Any, str]] = []
        self.is_invariant = is_invariant()

    def kind(self, module: Any) -> str:
        """The class's name without the family's."""
        kind = type(module)
        if kind.__module__ != self.home:
            raise UnfusableError(f"{kind.__name__} is not one of the family's own modules")
        return str(kind.__name__.removeprefix(self.prefix))

    def keeps(self, mixer: Any, *names: str) -> None:
        self.caches += [(mixer, name) for name in names]

    def matrix(self, weight: Tensor) -> Tensor:
        if weight.dtype == self.dtype:
            return weight
        self.require_dtype(weight)
        return self._cast(weight)

    def require_dtype(self, weight: Tensor | None) -> None:
        """The training forward would keep a wider one's results unrounded."""
        if self.is_invariant and weight is not None:
            expect("a weight's dtype", weight.dtype, self.dtype)

    def _cast(self, weight: Tensor) -> Tensor:
        if id(weight) not in self.casts:
            self.casts[id(weight)] = weight.to(self.dtype)
        return self.casts[id(weight)]

    def linear(self, module: Any) -> Part:
        weight: Any
        bias: Any
        if type(module) is nn.Linear:
            weight, bias, lora = module._parameters["weight"], module._parameters["bias"], None
        elif (linear := read_module(module)) is None:
            raise UnfusableError(f"a projection is a {name_of(module)}, and not plain LoRA")
        else:
            weight, bias, lora = linear.weight, linear.bias, None
            if linear.down is not None:
                down, up = linear.down, linear.up
                if self.is_invariant:  # Its tuned product takes ranks in eights.
                    down, spare = self._cast(down), -len(down) % 8
                    if spare and up is not None:
                        down, up = pad(down, (0, 0, 0, spare)), pad(up, (0, spare))
                lora = {"a": down, "b": up, "scale": linear.scale}
        self.require_dtype(bias)
        return {"weight": self.matrix(weight), "bias": bias, "lora": lora}

    def linears(self, module: Any, **names: str) -> Part:
        return {ours: self.linear(module._modules[theirs]) for ours, theirs in names.items()}

    def chain(self, module: Any, *names: str) -> list[Part]:
        return [self.linear(module._modules[name]) for name in names]

    def norm(self, norm: Any) -> Part:
        expect("a norm", self.kind(norm), "RMSNorm")
        self.require_dtype(norm._parameters["weight"])
        expect("a norm's own formula", has_own_formula(norm), False)
        return _norm(norm)

    def gated_norm(self, norm: Any, activations: tuple[str, ...] = _SILU) -> Part:
        """Some families borrow the class from another."""
        expect("a gated norm", type(norm).__name__[-12:], "RMSNormGated")
        expect("a gate's activation", vars(norm).get("activation", "silu"), *activations)
        return _norm(norm)

    def convolution(self, mixer: Any) -> Part:
        if type(conv := mixer._modules["conv1d"]) is not nn.Conv1d:
            raise UnfusableError(f"a convolution is a {name_of(conv)}")
        expect("a convolution's activation", mixer.activation, *_SILU)
        return {name: conv._parameters[name] for name in ("weight", "bias")}


def _norm(norm: Any) -> Part:
    zero_centered = "variance_epsilon" not in vars(norm)
    eps = norm.eps if zero_centered else norm.variance_epsilon
    return {"weight": norm._parameters["weight"], "eps": eps, "zero_centered": zero_centered}
