"""`generate` on a patched model.

transformers prepares the inputs, the cache, the processors and the criteria as always, and the
model's own forward reads the prompt. Only the loop after that is ours, and its step is one of three
tiers: our fused decoder, a CUDA graph of the model's forward, or the plain forward.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .._parts import Parts
from . import _obstacles, _padding, _private
from ._loop import decode
from ._steps import Steps, report

OFF = "fast_generate is off"


class Policy(NamedTuple):
    """What `patch` decided.

    Attributes:
        fuse: Whether to try the fused tier.
        why_plain: Set if every call takes transformers' loop.
        anywhere: Runs the fast tiers on the CPU too, which gains nothing but tests them.
    """

    fuse: bool
    why_plain: str | None = None
    anywhere: bool = False


def wrap(model: Any, parts: Parts, policy: Policy) -> Callable[..., Any]:
    """The model's new `generate`. It keeps the signature, and is copied with the model."""
    wrapper = functools.partial(_generate, model, parts, policy)
    return functools.update_wrapper(wrapper, model.generate, ("__name__", "__doc__"), ())


def _generate(model: Any, parts: Parts, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _private.by_name(model, args, kwargs)
    if arguments is None:
        report(model, "plain", f"{type(model).__name__} has a generate of its own")
        return type(model).generate(model, *args, **kwargs)
    config = _private.settings(model, arguments)
    arguments, restore = _padding.to_the_left(arguments, config)
    return restore(_choose(model, parts, policy, config, arguments))


def _choose(
    model: Any, parts: Parts, policy: Policy, config: Any, arguments: dict[str, Any]
) -> Any:
    reason = policy.why_plain
    if reason is None and not (policy.anywhere or model.device.type == "cuda"):
        reason = f"the model is on the {model.device.type}"
    reason = reason or _obstacles.in_model(model, parts) or _private.obstacle(model)
    reason = reason or _obstacles.in_request(config, arguments)
    if reason is not None:
        report(model, "plain", reason, warn=reason != OFF)
        return type(model).generate(model, **arguments)
    streamer = arguments.get("streamer")

    def loop(
        model: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **keywords: Any,
    ) -> Any:
        prepared = input_ids, logits_processor, stopping_criteria, generation_config
        if reason := _obstacles.in_inputs(model, input_ids, logits_processor, keywords):
            report(model, "plain", reason)
            return _private.plain_loop(model, *prepared, streamer, keywords)
        return decode(
            Steps(model, parts, policy.fuse, generation_config, keywords), *prepared, streamer
        )

    arguments = arguments | _stop_strings(model, config, arguments) | {"custom_generate": loop}
    return type(model).generate(model, **arguments)


def _stop_strings(model: Any, config: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """transformers drops the tokenizer when it is given a loop, so the criterion is made here."""
    from transformers import StoppingCriteriaList, StopStringCriteria

    if config.stop_strings is None or arguments.get("tokenizer") is None:
        return {}
    criteria = StoppingCriteriaList(arguments.get("stopping_criteria") or ())
    if StopStringCriteria not in map(type, criteria):
        criteria.append(StopStringCriteria(arguments["tokenizer"], config.stop_strings))
    changes: dict[str, Any] = {"stopping_criteria": criteria}
    given = arguments.get("generation_config")
    if given is None or "stop_strings" in arguments or model.generation_config.stop_strings:
        return changes | {"stop_strings": None}
    # transformers warns of a setting beside a config.
    changes["generation_config"] = without = copy.copy(given)
    without.stop_strings = None
    return changes
