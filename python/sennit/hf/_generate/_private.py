"""All that we need of transformers' generation beyond its public names."""

import copy
import functools
import inspect
from typing import Any

from torch import Tensor

from .. import _cache
from .._forward import is_foreign

_REPLACED = "_sample", "_update_model_kwargs_for_generation"
_CALLED = *_REPLACED, "_prefill", "prepare_inputs_for_generation"


@functools.cache
def _names(generate: Any) -> list[str]:
    parameters = list(inspect.signature(generate).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments of `generate`, or None if the model's is not the usual one."""
    from transformers import GenerationMixin

    if type(model).generate is not GenerationMixin.generate:
        return None
    names = _names(GenerationMixin.generate)
    return dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)


def obstacle(model: Any) -> str | None:
    """Why our loop could differ from the model's."""
    from transformers import GenerationMixin

    for name in _CALLED:
        method = getattr(getattr(model, name, None), "__func__", None)
        if method is None or is_foreign(method):
            return f"the model's {name} is not transformers' own"
        if name in _REPLACED and method is not getattr(GenerationMixin, name, None):
            return f"{type(model).__name__} has a {name} of its own"
    return None


def settings(model: Any, arguments: dict[str, Any]) -> Any:
    """The `GenerationConfig` of a call with these arguments, unchecked and without the defaults.

    transformers' own merge takes milliseconds, and will run anyway.
    """
    config = copy.copy(model.generation_config)
    if (given := arguments.get("generation_config")) is not None:
        vars(config).update((name, x) for name, x in vars(given).items() if x is not None)
    vars(config).update((name, x) for name, x in arguments.items() if name in vars(config))
    return config


def pad_token(config: Any) -> Tensor:
    token: Tensor = config._pad_token_tensor
    return token


def prefill(model: Any, input_ids: Tensor, config: Any, keywords: dict[str, Any]) -> Tensor:
    """The logits after the prompt."""
    logits: Tensor = model._prefill(input_ids, config, keywords, is_first_iteration=True).logits
    return logits[:, -1]


def advance(model: Any, keywords: dict[str, Any], tokens: int) -> None:
    """Extends the mask and the positions."""
    keywords |= model._update_model_kwargs_for_generation({}, keywords, num_new_tokens=tokens)


def plain_loop(
    model: Any,
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    keywords: dict[str, Any],
) -> Any:
    return model._sample(input_ids, processors, criteria, config, streamer=streamer, **keywords)


def output(sequences: Tensor, scores: Any, logits: Any, cache: Any) -> Any:
    from transformers.generation.utils import GenerateDecoderOnlyOutput as Output

    name = next(name for name in _cache.KEYWORDS if name in Output.__dataclass_fields__)
    fields: dict[str, Any] = {"sequences": sequences, "scores": scores, "logits": logits}
    return Output(**fields, **{name: cache})
