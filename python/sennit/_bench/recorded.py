"""Peers' figures from an earlier run, shown as recorded where a peer has none in this one.

They come from an H100 80GB with torch 2.11, Triton 3.6 and fla-core 0.6.2, by the same method.
"""

from .results import Measurement, Results

_CARD = "H100 80GB"
_FLA = {
    "1x8192x96": (2.65, 11.07, 4824.0),
    "packed-6x96": (2.65, 11.23, 4904.0),
    "packed-8x1024x96": (2.64, 10.95, 4908.0),
    "1x8192x32": (0.963, 4.07, 1608.0),
}
_FLASH_KDA = {
    "1x8192x96": 1.483,
    "packed-6x96": 1.553,
    "packed-8x1024x96": 1.374,
    "1x8192x32": 1.005,
    "4x4096x32": 0.893,
    "1x32768x16": 3.392,
}
_FLA_DECODE = {
    "batch 1, eager, K first": 49.0,
    "batch 1, graph, K first": 3.3,
    "batch 128, graph, K first": 181.0,
}


def _figures() -> list[tuple[str, str, str, dict[str, float]]]:
    quantities = "forward_ms", "train_ms", "memory_mib"
    fla = {case: dict(zip(quantities, row, strict=True)) for case, row in _FLA.items()}
    return [
        *(("kda", case, "fla", values) for case, values in fla.items()),
        *(("kda", case, "flashkda", {"forward_ms": ms}) for case, ms in _FLASH_KDA.items()),
        *(("decode", case, "fla", {"step_us": us}) for case, us in _FLA_DECODE.items()),
        ("portable", "1x8192x96", "fla", fla["1x8192x96"]),
        ("startup", "1x8192x96", "fla", {"first_call_s": 27.0}),
    ]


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
