"""The head and the loss. With labels, the loss comes from the hidden states and not from logits."""

import contextvars
import functools
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import sennit

from ..._blocks import plain
from ..._blocks.linear import Linear
from ..._core.mode import is_invariant
from .._checks import may_wait
from .._forward import only_forward
from ._logits import LazyLogits, Source, lazy_logits

_IGNORED = -100
# Below this share of ignored targets, leaving their rows out saves less than it costs.
_WORTH_DROPPING = 1 / 32


class _Request:
    """One forward with labels."""

    def __init__(self, head: nn.Module, keywords: dict[str, Any]) -> None:
        self.head, self.sources = head, list[Source]()
        labels, shifted = keywords["labels"], keywords.get("shift_labels")
        self.given = labels if shifted is None else shifted
        self.facts = _facts(self.given, shifted is None, keywords.get("ignore_index", _IGNORED))
        device, self.ready = self.given.device, None
        if device.type == "cuda" and may_wait(device):
            self.ready = torch.cuda.current_stream(device).record_event()

    def count(self, labels: Tensor, shifted: Tensor | None, ignored: int) -> int | None:
        """The targets that are not ignored. It is None if only the layers' stream could tell."""
        given = labels if shifted is None else shifted
        if given is not self.given or _facts(given, shifted is None, ignored) != self.facts:
            return None
        if self.ready is not None:  # A stream of its own waits for the labels, and for no layer.
            with torch.cuda.stream(side := _side_stream(given.device)):
                side.wait_event(self.ready)
                given = given.cpu()
        if not given.is_cpu:
            return None
        return int(((given[..., 1:] if shifted is None else given) != ignored).sum())


_side_stream = functools.cache(torch.cuda.Stream)


def _facts(targets: Tensor, shifts: bool, ignored: int) -> tuple[int, bool, int]:
    return 0 if targets.is_inference() else targets._version, shifts, ignored


_request: contextvars.ContextVar[_Request | None] = contextvars.ContextVar("head", default=None)


def has_usual_loss(model: Any) -> bool:
    loss = getattr(model, "loss_function", None) if hasattr(model, "lm_head") else None
    home = getattr(loss, "__module__", None), getattr(loss, "__name__", None)
    return home == ("transformers.loss.loss_utils", "ForCausalLMLoss")


def with_lazy_logits(model: Any, forward: Any, keywords: dict[str, Any]) -> Any:
    """Runs a forward that has labels."""
    module = model.lm_head
    if only_forward(module) is not head or model.loss_function is not loss_function:
        return forward(**keywords)
    request = _Request(module, keywords)
    token = _request.set(request)
    try:
        output = forward(**keywords)
    finally:
        _request.reset(token)
    weight = module.weight
    changes = weight.requires_grad or type(weight) is not nn.Parameter or hasattr(model, "reshard")
    for source in request.sources:  # A weight that autocast lowered is a copy already.
        source.close(changes and source.weight.dtype == weight.dtype)
    return output


def head(module: Any, earlier: Any, /, input: Tensor) -> Any:
    request = None if torch.compiler.is_compiling() else _request.get()
    layer = cast(nn.Linear, module)
    if is_invariant():
        earlier = functools.partial(plain.call, Linear(layer.weight, layer.bias))
    # With few tokens the logits are smaller than a copy of the weight.
    if request is None or request.head is not module or input.numel() < input.shape[-1] ** 2:
        return earlier(input)
    linears = plain.read([Linear(layer.weight, layer.bias)], input)
    if linears is None:
        return earlier(input)
    weight, bias = linears[0].weight, linears[0].bias
    request.sources.append(source := Source(input.to(weight.dtype), weight, bias))
    return lazy_logits(source)


def loss_function(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = _IGNORED,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' loss for causal models."""
    targets = _targets(labels, shift_labels, ignore_index).to(logits.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    options: dict[str, Any] = {"reduction": reduction, "ignore_index": ignore_index}
    if isinstance(logits, LazyLogits) and logits.value is None and logits.source.inputs:
        (hidden, weight, bias), request = logits.source.inputs, _request.get()
        hidden = hidden.flatten(0, -2)
        count = request and request.count(labels, shift_labels, ignore_index)
        if count and count < (1 - _WORTH_DROPPING) * len(targets) and len(hidden) == len(targets):
            rows = (targets != ignore_index).nonzero_static(size=count)[:, 0]
            hidden, targets = hidden.index_select(0, rows), targets[rows]
        loss: Tensor = sennit.linear_cross_entropy(
            hidden, weight, targets, linear_bias=bias, **options
        )
    else:
        loss = sennit.cross_entropy(logits.reshape(-1, vocab_size), targets, **options)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _targets(labels: Tensor, shifted: Tensor | None, ignored: int) -> Tensor:
    return (pad(labels[..., 1:], (0, 1), value=ignored) if shifted is None else shifted).flatten()
