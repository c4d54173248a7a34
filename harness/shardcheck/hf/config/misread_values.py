"""Finds the lines of a config that the library reads differently from how a person does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardcheck.errors import closest
from shardcheck.hf.config import launcher
from shardcheck.hf.config.document import CURLY_QUOTES, ODD_SPACES, Document, Entry, Key
from shardcheck.hf.config.formats import ACCELERATE, REMOVED, ConfigFormat, edited, value_at
from shardcheck.hf.config.settings import Data, Settings

_KEYS_THAT_TAKE_NO = ("distributed_type", "mixed_precision", "dynamo_backend")
"""The keys for which `no` is a word and not a boolean."""


@dataclass(frozen=True)
class Misreading:
    """A line that does not mean to the library what its author meant."""

    line: int
    cause: str
    fix: str
    key: Key | None = None
    meant: object = REMOVED
    """The value that was meant at `key`."""
    fatal: bool = False
    """Training cannot start, whether or not the launcher notices."""
    recoverable: bool = False
    """The library would raise, but the meaning is clear, so the check goes on with `meant`."""


def find_misreadings(document: Document, fmt: ConfigFormat, data: Data) -> list[Misreading]:
    """`data` is the file's data after flags. A value that a flag replaced is not examined."""
    last_entries = {entry.key: entry for entry in document.entries}
    found = [*_duplicates(document, last_entries), *_stray_keys(document, fmt)]
    in_force = []
    for key, entry in last_entries.items():
        value = value_at(data, key)
        if value is not REMOVED and value is value_at(document.data, key):
            in_force.append(entry)
            if misreading := _misread_value(entry, fmt, data):
                found.append(misreading)
    found += _quoted_values(in_force, fmt, corrected(data, found))
    return sorted(found, key=lambda misreading: misreading.line)


def corrected(data: Data, misreadings: Iterable[Misreading]) -> Data:
    """A copy of `data` with the values that were meant."""
    for misreading in misreadings:
        if misreading.key:
            data = edited(data, misreading.key, misreading.meant)
    return data


def _duplicates(document: Document, last_entries: dict[Key, Entry]) -> Iterator[Misreading]:
    for entry in document.entries:
        last = last_entries[entry.key]
        if last is not entry:
            cause = f"{entry.key[-1]} is a duplicate key, and only line {last.line} counts"
            yield Misreading(entry.line, cause, "keep one of them.")


def _stray_keys(document: Document, fmt: ConfigFormat) -> Iterator[Misreading]:
    """Top-level keys that accelerate refuses: FSDP keys that are not indented, and typos."""
    if fmt is not ACCELERATE:
        return
    known = launcher.top_level_keys()
    stray = [str(name) for name in document.data if name not in known]
    block_keys = fmt.known_keys()
    unindented = [name for name in stray if closest(name, [*known, *block_keys]) in block_keys]
    if unindented:
        yield _lost_indentation(document, unindented)
    for name in stray:
        if name not in unindented:
            guess = closest(name, known)
            yield Misreading(
                document.locate((name,)).line,
                f"accelerate refuses the unknown key {name}",
                f"did you mean {guess}?" if guess else "remove it.",
                fatal=True,
            )


def _lost_indentation(document: Document, names: list[str]) -> Misreading:
    first = names[0].strip(ODD_SPACES + " ")
    block = "parallelism_config" if first.startswith("parallelism") else "fsdp_config"
    who = f"{first} has" if len(names) == 1 else f"{first} and {len(names) - 1} more have"
    why = "" if first == names[0] else ": a non-breaking space does not indent"
    return Misreading(
        document.locate((names[0],)).line,
        f"{who} lost the indentation under `{block}:`{why}",
        f"indent the keys of `{block}:` by two plain spaces.",
        fatal=True,
    )


def _misread_value(entry: Entry, fmt: ConfigFormat, data: Data) -> Misreading | None:
    name, value = entry.key[-1], value_at(data, entry.key)
    names_classes = name.endswith("transformer_layer_cls_to_wrap")
    if entry.text and set(entry.text) & set(CURLY_QUOTES):
        meant = entry.text.strip(CURLY_QUOTES + "'\"")
        cause = f"the curly quotes in {entry.text} are read as part of the value of {name}"
        fix = f"write {name}: '{meant}', with straight quotes."
        return Misreading(entry.line, cause, fix, entry.key, meant, fatal=names_classes)
    if name in _KEYS_THAT_TAKE_NO and value is False:
        meant = "no" if name == "mixed_precision" else "NO"
        cause = f"YAML reads the unquoted {entry.text} of {name} as the boolean false"
        fix = f"write {name}: '{meant}'."
        if name == "distributed_type":
            fix = f"write {name}: FSDP to shard, or {name}: 'NO'."
        return Misreading(entry.line, cause, fix, entry.key, meant)
    return _class_list(entry, value, fmt, data) if names_classes else None


def _class_list(entry: Entry, value: object, fmt: ConfigFormat, data: Data) -> Misreading | None:
    """Finds the spaces and brackets that the library leaves in the names of classes to wrap."""
    settings = fmt.attempt(data)
    if not isinstance(settings, Settings):
        return None
    wrong = [name for name in settings.classes if not name.isidentifier()]
    if not wrong:
        return None
    names = [name.strip("[]'\" ") for name in settings.classes]
    how = "keeps the brackets of a list" if isinstance(value, list) else "splits at commas alone"
    cause = f"{fmt.library} {how}, so it looks for a class named {wrong[0]!r}"
    fix = f"write {','.join(filter(None, names)) or 'the class names'} with no spaces or brackets."
    return Misreading(entry.line, cause, fix, fatal=True)


def _quoted_values(entries: list[Entry], fmt: ConfigFormat, data: Data) -> Iterator[Misreading]:
    """Finds the quoted numbers and booleans whose quotes change the library's settings."""
    meant: dict[Entry, int | bool] = {}
    for entry in entries:
        if (value := _unquoted(entry)) is not None:
            meant[entry] = value
            data = edited(data, entry.key, value)
    settings = fmt.attempt(data)
    if not isinstance(settings, Settings):
        return
    for entry, value in meant.items():
        as_written = fmt.attempt(edited(data, entry.key, entry.text))
        if as_written != settings:
            refused, plain = isinstance(as_written, Exception), str(value).lower()
            cause = f"{fmt.library} takes the quoted {entry.text!r} of {entry.key[-1]} for text"
            cause += ", and would not start" if refused else f", not for {plain}"
            fix = f"write {plain} without quotes."
            yield Misreading(entry.line, cause, fix, entry.key, value, recoverable=refused)


def _unquoted(entry: Entry) -> int | bool | None:
    """The number or the boolean inside the entry's quotes, if there is one."""
    text = (entry.text or "").lower() if entry.quoted else ""
    is_number = text.isdecimal() and len(text) < 20
    return int(text) if is_number else {"true": True, "false": False}.get(text)
