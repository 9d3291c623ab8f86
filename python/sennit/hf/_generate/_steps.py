"""The model's steps in one call of `generate`, each on the fastest tier that works."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from ..._core import trace
from .. import _cache
from .._cache.fixed import Fixed, is_the_callers, obstacle
from .._fused import fused_family
from .._parts import Parts
from . import _private
from ._captured import Captured
from ._fused import Decoder, Fused
from ._graph import ATTEMPTS, CaptureError
from ._parts import UnfusableError

# Keys get room for this many more tokens, or for half as many again if that is more.
ROOM = 512


class Replayed(Protocol):
    """A step on a fixed cache."""

    halts: bool

    def __call__(self, tokens: Tensor, finished: Tensor | None) -> Tensor:
        """Returns logits that the next step overwrites. If all rows are `finished`, a step that
        `halts` changes nothing."""

    def close(self, steps: int, keep: bool) -> None:
        """Without `keep`, the states need not be brought up to date."""


def report(model: Any, tier: str, reason: str, warn: bool = True) -> None:
    trace.record("generate", tier, reason)
    if warn and tier == "plain" and model.device.type == "cuda":
        trace.warn_of_fallback("generate", tier, reason)


class Steps:
    """Opens a tier at the first step, and again whenever the keys have filled their room.

    Attributes:
        keywords: The model's. While no tier is open, they describe the cache and one more token.
        given: Whether the cache is the caller's.
        seen: Whether the cache outlasts the call.
    """

    def __init__(
        self, model: Any, parts: Parts, fuse: bool, config: Any, keywords: dict[str, Any]
    ) -> None:
        self.model, self.parts, self.keywords = model, parts, keywords
        self.cache = _cache.given_cache(keywords)
        self.given = is_the_callers(self.cache)
        self.seen = self.given or bool(config.return_dict_in_generate)
        self.family = fused_family(parts.backbone) if fuse else None
        self.why_unfused = "the model is not fused"
        self.decoder: Decoder | None = None
        self.open: tuple[Fixed, Replayed] | None = None
        self.taken = self.failures = 0
        self.tier = "plain", "the text ended at its first token"

    def prefill(self, input_ids: Tensor, config: Any) -> Tensor:
        logits = _private.prefill(self.model, input_ids, config, self.keywords)
        _private.advance(self.model, self.keywords, 1)
        return logits

    def may_run_ahead(self, must_halt: bool) -> bool:
        """Whether to take the next step before it is known to be needed."""
        if self.open is None or self.taken == self.open[0].room:
            return False
        return self.open[1].halts or not must_halt

    def run(
        self, tokens: Tensor, text: Callable[[], Tensor], left: int, finished: Tensor | None
    ) -> Tensor:
        """The logits after the tokens. At most `left` steps remain, this one included."""
        if self.open is not None and self.taken == self.open[0].room:
            self._release(True)
        if self.open is None and self.failures < ATTEMPTS:
            self._fix(text(), left)
        if self.open is None:
            logits: Tensor = self.model(**self._inputs(text()), return_dict=True).logits
            _private.advance(self.model, self.keywords, 1)
            return logits[:, -1]
        logits = self.open[1](tokens, finished)
        self.taken += 1
        return logits

    def take_back(self) -> None:
        """For a step that halted."""
        self.taken -= 1

    def close(self) -> None:
        self._release(self.seen)
        self.decoder = None

    def report(self) -> None:
        report(self.model, *self.tier, warn=self.failures == ATTEMPTS)

    def _inputs(self, text: Tensor) -> dict[str, Any]:
        prepare = self.model.prepare_inputs_for_generation
        inputs: dict[str, Any] = prepare(text, next_sequence_length=1, **self.keywords)
        return inputs

    def _fix(self, text: Tensor, left: int) -> None:
        mask = self.keywords.get("attention_mask")
        if reason := obstacle(self.cache, mask):  # The prompt's forward may have changed it.
            self.failures, self.tier = ATTEMPTS, ("plain", reason)
            return
        inputs, room = self._inputs(text), min(left, max(ROOM, text.shape[1] // 2))
        fixed = Fixed(self.cache, mask, text, room)
        try:
            step, self.tier = self._record(fixed, inputs)
            self.open = fixed, step
        except CaptureError as error:
            self.failures += 1
            self.tier = "plain", f"the step could not be captured: {error}"
        finally:
            if self.open is None:
                fixed.release(0)

    def _record(self, fixed: Fixed, inputs: dict[str, Any]) -> tuple[Replayed, tuple[str, str]]:
        if self.family is not None:
            try:
                if self.decoder is None:
                    self.decoder = Decoder(self.parts, self.family, fixed.dtype)
                return Fused(self.decoder, fixed, inputs, self.seen), ("fused", "")
            except UnfusableError as error:
                self.family, self.decoder, self.why_unfused = None, None, str(error)
        return Captured(self.model, self.parts, fixed, inputs), ("captured", self.why_unfused)

    def _release(self, keep: bool) -> None:
        if self.open is None:
            return
        (fixed, step), taken, self.open, self.taken = self.open, self.taken, None, 0
        step.close(taken, keep)
        if keep:
            fixed.release(taken)
            _private.advance(self.model, self.keywords, taken)
