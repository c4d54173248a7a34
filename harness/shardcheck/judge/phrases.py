"""Pieces of the sentences in findings."""

from collections.abc import Collection, Iterable

from shardcheck.data.finding import Location


def subject(names: Collection[str], singular: str = "", plural: str = "") -> str:
    """Names as a subject, with the verb that fits: `a is`, `a and b are`, `a and 20 more are`."""
    first, *others = (name or "the root" for name in names)
    if not others:
        return f"{first} {singular}".rstrip()
    rest = others[0] if len(others) == 1 else f"{len(others)} more"
    return f"{first} and {rest} {plural}".rstrip()


def listed(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def ranks_named(ranks: Collection[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {listed(ranks)}"


def at(location: Location | None) -> str:
    return f" at {location}" if location else ""
