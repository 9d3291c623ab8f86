"""The KDA section's times as a bar chart."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .implementations import OURS
from .report import QUANTITIES, figure
from .results import FLOOR, Results

_COLOURS = {OURS: "#0b6e99", "fla": "#9aa5ad", "flashkda": "#e0a458"}


def draw(results: Results, path: Path) -> None:
    tables = {name: results.table("kda", name) for name in ("train_ms", "forward_ms")}
    cases = list(tables["forward_ms"].get(OURS, ()))
    if not cases:
        raise ValueError("the chart needs results of the kda section, which runs on a GPU")
    chart = Figure(figsize=(10, 1.5 + 0.62 * len(cases)), layout="constrained")
    panels = chart.subplots(1, 2, sharey=True)
    for axes, (quantity, columns) in zip(panels, tables.items(), strict=True):
        _panel(axes, cases, columns)
        axes.set_xlabel(f"{QUANTITIES[quantity]} (shorter is better)")
    panels[0].set_yticks(range(len(cases)), cases, parse_math=False)
    panels[0].set_ylabel("batch x tokens x heads")
    panels[0].invert_yaxis()
    handles, labels = panels[1].get_legend_handles_labels()
    chart.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    chart.suptitle(f"KDA in bf16 on {results.environment.get('GPU')}", parse_math=False)
    chart.savefig(path, dpi=160)


def _panel(axes: Axes, cases: list[str], columns: dict[str, dict[str, float]]) -> None:
    bars = {label: column for label, column in columns.items() if label != FLOOR}
    # A peer's recorded and measured figures never share a case, so they share a place.
    places = list(dict.fromkeys(label.split()[0] for label in bars))
    height = 0.8 / max(len(places), 1)
    ours = columns.get(OURS, {})
    for label, column in bars.items():
        name = label.split()[0]
        shown = [case for case in cases if case in column]
        shift = (places.index(name) + 0.5) * height - 0.4
        drawn = axes.barh(
            [cases.index(case) + shift for case in shown],
            [column[case] for case in shown],
            height,
            label=label,
            color=_COLOURS.get(name),
            edgecolor="white",
            hatch=None if label == name else "///",
        )
        texts = [
            figure(column[case])
            + (f" ({column[case] / ours[case]:.1f}x)" if name != OURS and case in ours else "")
            for case in shown
        ]
        axes.bar_label(drawn, texts, padding=3, fontsize=8)
    floors = {cases.index(case): ms for case, ms in columns.get(FLOOR, {}).items() if case in cases}
    axes.vlines(
        list(floors.values()),
        [row - 0.44 for row in floors],
        [row + 0.44 for row in floors],
        color="black",
        linewidth=1,
        label="memory floor",
    )
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
