"""What every door calls: Python, the command line and the pytest plugin.

Importing this module imports no torch, because every pytest run does it. The doors also take
from here the names that this module only imports.
"""

# ruff: noqa: F401

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from shardcheck import integrations  # It fills in the table of libraries.
from shardcheck.data.quantities import parse_size
from shardcheck.engine import jobs
from shardcheck.engine.targets import FileTarget, ModelTarget, ScenarioTarget, ScriptTarget, Target
from shardcheck.errors import BadInput
from shardcheck.launch.protocol import Job
from shardcheck.launch.torchrun import is_rank_zero, is_under_torchrun
from shardcheck.options import Backend, Device, Load, Options, Workload, require_count
from shardcheck.plan.gate import Gate
from shardcheck.programs.script.extent import Extent, resume_arguments, split_arguments
from shardcheck.programs.script.launch import LaunchLine, is_python, launcher_at
from shardcheck.programs.script.source import ScriptCommand, find_script
from shardcheck.report import annotations, files, summary
from shardcheck.report.model import Report
from shardcheck.scenario import Scenario
from shardcheck.shrink.overrides import parse_overrides

T = TypeVar("T")

defaults = Options()
"""What holds where a call says nothing. The pytest plugin sets it from its flags."""
observers: list[Callable[[Report], None]] = []
"""They get the report of each call from Python."""


def verify(
    scenario: Scenario,
    *,
    world_size: int | None = None,
    steps: int | None = None,
    backend: Backend | None = None,
    device: Device | None = None,
    timeout: float | None = None,
    strict: bool | None = None,
    gpu_name: str | None = None,
    fsdp_optional: bool | None = None,
    compile: str | bool | None = None,
    gate: Gate | None = None,
    workload: Workload | None = None,
) -> Report:
    """Train the scenario with FSDP and without, on real ranks, and compare.

    `gate` also holds its plan against a baseline, and with `workload` its peak memory.
    A scenario that cannot be checked raises `BadInput`.
    """
    options = with_defaults(
        world_size, steps, backend, device, timeout, strict, gpu_name, fsdp_optional, compile
    )
    workload = workload or (gate.workload if gate else None)
    job = jobs.VerifyJob(ScenarioTarget(scenario), options, workload, with_plan=gate is not None)
    return published(check(job, gate))


def assert_parity(scenario: Scenario, **options: Any) -> Report:
    """`verify`, which raises AssertionError with the rendered report unless it passes."""
    __tracebackhide__ = True
    report = verify(scenario, **options)
    if not report.ok:
        text = f"{summary.headline(report)}\n\n{report}"
        raise AssertionError(annotations.defused(text) if annotations.in_workflow() else text)
    return report


def verify_script(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    module: bool = False,
    config: str | os.PathLike[str] | None = None,
    shrink: bool = False,
    shrink_set: Mapping[str, object] | None = None,
    joined: bool = False,
    finish: bool = True,
    resume: bool | Sequence[object] = False,
    world_size: int | None = None,
    steps: int | None = None,
    backend: Backend | None = None,
    device: Device | None = None,
    timeout: float | None = None,
    strict: bool | None = None,
    gpu_name: str | None = None,
    fsdp_optional: bool | None = None,
    compile: str | bool | None = None,
    gate: Gate | None = None,
) -> Report:
    """Run a script's first optimizer steps with FSDP and without, as `shardcheck run` does.

    With `module`, `script` is a module's name. `joined` also compares the first step with one
    process on all the ranks' batches. Unless `finish` is false, the script is then wound down to
    its evaluation, its save and its end. `resume` launches it again on what it saved; a list gives
    that launch more arguments. A script that is missing, has a syntax error or needs more memory
    than there is raises `BadInput`.
    """
    command = script_target(script, args, module=module, config=config).command
    options = with_defaults(
        world_size, steps, backend, device, timeout, strict, gpu_name, fsdp_optional, compile
    )
    sizes = dict(shrink_set or {})
    command = replace(command, shrink=shrink or bool(sizes), shrink_set=sizes)
    extent = Extent(joined, finish, resume_arguments(resume))
    return published(check(jobs.ScriptJob(command, options, extent=extent), gate))


