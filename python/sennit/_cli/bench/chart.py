"""The times of each family's main section as a bar chart."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .files import keep_copy
from .implementations import OURS
from .report import QUANTITIES, figure
from .results import FLOOR, Results
from .sections import FAMILIES, SECTIONS

_COLOURS = {OURS: "#0b6e99"} | dict.fromkeys(("flashkda", "flashqla", "torch-flash"), "#e0a458")
_COLOURS["cudnn-frontend"] = "#7fae6b"
_PEER_COLOUR = "#9aa5ad"
_AXES = {
    "kda": "batch x tokens x heads",
    "gdn": "batch x tokens x key heads/heads",
    "ssd": "batch x tokens x heads/groups",
    "attention": "batch x tokens x heads/key heads x size",
}


@rc_context({"text.parse_math": False})
def draw(results: Results, path: Path) -> None:
    rows = {name: list(results.table(name, "forward_ms").get(OURS, ())) for name in FAMILIES}
    rows = {name: cases for name, cases in rows.items() if cases}
    if not rows:
        raise ValueError("the chart needs results of the kda, gdn, ssd or attention section")
    heights = [1.3 + 0.6 * len(cases) for cases in rows.values()]
    chart = Figure(figsize=(10, 0.4 + sum(heights)), layout="constrained")
    grid = chart.subplots(len(rows), 2, sharey="row", squeeze=False, height_ratios=heights)
    for panels, (name, cases) in zip(grid, rows.items(), strict=True):
        for axes, quantity in zip(panels, ("train_ms", "forward_ms"), strict=True):
            _panel(axes, cases, results.table(name, quantity))
            axes.set_xlabel(QUANTITIES[quantity])
        panels[0].set_title(SECTIONS[name].title, loc="left", fontweight="bold")
        panels[0].set_yticks(range(len(cases)), cases)
        panels[0].set_ylabel(_AXES[name], fontsize=8)
        panels[0].invert_yaxis()
        panels[1].legend(
            loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False, fontsize=8
        ).set_in_layout(False)
    card = results.environment.get("GPU")
    chart.suptitle(f"Time in bf16 on {card} (shorter is better)")
    keep_copy(path)
    chart.savefig(path, dpi=160)


def _panel(axes: Axes, cases: list[str], columns: dict[str, dict[str, float]]) -> None:
    bars = {label: column for label, column in columns.items() if label != FLOOR}
    height = 0.8 / max(len(bars), 1)
    for place, (label, column) in enumerate(bars.items()):
        shown = [case for case in cases if case in column]
        drawn = axes.barh(
            [cases.index(case) + (place + 0.5) * height - 0.4 for case in shown],
            [column[case] for case in shown],
            height,
            label=label,
            color=_COLOURS.get(label, _PEER_COLOUR),
            edgecolor="white",
        )
        ours = {} if label == OURS else columns.get(OURS, {})
        texts = [figure(column[case], ours.get(case)) for case in shown]
        axes.bar_label(drawn, texts, padding=3, fontsize=8)
    floors = {cases.index(case): ms for case, ms in columns.get(FLOOR, {}).items() if case in cases}
    axes.vlines(
        list(floors.values()),
        [row - 0.44 for row in floors],
        [row + 0.44 for row in floors],
        color="black",
        linewidth=1,
        label="memory floor" if floors else "",
    )
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
