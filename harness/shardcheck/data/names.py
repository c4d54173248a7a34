"""Writes names that differ only in their indices as one: `layers.*.mlp`, `layers.{0-3,7}.mlp`."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

# A whole component of a name that is a number, `*`, or ranges such as `{0-3,7}`.
_INDEX = re.compile(r"(?<![^. ])(?:\d+|\*|\{[\d,-]+\})(?![^. ])", re.ASCII)

Indices = tuple[int, ...]


def pattern_of(name: str) -> str:
    """A name, folded or not, with `*` for each of its indices."""
    return _INDEX.sub("*", name)


def natural_order(name: str) -> list[str]:
    """A sort key that puts `layers.2` before `layers.10`."""
    return [piece.zfill(12) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]


class Folder:
    """Folds names. `everything` is all the model's names: `*` is used only for all the indices."""

    def __init__(self, everything: Iterable[str]) -> None:
        self._everything = _by_pattern(everything)

    def fold(self, names: Iterable[str]) -> dict[str, int]:
        """The folded names, sorted, each with the number of names that it stands for."""
        folded: dict[str, int] = {}
        for pattern, rows in _by_pattern(names).items():
            if len(rows) > 1 and rows == self._everything.get(pattern):
                folded[pattern] = len(rows)
                continue
            for columns in _products(sorted(rows)):
                folded[_fill(pattern, columns)] = math.prod(map(len, columns))
        return dict(sorted(folded.items(), key=lambda item: natural_order(item[0])))


def _by_pattern(names: Iterable[str]) -> dict[str, set[Indices]]:
    """For each pattern, one row of indices for each name. A folded name is its own pattern."""
    rows: dict[str, set[Indices]] = defaultdict(set)
    for name in names:
        indices = _INDEX.findall(name)
        if all(index.isdigit() for index in indices):
            rows[pattern_of(name)].add(tuple(map(int, indices)))
        else:
            rows[name].add(())
    return rows


def _products(rows: Sequence[Indices]) -> Iterator[tuple[Indices, ...]]:
    """Splits sorted rows of indices into Cartesian products, each given as its columns' values.

    The rows (0, 0), (0, 1), (1, 0), (1, 1), (2, 0) give {0, 1} x {0, 1} and {2} x {0}.
    """
    if not rows[0]:
        yield ()
        return
    firsts: dict[tuple[Indices, ...], list[int]] = defaultdict(list)
    for first, same in itertools.groupby(rows, key=lambda row: row[0]):
        for rest in _products([row[1:] for row in same]):
            firsts[rest].append(first)
    for rest, values in firsts.items():
        yield (tuple(values), *rest)


def _fill(pattern: str, columns: Sequence[Indices]) -> str:
    texts = map(_as_ranges, columns)
    return _INDEX.sub(lambda match: next(texts, match[0]), pattern)


def _as_ranges(values: Indices) -> str:
    if len(values) == 1:
        return str(values[0])
    firsts = [value for value in values if value - 1 not in values]
    lasts = [value for value in values if value + 1 not in values]
    ranges = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return "{" + ",".join(ranges) + "}"
