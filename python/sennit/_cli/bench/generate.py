"""`generate` on a transformers model: patched, on each tier, and in transformers' own loops."""

import copy
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import model as runner
from .implementations import Implementation, ours
from .measure import Floor, judge
from .model import Text
from .reference import relative_error
from .results import Measurement
from .workloads import Call, Case, Random, Tensors

# The check has the timed batch, but shorter prompts.
_CHECKED_TOKENS, _CHECKED_STEPS = 64, 4


@dataclass(frozen=True, eq=False)
class Loop:
    """A way to call `generate`. It is a builder. Without `patch` the model is transformers' own."""

    patch: dict[str, bool] | None = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    lora: bool = False
    invariant: bool = False

    def __call__(self, case: Text, device: str) -> Call:
        def call(x: Tensors) -> tuple[Tensor]:
            times: list[float] = []
            clock = SimpleNamespace(
                put=lambda _: times.append(time.perf_counter()), end=lambda: None
            )
            self.generate(case, x["ids"], max_new_tokens=case.added, streamer=clock)
            return (torch.tensor(times[1:], dtype=torch.float64),)  # the prompt comes first

        return call

    def generate(self, case: Text, ids: Tensor, **options: Any) -> Any:
        import sennit

        model = _prepared(self, runner.theirs(case, str(ids.device)))
        options = {"do_sample": False, "attention_mask": torch.ones_like(ids)} | options
        with runner.plain_prefill(), sennit.batch_invariant() if self.invariant else nullcontext():
            return model.generate(ids, **options | self.options)


@lru_cache(maxsize=1)
def _prepared(loop: Loop, theirs: Any) -> Any:
    import sennit.hf

    if loop.patch is None:
        return theirs
    model = copy.deepcopy(theirs)
    if loop.lora:
        import peft

        config = peft.LoraConfig(r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config).eval()
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.01)
    return sennit.hf.patch(model, None, **loop.patch)


def _check(case: Text, who: Implementation, loop: Loop, ids: Tensor, into: Measurement) -> None:
    """The last row's logits in a few steps, against the same model in fp32 and unpatched.

    At this depth bf16 alone misses the limit, so only the error beyond transformers' own counts.
    """
    import sennit.hf

    whole = {"output_logits": True, "return_dict_in_generate": True}
    with sennit.trace() as calls:
        got = loop.generate(case, ids[:, :_CHECKED_TOKENS], max_new_tokens=_CHECKED_STEPS, **whole)
    into.routes = sorted({call.route for call in calls})
    model = _prepared(loop, runner.theirs(case, str(ids.device)))
    plain, text = sennit.hf.unpatch(copy.deepcopy(model)), got.sequences[-1:, :-1]
    with torch.no_grad(), runner.plain_prefill():
        rounded = plain(text, use_cache=False, logits_to_keep=_CHECKED_STEPS).logits[0]
        exact = plain.float()(text, use_cache=False, logits_to_keep=_CHECKED_STEPS).logits[0]
    logits = torch.stack([step[-1] for step in got.logits])
    judge(
        {"logits": relative_error(logits, exact) - relative_error(rounded, exact)}, case, who, into
    )


def decoding(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """That of the runner, after the check that suits who is timed."""
    assert isinstance(case, Text)
    if who.ours and isinstance(who.build, Loop):
        _check(case, who, who.build, case.inputs(Random(device, case.dtype))["ids"], into)
    return runner.decoding(case, who, device, into)


_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
_STATIC = Loop({"fuse": False, "fast_generate": False}, {"cache_implementation": "static"})

PATCHED = ours(Loop(), "sennit-generate")
SAMPLED = ours(Loop(options=_SAMPLING), "sennit-sampled")
LORA = ours(Loop(lora=True), "sennit-lora")
INVARIANT = ours(Loop(invariant=True), "sennit-invariant")
CAPTURED = ours(Loop({"fuse": False}), "sennit-captured")
COMPILED = Implementation("mixers+compile", "torch", "torch", _STATIC)
PLAIN = Implementation("transformers", "transformers", "transformers", Loop(None))
