"""Our forwards for transformers' recurrent and convolutional layers.

Each calls the projections and the norm as modules, so that adapters and hooks work.
"""

from ._conv import LFM2
from ._delta import BAILING, GLM5, KIMI, OLMO, QWEN3_5, QWEN3_NEXT
from ._frame import Mixer
from ._mamba import FALCON_H1, MAMBA2

__all__ = [
    "BAILING",
    "FALCON_H1",
    "GLM5",
    "KIMI",
    "LFM2",
    "MAMBA2",
    "OLMO",
    "QWEN3_5",
    "QWEN3_NEXT",
    "Mixer",
]
