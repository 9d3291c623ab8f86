"""A language model's head and its loss, without the logits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._ops.head import check_reduction

if TYPE_CHECKING:
    from torch import Tensor


class LogProbs(NamedTuple):
    """One number for each token, or None where it was not asked for. An ignored token has 0.

    Attributes:
        log_probs: log p of the target, with a gradient.
        entropy: -sum(p log p), with a gradient.
        is_top1: Whether the target is the argmax of the logits. It is bool, and the others fp32.
        mean_logits: The mean of the logits, after the cap and the temperature.
        log_sum_sq_probs: log sum(p^2).
    """

    log_probs: "Tensor | None"
    entropy: "Tensor | None"
    is_top1: "Tensor | None"
    mean_logits: "Tensor | None"
    log_sum_sq_probs: "Tensor | None"


_FIELDS = LogProbs._fields


def linear_cross_entropy(
    input: "Tensor",
    linear_weight: "Tensor",
    target: "Tensor",
    *,
    linear_bias: "Tensor | None" = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    shift: bool = False,
) -> "Tensor":
    """`cross_entropy` of linear(input), with autograd. Only a chunk of logits exists at a time.

    It takes torch tensors.

    Args:
        input: [..., H].
        linear_weight, linear_bias: [V, H] and [V], in the input's dtype unless autocast is on.
        target: [...], int32 or int64: classes from 0 to V - 1, or `ignore_index`.
        reduction: "mean" over the targets that are not ignored, "sum", or "none".
        ignore_index: A token with this target gives 0 and no gradient, whatever its row holds.
        label_smoothing: The share of the target's weight that is spread over all classes.
        softcap: The logits u become softcap tanh(u / softcap).
        shift: Token t predicts target t + 1, along the target's last dimension.

    Returns:
        A scalar, or [...] with one token fewer under `shift`, in fp32.
    """
    from .head_node import check_head, head, shifted

    check_reduction(reduction)
    check_head(input, linear_weight, linear_bias, target, ignore_index)
    target = shifted(target, ignore_index) if shift else target
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "softcap": softcap}
    (loss,) = head(
        input, linear_weight, linear_bias, target, reduction, False, **options, negated=True
    )
    return loss[..., :-1] if shift and reduction == "none" else loss


def linear_log_probs(
    input: "Tensor",
    linear_weight: "Tensor",
    target: "Tensor",
    *,
    linear_bias: "Tensor | None" = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    outputs: Sequence[str] = ("log_probs",),
) -> LogProbs:
    """Statistics of p = softmax(linear(input) / temperature) for each token, with autograd.

    It takes torch tensors. Only a chunk of logits exists at a time.

    Args:
        input, linear_weight, target, linear_bias, ignore_index: As in `linear_cross_entropy`.
        temperature: Divides the logits, after the cap.
        softcap: The logits u become softcap tanh(u / softcap).
        outputs: The names of the fields to compute.

    Returns:
        A named tuple of `log_probs`, `entropy`, `is_top1`, `mean_logits` and `log_sum_sq_probs`,
        each in the target's shape or None. The first two have gradients.
    """
    from .head_node import check_head, head

    if not outputs or any(name not in _FIELDS for name in outputs):
        raise ValueError(f"outputs is {outputs!r}: expected a sequence of some of {_FIELDS}")
    check_head(input, linear_weight, linear_bias, target, ignore_index)
    options = {"ignore_index": ignore_index, "temperature": temperature, "softcap": softcap}
    with_statistics = any(name != "log_probs" for name in outputs)
    results = head(input, linear_weight, linear_bias, target, "none", with_statistics, **options)
    return LogProbs(*[results[i] if name in outputs else None for i, name in enumerate(_FIELDS)])
