"""Where the sequences of a forward begin. It is found once, and passed to every layer."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

if TYPE_CHECKING:
    from ..distributed import Context

# Keywords reach a layer again when a checkpoint recomputes it. A global would be stale by then.
KEYWORD = "sennit_batch"


class Batch(NamedTuple):
    """The default is one sequence in each row.

    Attributes:
        ids: int32 [B, T], the number of each token's sequence, if rows are packed.
        offsets: int32 [N + 1], where those sequences lie once the rows are laid end to end.
        longest: At least the length of each.
        real: bool [B, T], which is false for padding, if a packed or sharded batch has any.
        context: With context parallelism it holds the offsets, and the first three are unset.
    """

    ids: Tensor | None = None
    offsets: Tensor | None = None
    longest: int = 0
    real: Tensor | None = None
    context: "Context | None" = None

    def positions(self, rows: int, length: int, device: torch.device) -> Tensor | None:
        """Each token's place in its sequence, or None if each row is one whole sequence."""
        if self.context is not None:
            positions: Tensor = self.context.positions(rows, length, device)
            return positions
        if self.ids is None or self.offsets is None:
            return None
        return torch.arange(rows * length, device=device).view(rows, -1) - self.offsets[self.ids]


def find_batch(rows: int, length: int, device: torch.device, keywords: dict[str, Any]) -> Batch:
    """`keywords` are the model's. It waits for the GPU only if one of them may describe packing."""
    if length <= 1:
        return Batch()
    offsets, real = keywords.get("cu_seq_lens_q"), _real(keywords, length, device)
    if offsets is not None and rows == 1 and not may_wait(device):
        offsets = offsets.to(device, torch.int32)
        tokens = torch.arange(length, dtype=torch.int32, device=device)
        ids = torch.searchsorted(offsets[1:-1], tokens, right=True, out_int32=True)
        return Batch(ids[None], offsets, length, real)

    starts = _starts(rows, length, device, real, **_marks(keywords, rows, length, device))
    if starts is None:
        return Batch()
    offsets = _offsets(starts)
    if len(offsets) == rows + 1:
        return Batch()
    ids = starts.flatten().cumsum(0, dtype=torch.int32).view(rows, length) - 1
    real = None if real is None or real.all() else real
    return Batch(ids, offsets, int(offsets.diff().max()), real)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def find_shared_batch(
    group: Any, rows: int, length: int, device: torch.device, keywords: dict[str, Any]
) -> Batch:
    """The same for a rank that holds `length` columns of the batch. It is a collective."""
    from ..distributed import Context

    ranks = Context(group)
    given = [
        keywords.get(name) is not None
        for name in ("attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q")
    ]
    with ranks.agree("a patched model", rows=rows, tokens=length, inputs=tuple(map(int, given))):
        if any(keywords.get(name) is not None for name in ("past_key_values", "cache_params")):
            raise NotImplementedError(
                "context parallelism keeps no cache: to generate, patch the model again without it"
            )
        mask = keywords.get("attention_mask")
        if mask is not None and getattr(mask, "shape", None) != (rows, length):
            raise ValueError(
                f"attention_mask must have the shape of this rank's tokens, [{rows}, {length}]"
            )
        real, marks = _real(keywords, length, device), _marks(keywords, rows, length, device)

    whole = {n: x if n == "offsets" else ranks.gather(x.long()) for n, x in marks.items()}
    all_real = None if real is None else ranks.gather(real.int()).bool()
    starts = _starts(rows, ranks.size * length, device, all_real, **whole)
    if all_real is None or all_real.all():
        real = None
    else:
        starts = _cut_at_padding(starts, all_real)
    return Batch(real=real, context=ranks if starts is None else Context(group, _offsets(starts)))


def may_wait(device: torch.device) -> bool:
    """Whether the host can read a tensor now, without breaking a graph."""
    if torch.compiler.is_compiling():
        return False
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def _real(keywords: dict[str, Any], length: int, device: torch.device) -> Tensor | None:
    mask = keywords.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask[:, -length:].to(device, torch.bool)
    return None


def _marks(
    keywords: dict[str, Any], rows: int, length: int, device: torch.device
) -> dict[str, Tensor]:
    """The one input that says where sequences begin, if any does, under its name in `_starts`."""

    def each_token(name: str, x: Tensor) -> Tensor:
        if x.shape not in ((rows, length), (1, length), (length,)):
            raise ValueError(f"{name} has shape {list(x.shape)}: expected [{rows}, {length}]")
        return x.to(device).expand(rows, length)

    if (ids := keywords.get("seq_idx")) is not None:
        return {"ids": each_token("seq_idx", ids)}
    if (offsets := keywords.get("cu_seq_lens_q")) is not None:
        return {"offsets": offsets.to(device, torch.int64)}
    positions, mask = keywords.get("position_ids"), keywords.get("attention_mask")
    # For a static cache `generate` builds the masks itself, so pads would look like restarts.
    if positions is None or not (mask is None or isinstance(mask, Tensor)):
        return {}
    if positions.ndim == 3:
        # Of four planes the first is the text's. Three are an image's axes, which may step back.
        return (
            {"positions": each_token("position_ids", positions[0])} if len(positions) == 4 else {}
        )
    return {"positions": each_token("position_ids", positions)}


def _starts(
    rows: int,
    length: int,
    device: torch.device,
    real: Tensor | None,
    ids: Tensor | None = None,
    offsets: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor | None:
    """bool [rows, length], which is true where a sequence begins."""
    if ids is not None:
        later = ids.diff() != 0
    elif offsets is not None:
        total = rows * length
        if offsets.ndim != 1 or offsets.diff(prepend=offsets.new_zeros(1)).lt(0).any():
            raise ValueError("cu_seq_lens_q must be one row of offsets that never decrease")
        if offsets.gt(total).any():
            raise ValueError(f"cu_seq_lens_q ends at {offsets[-1]}: the batch has {total} tokens")
        marked = torch.zeros(total + 1, dtype=torch.bool, device=device)
        later = marked.index_fill(0, offsets, True)[:-1].view(rows, length)[:, 1:]
    elif positions is not None:
        later = positions.diff() != 1
        if real is not None:
            # Positions may count pads or skip them, so after a pad only 0 starts a sequence.
            after_pad = (positions[:, 1:] == 0) & (real.cumsum(1)[:, :-1] > 0)
            later = real[:, 1:] & torch.where(real[:, :-1], later, after_pad)
    else:
        return None
    return pad(later, (1, 0), value=True)


def _offsets(starts: Tensor) -> Tensor:
    return pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def _cut_at_padding(starts: Tensor | None, real: Tensor) -> Tensor:
    """Makes each run of pads a sequence of its own."""
    edges = pad(real[:, 1:] != real[:, :-1], (1, 0), value=True)
    resumes = edges & real
    sequences = torch.zeros_like(real, dtype=torch.int64) if starts is None else starts.cumsum(1)
    last_real = torch.where(real, sequences, -1).cummax(1).values
    if (resumes[:, 1:] & (last_real[:, :-1] == sequences[:, 1:])).any():
        raise NotImplementedError(
            "attention_mask has padding inside a sequence, which context parallelism cannot skip"
        )
    return edges if starts is None else edges | starts
