"""Fast kernels for the sequence mixers of hybrid language models."""

from . import kda_training, ssd_chunk_state
from ._kda import chunk_kda, fused_recurrent_kda
from ._native import VERSION as __version__
from ._native import Tensor
from ._ssd import (
    mamba_chunk_scan_combined,
    mamba_chunk_scan_combined_varlen,
    selective_state_update,
)
from ._trace import trace

__all__ = [
    "Tensor",
    "__version__",
    "chunk_kda",
    "fused_recurrent_kda",
    "kda_training",
    "mamba_chunk_scan_combined",
    "mamba_chunk_scan_combined_varlen",
    "selective_state_update",
    "ssd_chunk_state",
    "trace",
]
