"""Reads a config file as accelerate or Trainer would."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardcheck.data.finding import Finding, Location
from shardcheck.data.quantities import counted
from shardcheck.errors import BadInput
from shardcheck.hf.config import notes
from shardcheck.hf.config.document import Document, Key, config_warning, load_document
from shardcheck.hf.config.formats import ACCELERATE, REMOVED, ConfigFormat, edited, format_of
from shardcheck.hf.config.key_effects import ignored_key_warnings, rejection
from shardcheck.hf.config.launch_config import LaunchConfig, Mesh, MeshShape, mesh_of
from shardcheck.hf.config.misread_values import Misreading, corrected, find_misreadings
from shardcheck.hf.config.settings import Data, Settings
from shardcheck.hf.policy import require_choices
from shardcheck.judge.causes.static import FSDP_OFF, MISREAD_VALUE
from shardcheck.options import require_count
from shardcheck.parallel.wrapping import class_names

_DISTRIBUTED_TYPE = ("distributed_type",)
_NO_FILE = Document("the launch line", {"distributed_type": "MULTI_GPU"}, (), False, "utf-8")
_FSDP2 = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
_MESH_ALONE = replace(
    _NO_FILE, path="accelerate", data={"distributed_type": "FSDP", "fsdp_config": _FSDP2}
)
"""What `--tp` and `--cp` amend if there is no file."""
_FLAGS_LEAVE_FSDP_OFF = config_warning(
    cause=FSDP_OFF.id,
    message="The launch line leaves FSDP off\nSo accelerate reads none of the FSDP settings.",
    fix="pass --use_fsdp, and neither --multi_gpu nor --cpu.",
)

Obstacle = Callable[[str, int, bool], str | None]
"""Given "cp" or "tp", its size and whether the run is dry, says why it must be left out, if so."""


def read_config(
    path: str | Path | None,
    *,
    fsdp: int | None = None,
    wrap: Sequence[str] = (),
    min_params: int | None = None,
    precision: str | None = None,
    world_size: int | None = None,
    launcher_flags: Mapping[Key, object] | None = None,
    tp: int | None = None,
    cp: int | None = None,
    obstacle: Obstacle = lambda dimension, size, is_dry_run: None,
) -> LaunchConfig:
    """The keyword arguments are the command line's flags, which override the file.

    `launcher_flags` are those of `accelerate launch`, by their keys. They need no file.
    """
    classes = class_names(wrap)
    require_choices(fsdp, precision, classes, min_params)
    sizes = {name: size for name, size in (("cp", cp), ("tp", tp)) if size is not None}
    document = _MESH_ALONE if sizes else _NO_FILE
    if path is not None:
        document = load_document(path)
    document = replace(document, flags=frozenset(launcher_flags or ()))
    fmt = format_of(document)
    data = _with_launcher_flags(document, fmt, launcher_flags or {})
    data = fmt.with_flags(data, fsdp, classes, min_params)
    if fmt is ACCELERATE and fsdp:
        data = edited(data, _DISTRIBUTED_TYPE, "FSDP")
    if sizes:
        data = _with_mesh(fmt, data, sizes, world_size)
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

    mesh, obstacles = _usable_mesh(settings, obstacle, is_dry_run=False)
    dry_run_mesh, dry_run_obstacles = _usable_mesh(settings, obstacle, is_dry_run=True)
    for name in sizes.keys() & dry_run_obstacles.keys():
        cause = f"--{name} {sizes[name]} cannot be applied, because {dry_run_obstacles[name]}."
        raise BadInput(cause, "change it, or leave it out.")
    ranks = world_size or mesh.scaled_down().ranks
    read_as = list(notes.effective_settings(fmt, settings))
    if fmt is not ACCELERATE:
        read_as += notes.assumed_fsdp_string()
    flags = {"fsdp": fsdp, "wrap": ",".join(classes), "min-params": min_params}
    flags |= {"precision": precision, **sizes}
    if given := [f"--{flag} {value}" for flag, value in flags.items() if value]:
        lead = "The config is overridden by" if path else "An accelerate config is made from"
        read_as.insert(0, f"{lead} {' '.join(given)}.")
    of_file = tuple(notes.encoding(document, fmt.library))
    if fmt is not ACCELERATE:
        of_file += tuple(notes.missing_version(data, settings))
    limits = (*notes.left_out(settings, obstacles), *of_file)
    scaling = notes.scaling(settings, mesh, ranks)
    return LaunchConfig(
        path=document.path,
        kind=fmt.name,
        data=data,
        settings=settings,
        mesh=mesh,
        dry_run_mesh=dry_run_mesh,
        world_size=ranks,
        notes=(*read_as, *scaling, *limits, *notes.needing_gpus(settings)),
        full_size_notes=(*read_as, *notes.left_out(settings, dry_run_obstacles), *of_file),
        file_notes=limits,
        findings=tuple(findings),
        classes_at=None if classes else _classes_at(document),
    )


def _usable_mesh(
    settings: Settings, obstacle: Obstacle, is_dry_run: bool
) -> tuple[Mesh, dict[str, str]]:
    """The mesh without the dimensions that must be left out, and the reason for each of those."""
    mesh, obstacles = mesh_of(settings), {}
    for dimension in ("cp", "tp"):
        size = mesh.sizes[dimension]
        if size > 1 and (reason := obstacle(dimension, size, is_dry_run)):
            mesh, obstacles[dimension] = mesh.without(dimension), reason
    return mesh, obstacles


def _with_mesh(fmt: ConfigFormat, data: Data, sizes: Mapping[str, int], ranks: int | None) -> Data:
    """The data with these sizes of "cp" and "tp". FSDP shards over the ranks that are left."""
    for name, size in sizes.items():
        require_count(f"ranks for --{name}", size)
    flags = " ".join(f"--{name} {size}" for name, size in sizes.items())
    settings = fmt.attempt(data)
    if not isinstance(settings, Settings):
        return data  # It is rejected later, with the line.
    if fmt is not ACCELERATE or settings.version != 2:
        fix = "give an accelerate YAML and --fsdp 2, or neither --config nor --fsdp."
        raise BadInput(f"{flags} needs FSDP2 under accelerate.", fix)
    mesh = {**mesh_of(settings).sizes, **sizes}
    model_ranks = mesh["cp"] * mesh["tp"]
    ranks = ranks or settings.ranks or 2 * model_ranks * mesh["dp_replicate"]
    if ranks % model_ranks or ranks == mesh["tp"] > 1:
        raise BadInput(
            f"{flags} does not divide {counted(ranks, 'rank')} into groups for FSDP to shard over.",
            f"give -n a multiple of {model_ranks}, such as {2 * model_ranks}.",
        )
    shape = MeshShape(mesh["dp_replicate"], mesh["dp_shard"]).on(ranks // model_ranks)
    chosen = Mesh(shape, mesh["cp"], mesh["tp"]).sizes
    for name, size in chosen.items():
        data = edited(data, ("parallelism_config", f"parallelism_config_{name}_size"), size)
    machines = settings.machines if ranks % settings.machines == 0 else 1
    return {**data, "num_processes": ranks, "num_machines": machines}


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
