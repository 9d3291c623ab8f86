"""A batch whose columns are divided among ranks. Each function here is a collective."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..distributed import Context
from ._batch import Batch, offsets_of
from ._cache import given_cache
from ._checks import forbid
from ._packing import KEYWORDS, Marks, find_restarts, inner_padding, read_marks


@torch.compiler.disable  # type: ignore[untyped-decorator]
def find_shared_batch(group: Any, tokens: Tensor, keywords: dict[str, Any]) -> Batch:
    ranks = Context(group)
    real, restarts = _whole_batch(ranks, tokens, keywords)
    starts = None if restarts is None else pad(restarts[:, 1:], (1, 0), value=True)
    if real is None or real.all():
        return Batch(context=ranks if starts is None else Context(group, offsets_of(starts)))
    forbid(
        inner_padding(real, restarts),
        NotImplementedError,
        "attention_mask has padding inside a sequence, which context parallelism cannot skip",
    )
    # Each run of pads is a sequence of its own.
    edges = pad(real[:, 1:] != real[:, :-1], (1, 0), value=True)
    offsets = offsets_of(edges if starts is None else edges | starts)
    return Batch(context=Context(group, offsets), real=ranks.shard(real))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def shared_targets(group: Any, tokens: Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords with which the mean of the ranks' losses is the whole batch's loss."""
    ranks, ignored = Context(group), keywords.get("ignore_index", -100)
    shifted, count = keywords.get("shift_labels"), keywords.get("num_items_in_batch")
    with ranks.agree("a patched model's loss", given=(int(shifted is None), int(count is None))):
        pass
    if shifted is not None:
        targets = ranks.gather(shifted)
    else:
        labels = ranks.gather(keywords["labels"])
        if (restarts := _whole_batch(ranks, tokens, keywords)[1]) is not None:
            labels = labels.masked_fill(restarts.to(labels.device), ignored)
        targets = pad(labels[:, 1:], (0, 1), value=ignored)
    return {
        "shift_labels": ranks.shard(targets).contiguous(),
        "num_items_in_batch": (targets != ignored).sum() / ranks.size if count is None else count,
    }


def _whole_batch(
    ranks: Context, tokens: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """The real tokens and the restarts of all ranks' columns."""
    rows, length = tokens.shape[:2]
    given = tuple(int(keywords.get(name) is not None) for name in ("attention_mask", *KEYWORDS))
    with ranks.agree("a patched model", rows=rows, tokens=length, inputs=given):
        if given_cache(keywords) is not None:
            raise NotImplementedError(
                "context parallelism keeps no cache: to generate, patch the model again without it"
            )
        mask = keywords.get("attention_mask")
        if mask is not None and getattr(mask, "shape", None) != (rows, length):
            raise ValueError(
                f"attention_mask must have the shape of this rank's tokens, [{rows}, {length}]"
            )
        own = read_marks(keywords, tokens, cached=False)

    real, numbers, ids, positions = (
        None if x is None else ranks.gather(x.double(), x.ndim - 1)
        for x in (own.real, own.numbers, own.ids, own.positions)
    )
    real = None if real is None else real.bool()
    if positions is not None and ranks.size > 1 and length % 2 == 0:
        _refuse_zigzag(positions, ranks.size)
    marks = Marks(real, numbers, ids, own.offsets, positions, None, own.consecutive)
    return real, find_restarts(marks, rows, ranks.size * length)


def _refuse_zigzag(positions: Tensor, size: int) -> None:
    """Such shards would pass for a packed row. Rank r has runs r and 2 * size - 1 - r."""
    runs = torch.arange(positions.shape[-1], device=positions.device).view(2, size, -1)
    zigzag = torch.stack([runs[0], runs[1].flip(0)], 1).flatten()
    forbid(
        (positions - positions[..., :1] == zigzag).all(-1),
        NotImplementedError,
        "position_ids show two runs of tokens on each rank, as Megatron and torch deal them: "
        "give each rank one, with Context(group).shard",
    )
