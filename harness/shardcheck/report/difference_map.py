"""The HTML report's heat map of distances from the reference, by parameter and step.

Rows and columns are merged until the map fits on one screen. A merged cell shows its worst value.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardcheck.data.names import pattern_of
from shardcheck.data.quantities import counted
from shardcheck.report.charts import CHARACTER_WIDTH, WIDTH

ROW_HEIGHT = 16
MOST_ROWS = MOST_COLUMNS = 40
LEVELS = {
    "same": "identical",
    "unseen": "not compared",
    "noise": "within tolerance",
    "over": "over tolerance",
    "far": "over 100 times",
}
"""The CSS class and the legend of each kind of cell, from the best to the worst."""

_LONGEST_LABEL = 58


@dataclass(frozen=True)
class Row:
    name: str
    distances: Sequence[float]
    """For each column, in tolerances. NaN where nothing was compared."""

    @property
    def label(self) -> str:
        return self.name if len(self.name) <= _LONGEST_LABEL else f"…{self.name[-_LONGEST_LABEL:]}"

    @property
    def levels(self) -> tuple[str, ...]:
        return tuple(map(_level, self.distances))

    @property
    def first_failure(self) -> float:
        """The index of the first column that is over tolerance, or infinity."""
        return next((at for at, distance in enumerate(self.distances) if distance > 1), math.inf)


@dataclass(frozen=True)
class DifferenceMap:
    rows: list[Row]
    """The rows that fail earliest come first, since later errors usually follow from theirs."""
    first_steps: range
    """The first step that each column covers, from 1."""

    def is_origin(self, row: Row) -> bool:
        """Whether the row fails, and no other row fails earlier."""
        return math.isfinite(row.first_failure) and row.first_failure == self.rows[0].first_failure

    @property
    def left(self) -> int:
        """The x coordinate of the first column, to the right of the labels."""
        return round(max(len(row.label) for row in self.rows) * CHARACTER_WIDTH + 12)

    @property
    def cell_width(self) -> float:
        return round(min((WIDTH - self.left) / (len(self.first_steps) or 1), 80), 1)


def difference_map(differences: Mapping[str, Sequence[float]]) -> DifferenceMap:
    count = max(map(len, differences.values()))
    stride = math.ceil(count / MOST_COLUMNS) or 1
    rows = []
    for name, values in differences.items():
        rows.append(Row(name, [_worst(values[at : at + stride]) for at in range(0, count, stride)]))
    shown = sorted(_limited(_folded(rows)), key=lambda row: row.first_failure)
    return DifferenceMap(shown, range(1, count + 1, stride))


def _folded(rows: list[Row]) -> list[Row]:
    """A parameter that looks the same in every layer becomes one row, as in `layers.*.bias`."""
    families: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        families[pattern_of(row.name)].append(row)
    folded = []
    for pattern, family in families.items():
        is_alike = len(family) > 1 and len({row.levels for row in family}) == 1
        folded += [_merged(pattern, family)] if is_alike else family
    return folded


def _limited(rows: list[Row]) -> list[Row]:
    """Keeps the rows that fail earliest and worst, and merges all the others into one."""
    if len(rows) <= MOST_ROWS:
        return rows
    ranked = sorted(rows, key=lambda row: (-row.first_failure, _badness(_worst(row.distances))))
    others = ranked[: -(MOST_ROWS - 1)]
    hidden = {row.name for row in others}
    rest = _merged(f"({counted(len(others), 'other')})", others)
    return [*(row for row in rows if row.name not in hidden), rest]


def _merged(name: str, rows: Iterable[Row]) -> Row:
    columns = zip(*(row.distances for row in rows), strict=True)
    return Row(name, [_worst(column) for column in columns])


def _worst(distances: Iterable[float]) -> float:
    return max(distances, key=_badness, default=math.nan)


def _badness(distance: float) -> tuple[int, float]:
    return list(LEVELS).index(_level(distance)), 0 if math.isnan(distance) else distance


def _level(distance: float) -> str:
    if math.isnan(distance):
        return "unseen"
    bounds = {"same": 0, "noise": 1, "over": 100}
    return next((level for level, bound in bounds.items() if distance <= bound), "far")
