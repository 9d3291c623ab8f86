"""The routed experts of one layer, and the routing of a whole model's check."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import silu

import sennit

from .implementations import Implementation, ours
from .workloads import Call, Case, Random, Tensors

_INPUTS = "x", "weights", "up", "down"


@dataclass(frozen=True, kw_only=True)
class Experts(Case):
    """`heads` counts the experts. Without a gate, the activation is the squared ReLU."""

    hidden: int
    intermediate: int
    top_k: int
    gated: bool = True

    head_axes: ClassVar[Mapping[str, int]] = dict.fromkeys(("out", *_INPUTS), 0)
    limits: ClassVar[Mapping[str, float]] = dict.fromkeys(
        ("out", *(f"d{name}" for name in _INPUTS)), 1e-2
    )

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, 1

    @property
    def flops(self) -> tuple[int, int]:
        product = 2 * self.tokens * self.top_k * self.hidden * self.intermediate * (2 + self.gated)
        return product, 3 * product

    def index(self, device: str) -> Tensor:
        """Each token draws its experts evenly."""
        scores = Random(device, torch.float32).normal(self.tokens, self.heads)
        return scores.argsort(-1)[:, : self.top_k].contiguous()

    def inputs(self, random: Random) -> Tensors:
        experts, hidden, inner = self.heads, self.hidden, self.intermediate
        return {
            "x": random.normal(self.tokens, hidden),
            "weights": random.normal(self.tokens, min(self.top_k, experts)).softmax(-1),
            "up": random.normal(experts, inner * (1 + self.gated), hidden).mul_(hidden**-0.5),
            "down": random.normal(experts, hidden, inner).mul_(inner**-0.5),
        }

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return (random.normal(self.tokens, self.hidden),)

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        index, out = self.index(str(x["x"].device)), torch.zeros_like(x["x"])
        for expert, (up, down) in enumerate(zip(x["up"], x["down"], strict=True)):
            tokens, slots = torch.where(index == expert)
            first, *second = (x["x"][tokens] @ up.T).split(self.intermediate, 1)
            h = silu(first) * second[0] if self.gated else first.relu().square()
            out.index_add_(0, tokens, x["weights"][tokens, slots, None] * h @ down.T)
        return (out,)


def _sennit(case: Experts, device: str) -> Call:
    index, options = case.index(device), ("silu" if case.gated else "relu2", case.gated)
    return lambda x: (
        sennit.moe_experts(x["x"], index, x["weights"], x["up"], x["down"], *options),
    )


def _transformers(case: Experts, device: str) -> Call:
    """Its implementation on torch's grouped product."""
    family, name = ("qwen3_5_moe", "Qwen3_5Moe") if case.gated else ("nemotron_h", "NemotronH")
    home = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(home, f"{name}TextConfig" if case.gated else f"{name}Config")(
        hidden_size=case.hidden,
        moe_intermediate_size=case.intermediate,
        experts_implementation="grouped_mm",
        **{"num_experts" if case.gated else "n_routed_experts": case.heads},
    )
    with torch.device("meta"):
        module = getattr(home, f"{name}Experts")(config)
    index, first = case.index(device), "gate_up_proj" if case.gated else "up_proj"

    def call(x: Tensors) -> Sequence[Tensor]:
        weights = {first: x["up"], "down_proj": x["down"]}
        return (torch.func.functional_call(module, weights, (x["x"], index, x["weights"])),)

    return call


SENNIT = ours(_sennit)
TRANSFORMERS = Implementation("transformers", "transformers", "transformers", _transformers)


@contextlib.contextmanager
def watched_routers(
    modules: Iterable[Any], held: Tensor | None
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Collects the weights, in order of size, and the index that each of Qwen's routers gives.

    With `held` [routers, tokens, K], they then hand on that index and their own weights for it.
    """
    seen: list[tuple[Tensor, Tensor]] = []

    def watch(router: Any, inputs: Any, output: Sequence[Tensor]) -> Any:
        logits, weights, index = output
        seen.append((weights.detach().sort().values, index))
        if held is None:
            return None
        index = held[len(seen) - 1]
        return logits, logits.gather(1, index).softmax(1), index

    routers = (each for each in modules if type(each).__name__.endswith("TopKRouter"))
    with contextlib.ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_hook(watch))
        yield seen
