"""The sequence mixers as torch modules, for building a model of your own.

Each maps [B, T, hidden_size] to the same, and all are called alike: see `Mixer.forward`.
"""

from ._attention import GatedAttention
from ._cache import AttentionCache, Cache, RecurrentCache
from ._delta_rule import KDA, GatedDeltaRule
from ._mamba import Mamba2
from ._mixer import Mixer

__all__ = [
    "KDA",
    "AttentionCache",
    "Cache",
    "GatedAttention",
    "GatedDeltaRule",
    "Mamba2",
    "Mixer",
    "RecurrentCache",
]
