"""A whole training step of a few layers of real models, in transformers with and without our patch.

A step is the forward, the loss, the backward and fused AdamW. The vocabulary is cut by the same
factor as the depth, so that the output head keeps its share of the work.
"""

import contextlib
import gc
import importlib
import importlib.util
import inspect
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor

import sennit
from sennit.hf import patch

from . import timing
from .implementations import OURS, Implementation
from .measure import Floor, WrongResultError, judge
from .reference import relative_error
from .results import Measurement
from .workloads import Call, Case, Random, Tensors

_CHECKED_TOKENS = 256
_THREE_TO_ONE = 3 * ["linear_attention"] + ["full_attention"]


@dataclass(frozen=True, kw_only=True)
class Step(Case):
    """`heads` are those of a recurrent layer. Attention's follow, in the model's proportions."""

    hidden: int
    intermediate: int
    vocabulary: int

    family: ClassVar[str]
    limits: ClassVar[Mapping[str, float]] = {"logits": 3e-2, "dconv": 6e-2}

    @abstractmethod
    def config(self, transformers: Any, **common: int) -> Any: ...

    @property
    def outputs(self) -> tuple[str, ...]:
        """The second is the gradient of the first convolution, which has crossed every mixer."""
        return "logits", "dconv"

    @property
    def checked(self) -> tuple[int, int]:
        return 1, 1

    def inputs(self, random: Random) -> Tensors:
        ids = random.uniform(self.batch * self.tokens) * self.vocabulary
        return {"input_ids": ids.long().clamp(max=self.vocabulary - 1).view(self.batch, -1)}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        """In fp32, on transformers' own PyTorch code."""
        with on_path(self.family, None):
            return _differentiate(self.model(x["input_ids"].device.type).float(), x)

    def model(self, device: str) -> Any:
        transformers = importlib.import_module("transformers")
        sizes = {"hidden_size": self.hidden, "intermediate_size": self.intermediate}
        tokens = {"vocab_size": self.vocabulary, "pad_token_id": 0}
        config = self.config(transformers, **sizes, **tokens, bos_token_id=1, eos_token_id=2)
        torch.manual_seed(0)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype).train()


