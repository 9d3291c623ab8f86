"""Results as Markdown: one table for each section."""

import re
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from .implementations import OURS
from .results import FLOOR, Measurement, Results
from .sections import SECTIONS

# Each of these is compared with ours. The other quantities restate a time, and get no ratio.
QUANTITIES = {
    "forward_ms": "forward, ms",
    "train_ms": "train, ms",
    "memory_mib": "peak memory, MiB",
    "step_us": "one token, µs",
    "call_us": "one call, µs",
    "first_call_s": "first training call, s",
}
_HEADINGS = QUANTITIES | {
    "forward_tflops": "forward, TFLOP/s",
    "train_tflops": "train, TFLOP/s",
    "forward_percent": "forward, % of the copy rate",
    "train_percent": "train, % of the copy rate",
    "forward_copy_percent": "forward, % of an equal copy",
    "train_copy_percent": "train, % of equal copies",
    "copy_rate_percent": "% of the copy rate",
    "tokens_per_s": "tokens a second",
}
_TIMES = {"forward_ms": "forward", "train_ms": "train"}
_GROWING = _TIMES | {"memory_mib": "memory"}
_FEWEST_CASES_FOR_A_MEAN = 4  # fewer are read at a glance

# Markup anywhere, an underscore that is not inside a word, and what starts a list.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])|^[-+]|(?<=\d)[.)](?= )")


def markdown(results: Results) -> str:
    setting = results.environment.items()
    blocks = ["\n".join(f"- {_plain(name)}: {_plain(text)}" for name, text in setting)]
    blocks.append("A ratio in brackets is that figure over sennit's.")
    for name in dict.fromkeys([*SECTIONS, *(each.section for each in results.measurements)]):
        if measurements := [each for each in results.measurements if each.section == name]:
            title = SECTIONS[name].title if name in SECTIONS else _plain(name)
            notes = "\n".join(f"- {note}" for note in _notes(results, name, measurements))
            blocks += [f"## {title}", "\n".join(_table(measurements)), notes]
    return "\n\n".join(filter(None, blocks))


def figure(value: float, ours: float | None = None) -> str:
    """Three significant digits or the whole number, and its ratio to ours."""
    digits = f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
    return f"{digits} ({value / ours:.2f}x)" if ours else digits


def _table(measurements: Sequence[Measurement]) -> Iterator[str]:
    present = dict.fromkeys(quantity for each in measurements for quantity in each.values)
    quantities = [each for each in _HEADINGS | present if each in present]
    if not quantities:
        return
    yield _row(["case", "", *(_HEADINGS.get(each) or _plain(each) for each in quantities)])
    yield _row(["---", "---", *["---:"] * len(quantities)])
    for case in dict.fromkeys(each.case for each in measurements):
        rows = [each for each in measurements if each.case == case and each.values]
        rows.sort(key=lambda each: each.implementation == FLOOR)
        ours = next((each.values for each in rows if each.implementation == OURS), {})
        for index, each in enumerate(rows):
            compared = () if each.implementation in (OURS, FLOOR) else QUANTITIES
            cells = {
                quantity: figure(value, ours.get(quantity) if quantity in compared else None)
                for quantity, value in each.values.items()
            }
            names = "" if index else _plain(case), _plain(each.implementation)
            yield _row([*names, *(cells.get(quantity, "") for quantity in quantities)])


def _notes(results: Results, section: str, measurements: Sequence[Measurement]) -> Iterator[str]:
    if routes := sorted({route for each in measurements for route in each.routes}):
        yield f"Route: {_plain(', '.join(routes))}."
    for peer in dict.fromkeys(each.implementation for each in measurements):
        if peer not in (OURS, FLOOR) and (means := ", ".join(_means(results, section, peer))):
            yield f"Geometric mean against {_plain(peer)}: {means}."
    yield from _growth(results, section)
    for each in measurements:
        if each.problem:
            yield _plain(f"{each.implementation}, {each.case}: {each.problem}")


def _means(results: Results, section: str, peer: str) -> Iterator[str]:
    for quantity, word in _TIMES.items():
        table = results.table(section, quantity)
        ours, theirs = table.get(OURS, {}), table.get(peer, {})
        ratios = [theirs[case] / ours[case] for case in ours if case in theirs]
        if len(ratios) >= _FEWEST_CASES_FOR_A_MEAN:
            yield f"{geometric_mean(ratios):.2f}x {word}"


def _growth(results: Results, section: str) -> Iterator[str]:
    """Packed against dense, and ten times the tokens."""
    columns = {word: results.table(section, name).get(OURS, {}) for name, word in _GROWING.items()}
    for case, base in SECTIONS[section].growth if section in SECTIONS else ():
        if all(case in column and base in column for column in columns.values()):
            ratios = (f"{each[case] / each[base]:.2f}x {word}" for word, each in columns.items())
            yield f"{case} over {base}: {', '.join(ratios)}."


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _plain(text: str) -> str:
    """One line that Markdown and a terminal show as it is."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))
    return _MARKUP.sub(r"\\\g<0>", line)
