"""What every kind of mixer does around its own arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._blocks import plain
from ..._blocks.linear import Linear
from ..._blocks.project import finish, project
from ..._blocks.values import Bound
from .. import _cache
from .._batch import KEYWORD, Batch
from .._checks import refuse_unknown
from .._forward import only_forward


class Call(NamedTuple):
    """One call of a mixer.

    Attributes:
        fuse: Whether plain projections and norms are read, and not called.
        real: [B, T], which is 0 for padding. It is None if there is none, or none that matters.
        idle: bool [B, T], the pads that must leave a cached state as it is.
    """

    fuse: bool
    batch: Batch
    memory: _cache.Memory | None
    real: Tensor | None
    idle: Tensor | None = None

    def project(
        self, x: Tensor, *projections: Any, widths: Sequence[int] | None = None
    ) -> Sequence[Tensor]:
        return project(x, projections, widths, self.fuse)

    def finish(
        self, norm: Any, step: Callable[[Any], Bound], y: Tensor, gate: Tensor, last: Any
    ) -> Tensor | None:
        """The gated norm of [B, T, ...] and the last projection. None if they must be called."""
        if not self.fuse or only_forward(norm) is None:
            return None
        values = {"o": y, "norm_weight": norm.weight, "gate": gate}
        return finish(step(norm), values, last, y.ndim - 2)

    def read_whole(self, x: Tensor, norm: Any, *projections: Any) -> list[Linear] | None:
        """The projections, if nothing keeps the whole mixer from being one node."""
        is_bare = self.memory is None and self.real is None and self.batch.context is None
        if not (self.fuse and is_bare and self.batch.restarts is None and only_forward(norm)):
            return None
        return plain.read(projections, x)

    def masked(self, x: Tensor) -> Tensor:
        return x if self.real is None else (x * self.real[..., None]).to(x.dtype)

    def recur(
        self, scan: _cache.Scan, tokens: Sequence[Tensor], weights: Sequence[Tensor | None]
    ) -> Tensor:
        """The decode kernels have no backward, so a step that needs one takes the whole scan's."""
        if self.memory is None:
            return scan(tokens, None, False)[0]
        return self.memory.recur(scan, tokens, wants_gradient(*tokens, *weights))


@dataclass(frozen=True)
class Mixer:
    """A kind of mixer. It is called in place of such a module's forward.

    Attributes:
        run: Its arithmetic, from the module, the hidden states and a `Call`.
        reads: The attributes that `run` needs.
        probe: Runs its scan on a few zeros, given the module and a function that makes them.
        conv: The attribute that holds its convolution.
        norm: That of its gated norm, and our forward for the norm.
    """

    run: Callable[[Any, Tensor, Call], Tensor]
    reads: tuple[str, ...]
    probe: Callable[[Any, Callable[..., Tensor]], Any] | None = None
    conv: str = "conv1d"
    norm: tuple[str, Callable[..., Tensor]] | None = None
    fuse: bool = False

    def __call__(
        self,
        module: Any,
        earlier: Any,
        /,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Any = None,
        **keywords: Any,
    ) -> Tensor:
        # The layers of some LFM2 pass on no keyword but seq_idx.
        batch = keywords.get(KEYWORD, keywords.get("seq_idx"))
        if not isinstance(batch, Batch):
            if batch is not None or keywords.get("cu_seq_lens_q") is not None:
                raise NotImplementedError(
                    f"{type(module).__name__} got a packed row, but not through the patched model"
                )
            batch = Batch()
        refuse_unknown(module, keywords, (KEYWORD, *_cache.KEYWORDS, *batch.strays))
        cache = _cache.given_cache(keywords) if cache is None else cache
        memory = None if cache is None else _cache.Memory(cache, module.layer_idx)
        if (shift := batch.shift) is None:
            real = attention_mask if isinstance(attention_mask, Tensor) and batch.masks else None
            return self.run(module, hidden_states, Call(self.fuse, batch, memory, real))
        idle = ~shift.real if memory is not None and memory.past else None
        call = Call(self.fuse, batch, memory, shift.real if batch.masks else None, idle)
        return shift.undo(self.run(module, shift.apply(hidden_states), call))


def wants_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
