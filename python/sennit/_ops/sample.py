"""The choice of a token from each row of logits."""

from .._core.op import declared
from .._core.signature import Signature
from .._core.types import Array, Result

_sample = declared(Signature("sample"))


def sample(
    logits: Array,
    *,
    temperature: Array | None = None,
    top_k: Array | None = None,
    top_p: Array | None = None,
    min_p: Array | None = None,
    seeds: Array | None = None,
    positions: Array | None = None,
    seen: Array | None = None,
    slots: Array | None = None,
    repetition_penalty: Array | None = None,
    presence_penalty: Array | None = None,
    banned: Array | None = None,
    banned_until: Array | None = None,
    with_log_probs: bool = False,
    out: Array | None = None,
) -> Result:
    """Chooses a token for each row, with the penalties and filters of transformers.

    The penalties and bans come first, and then temperature, top-k, top-p and min-p. Each setting
    is [N], so that a graph's replay follows changes to it. Integers are int32 or int64.

    Args:
        logits: [N, V].
        temperature: Without it, or at 0, the first of the largest scores is taken.
        top_k: Scores below the k-th largest go. 0 or less keeps all.
        top_p: A token stays if those above it have less than this share of the mass.
        min_p: Tokens with less than this share of the largest probability go.
        seeds, positions: A draw's random numbers depend on these alone.
        seen: uint8 [slots, V]: 0 for a token that is unseen, 1 for one in the prompt, and 2 for a
            chosen one. This call's tokens are marked in place.
        slots: Each row's row of `seen`, by default its own. A negative one is padding.
        repetition_penalty: Divides seen tokens' positive logits, and multiplies negative ones.
        presence_penalty: Is taken from the scores of tokens that were chosen before.
        banned: [B]: tokens that a row cannot get while its position is below `banned_until`.
        with_log_probs: Whether to return log_softmax(logits) at each token.
        out: Where the tokens are written.

    Returns:
        The int32 tokens [N], and their fp32 log-probabilities or None.
    """
    return _sample(
        logits,
        temperature,
        top_k,
        top_p,
        min_p,
        seeds,
        positions,
        slots,
        repetition_penalty,
        presence_penalty,
        banned,
        banned_until,
        seen,
        with_log_probs,
        into=None if out is None else {"tokens": out},
    )
