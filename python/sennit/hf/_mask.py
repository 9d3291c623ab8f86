"""The attention mask behind transformers' `AttentionMaskInterface`: a description, not a matrix."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._checks import forbid, may_wait

_UNBOUNDED = -1, -1
_ALL = slice(None)
_PLAIN_FUNCTIONS = "causal_mask_function", "bidirectional_mask_function"
_PATTERN = (
    "the model adds a pattern of its own to the attention mask, as some do for images: sennit "
    "takes only causality, a sliding window, padding and packing. Unpatch the model for this input"
)


class Tokens(NamedTuple):
    """A reordering of rows laid end to end, which puts the padding last.

    Its shapes depend on no value, so it needs no wait for the GPU. The kernel gives zeros past the
    last offset.
    """

    order: Tensor
    inverse: Tensor
    offsets: Tensor

    @staticmethod
    def counts(real: Tensor) -> Tensor:
        """How many real tokens lie before each place, the end included."""
        return pad(real.flatten().cumsum(0, dtype=torch.int32), (1, 0))

    @staticmethod
    def of(real: Tensor, offsets: Tensor | None = None) -> "Tokens":
        """Without `offsets` each row is a sequence."""
        order = torch.argsort(real.flatten().int(), descending=True, stable=True)
        if offsets is None:
            offsets = Tokens.counts(real)[:: real.shape[1]].contiguous()
        return Tokens(order, torch.argsort(order), offsets)

    def sorted(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.order)


class Mask(NamedTuple):
    """The keys that count. By default all do, and the queries are the last of them.

    Attributes:
        span: For one query in each row, int32 [B]: its first key, and the end of its keys.
        tokens: In any other case, the real queries and the real keys.
        real: bool [B, T], the queries that are not padding, if there are several and a mask.
        cuts: bool [B, T], where transformers itself begins a packed sequence.
        batch: That of a packed row, for layers that get no keywords.
        keys: How many keys `span` and `tokens` were made for.
        queries: How many queries the mask was made for. A layer may keep only the last of them.
        ndim: `generate` may build a mask ahead. Models pass on one of four dimensions untouched.
    """

    window: tuple[int, int] = _UNBOUNDED
    span: tuple[Tensor, Tensor] | None = None
    tokens: tuple[Tokens, Tokens] | None = None
    real: Tensor | None = None
    cuts: Tensor | None = None
    batch: Any = None
    keys: int | None = None
    queries: int = 0
    ndim: int = 4

    def contiguous(self) -> "Mask":
        return self

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 cuts the mask for layers that keep only their last queries."""
        if not isinstance(index, tuple):
            return tuple.__getitem__(self, index)
        if index != (_ALL, _ALL, slice(getattr(index[-2], "start", 0), None), _ALL):
            raise NotImplementedError(_PATTERN)
        return self


class Carrier(NamedTuple):
    """Stands for the attention mask, and takes what is already known into each `Mask`.

    Attributes:
        batch: That of a packed row.
        pads: For a decode step on fixed buffers, int32 [B]: the pads before each row's keys.
    """

    batch: Any
    shape: tuple[int, int, int, int]
    pads: Tensor | None = None
    ndim: int = 4


class Dropped(int):
    """The offset of a fixed cache's keys. That does not slide, so the mask must hide old keys."""

    window: int | None

    def __new__(cls, count: int, window: int | None) -> "Dropped":
        dropped = super().__new__(cls, count)
        dropped.window = window
        return dropped


def prepared_mask_error(mask: Tensor) -> NotImplementedError:
    return NotImplementedError(
        f"attention_mask has shape {list(mask.shape)}, but sennit cannot apply a prepared mask: "
        "pass a [batch, tokens] mask for padding, and position_ids for packing"
    )


