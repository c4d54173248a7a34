"""Loads a YAML or JSON file within size limits, and remembers the line of each key."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from shardcheck.data.finding import Finding, Location
from shardcheck.errors import BadInput

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
MAX_VALUES = 1_000

Key = tuple[str, ...]
"""The path to a value, such as ("fsdp_config", "fsdp_version")."""

CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
ODD_SPACES = "\u00a0\u2007\u202f\u3000\u200b"
"""Characters that a paste from a web page leaves, and that YAML and JSON do not take for spaces."""

config_warning = partial(Finding, check="config", severity="warning")


@dataclass(frozen=True)
class Entry:
    """A key as it was written."""

    key: Key
    line: int
    text: str | None
    """The value without quotes, unless that is a list or a mapping."""
    quoted: bool


@dataclass(frozen=True)
class Document:
    """A parsed file. `entries` has every key in order, duplicates included."""

    path: str
    data: Any
    entries: tuple[Entry, ...]
    is_json: bool
    encoding: str | None
    """None for a file that is not valid Unicode, of which only comments and accents were lost."""
    flags: frozenset[Key] = frozenset()
    """The keys that a flag of `accelerate launch` sets, in place of a line of the file."""

    def origin(self, key: Key) -> Location | None:
        """The line that sets `key`; None if a flag does."""
        return None if key in self.flags else self.locate(key)

    def locate(self, key: Key) -> Location:
        """The line of `key`. Of duplicates, the parsers keep the last."""
        lines = [entry.line for entry in self.entries if entry.key == key]
        return Location(self.path, max(lines, default=1))


def load_document(path: str | Path) -> Document:
    name = str(path)
    raw = _read(Path(path))
    encoding = json.detect_encoding(raw)  # Recognises UTF-8, UTF-16 and UTF-32, in YAML too.
    decoded = raw.decode(encoding, errors="replace")
    text = decoded.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise BadInput(f"{name} is not a text file.", "give an accelerate YAML or a Trainer JSON.")
    if not text.strip():
        raise BadInput(f"{name} is empty.", "give an accelerate YAML or a Trainer JSON.")
    lost_bytes = encoding == "utf-8" and decoded.encode() != raw
    if lost_bytes:
        _require_only_accents_lost(name, text)
    suffix = Path(path).suffix.lower()
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip()[:1] == "{")
    data, entries = (_parse_json if is_json else _parse_yaml)(name, text)
    return Document(name, data, entries, is_json, None if lost_bytes else encoding)


def _read(path: Path) -> bytes:
    fix = "give the path of an accelerate YAML or a Trainer fsdp_config JSON."
    try:
        if not path.is_file():
            raise BadInput(f"{path} {'is not a file' if path.exists() else 'does not exist'}.", fix)
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", fix) from None
    if len(raw) > MAX_BYTES:
        raise BadInput(f"{path} is over 1 MB, far more than any config.", fix)
    return raw


def _require_only_accents_lost(name: str, text: str) -> None:
    """An accent that was not decoded is harmless. A quote or a space changes what the line says."""
    for number, line in enumerate(text.split("\n"), start=1):
        if re.search("(?<![\\w\ufffd])\ufffd", line.partition("#")[0]):
            raise BadInput(
                f"{name}:{number}: this line has a character that is not saved as UTF-8, "
                "such as an accent, a curly quote or a non-breaking space.",
                "save the file as plain UTF-8, with straight quotes and plain spaces.",
            )


def _parse_yaml(name: str, text: str) -> tuple[Any, tuple[Entry, ...]]:
    try:
        entries = _entries_of(name, text)
        return yaml.safe_load(text), entries
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        if isinstance(error, yaml.constructor.ConstructorError):
            raise BadInput(
                f"{name}:{marks[0]}: accelerate loads plain values only: {error.problem}.",
                "write a plain number, word or list there.",
            ) from None
        raise _syntax_error(name, text, marks, "YAML", str(error.problem)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _syntax_error(name, text, [line], "YAML", "it has a control character") from None
    except BadInput:
        raise
    except (ValueError, LookupError, AttributeError) as error:
        # PyYAML lets the errors of its converters through, as for the date 2024-13-45.
        raise BadInput(f"{name} has a value that YAML cannot load: {error}.", "quote it.") from None


def _parse_json(name: str, text: str) -> tuple[Any, tuple[Entry, ...]]:
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise _syntax_error(name, text, [error.lineno], "JSON", error.msg) from None
    except (RecursionError, ValueError):
        raise _too_big(name, 1, "its nesting or its numbers blow up") from None
    # `json` reports no line numbers, but JSON without tabs is valid YAML, and PyYAML does.
    try:
        return data, _entries_of(name, text.replace("\t", " "))
    except yaml.YAMLError:
        return data, ()


def _entries_of(name: str, text: str) -> tuple[Entry, ...]:
    _require_small(name, text)
    return tuple(_walk(yaml.compose(text, yaml.SafeLoader), ()))


def _walk(node: yaml.Node | None, parent: Key) -> Iterator[Entry]:
    if not isinstance(node, yaml.MappingNode):
        return
    for name, value in node.value:
        key = (*parent, str(name.value))
        line = name.start_mark.line + 1
        if isinstance(value, yaml.ScalarNode):
            yield Entry(key, line, value.value, quoted=bool(value.style))
        else:
            yield Entry(key, line, None, quoted=False)
            yield from _walk(value, key)


def _require_small(name: str, text: str) -> None:
    """Counts the values that the file's aliases expand to, without building any of them."""
    count = 0
    sizes: dict[str | None, int] = {}  # The number of values under each anchor.
    unclosed: list[tuple[str | None, int]] = []  # Each open collection's anchor and `count`.
    events: Iterator[Any] = yaml.parse(text, yaml.SafeLoader)
    for event in events:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = count - start
        is_alias = isinstance(event, yaml.AliasEvent)
        if isinstance(event, yaml.NodeEvent):
            count += sizes.get(event.anchor, 1) if is_alias else 1
        if len(unclosed) > MAX_DEPTH:
            raise _too_big(name, line, f"it is nested more than {MAX_DEPTH} deep")
        if count > MAX_VALUES:
            what = "its aliases expand to" if is_alias else "it holds"
            raise _too_big(name, line, f"{what} more than {MAX_VALUES:,} values")


