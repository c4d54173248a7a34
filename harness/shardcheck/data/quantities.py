"""Sizes and counts, as people write them."""

import re

from shardcheck.errors import BadInput

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(ib|i|b)?|b)", re.IGNORECASE | re.ASCII)


def format_bytes(nbytes: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {unit}"
    return f"{nbytes} B"


def format_apart(first: int, second: int) -> tuple[str, str]:
    """Formats two sizes, in bytes if rounding would make them look equal."""
    if format_bytes(first) == format_bytes(second):
        return f"{first:,} B", f"{second:,} B"
    return format_bytes(first), format_bytes(second)


def format_count(count: int) -> str:
    for size, unit in ((10**9, "B"), (10**6, "M")):
        if count >= size:
            return f"{count / size:.2f}{unit}"
    return f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def parse_size(size: str | int) -> int:
    """`80GiB` and `80g` are powers of 1024, as in Docker; `80GB` is a power of 1000."""
    nbytes = size if isinstance(size, int) and not isinstance(size, bool) else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, suffix = match.groups("")
        base = 1000 if suffix.lower() == "b" else 1024
        power = ("", "k", "m", "g", "t").index(prefix.lower())
        nbytes = round(float(number) * base**power)
    elif isinstance(size, str) and re.fullmatch(r"[0-9]{5,20}", size):
        nbytes = int(size)  # A shorter bare number, such as 80, more likely lacks its unit.
    if nbytes <= 0:
        raise BadInput(f"{size!r} is not a size.", "give a number and a unit, as in 80GiB or 80GB.")
    return nbytes
