"""Peers' figures from an earlier run, shown as recorded where a peer has none in this one.

They come from an H100 80GB with torch 2.11, Triton 3.6, cuDNN 9.19, fla-core 0.6.2,
flash-qla 0.1.3, mamba-ssm 2.3.2 and megatron-core 0.17, by the same method.
"""

from collections.abc import Iterator

from .results import Measurement, Results

_CARD = "H100 80GB"
_TRAINING = "forward_ms", "train_ms", "memory_mib"
_QUANTITIES = {"decode": ("step_us",), "ssd-decode": ("step_us",), "startup": ("first_call_s",)}

# By section and peer, then by case. A row may stop short of the section's quantities.
_FIGURES: dict[tuple[str, str], dict[str, tuple[float, ...]]] = {
    ("kda", "fla"): {
        "1x8192x96": (2.65, 11.07, 4824),
        "packed-6x96": (2.65, 11.23, 4904),
        "packed-8x1024x96": (2.64, 10.95, 4908),
        "1x8192x32": (0.963, 4.07, 1608),
    },
    ("kda", "flashkda"): {
        "1x8192x96": (1.483,),
        "packed-6x96": (1.553,),
        "packed-8x1024x96": (1.374,),
        "1x8192x32": (1.005,),
        "4x4096x32": (0.893,),
        "1x32768x16": (3.392,),
    },
    ("decode", "fla"): {
        "batch 1, eager, K first": (49,),
        "batch 1, graph, K first": (3.3,),
        "batch 128, graph, K first": (181,),
    },
    ("startup", "fla"): {"1x8192x96": (27,)},
    ("gdn", "flashqla"): {
        "1x8192x16/32": (0.352, 1.536, 535),
        "4x4096x16/32": (0.426, 1.847, 1031),
        "packed-6x16/64": (0.498, 2.093, 956),
        "1x32768x16/16": (0.591, 2.288, 1367),
    },
    ("gdn", "fla"): {
        "1x8192x16/32": (0.553, 2.013, 899),
        "4x4096x16/32": (1.068, 3.898, 1799),
        "packed-6x16/64": (0.981, 3.540, 1714),
        "1x32768x16/16": (1.369, 4.803, 1865),
    },
    ("ssd", "mamba_ssm"): {
        "1x8192x128/8": (0.629, 2.913, 704),
        "4x4096x128/8": (1.249, 5.739, 1416),
        "4x4096x80/1": (0.742, 3.302, 698),
        "1x32768x32/1": (0.683, 2.998, 579),
    },
    ("ssd-chunks", "megatron"): {
        "cumsum": (0.0102,),
        "chunk state": (0.195,),
        "varlen state": (0.0301,),
        "varlen scan": (0.680,),
    },
    ("ssd-decode", "mamba_ssm"): {
        "batch 1, eager": (51,),
        "batch 1, graph": (3.8,),
        "batch 128, graph": (380,),
    },
    ("attention", "torch-cudnn"): {
        "2x8192x32/8x128": (1.894, 7.360),
        "2x8192x16/16x128-full": (1.798, 7.028),
        "16x1024x32/8x128": (0.306, 1.532),
        "2x8192x16/4x256": (1.789, 8.879),
        "2x8192x32/8x64": (1.244, 4.664),
    },
    ("attention", "torch-flash"): {
        "2x8192x32/8x128": (3.24, 12.41),
        "2x8192x16/16x128-full": (3.11, 11.89),
        "16x1024x32/8x128": (0.526, 2.352),
        "2x8192x16/4x256": (3.52, 14.40),
        "2x8192x32/8x64": (1.856, 7.110),
    },
}
# In these sections a peer makes the same call as in the family's main one.
_FIGURES |= {
    ("portable", "fla"): _FIGURES["kda", "fla"],
    ("gdn-portable", "fla"): _FIGURES["gdn", "fla"],
    ("ssd-portable", "mamba_ssm"): _FIGURES["ssd", "mamba_ssm"],
    ("attention-portable", "torch-flash"): _FIGURES["attention", "torch-flash"],
    ("attention-deterministic", "torch-cudnn"): _FIGURES["attention", "torch-cudnn"],
}


def _figures() -> Iterator[tuple[str, str, str, dict[str, float]]]:
    for (section, peer), rows in _FIGURES.items():
        quantities = _QUANTITIES.get(section, _TRAINING)
        for case, row in rows.items():
            yield section, case, peer, dict(zip(quantities, row, strict=False))


def with_recorded(results: Results) -> Results:
    """Adds the figures for cases that this run timed without that peer, on the same card."""
    if _CARD not in results.environment.get("GPU", ""):
        return results
    timed = {(m.section, m.case, m.implementation) for m in results.measurements if m.values}
    cases = {(section, case) for section, case, _ in timed}
    recorded = [
        Measurement(section, case, peer, values, recorded=True)
        for section, case, peer, values in _figures()
        if (section, case) in cases and (section, case, peer) not in timed
    ]
    return Results(results.environment, results.measurements + recorded)
