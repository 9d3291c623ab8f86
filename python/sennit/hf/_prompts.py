"""PEFT's prompt learning, where each sequence must directly follow virtual tokens of its own.

PEFT drops the positions before the patched model sees them, so this runs around PEFT's forward.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.modules.module import register_module_module_registration_hook

from ._forward import Replacement, by_name, positional_names, replacement_of
from ._inputs import Outer, tokens_of
from ._packing import KEYWORDS, find_restarts, positions_of, read_marks

_EACH_TOKEN = {"input_ids": 0, "inputs_embeds": 0, "labels": -100}
_OF_THE_ROW = *KEYWORDS, "attention_mask", "cu_seq_lens_k", "max_length_q", "max_length_k"


def adopt(wrapper: nn.Module, base: nn.Module | None = None) -> None:
    """Does nothing unless `wrapper` is PEFT's causal model for prompt learning."""
    kind = getattr(sys.modules.get("peft"), "PeftModelForCausalLM", ())
    learns_prompts = isinstance(wrapper, kind) and getattr(wrapper, "_is_prompt_learning", False)
    if not learns_prompts:
        return
    if replacement_of(wrapper) is None:
        Replacement(wrapper, _Unpack(wrapper))
    for outer in _outers(base or wrapper.get_submodule("base_model")):
        outer.skips_pads = outer.group is None and "position_ids" in outer.names


@functools.cache
def adopt_later_wrappers() -> None:
    """A model may be wrapped after it was patched."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "base_model" and child is not None and _outers(child):
        adopt(parent, child)


def _outers(model: nn.Module) -> list[Outer]:
    found = filter(None, map(replacement_of, (model, *model.children())))
    return [each.function for each in found if isinstance(each.function, Outer)]


class _Unpack:
    """Gives each sequence a row of its own, and packs the results again."""

    def __init__(self, wrapper: nn.Module) -> None:
        self.names = positional_names(wrapper)

    def __call__(self, wrapper: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = by_name(self.names, args, kwargs)
        if (tokens := tokens_of(kwargs)) is None or tokens.shape[1] == 1:
            return forward(**kwargs)
        marks = read_marks(kwargs, tokens, cached=True)
        restarts = find_restarts(marks, *tokens.shape[:2])
        if restarts is None:
            return forward(**kwargs)
        if not restarts.any():
            return forward(**kwargs | {"seq_idx": None, "cu_seq_lens_q": None})
        if kwargs.get("return_dict") is False or kwargs.get("logits_to_keep") is not None:
            raise NotImplementedError(
                "packed rows with virtual tokens take neither return_dict=False nor logits_to_keep"
            )

        real = torch.ones_like(restarts) if marks.real is None else marks.real
        rows = pad(restarts[:, 1:], (1, 0), value=True).flatten().cumsum(0).view_as(real) - 1
        columns = positions_of(restarts, real)
        shape = int(rows.max()) + 1, int(columns.max()) + 1

        def unpack(x: Tensor, fill: int) -> Tensor:
            blank = x.new_full((*shape, *x.shape[2:]), fill)
            return blank.index_put((rows[real], columns[real]), x[real])

        def pack(y: Tensor) -> Tensor:
            virtual = y.shape[1] - shape[1]
            return torch.cat([y[rows[:, 0], :virtual], y[rows, columns + virtual]], 1)

        inputs = {name: x for name, x in kwargs.items() if name not in _OF_THE_ROW}
        for name, fill in _EACH_TOKEN.items():
            if inputs.get(name) is not None:
                inputs[name] = unpack(inputs[name], fill)
        output = forward(**inputs, attention_mask=unpack(real.long(), 0))
        kept = {name: x for name, x in output.items() if isinstance(x, Tensor | tuple)}
        kept["logits"] = pack(output.logits)
        if output.get("hidden_states") is not None:
            kept["hidden_states"] = tuple(map(pack, output.hidden_states))
        return type(output)(**kept)
