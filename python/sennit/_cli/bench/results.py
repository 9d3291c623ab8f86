"""What a run found, and its JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

FLOOR = "floor"


@dataclass
class Measurement:
    """One implementation on one case. The names in `values` end in their units."""

    section: str
    case: str
    implementation: str
    values: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # as text, since JSON has no NaN
    routes: list[str] = field(default_factory=list)
    problem: str | None = None
    recorded: bool = False

    @property
    def label(self) -> str:
        return f"{self.implementation} (recorded)" if self.recorded else self.implementation


@dataclass
class Results:
    environment: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)

    def table(self, section: str, quantity: str) -> dict[str, dict[str, float]]:
        """Values by implementation, then by case. The floor comes last."""
        columns: dict[str, dict[str, float]] = {}
        for each in sorted(self.measurements, key=lambda each: each.implementation == FLOOR):
            if each.section == section and quantity in each.values:
                columns.setdefault(each.label, {})[each.case] = each.values[quantity]
        return columns

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            measurements = [Measurement(**each) for each in saved["measurements"]]
            return cls(dict(saved["environment"]), measurements)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold benchmark results: {error!r}") from error
