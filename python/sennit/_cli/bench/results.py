"""What a run found, and its JSON file."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .files import replace_text

FLOOR = "floor"

_NAMES = "section", "case", "implementation"
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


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


@dataclass
class Results:
    environment: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)

    def table(self, section: str, quantity: str) -> dict[str, dict[str, float]]:
        """Values by implementation, then by case."""
        columns: dict[str, dict[str, float]] = {}
        for each in self.measurements:
            if each.section == section and quantity in each.values:
                columns.setdefault(each.implementation, {})[each.case] = each.values[quantity]
        return columns

    def save(self, path: Path) -> None:
        replace_text(path, json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = _checked(json.loads(path.read_bytes(), parse_int=float), dict, "the file")
            environment = _checked(saved.get("environment"), dict, "environment")
            rows = _checked(saved.get("measurements"), list, "measurements")
            return cls(
                {name: _checked(text, str, name) for name, text in environment.items()},
                [_measurement(row, f"measurement {n}") for n, row in enumerate(rows, 1)],
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold benchmark results: {error}") from error


def _measurement(row: Any, place: str) -> Measurement:
    recorded = _checked(row, dict, place).pop("recorded", False)
    names = [_checked(row.get(key), str, f"{key} of {place}") for key in _NAMES]
    found, place = Measurement(**row), f"{place} ({', '.join(names)})"
    for quantity, value in _checked(found.values, dict, f"values of {place}").items():
        if not (isinstance(value, float) and 0 < value < math.inf):
            raise ValueError(f"{quantity} of {place} is {_shown(value)}: expected a number above 0")
    for route in _checked(found.routes, list, f"routes of {place}"):
        _checked(route, str, f"a route of {place}")
    _checked(found.problem or "", str, f"problem of {place}")
    if recorded:  # a figure that the file took from another run must not pass for one of this run
        found.implementation += " (recorded)"
    return found


def _checked(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} is {_shown(value)}: expected {_KINDS[kind]}")
    return value


def _shown(value: object) -> str:
    return f"{json.dumps(value):.60}"
