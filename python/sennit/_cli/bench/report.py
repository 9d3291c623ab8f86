"""Results as Markdown."""

import re
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from .implementations import OURS
from .results import FLOOR, Results
from .sections import FAMILIES, SECTIONS

QUANTITIES = {
    "forward_ms": "forward, ms",
    "train_ms": "train, ms",
    "memory_mib": "peak memory, MiB",
    "step_us": "one token, µs",
    "first_call_s": "first training call, s",
}
# These restate a time, so they get no ratios of their own.
_RATES = {
    "forward_tflops": "forward, TFLOP/s",
    "train_tflops": "train, TFLOP/s",
    "forward_percent": "forward, % of the copy rate",
    "train_percent": "train, % of the copy rate",
    "copy_rate_percent": "% of the copy rate",
    "tokens_per_s": "tokens a second",
}
_GROWING = "forward_ms", "train_ms", "memory_mib"


def markdown(results: Results) -> str:
    blocks = ["\n".join(f"- {name}: {_plain(text)}" for name, text in results.environment.items())]
    blocks.append("A ratio in brackets is that figure over sennit's.")
    for name, section in SECTIONS.items():
        if any(each.section == name for each in results.measurements):
            blocks += [f"### {section.title}", *_section(results, name)]
    return "\n\n".join(blocks)


def figure(value: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _section(results: Results, name: str) -> Iterator[str]:
    measurements = [each for each in results.measurements if each.section == name]
    if routes := sorted({route for each in measurements for route in each.routes}):
        yield f"Route: {', '.join(routes)}."
    for quantity, heading in QUANTITIES.items():
        if columns := results.table(name, quantity):
            yield _table([heading, *columns], _rows(columns, mean=name in FAMILIES))
    for quantity, heading in _RATES.items():
        if columns := results.table(name, quantity):
            yield _table([heading, *columns], _rows(columns, compare=False))
    if growth := list(_growth(results, name)):
        yield _table([OURS, *(QUANTITIES[each].partition(",")[0] for each in _GROWING)], growth)
    if problems := [each for each in measurements if each.problem]:
        yield "\n".join(
            f"- {each.implementation}, {each.case}: {_plain(each.problem or '')}"
            for each in problems
        )


def _rows(
    columns: dict[str, dict[str, float]], *, compare: bool = True, mean: bool = False
) -> list[list[str]]:
    ours = columns.get(OURS, {}) if compare else {}
    ratios = {
        label: {case: value / ours[case] for case, value in column.items() if ours.get(case)}
        for label, column in columns.items()
        if label not in (OURS, FLOOR)
    }

    def cell(label: str, case: str) -> str:
        if case not in columns[label]:
            return "-"
        ratio = ratios.get(label, {}).get(case)
        return figure(columns[label][case]) + (f" ({ratio:.2f}x)" if ratio else "")

    cases = dict.fromkeys(case for column in columns.values() for case in column)
    rows = [[case, *(cell(label, case) for label in columns)] for case in cases]
    if mean and len(cases) > 1 and any(ratios.values()):
        means = [
            f"{geometric_mean(ratios[label].values()):.2f}x" if ratios.get(label) else ""
            for label in columns
        ]
        rows.append(["geometric mean", *means])
    return rows


def _growth(results: Results, section: str) -> Iterator[list[str]]:
    """Packed against dense, and ten times the tokens."""
    columns = [results.table(section, name).get(OURS, {}) for name in _GROWING]
    for case, base in SECTIONS[section].growth:
        if all(case in column and base in column for column in columns):
            yield [f"{case} over {base}", *(f"{each[case] / each[base]:.2f}x" for each in columns)]


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))


def _plain(text: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(text.split()))
