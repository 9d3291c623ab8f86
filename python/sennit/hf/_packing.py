"""What a packed row is: where a model's inputs say that a new sequence begins."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._checks import forbid
from ._mask import Mask

KEYWORDS = "seq_idx", "cu_seq_lens_q", "position_ids"


class Marks(NamedTuple):
    """The inputs that describe [B, T] tokens. Each but the offsets has one entry for each token.

    Attributes:
        real: False for padding.
        numbers: A mask that is not boolean, and so may number its sequences.
        ids: `seq_idx`.
        offsets: `cu_seq_lens_q`, through the rows laid end to end.
        positions: [planes, B, T].
        cuts: Where the attention mask that transformers built begins a sequence.
        consecutive: Whether transformers would split the row at every step other than +1.
    """

    real: Tensor | None = None
    numbers: Tensor | None = None
    ids: Tensor | None = None
    offsets: Tensor | None = None
    positions: Tensor | None = None
    cuts: Tensor | None = None
    consecutive: bool = False


def read_marks(keywords: dict[str, Any], tokens: Tensor, cached: bool) -> Marks:
    """`tokens` starts with [B, T]. It does not wait for the GPU."""
    (rows, length), device = tokens.shape[:2], tokens.device

    def each_token(name: str, x: Tensor) -> Tensor:
        if (
            x.ndim not in (1, 2)
            or x.shape[-1] != length
            or x.numel() not in (length, rows * length)
        ):
            raise ValueError(f"{name} has shape {list(x.shape)}: expected [{rows}, {length}]")
        return x.to(device).expand(rows, length)

    mask = keywords.get("attention_mask")
    real = numbers = cuts = None
    for each in mask.values() if isinstance(mask, dict) else [mask]:
        if isinstance(each, Mask):
            real = each.real if real is None else real
            cuts = each.cuts if cuts is None else cuts
        elif isinstance(each, Tensor) and each.ndim == 2 and not isinstance(mask, dict):
            numbers = each_token("attention_mask", each[:, -length:])
            real, numbers = numbers != 0, None if each.dtype == torch.bool else numbers
    if isinstance(mask, dict) and real is None and length > 1:
        real = _recurrent_mask(mask, tokens)
    if length == 1:
        return Marks(real)

    ids, offsets, positions = (keywords.get(name) for name in KEYWORDS)
    if ids is not None:
        ids = each_token("seq_idx", torch.as_tensor(ids))
    if offsets is not None:
        offsets = torch.as_tensor(offsets, device=device)
        if offsets.ndim != 1 or len(offsets) < 2 or offsets.is_floating_point():
            raise ValueError(
                f"cu_seq_lens_q is {offsets.dtype} of shape {list(offsets.shape)}: "
                "expected one row of two or more integers"
            )
    if positions is not None:
        # Of four planes the first is the text's. Three are the axes of images.
        planes = positions if positions.ndim == 3 else positions[None]
        planes = planes[:1] if len(planes) == 4 else planes
        positions = torch.stack([each_token("position_ids", plane) for plane in planes])
    consecutive = mask is None and not cached and positions is not None and len(positions) == 1
    return Marks(real, numbers, ids, offsets, positions, cuts, consecutive)


def _recurrent_mask(masks: dict[str, Any], tokens: Tensor) -> Tensor | None:
    for name in "linear_attention", "conv":
        if isinstance(mask := masks.get(name), Tensor) and mask.shape == tokens.shape[:2]:
            return mask.to(tokens.device) != 0
    return None


def find_restarts(marks: Marks, rows: int, length: int) -> Tensor | None:
    """bool [B, T]: the real tokens that begin a sequence which is not the first of their row.

    None if no input could say so. Ids and offsets decide alone, and must agree.
    """
    sources = marks.numbers, marks.ids, marks.offsets, marks.positions, marks.cuts
    given = [x for x in sources if x is not None]
    if not given:
        return None
    steps = _Steps.of(marks.real, rows, length, given[0].device)

    by_ids = None if marks.ids is None else steps.changes(marks.ids)
    if marks.offsets is not None:
        by_offsets = steps.changes(_ids_of(marks.offsets, marks.real, rows, length))
        if by_ids is not None:
            message = "seq_idx and cu_seq_lens_q disagree on where the sequences begin"
            forbid(by_ids != by_offsets, ValueError, message)
        return by_offsets
    if by_ids is not None:
        return by_ids

    restarts = torch.zeros_like(steps.follows) if marks.cuts is None else marks.cuts
    if marks.numbers is not None:
        restarts = restarts | steps.changes(marks.numbers)
    if marks.positions is not None:
        restarts = restarts | _by_positions(marks.positions, steps, marks.consecutive)
    return restarts


def positions_of(restarts: Tensor, real: Tensor | None) -> Tensor:
    """Each token's place among the real ones of its sequence."""
    count = (torch.ones_like(restarts) if real is None else real).cumsum(1) - 1
    return (count - torch.where(restarts, count, 0).cummax(1).values).clamp(min=0)


def inner_padding(real: Tensor, restarts: Tensor | None = None) -> Tensor:
    """bool [B, T - 1]: the real tokens that go on with a sequence after pads."""
    resumes = real[:, 1:] & ~real[:, :-1] & (real.cumsum(1)[:, :-1] > 0)
    return resumes if restarts is None else resumes & ~restarts[:, 1:]


class _Steps(NamedTuple):
    """Compares each real token with the real one before it, if it `follows` one."""

    before: Tensor
    follows: Tensor

    @staticmethod
    def of(real: Tensor | None, rows: int, length: int, device: torch.device) -> "_Steps":
        index = torch.arange(length, device=device).expand(rows, -1)
        latest = index if real is None else torch.where(real, index, -1).cummax(1).values
        before = pad(latest[:, :-1], (1, 0), value=-1)
        return _Steps(before.clamp(min=0), before >= 0 if real is None else real & (before >= 0))

    def earlier(self, x: Tensor) -> Tensor:
        return x.gather(-1, self.before.expand_as(x))

    def changes(self, x: Tensor) -> Tensor:
        return self.follows & (x != self.earlier(x))


def _ids_of(offsets: Tensor, real: Tensor | None, rows: int, length: int) -> Tensor:
    offsets, total = offsets.long(), rows * length
    forbid(offsets[0] != 0, ValueError, "cu_seq_lens_q must start at 0: pass offsets, not lengths")
    forbid(offsets.diff() < 0, ValueError, "cu_seq_lens_q must never decrease")
    tokens = torch.arange(total, device=offsets.device).view(rows, length)
    uncovered = tokens >= offsets[-1] if real is None else real & (tokens >= offsets[-1])
    forbid(
        uncovered.any() | (offsets[-1] > total),
        ValueError,
        "cu_seq_lens_q does not fit the tokens: it must end after the last real one, "
        "and within the batch",
    )
    return torch.searchsorted(offsets, tokens, right=True)


def _by_positions(planes: Tensor, steps: _Steps, consecutive: bool) -> Tensor:
    step = planes - steps.earlier(planes)
    if consecutive:
        return steps.follows & (step[0] != 1)
    # Within an image some planes step back, but never all.
    back = steps.follows & (step <= 0).all(0)
    # A sequence of one token repeats the first position. Stretched positions repeat later ones too.
    repeats = back & (step == 0).all(0)
    lowest = torch.where(steps.follows, torch.minimum(planes, planes - step), planes.max())
    stretched = (repeats & (planes > lowest.amin(2, keepdim=True)).any(0)).any(1, keepdim=True)
    return back & ~(repeats & stretched)