class Qwen(Step):
    family = "qwen3_5"

    def config(self, transformers: Any, **common: int) -> Any:
        return transformers.Qwen3_5TextConfig(
            **common,
            num_hidden_layers=4,
            layer_types=_THREE_TO_ONE,
            linear_num_value_heads=self.heads,
            linear_num_key_heads=self.heads // 2,
            num_attention_heads=self.heads // 2,
            num_key_value_heads=max(self.heads // 8, 1),
        )


class Kimi(Step):
    """Its MLPs are dense, and as wide as the nine experts that a token uses."""

    family = "kimi_linear"

    def config(self, transformers: Any, **common: int) -> Any:
        return transformers.KimiLinearConfig(
            **common,
            num_hidden_layers=4,
            layer_types=_THREE_TO_ONE,
            mlp_layer_types=4 * ["dense"],
            linear_num_heads=self.heads,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads,
        )


class Nemotron(Step):
    family = "nemotron_h"

    def config(self, transformers: Any, **common: int) -> Any:
        return transformers.NemotronHConfig(
            **common,
            layers_block_type=[*2 * ["linear_attention", "mlp"], "full_attention"],
            mamba_num_heads=self.heads,
            n_groups=max(self.heads // 16, 1),
            num_attention_heads=self.heads // 4,
            num_key_value_heads=max(self.heads // 16, 1),
        )


QWEN = Qwen("Qwen3.5-4B", 1, 8192, 32, hidden=2560, intermediate=9216, vocabulary=31040)
KIMI = Kimi("Kimi Linear 48B", 1, 8192, 32, hidden=2304, intermediate=9216, vocabulary=24320)
NEMOTRON = Nemotron(
    "Nemotron-H 8B", 1, 8192, 128, hidden=4096, intermediate=21504, vocabulary=12608
)
# At 8192 tokens one tensor of transformers' own scan takes 64 GiB.
NEMOTRON_SHORT = replace(NEMOTRON, name="Nemotron-H 8B, 2048 tokens", tokens=2048)


@contextlib.contextmanager
def on_path(family: str, package: str | None) -> Iterator[None]:
    """Has the family's scan run on `package`, or with None all of it on transformers' own code."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    choices = {name: found for name, f in vars(module).items() if (found := _choice(f))}
    if package is not None:
        scan = next(found for name, found in choices.items() if "chunk" in name)
        if scan["implementation"].__module__.partition(".")[0] != package:
            raise ImportError(f"transformers could not import its scan from {package}")
        # mamba_ssm's fused block cannot run without causal_conv1d.
        lacking = importlib.util.find_spec("causal_conv1d") is None
        choices = {name: found for name, found in choices.items() if lacking and "split" in name}
    own = {name: found["torch_function"] for name, found in choices.items()}
    with mock.patch.dict(vars(module), own):
        yield


def _choice(function: Any) -> Mapping[str, Any] | None:
    """What transformers chose between, if this is a function that a peer may serve."""
    if isinstance(function, torch.nn.Module):  # So is one that a hub kernel may serve.
        function = inspect.getclosurevars(function.forward).nonlocals.get("func")
    while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        if "implementation" in (found := inspect.getclosurevars(function).nonlocals):
            return {**found, "torch_function": function.__wrapped__}
        function = function.__wrapped__
    return None


def _differentiate(model: Any, x: Tensors) -> tuple[Tensor, Tensor]:
    output = model(x["input_ids"], labels=x["input_ids"], use_cache=False)
    logits, loss = output.logits[:, :_CHECKED_TOKENS].detach().clone(), output.loss
    del output
    loss.backward()
    return logits, next(p.grad for n, p in model.named_parameters() if n.endswith("conv1d.weight"))


def _stepper(case: Step, device: str, *, package: str | None) -> Call:
    model = patch(case.model(device)) if package == OURS else case.model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(x: Tensors) -> Sequence[Tensor]:
        with contextlib.nullcontext() if package == OURS else on_path(case.family, package):
            results = _differentiate(model, x)
        optimizer.step()
        optimizer.zero_grad()
        return results

    return step


def measure(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """Checks a first step on fewer tokens. Memory includes the weights and AdamW's state."""
    inputs = case.inputs(Random(device, case.dtype))
    short = {"input_ids": inputs["input_ids"][:, :_CHECKED_TOKENS]}
    exact = case.reference(short)
    gc.collect()
    step = who.build(case, device)
    errors = map(relative_error, step(short), exact)
    judge(dict(zip(case.outputs, errors, strict=True)), case, who, into)
    del exact

    with sennit.trace() as calls:
        step(inputs)
    into.routes = sorted({call.route for call in calls})
    if who.ours and not calls:
        raise WrongResultError("the patched model did not call sennit")
    seconds = timing.eager(partial(step, inputs), calls=1)
    held = torch.cuda.memory_allocated() if device == "cuda" else 0
    into.values["train_ms"] = 1e3 * seconds
    into.values["tokens_per_s"] = case.batch * case.tokens / seconds
    into.values["memory_mib"] = (held + timing.peak_bytes(partial(step, inputs))) / 2**20
    return {}


def _implementation(name: str, package: str | None, distribution: str) -> Implementation:
    build = partial(_stepper, package=package)
    return Implementation(name, package or "transformers", distribution, build)


SENNIT = _implementation(OURS, OURS, OURS)
PLAIN = _implementation("transformers", None, "transformers")
FLA = _implementation("transformers+fla", "fla", "fla-core")
MAMBA_SSM = _implementation("transformers+mamba_ssm", "mamba_ssm", "mamba-ssm")
