"""Reads a config file as accelerate or Trainer would."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardcheck.data.finding import Finding, Location
from shardcheck.errors import BadInput
from shardcheck.hf.config import notes
from shardcheck.hf.config.document import Document, Key, config_warning, load_document
from shardcheck.hf.config.formats import ACCELERATE, REMOVED, ConfigFormat, edited, format_of
from shardcheck.hf.config.key_effects import ignored_key_warnings, rejection
from shardcheck.hf.config.launch_config import LaunchConfig, mesh_of
from shardcheck.hf.config.misread_values import Misreading, corrected, find_misreadings
from shardcheck.hf.config.settings import Data, Settings
from shardcheck.hf.policy import require_choices
from shardcheck.judge.causes.static import FSDP_OFF, MISREAD_VALUE
from shardcheck.parallel.wrapping import class_names

_DISTRIBUTED_TYPE = ("distributed_type",)
_NO_FILE = Document("the launch line", {"distributed_type": "MULTI_GPU"}, (), False, "utf-8")
_FLAGS_LEAVE_FSDP_OFF = config_warning(
    cause=FSDP_OFF.id,
    message="The launch line leaves FSDP off\nSo accelerate reads none of the FSDP settings.",
    fix="pass --use_fsdp, and neither --multi_gpu nor --cpu.",
)


def read_config(
    path: str | Path | None,
    *,
    fsdp: int | None = None,
    wrap: Sequence[str] = (),
    min_params: int | None = None,
    precision: str | None = None,
    world_size: int | None = None,
    launcher_flags: Mapping[Key, object] | None = None,
    obstacle: Callable[[str], str | None] = lambda dimension: None,
) -> LaunchConfig:
    """The keyword arguments are the command line's flags, which override the file.

    `launcher_flags` are those of `accelerate launch`, by their keys. They need no file.
    `obstacle` says why "cp" or "tp" must be left out of the mesh, if it must.
    """
    classes = class_names(wrap)
    require_choices(fsdp, precision, classes, min_params)
    document = _NO_FILE if path is None else load_document(path)
    document = replace(document, flags=frozenset(launcher_flags or ()))
    fmt = format_of(document)
    data = _with_launcher_flags(document, fmt, launcher_flags or {})
    data = fmt.with_flags(data, fsdp, classes, min_params)
    if fmt is ACCELERATE and fsdp:
        data = edited(data, _DISTRIBUTED_TYPE, "FSDP")
    mixed_precision = "no" if precision == "fp32" else precision
    if fmt is ACCELERATE and mixed_precision:
        data = edited(data, ("mixed_precision",), mixed_precision)

    misreadings = find_misreadings(document, fmt, data)
    data = corrected(data, [misreading for misreading in misreadings if misreading.recoverable])
    settings = _accepted(document, fmt, data, misreadings)
    findings = [_misread_warning(document, misreading) for misreading in misreadings]
    if settings.version is not None:
        findings += ignored_key_warnings(document, fmt, data, settings)
    elif path is None or _DISTRIBUTED_TYPE in document.flags:
        findings += [_FLAGS_LEAVE_FSDP_OFF] if data.get("fsdp_config") else []
    elif all(misreading.key != _DISTRIBUTED_TYPE for misreading in misreadings):
        findings.append(_fsdp_off(document))
    if mixed_precision:  # Trainer's file has no key for the precision.
        settings = replace(settings, precision=mixed_precision)

    mesh, obstacles = mesh_of(settings), {}
    for dimension in ("cp", "tp"):
        if mesh.sizes[dimension] > 1 and (reason := obstacle(dimension)):
            mesh, obstacles[dimension] = mesh.without(dimension), reason
    ranks = world_size or mesh.scaled_down().ranks
    read_as = list(notes.effective_settings(fmt, settings))
    if fmt is not ACCELERATE:
        read_as += notes.assumed_fsdp_string()
    flags = {"fsdp": fsdp, "wrap": ",".join(classes), "min-params": min_params}
    flags["precision"] = precision
    if given := [f"--{flag} {value}" for flag, value in flags.items() if value]:
        read_as.insert(0, f"The config is overridden by {' '.join(given)}.")
    limits = (*notes.left_out(settings, obstacles), *notes.encoding(document, fmt.library))
    if fmt is not ACCELERATE:
        limits += tuple(notes.missing_version(data, settings))
    scaling = notes.scaling(settings, mesh, ranks)
    return LaunchConfig(
        path=document.path,
        kind=fmt.name,
        data=data,
        settings=settings,
        mesh=mesh,
        world_size=ranks,
        notes=(*read_as, *scaling, *limits, *notes.needing_gpus(settings)),
        full_size_notes=(*read_as, *limits),
        file_notes=limits,
        findings=tuple(findings),
        classes_at=None if classes else _classes_at(document),
    )


def _with_launcher_flags(
    document: Document, fmt: ConfigFormat, flags: Mapping[Key, object]
) -> Data:
    """The file's data, with the values of `accelerate launch`'s flags. None removes a key."""
    data: Data = document.data
    if fmt is not ACCELERATE:
        if flags.keys() - {("num_processes",), ("num_machines",), ("gpu_ids",)}:
            raise BadInput(
                f"{document.path} is Trainer's, and accelerate launch's settings cannot amend it.",
                "give the file to the script itself, as with --fsdp_config, in place of --config.",
            )
        return data
    for key, value in flags.items():
        # accelerate also reads a block's keys without their prefix.
        data = edited(data, (*key[:-1], key[-1].removeprefix("fsdp_")), REMOVED)
        data = edited(data, key, REMOVED if value is None else value)
    return data


def _accepted(
    document: Document, fmt: ConfigFormat, data: Data, misreadings: list[Misreading]
) -> Settings:
    """The library's settings for `data`. Raises `BadInput` if training could not start."""
    if not any(misreading.fatal for misreading in misreadings):
        if isinstance(settings := fmt.attempt(data), Settings):
            return settings
        # The misread lines are to blame only if the library accepts the file once they are mended.
        meant = corrected(data, misreadings)
        if isinstance(error := fmt.attempt(meant), Exception):
            raise rejection(document, fmt, meant, error)
    raise BadInput(
        "\n".join(f"{document.path}:{each.line}: {each.cause}." for each in misreadings),
        " Also, ".join(dict.fromkeys(each.fix for each in misreadings)),
    )


def _misread_warning(document: Document, found: Misreading) -> Finding:
    where = Location(document.path, found.line)
    return config_warning(
        cause=MISREAD_VALUE.id, message=found.cause, fix=found.fix, location=where
    )


def _fsdp_off(document: Document) -> Finding:
    """Only a warning, because a script may apply FSDP itself. The run shows whether it does."""
    return config_warning(
        cause=FSDP_OFF.id,
        message="The config leaves FSDP off\n"
        "Its distributed_type is not FSDP, so accelerate reads no key under fsdp_config.",
        fix="set distributed_type: FSDP.",
        location=document.locate(_DISTRIBUTED_TYPE),
    )


def _classes_at(document: Document) -> Location | None:
    """The line that names the classes to wrap."""
    keys = [entry.key for entry in document.entries if entry.key[-1].endswith("cls_to_wrap")]
    return document.origin(keys[-1]) if keys else None
