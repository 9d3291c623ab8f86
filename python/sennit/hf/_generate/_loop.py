"""The loop over tokens. The GPU runs the next step while the host waits for the last token."""

from typing import Any

import torch
from torch import Tensor

import sennit

from . import _private
from ._choice import Choice
from ._steps import Steps


class _Text:
    """The prompts and the new tokens, which are joined only when someone reads them."""

    def __init__(self, prompts: Tensor) -> None:
        self.joined, self.length = prompts.long(), prompts.shape[1]
        self.pending: list[Tensor] = []

    def append(self, tokens: Tensor) -> None:
        self.pending.append(tokens)
        self.length += 1

    def __call__(self) -> Tensor:
        if self.pending:
            new = torch.stack(self.pending, 1).clamp(min=0)
            self.joined, self.pending = torch.cat([self.joined, new], 1), []
        return self.joined


class _Ending:
    """The stopping criteria.

    Attributes:
        limit: The length at which the text ends.
        finished: bool [B], on the device. None if only the length can end a row.
    """

    def __init__(self, criteria: Any, config: Any, prompts: Tensor) -> None:
        from transformers import EosTokenCriteria, MaxLengthCriteria

        self.lengths = [each for each in criteria if type(each) is MaxLengthCriteria]
        self.limit: int = min((each.max_length for each in self.lengths), default=2**62)
        ends = [each.eos_token_id.flatten() for each in criteria if type(each) is EosTokenCriteria]
        self.ends = torch.cat(ends).to(prompts.device, torch.int32) if ends else None
        self.others = [x for x in criteria if type(x) not in (EosTokenCriteria, MaxLengthCriteria)]
        self.finished = self.pad = None
        if ends or self.others:
            self.finished = prompts.new_zeros(len(prompts), dtype=torch.bool)
        if len(prompts) > 1 and any(hasattr(each, "eos_token_id") for each in criteria):
            self.pad = _private.pad_token(config).to(prompts.device, torch.int32)

    @property
    def padded(self) -> Tensor | None:
        """The rows whose next token will be a pad, whatever is chosen."""
        return None if self.pad is None else self.finished

    def add(self, tokens: Tensor, text: _Text, scores: Any) -> Tensor:
        """Appends the tokens, with a pad for each row that had ended, and returns them."""
        if self.pad is not None and self.padded is not None:
            tokens = torch.where(self.padded, self.pad, tokens)
        text.append(tokens)
        if self.finished is not None:
            if self.ends is not None:
                self.finished |= torch.isin(tokens, self.ends)
            for criterion in self.others:
                stops = torch.as_tensor(criterion(text(), scores), device=tokens.device)
                self.finished.logical_or_(stops)
        return tokens

    def remind(self, length: int) -> None:
        """transformers warns of a text that has outgrown the model's positions."""
        for criterion in self.lengths:
            criterion(torch.empty(0, length - 1), None)


class _Report:
    """Brings a step's tokens and endings to the host, without waiting for later work."""

    def __init__(self, prompts: Tensor) -> None:
        self.device, on_gpu = prompts.device, prompts.is_cuda
        self.tokens = torch.empty(len(prompts), dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        self.finished = torch.zeros(len(prompts), dtype=torch.bool, device="cpu", pin_memory=on_gpu)
        self.event = torch.Event(self.device) if on_gpu else None

    def send(self, tokens: Tensor, finished: Tensor | None) -> None:
        self.tokens.copy_(tokens, non_blocking=True)
        if finished is not None:
            self.finished.copy_(finished, non_blocking=True)
        if self.event is not None:
            self.event.record(torch.accelerator.current_stream(self.device))

    def receive(self, streamer: Any) -> bool:
        """Whether every row has ended."""
        if self.event is not None:
            self.event.synchronize()
        if min(self.tokens.tolist()) < 0:
            sennit.synchronize()  # It raises the sampler's error, unless another thread has.
            raise ValueError("a row's logits hold NaN, or no token can be chosen from them")
        if streamer is not None:
            streamer.put(self.tokens.long())
        return all(self.finished.tolist())


def decode(
    steps: Steps, input_ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any
) -> Any:
    """What transformers' greedy and sampled loop returns."""
    logits = steps.prefill(input_ids, config)
    choose = Choice(processors, config, input_ids, logits.shape[1])
    text, ending, report = (
        _Text(input_ids),
        _Ending(criteria, config, input_ids),
        _Report(input_ids),
    )
    # A streamer may raise, after which the caller's cache must end where the streamed text does.
    may_lead = streamer is None or not steps.given
    try:
        while True:
            tokens = ending.add(choose(logits, text, ending.padded), text, choose.scores)
            report.send(tokens, ending.finished)
            del logits
            if (left := ending.limit - text.length) <= 0:
                steps.close()
                report.receive(streamer)
                break
            # A state cannot be cropped, so a cache that is seen must get no step too many.
            halt = ending.finished if steps.seen else None
            if ahead := may_lead and steps.may_run_ahead(halt is not None):
                logits = steps.run(tokens, text, left, halt)
            try:
                if report.receive(streamer):
                    break
            finally:
                if ahead and halt is not None and all(report.finished.tolist()):
                    steps.take_back()
            if not ahead:
                logits = steps.run(tokens, text, left, None)
    finally:
        steps.close()
    steps.report()
    ending.remind(text.length)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return text()
    return _private.output(text(), choose.scores, choose.logits, steps.cache)
