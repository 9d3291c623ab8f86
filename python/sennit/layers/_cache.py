"""What a layer remembers between calls. Layers update these tensors in place."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor


@dataclass(frozen=True, eq=False)
class RecurrentCache:
    """The cache of KDA, the gated delta rule and Mamba-2. Its size does not grow.

    Attributes:
        conv: [B, channels, conv_size - 1], the convolution's last inputs.
        state: fp32 [B, heads, K, V], or for Mamba-2 [B, heads, P, N].
    """

    conv: Tensor
    state: Tensor

    @property
    def batch_size(self) -> int:
        return self.state.shape[0]

    def rows(self, start: int, stop: int) -> "RecurrentCache":
        """The same memory, for a call on these rows alone."""
        return RecurrentCache(self.conv[start:stop], self.state[start:stop])

    def reset(self) -> None:
        """Forgets every token."""
        self.conv.zero_()
        self.state.zero_()


@dataclass(frozen=True, eq=False)
class AttentionCache:
    """The cache of attention.

    Attributes:
        keys, values: [B, max_length, key heads, head_dim].
        lengths: int32 [B], the tokens that each row has seen.
    """

    keys: Tensor
    values: Tensor
    lengths: Tensor

    @property
    def batch_size(self) -> int:
        return self.lengths.shape[0]

    def rows(self, start: int, stop: int) -> "AttentionCache":
        """The same memory, for a call on these rows alone."""
        rows = slice(start, stop)
        return AttentionCache(self.keys[rows], self.values[rows], self.lengths[rows])

    def reset(self) -> None:
        """Forgets every token."""
        self.lengths.zero_()


Cache: TypeAlias = RecurrentCache | AttentionCache