def make_mask(**request: Any) -> Mask:
    """Called once in a forward for each kind of layer."""
    given = request["attention_mask"]
    if isinstance(given, Mask):
        return given
    causal = "allow_is_bidirectional_skip" not in request
    size, cuts = request.get("local_size"), None
    if request["mask_function"].__name__ not in _PLAIN_FUNCTIONS:
        cuts = _find_cuts(request, causal)
    if request.get("use_vmap"):
        size = _find_window(request, causal, cuts)
    window = _UNBOUNDED if size is None else (size - 1, 0) if causal else (size, size)

    if isinstance(given, Carrier) and given.pads is not None:
        dropped = request["kv_offset"]
        if not isinstance(dropped, Dropped):
            raise NotImplementedError("the mask is made for a layer that has no keys in the cache")
        end = (request["q_offset"] + (1 - dropped)).int().expand_as(given.pads)
        first = (given.pads - int(dropped)).clamp(min=0)
        if dropped.window is not None:
            first = first.maximum(end - dropped.window)
        return Mask(window, (first, end))
    length = request["q_length"]
    if isinstance(given, Carrier):
        return Mask(window, batch=given.batch, queries=length)
    if size is not None and given is not None and (dropped := request["kv_offset"]):
        forbid(
            given[:, :dropped].any(1) & ~given[:, dropped:-length].all(1),
            NotImplementedError,
            "attention_mask has padding inside a sequence, which has pushed keys of the sliding "
            "window out of the cache: pass DynamicCache() without a config, which keeps all keys",
        )
    real = None if given is None or length == 1 else given[:, -length:]
    span, tokens = _find_keys(causal, **request)
    return Mask(window, span, tokens, real, cuts, keys=request["kv_length"], queries=length)


def _find_cuts(request: dict[str, Any], causal: bool) -> Tensor | None:
    """Asks the mask's function about each token's two neighbours."""
    rows, length, device = request["batch_size"], request["q_length"], request["device"]
    if length == 1:
        return None
    row = torch.arange(rows, device=device)[:, None]
    head = torch.zeros_like(row[:1])
    tokens = torch.arange(length, device=device)[None] + request["q_offset"]
    sees = request["mask_function"]
    if causal:
        forbid(sees(row, head, tokens[:, :-1], tokens[:, 1:]), NotImplementedError, _PATTERN)
    if request["attention_mask"] is not None or request.get("local_size") == 1:
        return None
    return pad(~sees(row, head, tokens[:, 1:], tokens[:, :-1]).expand(rows, -1), (1, 0))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_window(request: dict[str, Any], causal: bool, cuts: Tensor | None) -> int | None:
    """For a function that the model wrote, which must come to no more than a window."""
    from transformers.masking_utils import sdpa_mask

    skips = dict.fromkeys(("allow_is_causal_skip", "allow_is_bidirectional_skip"), False)
    whole: dict[str, Any] = request | skips | {"attention_mask": None}
    seen = cast("Tensor", sdpa_mask(**whole))[:, 0]
    queries, keys = (
        torch.arange(request[f"{side}_length"], device=seen.device) + request[f"{side}_offset"]
        for side in ("q", "kv")
    )
    distance = queries[:, None] - keys
    allowed = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    if cuts is not None and cuts.any() and len(queries) == len(keys):
        ids = cuts.cumsum(1)
        allowed = allowed & (ids[:, :, None] == ids[:, None])
    for size in request.get("local_size"), getattr(request["config"], "sliding_window", None):
        reach = True if size is None else distance < size if causal else distance.abs() <= size
        if (seen == (allowed & reach)).all():
            return None if size is None else int(size)
    raise NotImplementedError(_PATTERN)


def _find_keys(
    causal: bool,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    attention_mask: Tensor | None,
    device: torch.device,
    **_: Any,
) -> tuple[tuple[Tensor, Tensor] | None, tuple[Tokens, Tokens] | None]:
    """A `Mask`'s span and its tokens."""
    # A static cache has slots past the queries, and may count its tokens on the device.
    first_query = q_offset - kv_offset
    flush = not isinstance(first_query, Tensor) and first_query + q_length == kv_length
    if flush and attention_mask is None:
        return None, None
    slots = torch.arange(kv_length, device=device)
    keys = (slots < first_query + q_length).expand(batch_size, -1)
    if attention_mask is not None:
        seen = attention_mask[:, kv_offset : kv_offset + kv_length]
        keys = keys & pad(seen, (0, kv_length - seen.shape[1]))

    decoding = q_length == 1 and not torch.is_grad_enabled()
    if decoding or (flush and may_wait(device)):
        runs = (keys[:, 1:] & ~keys[:, :-1]).sum(1) + keys[:, 0]
        if flush and may_wait(device):
            # No real query sees the padding on its right.
            needless = (runs == keys[:, 0]).all() if causal and q_length > 1 else keys.all()
            if needless:
                return None, None
        if decoding and (attention_mask is None or (may_wait(device) and (runs <= 1).all())):
            first = keys.int().argmax(1).int()
            return (first, first + keys.sum(1, dtype=torch.int32)), None
    queries = keys.index_select(1, slots[:q_length] + first_query)
    return None, (Tokens.of(queries), Tokens.of(keys))
