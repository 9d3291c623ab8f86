"""What happens to the arguments of a patched model before its layers run."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import mode
from . import _attention, _cache, _coverage, _ranks
from ._batch import KEYWORD, Batch, find_aligned_batch, find_batch, settle
from ._checks import forbid, may_wait
from ._forward import Replacement, by_name, positional_names, runs_ours, was_displaced
from ._fused import fused_family, with_lazy_logits
from ._mask import Carrier, prepared_mask_error
from ._mixers import Mixer
from ._packing import KEYWORDS, find_restarts, inner_padding, positions_of, read_marks
from ._parts import Parts, foreign_mixer


class _Carried(NamedTuple):
    """Takes the place of `use_cache` through a model that drops all extra keywords."""

    use_cache: bool | None
    keywords: dict[str, Any]


def tokens_of(keywords: dict[str, Any]) -> Tensor | None:
    """None for a call to which the model has its own answer."""
    tokens = keywords.get("input_ids")
    tokens = keywords.get("inputs_embeds") if tokens is None else tokens
    return tokens if isinstance(tokens, Tensor) and tokens.ndim >= 2 and tokens.numel() else None


def _positions_without_pads(mask: Any, tokens: Tensor) -> dict[str, Tensor]:
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return {}
    positions = (mask != 0).cumsum(1).sub_(1).clamp_(min=0)
    return {"position_ids": positions[:, -tokens.shape[1] :].to(tokens.device)}


class Outer:
    """The forward of a model around the backbone, which sees the labels and the images.

    Attributes:
        skips_pads: Whether pads take no positions. PEFT puts its virtual tokens before the pads.
    """

    skips_pads = False

    def __init__(self, module: Any, parts: Parts, group: Any, fuses_head: bool) -> None:
        self.names, self.group, self.fuses_head = positional_names(module), group, fuses_head
        self.backbone = parts.backbone
        self.predicts_tokens = module.can_generate() and "labels" in self.names
        self.has_planes = hasattr(module, "get_rope_index")
        self.carries = parts.family is not None and parts.family.carrier == "use_cache"

    def __call__(self, model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = by_name(self.names, args, kwargs)
        if mode.is_invariant():
            _coverage.require_wrapper(model, self.backbone, kwargs)
        tokens = tokens_of(kwargs)
        labelled = self.predicts_tokens and kwargs.get("labels") is not None
        if tokens is not None and self.group is not None and labelled:
            kwargs |= _ranks.shared_targets(self.group, tokens, kwargs)
        elif tokens is not None and self.group is None and tokens.shape[1] > 1:
            kwargs |= self._for_packed_rows(tokens, kwargs, labelled)
        if self.skips_pads and tokens is not None and kwargs.get("position_ids") is None:
            kwargs |= _positions_without_pads(kwargs.get("attention_mask"), tokens)
        if self.carries:
            packing = {name: kwargs.get(name) for name in KEYWORDS}
            kwargs["use_cache"] = _Carried(kwargs.get("use_cache"), packing)
        if labelled and self.fuses_head and isinstance(kwargs["labels"], Tensor):
            return with_lazy_logits(model, forward, kwargs)
        return forward(**kwargs)

    def _for_packed_rows(
        self, tokens: Tensor, kwargs: dict[str, Any], labelled: bool
    ) -> dict[str, Any]:
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        numbered = _is_numbered(mask)
        labelled = labelled and kwargs["labels"].shape == tokens.shape[:2]
        images = any(kwargs.get(f"{kind}_grid_thw") is not None for kind in ("image", "video"))
        flat_images = self.has_planes and images and positions is not None and positions.ndim < 3
        if not (numbered or labelled or flat_images):
            return {}
        marks = read_marks(kwargs, tokens, _cache.will_cache(self.backbone, kwargs))
        if (restarts := find_restarts(marks, *tokens.shape[:2])) is None:
            return {}

        changes: dict[str, Any] = {}
        if flat_images:
            forbid(
                restarts,
                NotImplementedError,
                "the row is packed and has images, but position_ids has one plane, with which "
                "images lose their rows and columns: pass [4, batch, tokens] positions, or "
                "seq_idx or cu_seq_lens_q without position_ids",
            )
        if labelled:  # No sequence predicts the first token of the next.
            labels, ignored = kwargs["labels"], kwargs.get("ignore_index", -100)
            changes["labels"] = labels.masked_fill(restarts.to(labels.device), ignored)
        if numbered:  # The model reads the mask too, as for its router's loss.
            changes |= {"attention_mask": mask != 0, "seq_idx": restarts.cumsum(1).int()}
        return changes


class Inner:
    """The forward of the backbone. It adds the `Batch` to the keywords of the layers.

    Attributes:
        layers: The modules whose forward is ours.
        leak: Why the model is known to mix the sequences of a row, if it is.
    """

    def __init__(self, parts: Parts, group: Any) -> None:
        self.names, self.group, self.family = positional_names(parts.backbone), group, parts.family
        self.recurrent_layer = parts.mixers[0].layer_idx if parts.mixers else None
        read = _attention.keywords_of_others() | parts.keywords_of_functions()
        self.read = frozenset(read | set(self.names))
        self.foreign = foreign_mixer(parts.backbone, parts.family)
        self.layers: list[tuple[nn.Module, Replacement]] = []
        self.leak: str | None = None
        self.is_fused = fused_family(parts.backbone) is not None
        rotary = getattr(parts.backbone.config, "rope_parameters", None) is not None
        self.counts_from_zero = rotary or parts.family is not None

    def __call__(self, backbone: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        for module, replacement in self.layers:
            if was_displaced(module):
                replacement.install(module)
        if is_invariant := mode.is_invariant():
            _coverage.require_backbone(backbone, self.group)
        kwargs = by_name(self.names, args, kwargs)
        inputs = dict(kwargs)
        if isinstance(carried := kwargs.get("use_cache"), _Carried):
            kwargs["use_cache"] = inputs["use_cache"] = carried.use_cache
            inputs |= carried.keywords
        if (tokens := tokens_of(kwargs)) is None:
            return forward(**kwargs)
        strays = tuple(name for name in kwargs if name not in self.read)
        ours = backbone.config._attn_implementation == _attention.NAME
        mask = kwargs.get("attention_mask")
        if ours and isinstance(mask, Tensor) and mask.ndim > 2:
            raise prepared_mask_error(mask)

        rows, length = tokens.shape[:2]
        packed: bool | Tensor = False
        if self.group is None:
            batch, positions, packed = self._alone(backbone, tokens, inputs)
        else:
            if obstacle := self.obstacle(backbone, tokens.device):
                raise NotImplementedError(f"context parallelism is on, but {obstacle}")
            batch, kwargs["use_cache"] = _ranks.find_shared_batch(self.group, tokens, inputs), False
            positions = batch.context and batch.context.positions(rows, length, tokens.device)
        if kwargs.get("position_ids") is None and "position_ids" in self.names:
            if is_invariant and positions is None and isinstance(mask, Tensor):
                positions = ((mask != 0).cumsum(1)[:, -length:] - 1).clamp(min=0)
            kwargs["position_ids"] = positions

        kwargs[KEYWORD] = batch = batch._replace(strays=strays)
        if self.family is not None and self.family.carrier == "seq_idx":
            kwargs["seq_idx"] = batch
        else:
            kwargs.pop("seq_idx", None)
        apart = batch.offsets is not None or batch.context is not None
        # With a carrier transformers does not look for packed rows, and so does not wait.
        is_bare = self.is_fused and mask is None and kwargs.get("position_ids") is None
        is_bare = is_bare and length > 1 and not _cache.will_cache(backbone, inputs)
        if ours and (apart or is_bare) and (mask is None or isinstance(mask, Tensor)):
            kwargs["attention_mask"] = Carrier(batch, (rows, 1, length, length))
        elif isinstance(mask, Tensor) and mask.ndim == 2 and length > 1:
            kwargs["attention_mask"] = (mask != 0).to(mask.dtype)

        output = forward(**kwargs)
        cache = _cache.given_cache(kwargs)
        if cache is None and (packed is not False or is_invariant):
            cache = _cache.returned_cache(output)
        _cache.mark_packed(cache, packed)
        _cache.mark_mode(cache, is_invariant)
        return output

    def obstacle(self, backbone: Any, device: torch.device) -> str | None:
        """Why the model cannot keep the sequences of a row apart."""
        attention = "ours" if self.family is None else self.family.attention
        if attention == "sparse":
            return "this model's sparse attention is not sennit's"
        if attention == "ours" and backbone.config._attn_implementation != _attention.NAME:
            return f"this model runs {backbone.config._attn_implementation!r} attention, not ours"
        foreign = self.foreign
        if may_wait(device):  # The model may have changed since. A graph is spared the search.
            foreign = foreign_mixer(backbone, self.family)
            for module, replacement in self.layers:
                if isinstance(replacement.function, Mixer) and not runs_ours(module):
                    return f"the forward of {type(module).__name__} was replaced after the patch"
        if foreign is not None:
            return f"{foreign} is a convolution or recurrence that sennit does not run"
        return self.leak

    def _alone(
        self, backbone: Any, tokens: Tensor, inputs: dict[str, Any]
    ) -> tuple[Batch, Tensor | None, bool | Tensor]:
        """The batch, the positions that it implies, and whether it is packed."""
        cache, cached = _cache.given_cache(inputs), _cache.will_cache(backbone, inputs)
        (rows, length), waits = tokens.shape[:2], may_wait(tokens.device)
        past = _cache.has_past(cache, self.recurrent_layer)
        _cache.refuse_after_packed(cache, past)
        if mode.is_invariant():
            _cache.refuse_other_mode(cache, past)
        if length == 1 and self.family is None:
            return Batch(), None, False
        marks = read_marks(inputs, tokens, cached)
        real, restarts = settle(marks, find_restarts(marks, rows, length) if length > 1 else None)

        if restarts is not None:
            past = bool(past) if waits else past
            obstacle = self.obstacle(backbone, tokens.device)
            if past is not False:
                obstacle = "the cache is not empty: pass a new one, or none"
            elif not (waits or self.counts_from_zero or marks.positions is not None):
                obstacle = "a graph of this model needs position_ids for that"
            if obstacle is not None:
                forbid(restarts, NotImplementedError, f"the rows are packed, but {obstacle}")
                restarts = None

        shifted = self.family is not None and self._needs_shift(real, restarts, past, cached)
        if self.family is not None and self.foreign is not None:
            self._refuse_inner_padding(inputs.get("attention_mask"))
        if self.family is not None and mode.is_invariant() and (restarts is not None or not cached):
            batch = find_aligned_batch(real, restarts, marks.offsets)
        else:
            batch = find_batch(real, restarts, marks.offsets, shifted)
            if self.family is not None and real is not None and not shifted:
                batch = batch._replace(masks=not real[:, 0].all())
        if restarts is None:
            return batch, None, False
        packed, positions = True if waits else restarts.any(), positions_of(restarts, real)
        if isinstance(packed, Tensor):
            positions = positions.where(packed, torch.arange(length, device=tokens.device))
        return batch, positions, packed

    @staticmethod
    def _needs_shift(
        real: Tensor | None, restarts: Tensor | None, past: bool | Tensor, cached: bool
    ) -> bool:
        """Zeros are enough for pads before all real tokens, and after them if no state is kept."""
        if real is None:
            return False
        if past is not False or not may_wait(real.device):
            return True
        if restarts is not None and not real[:, 0].all():  # The mask does not reach these layers.
            return True
        return bool((real[:, :-1] & ~real[:, 1:] if cached else inner_padding(real)).any())

    def _refuse_inner_padding(self, mask: Any) -> None:
        if isinstance(mask, Tensor) and mask.ndim == 2:
            forbid(
                inner_padding(mask != 0),
                NotImplementedError,
                f"attention_mask has padding inside a sequence, which {self.foreign} cannot skip",
            )


def _is_numbered(mask: Any) -> bool:
    """Under a graph the backbone alone reads the numbers."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.dtype == torch.bool:
        return False
    return may_wait(mask.device) and bool((mask > 1).any())