def _too_big(name: str, line: int, why: str) -> BadInput:
    return BadInput(
        f"{name}:{line}: this is no FSDP config: {why}.",
        "give an accelerate YAML or a Trainer fsdp_config JSON.",
    )


def _syntax_error(name: str, text: str, near: list[int], language: str, problem: str) -> BadInput:
    """Parsers say where they gave up; the characters on that line usually say why."""
    lines = text.split("\n")
    for number in [*near, max(1, near[0] - 1)]:
        if mistake := _common_mistake(lines[number - 1], "\n".join(lines[:number]), language):
            cause, fix = mistake
            return BadInput(f"{name}:{number}: {cause}.", fix)
    return BadInput(
        f"{name}:{near[0]}: this is not valid {language}: {problem}.",
        "check the indentation, quotes and punctuation of this line and the one above.",
    )


def _common_mistake(line: str, so_far: str, language: str) -> tuple[str, str] | None:
    """The cause and the fix, if `line` has a mistake that is typical of pasted text."""
    code = line.partition("#")[0]
    if line.lstrip().startswith("```"):
        return f"a Markdown fence is not {language}", "remove the lines that start with ```."
    if any(quote in code for quote in CURLY_QUOTES):
        return f"curly quotes are not quotes in {language}", "retype them as straight quotes."
    if any(space in code for space in ODD_SPACES):
        return f"a non-breaking space is not a space in {language}", "retype it as a plain space."
    if language == "YAML":
        return ("YAML does not allow a tab here", "use spaces.") if "\t" in code else None
    if "#" in line or "//" in line or "/*" in line:
        return "JSON has no comments", "remove the comment."
    if "".join(so_far.split()).rstrip(",").endswith((",}", ",]")):
        return "JSON allows no comma before a closing bracket", "remove the last comma."
    if "'" in line or any(word in line for word in ("True", "False", "None")):
        return "this is Python, not JSON", "use double quotes, and true, false and null."
    return None
