"""Finds the lines that the library reads differently from how a person does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardcheck.errors import closest
from shardcheck.hf.config import launcher
from shardcheck.hf.config.document import CURLY_QUOTES, ODD_SPACES, Document, Entry, Key
from shardcheck.hf.config.formats import ACCELERATE, REMOVED, Kind, edited, value_at
from shardcheck.hf.config.settings import Data, Settings

_WORDS = ("distributed_type", "mixed_precision", "dynamo_backend")
"""The keys for which `no` is a word and not a boolean."""


@dataclass(frozen=True)
class Slip:
    line: int
    cause: str
    fix: str
    key: Key | None = None
    meant: object = REMOVED
    """The value that was meant at `key`."""
    fatal: bool = False
    """Training cannot start, whether or not the launcher notices."""
    forgiven: bool = False
    """The library stops at it, but its meaning is beyond doubt, so the check goes on."""


def find_slips(document: Document, kind: Kind, data: Data) -> list[Slip]:
    """`data` is the document's after flags, which may have replaced some of its values."""
    counting = {entry.key: entry for entry in document.entries}
    slips = [*_duplicates(document, counting), *_stray_keys(document, kind)]
    standing = [
        entry
        for key, entry in counting.items()
        if (value := value_at(data, key)) is not REMOVED and value is value_at(document.data, key)
    ]
    slips += filter(None, [_curly(entry) or _misread(entry, kind, data) for entry in standing])
    slips += _quoted(standing, kind, corrected(data, slips))
    return sorted(slips, key=lambda slip: slip.line)


def _duplicates(document: Document, counting: dict[Key, Entry]) -> Iterator[Slip]:
    for entry in document.entries:
        last = counting[entry.key]
        if last is not entry:
            yield Slip(
                entry.line,
                f"{entry.key[-1]} is a duplicate key, and only line {last.line} counts",
                "keep one of them.",
            )


def _stray_keys(document: Document, kind: Kind) -> Iterator[Slip]:
    if kind is not ACCELERATE:
        return
    known = launcher.top_level_keys()
    stray = [str(name) for name in document.data if name not in known]
    block_keys = kind.known_keys()
    loose = [name for name in stray if closest(name, [*known, *block_keys]) in block_keys]
    if loose:
        yield _lost_indentation(document, loose)
    for name in stray:
        if name not in loose:
            guess = closest(name, known)
            yield Slip(
                document.locate((name,)).line,
                f"accelerate refuses the unknown key {name}",
                f"did you mean {guess}?" if guess else "remove it.",
                fatal=True,
            )


def _lost_indentation(document: Document, names: list[str]) -> Slip:
    first = names[0].strip(ODD_SPACES + " ")
    block = "parallelism_config" if first.startswith("parallelism") else "fsdp_config"
    who = f"{first} has" if len(names) == 1 else f"{first} and {len(names) - 1} more have"
    why = "" if first == names[0] else ": a non-breaking space does not indent"
    return Slip(
        document.locate((names[0],)).line,
        f"{who} lost the indentation under `{block}:`{why}",
        f"indent the keys of `{block}:` by two plain spaces.",
        fatal=True,
    )


def _curly(entry: Entry) -> Slip | None:
    if not (entry.text and set(entry.text) & set(CURLY_QUOTES)):
        return None
    meant = entry.text.strip(CURLY_QUOTES + "'\"")
    return Slip(
        entry.line,
        f"the curly quotes in {entry.text} are read as part of the value of {entry.key[-1]}",
        f"write {entry.key[-1]}: '{meant}', with straight quotes.",
        entry.key,
        meant,
        fatal=_names_classes(entry),
    )


def _misread(entry: Entry, kind: Kind, data: Data) -> Slip | None:
    name, value = entry.key[-1], value_at(data, entry.key)
    if name in _WORDS and value is False:
        meant = "no" if name == "mixed_precision" else "NO"
        cause = f"YAML reads the unquoted {entry.text} of {name} as the boolean false"
        fix = f"write {name}: '{meant}'."
        if name == "distributed_type":
            fix = f"write {name}: FSDP to shard, or {name}: 'NO'."
        return Slip(entry.line, cause, fix, entry.key, meant)
    return _class_list(entry, value, kind, data) if _names_classes(entry) else None


def _names_classes(entry: Entry) -> bool:
    return entry.key[-1].endswith("transformer_layer_cls_to_wrap")


def _class_list(entry: Entry, value: object, kind: Kind, data: Data) -> Slip | None:
    settings = kind.attempt(data)
    if not isinstance(settings, Settings):
        return None
    wrong = [name for name in settings.classes if not name.isidentifier()]
    if not wrong:
        return None
    names = [name.strip("[]'\" ") for name in settings.classes]
    how = "keeps the brackets of a list" if isinstance(value, list) else "splits at commas alone"
    return Slip(
        entry.line,
        f"{kind.library} {how}, so it looks for a class named {wrong[0]!r}",
        f"write {','.join(filter(None, names)) or 'the class names'} with no spaces or brackets.",
        fatal=True,
    )


def _quoted(entries: list[Entry], kind: Kind, data: Data) -> Iterator[Slip]:
    """Most quoted numbers and booleans are read as meant; the library is asked about each."""
    meant = {entry: value for entry in entries if (value := _unquoted(entry)) is not None}
    for entry, value in meant.items():
        data = edited(data, entry.key, value)
    settings = kind.attempt(data)
    for entry, value in meant.items() if isinstance(settings, Settings) else ():
        as_written = kind.attempt(edited(data, entry.key, entry.text))
        if as_written != settings:
            refused = isinstance(as_written, Exception)
            yield Slip(
                entry.line,
                f"{kind.library} takes the quoted {entry.text!r} of {entry.key[-1]} for text"
                + (", and would not start" if refused else f", not for {str(value).lower()}"),
                f"write {str(value).lower()} without quotes.",
                entry.key,
                value,
                forgiven=refused,
            )


def _unquoted(entry: Entry) -> int | bool | None:
    text = (entry.text or "").lower() if entry.quoted else ""
    is_number = text.isdecimal() and len(text) < 20
    return int(text) if is_number else {"true": True, "false": False}.get(text)


def corrected(data: Data, slips: Iterable[Slip]) -> Data:
    for slip in slips:
        data = edited(data, slip.key, slip.meant) if slip.key else data
    return data
