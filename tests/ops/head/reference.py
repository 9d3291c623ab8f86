"""The statistics of logits, by their definitions."""

import torch


def statistics(
    logits,
    target,
    ignore_index=None,
    label_smoothing=0.0,
    temperature=1.0,
    softcap=None,
    negated=False,
):
    """log_probs, entropy, is_top1, mean_logits and log_sum_sq_probs."""
    ignored = torch.zeros_like(target).bool() if ignore_index is None else target == ignore_index
    target, z = target.long().masked_fill(ignored, 0), logits.masked_fill(ignored[..., None], 0)
    z = (z if softcap is None else softcap * (z / softcap).tanh()) / temperature
    log_p = z.log_softmax(-1)
    own = log_p.gather(-1, target[..., None])[..., 0]
    if label_smoothing:
        own = (1 - label_smoothing) * own + label_smoothing * log_p.mean(-1)
    entropy = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    rest = (z.argmax(-1) == target).int(), z.mean(-1), (2 * log_p).logsumexp(-1)
    return tuple(x.masked_fill(ignored, 0) for x in (-own if negated else own, entropy, *rest))


def cross_entropy(input, target, **options):
    flat = input.reshape(-1, input.shape[-1]), target.long().reshape(-1)
    loss = torch.nn.functional.cross_entropy(*flat, **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss
