"""A whole training step of a few layers of real models, in transformers with and without our patch.

A step is the forward, the loss, the backward and fused AdamW. Where the depth is cut, so is the
vocabulary, so that the output head keeps its share of the work.
"""

import contextlib
import gc
import importlib
import importlib.util
import inspect
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal
from unittest import mock

import torch
from torch import Tensor

import sennit
from sennit.hf import patch

from . import timing
from .experts import watched_routers
from .implementations import OURS, Implementation, ours
from .measure import Floor, WrongResultError, judge
from .reference import relative_error
from .results import Measurement
from .workloads import Call, Case, Random, Tensors

_CHECKED_TOKENS, _PACKED_LENGTH = 256, 1500
_THREE_TO_ONE = 3 * ["linear_attention"] + ["full_attention"]


@dataclass(frozen=True, kw_only=True)
class Step(Case):
    """`heads` are those of a recurrent layer. Attention's follow, in the model's proportions.

    Attributes:
        rank: That of fp32 LoRA adapters on all projections, which train under autocast.
        rows: "padded" cuts the rows short by up to a half, and "packed" restarts their positions.
        noisy: bf16 itself nearly reaches the limits or misses them. Only the error beyond that of
            transformers' own code in bf16 then counts.
    """

    hidden: int
    intermediate: int
    vocabulary: int
    rank: int = 0
    checkpoints: bool = False
    rows: Literal["whole", "padded", "packed"] = "whole"
    noisy: bool = False

    family: ClassVar[str]
    limits: ClassVar[Mapping[str, float]] = {"logits": 3e-2, "dconv": 6e-2}

    @abstractmethod
    def config(self, transformers: Any, **common: int) -> Any: ...

    @property
    def outputs(self) -> tuple[str, ...]:
        """The second is the gradient of the first convolution or adapter, past every mixer."""
        return "logits", "dconv"

    @property
    def checked(self) -> tuple[int, int]:
        return 1, 1

    def inputs(self, random: Random) -> Tensors:
        ids = random.uniform(self.batch * self.tokens) * self.vocabulary
        ids = ids.long().clamp(max=self.vocabulary - 1).view(self.batch, -1)
        inputs, places = {"input_ids": ids, "labels": ids}, torch.arange(self.tokens).to(ids.device)
        if self.rows == "packed":
            inputs["position_ids"] = (places % _PACKED_LENGTH).expand_as(ids)
        if self.rows == "padded":
            real = places < torch.linspace(1, 0.5, self.batch).to(ids.device)[:, None] * self.tokens
            inputs |= {"attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}
        return inputs

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        """In fp32, on transformers' own PyTorch code."""
        with on_path(self.family, None):
            return _differentiate(self.adapted(self.model(x["input_ids"].device.type).float()), x)

    def model(self, device: str) -> Any:
        transformers = importlib.import_module("transformers")
        sizes = {"hidden_size": self.hidden, "intermediate_size": self.intermediate}
        tokens = {"vocab_size": self.vocabulary, "pad_token_id": 0}
        config = self.config(transformers, **sizes, **tokens, bos_token_id=1, eos_token_id=2)
        torch.manual_seed(0)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype).train()

    def adapted(self, model: Any) -> Any:
        if self.checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if not self.rank:
            return model
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=self.rank, target_modules="all-linear")
        )
        torch.manual_seed(0)
        for weight in model.parameters():
            if weight.requires_grad:  # PEFT starts half of them at zero, which would check nothing.
                torch.nn.init.normal_(weight, std=0.01)
        return model


