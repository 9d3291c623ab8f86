"""Prompts that are padded on the right, where transformers would continue the pads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _cache
from .._batch import Shift

_IDS = "inputs", "input_ids"
_EACH_TOKEN = *_IDS, "inputs_embeds", "attention_mask", "token_type_ids", "mm_token_type_ids"


def _implied_mask(arguments: dict[str, Any], config: Any) -> Tensor | None:
    """The one that transformers makes if it is given none."""
    ids = next((arguments[name] for name in _IDS if arguments.get(name) is not None), None)
    if not isinstance(ids, Tensor) or ids.is_floating_point() or config.pad_token_id is None:
        return None
    pad, ends = torch.as_tensor(config.pad_token_id).item(), config.eos_token_id
    if ends is not None and pad in torch.as_tensor(ends).flatten().tolist():
        return None
    return (ids != pad).long()


def to_the_left(
    arguments: dict[str, Any], config: Any
) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    """Moves the pads before the prompts. The function puts them back in what `generate` returns."""
    if (mask := arguments.get("attention_mask")) is None:
        mask = _implied_mask(arguments, config)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.numel() or mask[:, -1].all():
        return arguments, lambda output: output
    if _cache.given_cache(arguments) is not None or arguments.get("position_ids") is not None:
        raise ValueError(
            "attention_mask ends in padding, so generate would continue a pad: with a cache or "
            'position_ids of your own, pad on the left (padding_side="left")'
        )
    arguments = arguments | {"attention_mask": mask}
    shift, moved = Shift.of(mask != 0), {}
    for name in _EACH_TOKEN:
        x = arguments.get(name)
        if isinstance(x, Tensor) and x.shape[:2] == mask.shape:
            moved[name] = shift.apply(x.to(mask.device).contiguous()).to(x.device)
    prompts = next((arguments[name] for name in _IDS if name in moved), None)

    def restore(output: Any) -> Any:
        sequences = output if isinstance(output, Tensor) else output.sequences
        if prompts is not None:
            each = prompts.repeat_interleave(len(sequences) // len(prompts), 0)
            sequences = torch.cat([each.to(sequences), sequences[:, prompts.shape[1] :]], 1)
        if isinstance(output, Tensor):
            return sequences
        # The cache's pads are not where the caller's mask has them.
        kept = {name: x for name, x in output.items() if name not in _cache.KEYWORDS}
        return type(output)(**kept | {"sequences": sequences})

    return arguments | moved, restore
