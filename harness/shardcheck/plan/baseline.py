"""Reads and writes a baseline: sorted JSON of a plan, with nothing that depends on the machine."""

import json
import re
from dataclasses import asdict, dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from shardcheck.data.parallelism import KINDS, Parallelism
from shardcheck.data.plan import NAME_LISTS, Plan, Traffic, UnitGroup
from shardcheck.errors import BadInput
from shardcheck.options import Workload
from shardcheck.plan.describe import in_tree_order

VERSION = 2
"""Version 1 has no `checkpointed`, and differs as `migrated` and `Gate.adapted` say."""

_WITHOUT_RESHARDING = {"FULL_SHARD": "SHARD_GRAD_OP", "HYBRID_SHARD": "_HYBRID_SHARD_ZERO2"}
_CONFLICT_MARK = re.compile(r"^(<{7}|={7}|>{7}|\|{7})", re.MULTILINE)
_LARGEST_FILE = 2**24

T = TypeVar("T")


@dataclass(frozen=True)
class Peak:
    """The predicted peaks of one rank's memory, and the workload that they are for."""

    workload: Workload
    loading_bytes: int
    running_bytes: int
    margin_percent: float = 5
    """How far a peak may rise before the check fails. Users may edit it in the file."""


@dataclass(frozen=True)
class Baseline:
    plan: Plan
    peak: Peak | None = None
    version: int = VERSION


def migrated(recorded: Baseline, current: Plan) -> Plan:
    """The recorded plan, in the terms of `current`.

    In version 1, `run` names a root of FSDP2 as if it resharded after forward. The file does not
    say which command wrote it, but a root that really stops resharding also gathers less often.
    """
    if recorded.version == VERSION:
        return recorded.plan
    roots = {group.name: group.strategy for group in current.units if not group.depth}
    units = []
    for group in recorded.plan.units:
        renamed = group.strategy
        for old, new in _WITHOUT_RESHARDING.items():
            renamed = renamed.replace(f"FSDP2 {old}", f"FSDP2 {new}")
        is_renamed = roots.get(group.name) == renamed
        units.append(replace(group, strategy=renamed) if is_renamed else group)
    return replace(recorded.plan, units=tuple(units))


def serialize(baseline: Baseline) -> str:
    plan = baseline.plan
    document = {
        "version": baseline.version,
        "ranks": plan.world_size,
        "parameters": plan.parameters,
        "collectives": asdict(plan)["collectives"],
        "checkpointed": plan.checkpointed,
        "units": {group.name: _group_to_json(group) for group in plan.units},
        **{name: sorted(getattr(plan, name)) for name in NAME_LISTS},
    }
    if plan.parallelism.splits_the_model:
        document["mesh"] = dict(plan.parallelism.mesh)
        document["parallelism"] = list(plan.parallelism.kinds)
    if peak := baseline.peak:
        chosen = {name: value for name, value in asdict(peak.workload).items() if value}
        document["memory"] = {**asdict(peak), "workload": chosen}
    return json.dumps(document, indent=2, sort_keys=True) + "\n"


def _group_to_json(group: UnitGroup) -> dict[str, object]:
    return {
        "class": group.kind,
        "count": group.count,
        "parameters": group.parameters,
        "precision": group.precision,
        "strategy": group.strategy,
    }


def read(path: Path) -> Baseline | None:
    """None if there is no such file. Raises `BadInput` if the file is not a usable baseline."""
    try:
        if not path.exists():
            return None
        if not path.is_file():
            raise BadInput(f"The baseline {path} is not a file.", "give the path of a file.")
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise BadInput(
            f"The baseline {path} cannot be read: {error.strerror}.", "check its permissions."
        ) from None
    if len(data) > _LARGEST_FILE:
        raise BadInput(
            f"The baseline {path} is too large: a baseline has at most {_LARGEST_FILE >> 20} MiB.",
            "check that the path names a baseline; if so, delete it and record it again.",
        )
    try:
        return _parse(data.decode(json.detect_encoding(data)), path)
    except BadInput:  # It is a ValueError too, and already has a precise message.
        raise
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"The baseline {path} is damaged, or is not a baseline: {error}.",
            "restore it from version control, or delete it and record it again.",
        ) from None


