"""From a step's logits to its tokens: the processors, and then the draw."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import sennit

# The processors that `sennit.sample` does itself, in its order, with its argument and theirs.
_SERVED = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "MinLengthLogitsProcessor": ("banned_until", "min_length"),
    "MinNewTokensLengthLogitsProcessor": ("banned_until", "min_new_tokens"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}
_FORCED = 1e30  # It stays finite under any temperature that is in use.
_USUAL = {"filter_value": -math.inf, "min_tokens_to_keep": 1, "prompt_ignore_length": None}


class Choice:
    """Runs in torch only the processors up to the last that `sennit.sample` cannot do.

    Attributes:
        scores: Each step's processed scores, if they are asked for. Then torch runs all processors.
        logits: Each step's logits, if they are asked for.
    """

    def __init__(self, processors: Any, config: Any, prompts: Tensor, vocabulary: int) -> None:
        returned = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returned and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returned and config.output_logits else None

        rest, values = list(processors), {"temperature": 1.0} if config.do_sample else {}
        self.options: dict[str, Any] = {}
        names = list(_SERVED) if self.scores is None else []
        while rest and (name := _served_name(rest[-1])) in names:
            names, processor = names[: names.index(name)], rest[-1]
            ours, theirs = _SERVED[name]
            value = getattr(processor, theirs)
            if ours == "temperature" and not config.do_sample:
                break
            if ours == "banned_until":
                ends = processor.eos_token_id.flatten().to(prompts.device)
                if not torch.equal(self.options.setdefault("banned", ends), ends):
                    break
                value += getattr(processor, "prompt_length_to_skip", 0) - prompts.shape[1]
                value = max(value, values.get(ours, 0))
            values[ours] = value
            rest.pop()
        self.processors = type(processors)(rest)

        rows, device = len(prompts), prompts.device
        for name, value in values.items():
            dtype = torch.int64 if name in ("top_k", "banned_until") else torch.float32
            self.options[name] = torch.full((rows,), value, dtype=dtype, device=device)
        if config.do_sample:
            self.options["seeds"] = torch.randint(2**62, (rows,), device=device)
        if config.do_sample or "banned" in self.options:
            self.options["positions"] = torch.zeros(rows, dtype=torch.int32, device=device)
        if "repetition_penalty" in values:
            seen = torch.zeros(rows, vocabulary + 1, dtype=torch.uint8, device=device)
            seen.scatter_(1, prompts.long().clamp(max=vocabulary), 1)
            self.options["seen"] = seen[:, :vocabulary].contiguous()

    def __call__(self, logits: Tensor, text: Callable[[], Tensor], padded: Tensor | None) -> Tensor:
        """int32 [B], with -1 where a row has no token to choose. `text` gives all tokens so far."""
        if self.processors or self.scores is not None or self.logits is not None:
            logits = logits.to(torch.float32, copy=True)
        if self.logits is not None:
            self.logits += (logits,)
        if self.processors:
            logits = self.processors(text(), logits)
        if self.scores is not None:
            self.scores += (logits,)
        if self.processors:  # They may force a token with +inf, or leave a finished row none.
            logits = logits.clamp(max=_FORCED)
            logits = logits if padded is None else logits.masked_fill_(padded[:, None], 0)
        tokens: Tensor = sennit.sample(logits, **self.options)[0]
        if "positions" in self.options:
            self.options["positions"].add_(1)
        return tokens


def _served_name(processor: Any) -> str:
    kind = type(processor)
    is_usual = all(
        isinstance(found := getattr(processor, name, value), type(value)) and found == value
        for name, value in _USUAL.items()
    )
    return kind.__name__ if is_usual and kind.__module__.startswith("transformers.") else ""