def script_target(
    name: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    module: bool = False,
    config: str | os.PathLike[str] | None = None,
) -> ScriptTarget:
    """A script, for `make_plan` and `predict_memory`. The arguments are `verify_script`'s."""
    if isinstance(args, str):
        raise BadInput("The script's arguments are one string.", f"pass {args.split()}.")
    config_file = None if config is None else os.fspath(config)
    found = find_script(os.fspath(name), module)
    return ScriptTarget(ScriptCommand(found, tuple(map(str, args)), config_file))


def make_plan(
    scenario: Scenario | ScriptTarget,
    *,
    world_size: int | None = None,
    timeout: float | None = None,
    fsdp_optional: bool | None = None,
) -> Report:
    """The units that FSDP builds at full size, and a step's collectives, in `report.plan`."""
    options = with_defaults(world_size, timeout=timeout, fsdp_optional=fsdp_optional)
    return published(check(jobs.PlanJob(_target(scenario), options, None)))


def predict_memory(
    scenario: Scenario | ScriptTarget,
    *,
    world_size: int | None = None,
    limit: str | int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    checkpointing: bool = False,
    forward_only: bool = False,
    eval: bool = False,
    unpadded: bool = False,
    load: Load = "auto",
    cpu_kernels: bool = False,
    timeout: float | None = None,
    fsdp_optional: bool | None = None,
) -> Report:
    """One rank's GPU memory at full size, in `report.memory`. It needs no GPU.

    Above `limit`, in bytes or as in "80GiB", the report fails and lists the remedies.
    """
    options = with_defaults(world_size, timeout=timeout, fsdp_optional=fsdp_optional)
    workload = Workload(
        seq_len, batch_size, checkpointing, forward_only, eval, unpadded, load, cpu_kernels
    )
    limit_bytes = None if limit is None else parse_size(limit)
    job = jobs.MemoryJob(_target(scenario), options, workload, limit_bytes)
    return published(check(job))


def _target(given: Scenario | ScriptTarget) -> ScenarioTarget | ScriptTarget:
    return given if isinstance(given, ScriptTarget) else ScenarioTarget(given)


def find_fit(
    model: str,
    *,
    world_size: int,
    limit: str | int,
    seq_len: int | None = None,
    batch_size: int | None = None,
    unpadded: bool = False,
    gpus_per_node: int | None = None,
    offload: bool = True,
    out: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    **model_flags: Any,
) -> Report:
    """The cheapest set-up that fits in `limit` and passes `verify`, in `report.fit`.

    `out` gets it as an accelerate YAML. If there is none, the report fails and says what would fit.
    `model_flags` are the other flags of `shardcheck fit`, such as `precision` and `lora_rank`.
    """
    known = vars(ModelTarget(model)).keys() - {"model", "config", "min_params"}
    if unknown := sorted(model_flags.keys() - known):
        cause = f"find_fit has no option {unknown[0]!r}."
        raise BadInput(cause, f"choose from {', '.join(sorted(known))}.")
    require_count("ranks", world_size)
    path = None if out is None else Path(out)
    if path:
        files.require_writable(path)
    target, options = ModelTarget(model, **model_flags), with_defaults(world_size, timeout=timeout)
    workload = Workload(seq_len, batch_size, unpadded=unpadded)
    job = jobs.FitJob(target, options, workload, parse_size(limit), gpus_per_node, offload)
    return published(with_config_written(check(job), path))


def with_config_written(report: Report, path: Path | None) -> Report:
    """Writes the set-up that `fit` chose. After a failure, an older file stays as it is."""
    if not (path and report.ok and report.fit):
        return report
    files.write(path, report.fit.config)
    return replace(report, fit=replace(report.fit, path=str(path)))


def check(
    job: jobs.ReportJob, gate: Gate | None = None, on_progress: Callable[[str], None] | None = None
) -> Report:
    """Runs a job that makes a report, and holds the report against the gate's baseline."""
    if gate:
        job = replace(job, options=gate.adapted(job.options))
    report = run_job(job, on_progress)
    return gate.apply(report) if gate else report


def run_job(job: Job[T], on_progress: Callable[[str], None] | None = None) -> T:
    from shardcheck.launch import client

    return client.run_job(job, on_progress)


def with_defaults(*in_order: Any, **by_name: Any) -> Options:
    """Takes the arguments of `Options`. Where one is None or missing, `defaults` has its value."""
    given = dict(zip(vars(defaults), in_order, strict=False)) | by_name
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})


def published(report: Report) -> Report:
    for observer in observers:
        observer(report)
    return report
