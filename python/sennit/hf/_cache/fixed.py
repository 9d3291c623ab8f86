"""A cache in buffers that stay where they are, which is what a CUDA graph needs."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._mask import Dropped

_CACHES = "DynamicCache", "StaticCache"
_LAYERS = (
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "LinearAttentionAndStaticFullAttentionLayer",
    "LinearAttentionAndStaticSlidingWindowAttentionLayer",
    "LinearAttentionLayer",
    "StaticLayer",
    "StaticSlidingWindowLayer",
)


def obstacle(cache: Any, mask: Tensor | None) -> str | None:
    """Why a cache cannot be fixed. `mask` is [B, T], for all of its tokens."""
    if cache is None:
        return "there is no cache"
    grows = getattr(cache, "layer_class_to_replicate", None)
    layers = [*map(type, getattr(cache, "layers", ())), *filter(None, [grows])]
    for kinds, known in ([type(cache)], _CACHES), (layers, _LAYERS):
        for kind in kinds:
            if kind.__module__ != "transformers.cache_utils" or kind.__name__ not in known:
                return f"the cache has the class {kind.__name__}"
    if cache.offloading:
        return "the cache is offloaded"
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        return "the cache records its past"
    if any(cache.is_sliding) and _has_gaps(mask):
        return "a sliding window meets padding inside a sequence"
    if len({int(layer.get_seq_length()) for layer in _with_keys(cache).values()}) > 1:
        return "the cache's layers have different lengths"
    return None


def is_the_callers(cache: Any) -> bool:
    return bool(getattr(cache, "_is_user_defined", False))


def _with_keys(cache: Any) -> dict[int, Any]:
    keys = (
        (index, layer, getattr(layer, "keys", None)) for index, layer in enumerate(cache.layers)
    )
    return {index: layer for index, layer, held in keys if held is not None and held.numel()}


def _has_gaps(mask: Tensor | None) -> bool:
    return mask is not None and bool(((mask[:, :-1] != 0) & (mask[:, 1:] == 0)).any())


class Keys(NamedTuple):
    """One layer's keys and values, [B, heads, capacity, D]. Each row's pads come first.

    Attributes:
        held: The columns that were filled when the cache was fixed.
        dropped: The earlier tokens, which a sliding window has let go.
        window: For a layer that slides, the most keys that it shows a step.
    """

    keys: Tensor
    values: Tensor
    held: int
    dropped: int
    window: int | None


class Fixed:
    """Holds a filled cache's keys, with room for more. Recurrent states stay in the cache.

    Attributes:
        room: How many tokens fit. It is less than was asked for if a static cache ends sooner.
        length: The tokens in each row when the cache was fixed, pads included.
        pads: int32 [B].
        keys: By the number of the layer.
    """

    def __init__(self, cache: Any, mask: Tensor | None, rows: Tensor, room: int) -> None:
        """`rows` is any tensor with the batch's first axis and device."""
        self.cache, self.room, self.length = cache, room, 0
        layers = _with_keys(cache)
        for layer in layers.values():
            self.length = self.length or int(layer.get_seq_length())
            if hasattr(layer, "max_cache_len") and not layer.is_sliding:
                self.room = min(self.room, layer.max_cache_len - self.length)
        if self.room < 1:
            raise ValueError(f"the static cache is full at {self.length} tokens: make it longer")

        self.pads, order = rows.new_zeros(len(rows), dtype=torch.int32), None
        if mask is not None and layers:
            real = mask[:, : self.length] != 0
            self.pads = self.length - real.sum(1, dtype=torch.int32)
            if _has_gaps(real):
                order = torch.argsort(real.int(), dim=1, stable=True)[:, None, :, None]
        self.keys = {index: self._take(layer, order) for index, layer in layers.items()}

    def _take(self, layer: Any, order: Tensor | None) -> Keys:
        held, buffers = min(self.length, layer.keys.shape[2]), []
        for name in "keys", "values":
            old = getattr(layer, name)
            old = old if old.shape[2] == held else old.narrow(2, 0, held)
            blank = old.new_empty(*old.shape[:2], self.room, old.shape[3])
            new = torch.cat([old if order is None else old.take_along_dim(order, 2), blank], 2)
            if order is None and not hasattr(layer, "max_cache_len"):
                setattr(layer, name, new.narrow(2, 0, held))  # The keys need not be held twice.
            buffers.append(new)
        window = None
        if layer.is_sliding:
            window = getattr(layer, "sliding_window", None) or layer.max_cache_len
        return Keys(buffers[0], buffers[1], held, self.length - held, window)

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations, which autocast may have lowered."""
        if self.keys:
            return next(iter(self.keys.values())).values.dtype
        columns = (self.states(index)[0] for index in range(len(self.cache.layers)))
        return next(each.dtype for each in columns if each is not None)

    def states(self, index: int) -> tuple[Tensor, Tensor]:
        """A recurrent layer's last inputs, [B, channels, W], and its state."""
        layer = self.cache.layers[index]
        return layer.conv_states[0], layer.recurrent_states[0]

    def stand_in(self, length: Tensor) -> Any:
        """A cache for one step of the model's own forward, which stores its keys at `length`.

        A model that reads the keys directly, or stores twice, gets an error and not wrong keys.
        """
        cache = copy.copy(self.cache)
        cache.layers = list(cache.layers)
        for index, keys in self.keys.items():
            cache.layers[index] = layer = copy.copy(cache.layers[index])
            layer.keys = layer.values = None
            methods = _Methods(keys, length)
            for name in "update", "get_mask_sizes", "get_seq_length":
                setattr(layer, name, getattr(methods, name))
        return cache

    def count(self, steps: int) -> None:
        """For steps that changed the states without the cache's own methods."""
        for layer in self.cache.layers:
            if hasattr(layer, "cumulative_length_linear") and layer.has_previous_state[0]:
                layer.cumulative_length_linear.add_(steps)

    def release(self, steps: int) -> None:
        """Adds the keys of so many steps to the cache, which then owns its memory again."""
        while self.keys:
            index, (keys, values, held, *_) = self.keys.popitem()
            new = slice(held, held + steps)
            # A static layer kept its memory, and a full window of it cannot take no keys.
            if steps or not hasattr(self.cache.layers[index], "max_cache_len"):
                self.cache.layers[index].update(keys[:, :, new], values[:, :, new])


@dataclass
class _Methods:
    """Those of a cache's layer that concern keys."""

    held: Keys
    length: Tensor
    stored: bool = False

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.stored:
            raise NotImplementedError("the model stores a layer's keys twice in a step")
        self.stored = True
        keys, values, _, dropped, _ = self.held
        place = (self.length - dropped if dropped else self.length)[None]
        keys.index_copy_(2, place, k.to(keys.dtype))
        values.index_copy_(2, place, v.to(values.dtype))
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.held.keys.shape[2], Dropped(self.held.dropped, self.held.window)

    def get_seq_length(self) -> Tensor:
        return self.length