def _parse(text: str, path: Path) -> Baseline:
    if mark := _CONFLICT_MARK.search(text):
        line = text.count("\n", 0, mark.start()) + 1
        raise BadInput(
            f"The baseline {path} has merge-conflict marks, from line {line}.",
            "keep either side, or delete the file; then record it again.",
        )
    if not text.strip():
        raise ValueError("it is empty")
    document = json.loads(text, object_pairs_hook=_without_duplicates)
    version = _field(document, "version", int)
    if version > VERSION:
        raise BadInput(
            f"The baseline {path} comes from a newer version of shardcheck: its format is "
            f"{version}, and this version reads up to {VERSION}.",
            "upgrade shardcheck.",
        )
    if version < 1:
        raise ValueError(f"no format has the version {version}")
    known = {"version", "ranks", "parameters", "collectives", "units", "memory", *NAME_LISTS}
    if version > 1:
        known.add("checkpointed")
    _require_only(known | {"mesh", "parallelism"}, document)
    peak = _parse_peak(_field(document, "memory", dict)) if "memory" in document else None
    checkpointed = _parse_checkpointed(document) if version > 1 else None
    return Baseline(replace(_parse_plan(document), checkpointed=checkpointed), peak, version)


def _parse_checkpointed(document: dict[str, Any]) -> tuple[str, ...] | None:
    if document.get("checkpointed", []) is None:  # It may be null, but not missing.
        return None
    names = tuple(_field(document, "checkpointed", list))
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a module's name is not text")
    return names


def _parse_plan(document: dict[str, Any]) -> Plan:
    units = [_parse_group(name, entry) for name, entry in _field(document, "units", dict).items()]
    lists: dict[str, Any] = {name: tuple(_field(document, name, list)) for name in NAME_LISTS}
    if not all(isinstance(name, str) for name in chain(*lists.values())):
        raise ValueError("a parameter's name is not text")
    collectives = None
    if document.get("collectives", {}) is not None:  # It may be null, but not missing.
        collectives = {
            kind: Traffic(_field(entry, "calls", int), _field(entry, "bytes", int))
            for kind, entry in _field(document, "collectives", dict).items()
        }
    ranks = _field(document, "ranks", int)
    parameters = _field(document, "parameters", int)
    plan = Plan(ranks, parameters, in_tree_order(units), collectives=collectives, **lists)
    return replace(plan, parallelism=_parse_parallelism(document))


def _parse_parallelism(document: dict[str, Any]) -> Parallelism:
    if document.keys().isdisjoint({"mesh", "parallelism"}):
        return Parallelism()
    kinds, mesh = _field(document, "parallelism", list), _field(document, "mesh", dict)
    if not all(kind in KINDS for kind in kinds):
        raise ValueError(f"'parallelism' may list only {', '.join(KINDS)}")
    return Parallelism(tuple(kinds), {name: _field(mesh, name, int) for name in mesh})


def _parse_group(name: str, entry: object) -> UnitGroup:
    return UnitGroup(
        name,
        kind=_field(entry, "class", str),
        count=_field(entry, "count", int),
        parameters=_field(entry, "parameters", int),
        strategy=_field(entry, "strategy", str),
        precision=_field(entry, "precision", str),
    )


def _parse_peak(entry: dict[str, Any]) -> Peak:
    chosen = _field(entry, "workload", dict)
    _require_only({each.name for each in fields(Workload)}, chosen)
    try:
        workload = Workload(**chosen)
    except BadInput as error:
        raise ValueError(error.cause.rstrip(".")) from None
    margin = entry.get("margin_percent")
    if isinstance(margin, bool) or not (isinstance(margin, int | float) and 0 <= margin < 1e6):
        raise ValueError("'margin_percent' is not a percentage")
    loading, running = _field(entry, "loading_bytes", int), _field(entry, "running_bytes", int)
    return Peak(workload, loading, running, margin)


def _field(entry: object, name: str, kind: type[T]) -> T:
    """`entry[name]`, which must be exactly of type `kind`, and not negative or huge if an int."""
    if not isinstance(entry, dict) or name not in entry:
        raise ValueError(f"{name!r} is missing")
    value = entry[name]
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**63):
        raise ValueError(f"{name!r} cannot be {json.dumps(value)[:40]}")
    return value


def _require_only(known: set[str], entry: dict[str, Any]) -> None:
    if unknown := sorted(set(entry) - known):
        raise ValueError(f"{unknown[0]!r} is not one of its keys")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for name, value in pairs:
        if name in entry:
            raise ValueError(f"{name!r} occurs twice")
        entry[name] = value
    return entry
