"""Reads a config file as accelerate or Trainer would."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shardcheck.data.finding import Finding, Location
from shardcheck.errors import BadInput
from shardcheck.hf.config import notes
from shardcheck.hf.config.document import Document, load_document
from shardcheck.hf.config.formats import ACCELERATE, Kind, edited, kind_of
from shardcheck.hf.config.ignored_keys import ignored_key_finding
from shardcheck.hf.config.key_effects import ignored_keys, rejection
from shardcheck.hf.config.launch_config import LaunchConfig, shape_of
from shardcheck.hf.config.misread_values import Slip, corrected, find_slips
from shardcheck.hf.config.settings import Data, Settings
from shardcheck.hf.policy import require_choices
from shardcheck.parallel.wrapping import class_names

_TYPE = ("distributed_type",)


def read_config(
    path: str | Path,
    *,
    fsdp: int | None = None,
    wrap: Sequence[str] = (),
    min_params: int | None = None,
    precision: str | None = None,
    world_size: int | None = None,
) -> LaunchConfig:
    """The keyword arguments are the command line's flags, which override the file."""
    classes = class_names(wrap)
    require_choices(fsdp, precision, classes, min_params)
    document = load_document(path)
    kind = kind_of(document)
    data = kind.with_flags(document.data, fsdp, classes, min_params)
    if kind is ACCELERATE and fsdp:
        data = edited(data, _TYPE, "FSDP")
    mixed_precision = "no" if precision == "fp32" else precision
    if kind is ACCELERATE and mixed_precision:
        data = edited(data, ("mixed_precision",), mixed_precision)

    slips = find_slips(document, kind, data)
    data = corrected(data, [slip for slip in slips if slip.forgiven])
    settings = _accepted(document, kind, data, slips)
    findings = list(_slip_findings(document, slips))
    if settings.version is not None:
        keys = ignored_keys(kind, data, settings)
        findings += [ignored_key_finding(document, kind, data, settings, key) for key in keys]
    elif all(slip.key != _TYPE for slip in slips):
        findings.append(_fsdp_off(document))
    if mixed_precision:  # Trainer's file has no key for it.
        settings = replace(settings, precision=mixed_precision)

    ranks = world_size or shape_of(settings).scaled_down().ranks
    flags = {"fsdp": fsdp, "wrap": ",".join(classes), "min-params": min_params}
    read_as = (
        *_overrides(**flags, precision=precision),
        *notes.effective_settings(kind.library, settings),
    )
    limits = (*notes.left_out(settings), *notes.encoding(document, kind.library))
    return LaunchConfig(
        path=document.path,
        kind=kind.name,
        data=data,
        settings=settings,
        world_size=ranks,
        notes=(*read_as, *notes.scaling(settings, ranks), *limits, *notes.needing_gpus(settings)),
        full_size_notes=(*read_as, *limits),
        file_notes=limits,
        findings=tuple(findings),
        classes_at=None if classes else _classes_at(document),
    )


def _accepted(document: Document, kind: Kind, data: Data, slips: list[Slip]) -> Settings:
    outcome = kind.attempt(data)
    fatal = any(slip.fatal for slip in slips)
    if isinstance(outcome, Settings) and not fatal:
        return outcome
    # The slips are to blame only if the file is accepted without them.
    meant = corrected(data, slips)
    if not fatal and isinstance(error := kind.attempt(meant), Exception):
        raise rejection(document, kind, meant, error)
    raise BadInput(
        "\n".join(f"{document.path}:{slip.line}: {slip.cause}." for slip in slips),
        " Also, ".join(dict.fromkeys(slip.fix for slip in slips)),
    )


def _slip_findings(document: Document, slips: list[Slip]) -> Iterator[Finding]:
    for slip in slips:
        yield Finding(
            check="config",
            severity="warning",
            cause="misread-value",
            message=slip.cause,
            fix=slip.fix,
            location=Location(document.path, slip.line),
        )


def _fsdp_off(document: Document) -> Finding:
    """A warning. Only the run can say that nothing is sharded: a script may apply FSDP itself."""
    return Finding(
        check="config",
        severity="warning",
        cause="fsdp-off",
        message="The config leaves FSDP off\n"
        "Its distributed_type is not FSDP, so accelerate reads no key under fsdp_config.",
        fix="set distributed_type: FSDP.",
        location=document.locate(_TYPE),
    )


def _overrides(**flags: object) -> Iterator[str]:
    if given := [f"--{flag} {value}" for flag, value in flags.items() if value]:
        yield f"The config is overridden by {' '.join(given)}."


def _classes_at(document: Document) -> Location | None:
    keys = [entry.key for entry in document.entries if entry.key[-1].endswith("cls_to_wrap")]
    return document.locate(keys[-1]) if keys else None
