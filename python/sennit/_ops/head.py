"""Losses and log-probabilities of logits that exist, under the signatures of torch and TRL."""

from typing import Any

from .._core.op import declared
from .._core.signature import Signature
from .._core.types import Array, Result

LOGIT_STATISTICS = Signature("logit_statistics")
rescale = declared(Signature("rescale"))
_cross_entropy = declared(Signature("cross_entropy"))
_selective = declared(Signature("selective_log_softmax"))


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction is {reduction!r}: expected 'none', 'sum' or 'mean'")


def cross_entropy(
    input: Array,
    target: Array,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Result:
    """torch's cross entropy with the classes last, with autograd. It makes no fp32 copy.

    Args:
        input: The logits [..., V].
        target: [...], int32 or int64: classes from 0 to V - 1, or `ignore_index`.
        reduction: "mean" over the targets that are not ignored, "sum", or "none". Only the last
            takes arrays that are not torch's.
        ignore_index: A row with this target gives 0 and no gradient, whatever it holds.
        label_smoothing: The share of the target's weight that is spread over all classes.

    Returns:
        A scalar or [...], in fp32.
    """
    check_reduction(reduction)
    losses = _cross_entropy(input, target, ignore_index, label_smoothing)
    if reduction == "none":
        return losses
    if not (hasattr(input, "requires_grad_") and hasattr(target, "requires_grad_")):
        raise TypeError(f"reduction is {reduction!r}, which needs torch tensors: pass 'none'")
    if reduction == "sum":
        return losses.sum()
    classes: Any = target
    count = (classes.long() != ignore_index).sum()  # int32 would wrap a wider ignore_index
    return (losses.sum() / count.clamp(min=1)).masked_fill(count == 0, float("nan"))


def selective_log_softmax(logits: Array, index: Array) -> Result:
    """log_softmax(logits) at one class of each row, with autograd. It makes no fp32 copy.

    Args:
        logits: [..., V].
        index: [...], int32 or int64: classes from 0 to V - 1.

    Returns:
        [...], in fp32.
    """
    return _selective(logits, index)