@dataclass(frozen=True, kw_only=True)
class Qwen(Step):
    layers: int
    tied: bool = False

    family = "qwen3_5"

    def config(self, transformers: Any, **common: Any) -> Any:
        return transformers.Qwen3_5TextConfig(**common, **self.layout())

    def layout(self) -> dict[str, Any]:
        return {
            "num_hidden_layers": self.layers,
            "layer_types": self.layers // 4 * _THREE_TO_ONE,
            "linear_num_value_heads": self.heads,
            "linear_num_key_heads": min(self.heads, 16),
            "num_attention_heads": self.heads // 2,
            "num_key_value_heads": max(self.heads // 8, 1),
            "tie_word_embeddings": self.tied,
        }


class SparseQwen(Qwen):
    """`intermediate` is the width of each of 256 experts, of which a token uses 8.

    Rounding sends some tokens to other experts, which would drown every other error. So the
    reference takes the experts that the checked step chose. The choice itself is checked by its
    weights in order of size, which a near tie hardly moves.
    """

    family = "qwen3_5_moe"
    limits: ClassVar[Mapping[str, float]] = {**Step.limits, "dexperts": 6e-2, "routing": 3e-2}

    @property
    def outputs(self) -> tuple[str, ...]:
        """The third is the gradient of the first layer's first few experts."""
        return "logits", "dconv", "dexperts", "routing"

    def config(self, transformers: Any, **common: Any) -> Any:
        width = common.pop("intermediate_size")
        return transformers.Qwen3_5MoeTextConfig(
            **common,
            **self.layout() | {"num_key_value_heads": 2},
            moe_intermediate_size=width,
            shared_expert_intermediate_size=width,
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


QWEN = Qwen(
    "Qwen3.5-4B, 8 layers", 1, 8192, 32, hidden=2560, intermediate=9216, vocabulary=62080, layers=8
)
QWEN_LORA = replace(QWEN, name="Qwen3.5-4B, 8 layers, LoRA", rank=16)
QWEN_SMALL = replace(
    QWEN, name="Qwen3.5-0.8B", heads=16, hidden=1024, intermediate=3584, vocabulary=248320
)
QWEN_SMALL = replace(QWEN_SMALL, layers=24, tied=True, noisy=True)
QWEN_SPARSE = SparseQwen(
    "Qwen3.5-35B, 4 layers", 1, 8192, 32, hidden=2048, intermediate=512, vocabulary=24832, layers=4
)
QWEN_SPARSE = replace(QWEN_SPARSE, noisy=True)
QWEN_SHAPES = (
    replace(QWEN, name="1x2048", tokens=2048),
    replace(QWEN, name="1x32768, checkpoints", tokens=32768, checkpoints=True),
    replace(QWEN, name="4x2048, padded", batch=4, tokens=2048, rows="padded"),
    replace(QWEN, name="1x8192, packed", rows="packed"),
)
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


def _differentiate(model: Any, x: Tensors, lowered: bool = False) -> Sequence[Tensor]:
    """Only the step that is checked reads its logits, as training does not.

    With experts, `x` may hold their "choice", and the last result is the routers' own.
    """
    x, checked = dict(x), x["input_ids"].shape[1] <= _CHECKED_TOKENS
    held = x.pop("choice", None)
    autocast = torch.autocast(x["input_ids"].device.type, torch.bfloat16, enabled=lowered)
    with watched_routers(model.modules() if checked else (), held) as routed, autocast:
        output = model(**x, use_cache=False)
    if checked and output.logits is None:  # Liger makes none beside its loss.
        with torch.no_grad(), autocast:
            output.logits = model(**x | {"labels": None}, use_cache=False).logits
    logits, loss = [output.logits.detach()[x["labels"] >= 0]] if checked else [], output.loss
    del output
    loss.backward()
    if not checked:
        return []

    def gradient(*names: str) -> Any:
        found = (p for label, p in model.named_parameters() if any(n in label for n in names))
        return next(p.grad for p in found if p.requires_grad)

    results = [*logits, gradient("conv1d.weight", "lora_A")]
    if routed:
        results += [
            gradient("gate_up_proj")[:32].clone(),
            *map(torch.stack, zip(*routed, strict=True)),
        ]
    return results


def _compiled(model: Any) -> Any:
    """sennit's mixers, with torch's compiler for the rest of each layer and for the loss."""
    patch(model, fuse=False)
    torch.compiler.reset()
    # Each layer and length takes a graph. Past torch's limit of 8, layers would run uncompiled.
    model.forward = torch._dynamo.config.patch(recompile_limit=128)(model.forward)
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def _liger(model: Any) -> Any:
    """sennit's mixers, with Liger's norms, MLPs and loss."""
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    if model.config.model_type not in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:  # It would not say so.
        raise NotImplementedError(f"Liger has no patch for {model.config.model_type}")
    # It also assigns to transformers' module, which later cases and their references must not see.
    home = vars(sys.modules[type(model).__module__])
    with mock.patch.dict(home):
        patches._apply_liger_kernel_to_instance(model=model)
        assigned = mock.patch.dict(home, dict(home))
    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):  # Only attention looks there, for its rotation.
            layer.self_attn.forward = assigned(layer.self_attn.forward)
    return patch(model, fuse=False)


def _stepper(
    case: Step, device: str, *, prepare: Callable[[Any], Any] | None, package: str | None
) -> Call:
    model = case.adapted(case.model(device) if prepare is None else prepare(case.model(device)))
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step(x: Tensors) -> Sequence[Tensor]:
        with on_path(case.family, package) if prepare is None else contextlib.nullcontext():
            results = _differentiate(model, x, lowered=case.rank > 0)
        optimizer.step()
        optimizer.zero_grad()
        return results

    return step


def measure(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """Checks a first step on fewer tokens. Memory includes the weights and AdamW's state."""
    inputs = case.inputs(Random(device, case.dtype))
    short = {name: x[:, :_CHECKED_TOKENS].contiguous() for name, x in inputs.items()}
    step = who.build(case, device)
    got = step(short)
    if isinstance(case, SparseQwen):
        short["choice"] = got[-1]
    exact = case.reference(short)[: len(case.outputs)]
    noise = [0.0] * len(exact)
    if isinstance(case, Step) and case.noisy:
        noise = list(map(relative_error, PLAIN.build(case, device)(short), exact))
    errors = (relative_error(*pair) - n for *pair, n in zip(got, exact, noise, strict=False))
    judge(dict(zip(case.outputs, errors, strict=True)), case, who, into)
    del got, exact
    gc.collect()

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


def _on_sennit(name: str, module: str, distribution: str, prepare: Any) -> Implementation:
    return Implementation(
        name, module, distribution, partial(_stepper, prepare=prepare, package=None)
    )


def _on_peer(name: str, package: str | None, distribution: str) -> Implementation:
    build = partial(_stepper, prepare=None, package=package)
    return Implementation(name, package or "transformers", distribution, build)


def _invariant_stepper(case: Step, device: str) -> Call:
    return sennit.batch_invariant()(SENNIT.build(case, device))


SENNIT = _on_sennit(OURS, OURS, OURS, patch)
INVARIANT = ours(_invariant_stepper, "sennit, batch_invariant")
COMPILED = _on_sennit("mixers+compile", "torch", "torch", _compiled)
LIGER = _on_sennit("mixers+liger", "liger_kernel", "liger-kernel", _liger)
PLAIN = _on_peer("transformers", None, "transformers")
FLA = _on_peer("transformers+fla", "fla", "fla-core")
MAMBA_SSM = _on_peer("transformers+mamba_ssm", "mamba_ssm", "mamba-ssm")
